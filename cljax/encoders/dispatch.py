"""Runs a network over a stream of examples, in batches that are split between all devices.

Each kind of layer is a program of its own. A transformer's layers are all of one kind, so it
compiles one layer and calls that for each.
"""

import collections
import functools
import itertools
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cljax.encoders.pooling import Staged
from cljax.types import Array, Tree

T = TypeVar("T")

_CPU_TOKENS = 1024
"""In one device's batch. A CPU's products are at full speed here, and larger batches only add
memory traffic."""
_ACCELERATOR_TOKENS = 16384
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec("examples")


class Dispatcher:
    """Runs `network(weights, batch, staged)`. It copies the weights to the devices on first use."""

    def __init__(self, network: Callable[[Tree, Any, Staged], Array], weights: Tree) -> None:
        self._network, self._weights = network, weights

    @functools.cached_property
    def _program(self) -> Callable[[Tree], Array]:
        weights = jax.device_put(self._weights, NamedSharding(_mesh(), _WHOLE))
        exact = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(weights))
        staged, split = functools.partial(_compiled, exact), NamedSharding(_mesh(), _SPLIT)
        return lambda batch: self._network(weights, jax.device_put(batch, split), staged)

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
def traced_once(function: Callable[..., Any], *settings: Any) -> Callable[[Tree, Tree], Any]:
    """A step of a network inside a larger program, which traces it once however often it comes."""
    return jax.jit(functools.partial(function, *settings))


@functools.cache
def _compiled(exact: bool, function: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
    """A step of a network as a program of its own, whose examples are split between devices."""
    step = functools.partial(function, *settings)
    return jax.jit(
        jax.shard_map(step, mesh=_mesh(), in_specs=(_WHOLE, _SPLIT), out_specs=_SPLIT),
        compiler_options=_float32_options() if exact else None,
    )


@functools.cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("examples",))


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
