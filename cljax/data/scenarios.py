"""Scenarios: ways to make domains. Each takes a data set or a domain, so they compose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cljax.checks import Count, InputError, Natural, checked
from cljax.data import limits
from cljax.data.datasets import Dataset, Domain


def whole(source: Dataset | Domain) -> Domain:
    """A data set as one domain, unchanged."""
    if isinstance(source, Domain):
        return source
    return Domain(name=source.name, dataset=source, classes=tuple(np.unique(source.y).tolist()))


@checked
def split(
    source: Dataset | Domain,
    *,
    count: Count,
    first: Natural = 0,
    order: Literal["natural", "random"] | int = "natural",
    seed: Natural = 0,
) -> list[Domain]:
    """Cuts the classes into `count` groups that are as even as can be.

    Args:
        first: If not 0, the classes in the first group. The other groups share the rest.
        order: "natural" keeps the classes' order, and "random" shuffles them by `seed`. A number
            shuffles them as `numpy.random.RandomState(order).permutation` does: 1993 is iCaRL's.
    """
    base = whole(source)
    if base.dataset.indicators is not None:
        raise InputError(f"{base.name} has several labels an example, so it cannot be cut by class")
    classes = np.array(base.classes)
    if order != "natural":
        own = seed if order == "random" else order
        if not (isinstance(own, int | np.integer) and 0 <= own < 2**32):
            raise InputError(f"the classes' order is natural, random or a seed, not {order!r}")
        classes = np.random.RandomState(own).permutation(classes)
    if max(first, 1) + count - 1 > len(classes):
        after = f", with {first} in the first" if first else ""
        raise InputError(
            f"{base.name} has {len(classes)} classes: too few for {count} groups{after}"
        )
    if count == 1 and first not in (0, len(classes)):
        raise InputError(f"one group must hold all {len(classes)} classes, not the first {first}")
    groups = np.array_split(classes, count)
    if first and count > 1:
        groups = [classes[:first], *np.array_split(classes[first:], count - 1)]
    return [_of_classes(source, tuple(sorted(group.tolist()))) for group in groups]


def _of_classes(source: Dataset | Domain, group: tuple[int, ...]) -> Domain:
    base = whole(source)
    names = [base.dataset.class_names[label] for label in group]
    adjoining = base.classes.index(group[-1]) - base.classes.index(group[0]) == len(group) - 1
    if adjoining and names == list(map(str, group)):
        own = f"classes {group[0]}-{group[-1]}"
    elif len(names) <= 2:
        own = f"classes {names[0]} and {names[1]}" if len(names) == 2 else f"class {names[0]}"
    elif adjoining:
        own = f"classes {names[0]} to {names[-1]}"
    else:
        own = f"classes {names[0]}, {names[1]} and {len(names) - 2} more"
    return replace(_renamed(source, own), classes=group)


def rotated(source: Dataset | Domain, *, angles: Sequence[float]) -> list[Domain]:
    """Turns images anticlockwise about their centre, by nearest neighbours, with black corners."""
    base = whole(source)
    shape = base.dataset.x.shape[1:]
    if len(shape) not in (2, 3):
        raise InputError(f"only images rotate, and {base.name}'s examples have shape {shape}")
    return [_rearranged(source, f"{angle:g}°", _rotation(shape, angle)) for angle in angles]


@checked
def permuted(source: Dataset | Domain, *, count: Count, seed: Natural = 0) -> list[Domain]:
    """Shuffles the entries of every input, in `count` fixed ways."""
    base, rng = whole(source), np.random.default_rng(seed)
    size = base.dataset.x[0].size
    limits.check_stages(count)
    limits.require_room(12 * count * size, f"{count:,} permutations", "ask for fewer")
    return [
        _rearranged(source, f"permutation {index + 1}", rng.permutation(size))
        for index in range(count)
    ]


def _renamed(source: Dataset | Domain, own: str) -> Domain:
    name = f"{source.name}, {own}" if isinstance(source, Domain) else own
    return replace(whole(source), name=name)


def _rearranged(source: Dataset | Domain, name: str, pixels: np.ndarray) -> Domain:
    base = _renamed(source, name)
    if base.pixels is not None:
        pixels = np.where(pixels < 0, -1, base.pixels[pixels])
    return replace(base, pixels=pixels.astype(np.int32))


def _rotation(shape: tuple[int, ...], degrees: float) -> np.ndarray:
    height, width = shape[:2]
    down, right = np.mgrid[:height, :width] - np.reshape([height - 1, width - 1], (2, 1, 1)) / 2
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    row = np.floor(cosine * down + sine * right + height / 2).astype(int)
    column = np.floor(cosine * right - sine * down + width / 2).astype(int)
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    entries = np.arange(np.prod(shape)).reshape(height, width, -1)
    return np.where(inside[..., None], entries[row % height, column % width], -1).ravel()
