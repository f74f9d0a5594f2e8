"""Streams of batches."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cljax.checks import Count, Fraction, InputError, Natural, checked
from cljax.data.datasets import Domain
from cljax.data.hosting import assembled
from cljax.data.streams import Catalogue, Feed, Stream
from cljax.types import Batch

_TEST_BATCH = 500


@checked
def batch_stream(
    domains: Sequence[Domain],
    *,
    batch_size: Count,
    seed: Natural = 0,
    order: Literal["sequential", "shuffled", "blended"] = "sequential",
    pieces: Count = 1,
    overlap: Fraction = 0.5,
    epochs: Count = 1,
    held_out: Sequence[str] = (),
    task_incremental: bool = False,
    test_split: Literal["val", "test"] = "test",
) -> Stream:
    """Every training example of `domains`, once an epoch.

    If `batch_size` does not divide a stage, all its batches share the shortfall, which is masked.
    A short last batch would end training on its noisiest step: that costs a point or two.

    Args:
        order: "sequential" makes each domain a stage. "shuffled" mixes them all. "blended" is
            like "sequential", but each domain fades into the next.
        pieces: The equal stages that a shuffled stream is cut into.
        overlap: The share of a blended domain that is mixed with its neighbours.
        held_out: The names of domains to test on, but not to train on.
        task_incremental: Let each test choose only among its own domain's classes.
        test_split: The split to test on.
    """
    catalogue = Catalogue.of(domains)
    names = [domain.name for domain in catalogue.domains]
    for name in held_out:
        if name not in names:
            raise InputError(f"cannot hold out {name!r}: the domains are {', '.join(names)}")
    used = [domain for domain in domains if domain.name not in held_out]
    if not used:
        raise InputError("every domain is held out, so there is nothing to train on")
    if pieces > 1 and order != "shuffled":
        raise InputError(f"only a shuffled stream is cut into pieces, and this one is {order}")
    sizes = [len(domain.rows("train")) for domain in used]

    def shuffled(index: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, index, epoch])
        members = used if order == "shuffled" else [used[index]]
        entries = np.concatenate([catalogue.entries(domain, "train") for domain in members])
        return entries[rng.permutation(len(entries))]

    if order == "shuffled":
        if pieces > sum(sizes):
            raise InputError(f"{sum(sizes)} examples cannot be cut into {pieces} pieces")
        labels = [tuple(dict.fromkeys(domain.name for domain in used))] * pieces
        lengths = [len(part) for part in np.array_split(np.empty((sum(sizes), 0)), pieces)]
    else:
        labels, lengths = [(domain.name,) for domain in used], sizes

    @functools.lru_cache(maxsize=1)  # Only the stage in hand is ever in memory.
    def stage_order(stage: int, epoch: int) -> np.ndarray:
        if order == "shuffled":
            return np.array_split(shuffled(0, epoch), pieces)[stage]
        if order == "blended":
            return _blend(lambda index: shuffled(index, epoch), sizes, stage, overlap)
        return shuffled(stage, epoch)

    stages = tuple(
        _feed(labels[s], functools.partial(stage_order, s), length, batch_size, epochs)
        for s, length in enumerate(lengths)
    )
    classes = len(catalogue.datasets[0].class_names)
    if len({data.class_names for data in catalogue.datasets}) > 1 and catalogue.targets is None:
        raise InputError(
            "the data sets number their classes differently: pass them through `aligned`"
        )

    def test(domain: Domain) -> Feed:
        size = len(domain.rows(test_split))
        feed = _feed(
            (domain.name,), lambda _: catalogue.entries(domain, test_split), size, _TEST_BATCH, 1
        )
        allowed = np.isin(np.arange(classes), domain.classes) | (not task_incremental)
        return replace(feed, allowed=allowed)

    tests = tuple(test(domain) for domain in catalogue.domains)
    return assembled(catalogue, stages, tests, classes=classes)


def _feed(
    domains: tuple[str, ...],
    epoch_order: Callable[[int], np.ndarray],
    size: int,
    batch_size: int,
    epochs: int,
) -> Feed:
    per_epoch = -(-size // batch_size)

    def plan(start: int, stop: int) -> Batch:
        epoch, step = np.divmod(np.arange(start, stop), per_epoch)
        position = step[:, None] * size // per_epoch + np.arange(batch_size)
        mask = position < (step[:, None] + 1) * size // per_epoch
        entries = np.concatenate(
            [epoch_order(int(e))[position[epoch == e] % size] for e in np.unique(epoch)]
        )
        return Batch(x=entries[..., :2], y=entries[..., 2], mask=mask)

    return Feed(domains=domains, steps=per_epoch * epochs, step_size=batch_size, plan=plan)


def _blend(
    shuffled: Callable[[int], np.ndarray], sizes: Sequence[int], stage: int, overlap: float
) -> np.ndarray:
    """A stage whose ends are traded with its neighbours', so that no example repeats."""

    def crossing(left: int) -> np.ndarray:
        """The last examples of one domain and the first of the next, in a linear fade."""
        half = int(overlap * min(sizes[left : left + 2]) / 2)
        is_next = np.diff(np.arange(2 * half + 1) ** 2 // max(4 * half, 1)) > 0
        mixed = np.empty((2 * half, 3), np.int32)
        mixed[~is_next] = shuffled(left)[sizes[left] - half :]
        mixed[is_next] = shuffled(left + 1)[:half]
        return mixed

    entries = shuffled(stage)
    if stage > 0:
        start = np.split(crossing(stage - 1), 2)[1]
        entries[: len(start)] = start
    if stage + 1 < len(sizes):
        end = np.split(crossing(stage), 2)[0]
        entries[len(entries) - len(end) :] = end
    return entries
