"""Streams of batches."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cljax.checks import Count, Fraction, InputError, Natural, Share, checked
from cljax.data import limits
from cljax.data.datasets import Domain
from cljax.data.hosting import assembled
from cljax.data.splits import rows_by_class
from cljax.data.streams import Feed, Numbering, Stream
from cljax.types import Batch

_TEST_BATCH = 500
_CHOOSING, _DEALING = 2**31, 2**31 + 1  # In a seed, these stand where no epoch can.


@checked
def batch_stream(
    domains: Sequence[Domain],
    *,
    batch_size: Count,
    seed: Natural = 0,
    order: Literal["sequential", "shuffled", "blended", "given"] = "sequential",
    pieces: Count = 1,
    overlap: Fraction = 0.5,
    epochs: Count = 1,
    held_out: str | Sequence[str] = (),
    task_incremental: bool = False,
    test_split: Literal["val", "test"] = "test",
    later_shots: Natural = 0,
    blur: Share = 0.0,
    last_batch: Literal["even", "short"] = "even",
) -> Stream:
    """Every training example of `domains`, once an epoch.

    Args:
        order: "sequential" makes each domain a stage. "shuffled" mixes them all. "blended" is
            like "sequential", but each domain fades into the next. "given" is like "sequential",
            but keeps the rows in their order, for test-then-train.
        pieces: The equal stages that a shuffled stream, or a given one, is cut into.
        overlap: The share of a blended domain that is mixed with its neighbours.
        held_out: The name of a domain, or the names of several, to test on, but not to train on.
        task_incremental: Let each test choose only among its own domain's classes.
        test_split: The split to test on. A data set with no split is tested on its training
            examples, which shows only what is remembered.
        later_shots: If not 0, every domain but the first trains on only so many examples of each
            class, chosen by `seed`, as in few-shot class-incremental learning (Tao et al., 2020).
        blur: The share of each domain's examples that are dealt evenly to the other stages, as in
            blurry benchmarks (Bang et al., 2021). A stage is still named for its own domain.
        last_batch: If `batch_size` does not divide a stage, "even" shares the shortfall among all
            its batches. "short" leaves it to the last, as PyTorch does. That ends training on its
            noisiest step, which is also mostly replay if a method takes one mean over both.
    """
    limits.check_stages(pieces)
    numbering = Numbering.of(domains)
    used = numbering.less(domains, held_out)
    if pieces > 1 and order not in ("shuffled", "given"):
        raise InputError(f"only a shuffled or given stream is cut into pieces, and this is {order}")
    pooled = order == "shuffled" or pieces > 1
    if blur and order in ("blended", "given"):
        raise InputError(f"a {order} stream cannot also be blurred")
    if (later_shots or blur) and len(used) == 1:
        raise InputError("later shots and blur need a second stage, and these data make only one")
    if later_shots and numbering.targets is not None:
        raise InputError("later shots are counted for each class, so they need single labels")
    entries_of, sizes = _examples_of_stages(numbering, used, seed, later_shots, blur)

    def shuffled(index: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, index, epoch])
        entries = np.concatenate([*map(entries_of, range(len(used)) if pooled else [index])])
        return entries if order == "given" else entries[rng.permutation(len(entries))]

    labels: list[tuple[str, ...]] = [(domain.name,) for domain in used]
    lengths = sizes
    if pooled:
        if pieces > sum(sizes):
            raise InputError(f"{sum(sizes)} examples cannot be cut into {pieces} pieces")
        owners = np.array_split(np.arange(len(used)).repeat(sizes), pieces)
        held = [range(len(used)) if order == "shuffled" else np.unique(part) for part in owners]
        labels = [tuple(dict.fromkeys(used[index].name for index in each)) for each in held]
        lengths = list(map(len, owners))

    @functools.lru_cache(maxsize=1)  # Only the stage in hand is ever in memory.
    def stage_order(stage: int, epoch: int) -> np.ndarray:
        if pooled:
            return np.array_split(shuffled(0, epoch), pieces)[stage]
        if order == "blended":
            return _blend(lambda index: shuffled(index, epoch), sizes, stage, overlap)
        return shuffled(stage, epoch)

    @functools.cache
    def first_showings() -> list[np.ndarray]:
        """For each stage's first epoch. Only a domain that comes twice repeats an example."""
        if len({domain.name for domain in used}) == len(used):
            return [np.broadcast_to(True, length) for length in lengths]
        shown = np.concatenate([stage_order(stage, 0) for stage in range(len(lengths))])
        first = np.zeros(len(shown), bool)
        first[np.unique(shown, axis=0, return_index=True)[1]] = True
        return np.split(first, np.cumsum(lengths)[:-1])

    def stage_feed(stage: int) -> Feed:
        size = lengths[stage]
        in_order, short = functools.partial(stage_order, stage), last_batch == "short"
        feed = _feed(labels[stage], in_order, size, batch_size, epochs, short)

        def fresh(start: int, stop: int) -> np.ndarray:
            epoch, position, mask = _positions(start, stop, size, batch_size, short)
            return first_showings()[stage][position] & mask & (epoch == 0)[:, None]

        return replace(feed, fresh=fresh)

    stages = tuple(map(stage_feed, range(len(lengths))))
    classes = len(numbering.datasets[0].class_names)
    is_regression = numbering.datasets[0].targets is not None
    if len({data.class_names for data in numbering.datasets}) > 1 and not is_regression:
        raise InputError(
            "the data sets number their classes differently: read them together with `read`"
        )

    def tested(domain: Domain) -> str:
        lacks_split = domain.is_untested if test_split == "test" else not domain.dataset.split.any()
        return "train" if lacks_split else test_split

    @functools.lru_cache(maxsize=1)
    def test_entries(domain: Domain, epoch: int) -> np.ndarray:
        return numbering.entries(domain, tested(domain))

    def test(domain: Domain, size: int) -> Feed:
        entries = functools.partial(test_entries, domain)
        feed = _feed((domain.name,), entries, size, min(largest[_size_class(size)], _TEST_BATCH), 1)
        own = np.isin(np.arange(classes), domain.classes)
        return replace(feed, allowed=own | (not task_incremental), own=own)

    test_sizes = [len(domain.rows(tested(domain))) for domain in numbering.domains]
    # Domains of like size share a batch size, and so a compiled program.
    largest = {_size_class(size): size for size in sorted(test_sizes)}
    tests = tuple(map(test, numbering.domains, test_sizes))
    return assembled(numbering, stages, tests, classes=classes)


