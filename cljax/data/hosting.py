"""Where a stream's inputs live: on the device if they fit, and otherwise on the host."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from cljax.data import limits
from cljax.data.streams import Feed, Numbering, Stream
from cljax.types import Batch, Tree, map_batches

_BLOCK_BYTES = 2**26


def assembled(
    numbering: Numbering,
    stages: Sequence[Feed],
    tests: Sequence[Feed],
    *,
    classes: int,
    episodic: bool = False,
) -> Stream:
    """A stream of feeds whose plans hold labels, or else `Numbering.targets` in their place."""
    if (targets := numbering.targets) is not None:

        def relabelled(feed: Feed) -> Feed:
            def plan(start: int, stop: int) -> Tree:
                planned = feed.plan(start, stop)
                return map_batches(lambda b: replace(b, y=targets[b.x[..., 0]]), planned)

            return replace(feed, plan=plan, allowed=None, own=None)

        stages, tests = [relabelled(f) for f in stages], [relabelled(f) for f in tests]
        classes = targets.shape[1]
    stream = Stream(
        numbering=numbering,
        stages=tuple(stages),
        tests=tuple(tests),
        classes=classes,
        episodic=episodic,
    )
    size = sum(data.x.nbytes for data in numbering.datasets)
    return on_host(stream) if size > limits.MOST_IN_MEMORY and size > _room() else stream


def on_host(stream: Stream) -> Stream:
    """The same stream, with its inputs read on the host, a block of steps ahead of the device.

    A stream does this by itself if its inputs pass both 2 GiB and half of an accelerator's memory.
    """
    if stream.hosted:
        return stream
    reader = _Reader(stream.numbering)
    stages, tests = (tuple(map(reader.feed, feeds)) for feeds in (stream.stages, stream.tests))
    return replace(stream, stages=stages, tests=tests, hosted=True)


def _room() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) // 2


class _Reader:
    """Holds the block in use and the next one, which a thread reads meanwhile."""

    def __init__(self, numbering: Numbering) -> None:
        self._arrays, self._views = [data.x for data in numbering.datasets], numbering.views()
        self._thread = ThreadPoolExecutor(1)
        self._blocks: dict[tuple[Feed, int], Future[Tree]] = {}

    def feed(self, source: Feed) -> Feed:
        def rows_in_a_step() -> int:
            masks = [leaf for leaf in jax.tree.leaves(source.plan(0, 1)) if leaf.dtype == bool]
            return sum(mask.size for mask in masks)

        step_bytes = rows_in_a_step() * self._arrays[0][0].nbytes
        chunk = min(max(_BLOCK_BYTES // step_bytes, 1), source.chunk)

        def plan(start: int, stop: int) -> Tree:
            firsts = range(start // chunk * chunk, stop, chunk)
            blocks = [self._block(source, first, chunk) for first in firsts]
            wanted = [slice(max(start - first, 0), stop - first) for first in firsts]
            return jax.tree.map(
                lambda *parts: np.concatenate([p[s] for p, s in zip(parts, wanted, strict=True)]),
                *blocks,
            )

        return replace(source, plan=plan, chunk=chunk)

    def _block(self, source: Feed, first: int, chunk: int) -> Tree:
        def read(start: int) -> Tree:
            return map_batches(self._read, source.plan(start, min(start + chunk, source.steps)))

        self._blocks = {
            (source, start): self._blocks.get((source, start)) or self._thread.submit(read, start)
            for start in (first, first + chunk)
            if start < source.steps
        }
        return self._blocks[source, first].result()

    def _read(self, batch: Batch) -> Batch:
        rows, view = batch.x[..., 0], batch.x[..., 1]
        x = np.empty((*rows.shape, *self._arrays[0].shape[1:]), self._arrays[0].dtype)
        for array in self._arrays:
            own = (rows >= 0) & (rows < len(array))
            x[own], rows = array[rows[own]], rows - len(array)
        if self._views is not None:
            flat = x.reshape(*rows.shape, -1)
            for index in np.unique(view):
                pixels, own = self._views[index], view == index
                flat[own] = np.where(pixels < 0, 0, flat[own][:, pixels])
        return replace(batch, x=x)
