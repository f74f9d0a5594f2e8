"""Runs a network over a stream of examples, in batches that are split between all devices."""

import collections
import functools
import itertools
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cljax.types import Array, Tree

T = TypeVar("T")

_CPU_TOKENS = 1024
"""In one device's batch. A CPU's products are at full speed here, and larger batches only add
memory traffic."""
_ACCELERATOR_TOKENS = 16384


class Dispatcher:
    """Compiles `function(weights, batch)`, and copies the weights to the devices, on first use."""

    def __init__(self, function: Callable[[Tree, Any], Array], weights: Tree) -> None:
        self._function, self._weights = function, weights

    @functools.cached_property
    def _program(self) -> Callable[[Tree], Array]:
        mesh = Mesh(np.array(jax.local_devices()), ("examples",))
        whole, split = PartitionSpec(), PartitionSpec("examples")
        weights = jax.device_put(self._weights, NamedSharding(mesh, whole))
        exact = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(weights))
        program = jax.jit(
            jax.shard_map(self._function, mesh=mesh, in_specs=(whole, split), out_specs=split),
            compiler_options=_float32_options() if exact else None,
        )
        return lambda batch: program(weights, jax.device_put(batch, NamedSharding(mesh, split)))

    def batch_size(self, count: int, tokens: float) -> int:
        """The size of the batches for `count` examples that each cost about so many tokens.

        A few examples get 1, 4, 16, ... places on each device. That keeps a single prediction
        quick, and the number of compiled shapes small.
        """
        budget = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        devices, most, size = jax.local_device_count(), max(round(budget / tokens), 1), 1
        while size * devices < count and size < most:
            size *= 4
        return min(size, most) * devices

    def __call__(
        self, examples: Iterable[tuple[T, Tree]], batch_size: int
    ) -> Iterator[tuple[T, np.ndarray]]:
        """Turns pairs (tag, example) into pairs (tag, output).

        The next batch is gathered and queued while the devices work on this one.
        """
        examples = iter(examples)
        running: collections.deque[tuple[Sequence[T], Array]] = collections.deque()
        while pairs := list(itertools.islice(examples, batch_size)):
            tags, batch = zip(*pairs, strict=True)
            padded = batch + batch[-1:] * (batch_size - len(batch))
            running.append((tags, self._program(jax.tree.map(lambda *x: np.stack(x), *padded))))
            if len(running) > 1:
                yield from _fetched(*running.popleft())
        if running:
            yield from _fetched(*running.popleft())


@functools.cache
def _float32_options() -> dict[str, str] | None:
    """On x86, leaves products to Eigen, whose float32 kernels are faster than YNNPACK's."""
    if jax.default_backend() != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # Not every version of XLA has the option.
        return None
    return options


def _fetched(tags: Sequence[T], outputs: Array) -> Iterator[tuple[T, np.ndarray]]:
    return zip(tags, np.asarray(outputs)[: len(tags)], strict=True)
