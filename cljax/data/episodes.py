"""Streams of few-shot episodes."""

import zlib
from collections.abc import Sequence
from typing import Literal

import numpy as np

from cljax.checks import Count, InputError, Natural, checked
from cljax.data.datasets import Dataset, Domain
from cljax.data.hosting import assembled
from cljax.data.scenarios import whole
from cljax.data.streams import Feed, Numbering, Stream
from cljax.types import Batch, Episode


@checked
def episode_stream(
    domains: Sequence[Dataset | Domain],
    *,
    episodes: Count,
    seed: Natural = 0,
    ways: Count = 5,
    shots: Count = 5,
    queries: Count = 5,
    meta_batch: Count = 4,
    test_episodes: Count = 100,
    test_queries: Count = 15,
    test_ways: Natural = 0,
    test_shots: Natural = 0,
    test_split: Literal["train", "val", "test"] = "test",
    cumulative: bool = False,
    switch_every: Natural = 0,
    held_out: str | Sequence[str] = (),
) -> Stream:
    """One stage of episodes for each domain, in order. A domain may come twice.

    Test episodes depend on the domain's name, and not on `seed`, so every run meets the same ones.

    An episode is itself a stream of classes. Its support set has every example of class 0, then
    every example of class 1, and so on, so a label is its class's place in that stream.

    Args:
        episodes: The training episodes in a stage.
        ways: The classes in an episode. They take their labels at random. An episode of a
            regression has one group.
        shots: The support examples of each class.
        queries: The queries of each class in training; `test_queries` is that in testing.
        test_ways, test_shots: Those of the test episodes; 0 means as in training.
        meta_batch: The episodes in a step. A short last step is masked.
        test_split: The split to test on. "train" is for data that no model has learnt.
        cumulative: Draw each of a stage's episodes from any of the domains so far.
        switch_every: If not 0, all stages join into one. After each episode it switches to
            another domain, at random, with a chance of one in so many.
        held_out: The name of a domain, or the names of several, to test on, but not to train on.
    """
    staged = [whole(domain) for domain in domains]
    numbering = Numbering.of(staged)
    staged = numbering.less(staged, held_out)
    if numbering.targets is not None:
        ways = test_ways = 1
    elif 1 in (ways, test_ways):
        raise InputError("an episode of one class has only one answer: give at least 2 ways")

    def feed(
        sources: list[Domain], split: str, count: int, sizes: Sequence[int], entropy: list[int]
    ) -> Feed:
        named, (ways, shots, asked) = {d.name: d for d in sources}, sizes
        pools = [
            _by_class(d, split, numbering.entries(d, split), ways, shots + asked)
            for d in named.values()
        ]
        switching = switch_every and len(pools) > 1
        course = _course(entropy, count, len(pools), switch_every) if switching else None

        def draw(number: int) -> np.ndarray:
            rng = np.random.default_rng([*entropy, number])
            if course is None:
                groups = pools[rng.integers(len(pools)) if len(pools) > 1 else 0]
            else:
                groups = pools[course[number % count]]
            chosen = (groups[c] for c in rng.choice(len(groups), ways, replace=False))
            return np.stack([g[rng.choice(len(g), shots + asked, replace=False)] for g in chosen])

        def plan(start: int, stop: int) -> Episode:
            numbers = np.arange(start * meta_batch, stop * meta_batch)
            drawn = np.stack([draw(int(number)) for number in numbers])

            def batch(x: np.ndarray) -> Batch:
                shape = (stop - start, meta_batch, ways * x.shape[2])
                y = np.broadcast_to(np.arange(ways, dtype=np.int32).repeat(x.shape[2]), shape)
                mask = np.broadcast_to((numbers < count).reshape(*shape[:2], 1), shape)
                return Batch(x=x.reshape(*shape, 2), y=y, mask=mask)

            return Episode(support=batch(drawn[:, :, :shots]), query=batch(drawn[:, :, shots:]))

        steps = -(-count // meta_batch)
        return Feed(
            domains=tuple(named),
            steps=steps,
            step_size=meta_batch,
            plan=plan,
            epoch_steps=steps,
            allowed=np.ones(ways, bool),
        )

    if switch_every and cumulative:
        raise InputError("a switching stream has one stage, so it cannot be cumulative too")
    members = [staged[: stage + 1] if cumulative else [d] for stage, d in enumerate(staged)]
    if switch_every:
        members, episodes = [staged], episodes * len(staged)
    stages = tuple(
        feed(sources, "train", episodes, (ways, shots, queries), [0, seed, stage])
        for stage, sources in enumerate(members)
    )
    seeds = [zlib.crc32(d.name.encode()) for d in numbering.domains]
    sizes = test_ways or ways, test_shots or shots, test_queries
    tests = tuple(
        feed([domain], test_split, test_episodes, sizes, [1, own])
        for domain, own in zip(numbering.domains, seeds, strict=True)
    )
    return assembled(numbering, stages, tests, classes=ways, episodic=True)


def _course(entropy: list[int], count: int, domains: int, switch_every: int) -> np.ndarray:
    """The domain of each episode of a switching stream."""
    rng = np.random.default_rng([2, *entropy])
    jumps = rng.integers(1, domains, count) * (rng.random(count) < 1 / switch_every)
    return (rng.integers(domains) + np.cumsum(jumps)) % domains


def _by_class(
    domain: Domain, split: str, entries: np.ndarray, ways: int, needed: int
) -> list[np.ndarray]:
    """The (row, view) pairs of each class, checked to be enough for an episode."""
    entries = entries[np.argsort(entries[:, 2], kind="stable")]
    labels, starts, counts = np.unique(entries[:, 2], return_index=True, return_counts=True)
    if len(labels) < ways:
        raise InputError(
            f"{domain.name} has {len(labels)} {split} classes, too few for {ways}-way episodes"
        )
    if counts.min() < needed:
        name = domain.dataset.class_names[labels[counts.argmin()]]
        raise InputError(
            f"class {name!r} of {domain.name} has {counts.min()} {split} examples, but an episode "
            f"needs {needed}: ask for fewer shots or queries"
        )
    return np.split(entries[:, :2], starts[1:])
