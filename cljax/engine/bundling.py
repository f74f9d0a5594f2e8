"""Packing the steps of several tests into one call, and sorting its sums out again."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from cljax import trees
from cljax.data.streams import Feed, Stream
from cljax.types import Tree

Place = tuple[int, int]
"""A test's number, and that of one of its steps."""


def by_shape(stream: Stream) -> list[dict[int, Feed]]:
    """The tests by their numbers, in sets whose steps have one shape and so share a program."""
    sizes = dict.fromkeys(feed.step_size for feed in stream.tests)
    return [{i: f for i, f in enumerate(stream.tests) if f.step_size == size} for size in sizes]


def room(alike: dict[int, Feed]) -> int:
    """The most steps of such a set in one call."""
    return min(sum(feed.steps for feed in alike.values()), *(f.chunk for f in alike.values()))


def planned(stream: Stream, places: Sequence[Place]) -> Tree:
    spans = _spans(places)
    return joined([stream.tests[test].plan(first, first + count) for test, first, count in spans])


def sort_into(found: dict[int, list[Tree]], places: Sequence[Place], sums: Tree) -> None:
    """Appends to each test's list its own steps of `sums`."""
    start = 0
    for test, _, count in _spans(places):
        found[test].append(trees.take(sums, slice(start, start + count)))
        start += count


def joined(parts: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _spans(places: Sequence[Place]) -> list[tuple[int, int, int]]:
    """Each test, its first step and its number of steps."""
    groups = (list(span) for _, span in itertools.groupby(places, lambda place: place[0]))
    return [(*span[0], len(span)) for span in groups]