def _examples_of_stages(
    numbering: Numbering, domains: Sequence[Domain], seed: int, later_shots: int, blur: float
) -> tuple[Callable[[int], np.ndarray], list[int]]:
    """A function from a stage to its training entries, and how many each stage has."""
    count = len(domains)

    def own(index: int) -> np.ndarray:
        entries = numbering.entries(domains[index], "train")
        if later_shots and index:
            rng = np.random.default_rng([seed, index, _CHOOSING])
            kept = [rng.permutation(rows)[:later_shots] for rows in rows_by_class(entries[:, 2])]
            entries = entries[np.sort(np.concatenate(kept))]
        return entries

    if not blur:
        return own, [len(own(index)) for index in range(count)]
    dealt: list[list[np.ndarray]] = [[] for _ in domains]
    for index in range(count):
        entries = np.random.default_rng([seed, index, _DEALING]).permutation(own(index))
        leaving = int(round(blur * len(entries), 6))
        parts = [entries[leaving:], *np.array_split(entries[:leaving], count - 1)]
        for offset, part in enumerate(parts):
            dealt[(index + offset) % count].append(part)
    stages = list(map(np.concatenate, dealt))
    return stages.__getitem__, list(map(len, stages))


def _feed(
    domains: tuple[str, ...],
    epoch_order: Callable[[int], np.ndarray],
    size: int,
    batch_size: int,
    epochs: int,
    short: bool = False,
) -> Feed:
    def plan(start: int, stop: int) -> Batch:
        epoch, position, mask = _positions(start, stop, size, batch_size, short)
        entries = np.concatenate(
            [epoch_order(int(e))[position[epoch == e]] for e in np.unique(epoch)]
        )
        return Batch(x=entries[..., :2], y=entries[..., 2], mask=mask)

    steps = -(-size // batch_size)
    return Feed(
        domains=domains, steps=steps * epochs, epoch_steps=steps, step_size=batch_size, plan=plan
    )


def _positions(
    start: int, stop: int, size: int, batch_size: int, short: bool
) -> tuple[np.ndarray, ...]:
    """Each step's epoch, its examples' places in that epoch's order, and which are not padding."""
    per_epoch = -(-size // batch_size)
    epoch, step = np.divmod(np.arange(start, stop), per_epoch)
    ends = step[:, None] + np.arange(2)
    ends = np.minimum(ends * batch_size, size) if short else ends * size // per_epoch
    position = ends[:, :1] + np.arange(batch_size)
    return epoch, position % size, position < ends[:, 1:]


def _size_class(size: int) -> int:
    return min(size, _TEST_BATCH).bit_length() // 2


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
