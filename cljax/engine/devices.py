"""Where runs are placed on devices and hosts, and the compiled programs that advance them.

A *group* is the runs that advance together. Every per-run array has a leading axis over them.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cljax import trees
from cljax.types import Tree

_AXIS = "devices"


class Layout:
    """Spreads either the runs of a group, or one run's meta-batch, over `devices`.

    Attributes:
        width: The runs in a group. A smaller group is padded with copies of its last run.
        compile_seconds: The time spent tracing and compiling so far.
        compilations: How many programs that was.
    """

    def __init__(
        self,
        devices: Sequence[Any] | None = None,
        *,
        spread: Literal["runs", "episodes"] = "runs",
        runs_per_device: int = 1,
    ) -> None:
        self._mesh = Mesh(np.array(devices or jax.local_devices()[:1]), (_AXIS,))
        self._split_runs = spread == "runs" and self._mesh.size > 1
        self.episode_devices = self._mesh.size if spread == "episodes" else 1
        self._runs_per_device = runs_per_device
        self.width = runs_per_device * (self._mesh.size if self._split_runs else 1)
        self._everywhere = NamedSharding(self._mesh, PartitionSpec())
        self._by_run = NamedSharding(self._mesh, PartitionSpec(_AXIS if self._split_runs else None))
        self._programs: dict[Any, Any] = {}
        self.compile_seconds = 0.0

    @property
    def compilations(self) -> int:
        return len(self._programs)

    def share(self, tree: Tree) -> Tree:
        """Puts host arrays that all runs use on every device."""
        return _place(tree, self._everywhere)

    def stack(self, per_run: Sequence[Tree]) -> Tree:
        """Puts one host tree for each run on the devices."""
        return _place(self._stacked(per_run), self._by_run)

    def stack_plans(self, per_run: Sequence[Tree]) -> Tree:
        """Like `stack`, for plans [steps, meta-batch, ...], whose meta-batch may be spread.

        Masked episodes fill it up to a multiple of the device count.
        """
        if self.episode_devices == 1:
            return self.stack(per_run)

        def padded(leaf: np.ndarray) -> np.ndarray:
            widths = [(0, 0)] * leaf.ndim
            widths[2] = (0, -leaf.shape[2] % self.episode_devices)
            return np.pad(leaf, widths)

        by_episode = NamedSharding(self._mesh, PartitionSpec(None, None, _AXIS))
        return _place(jax.tree.map(padded, self._stacked(per_run)), by_episode)

    def unstack(self, tree: Tree, count: int) -> list[Tree]:
        """Host copies of the first `count` runs' trees. Every host must call it."""
        if not all(leaf.is_fully_addressable for leaf in jax.tree.leaves(tree)):
            tree = jax.jit(_identity, out_shardings=self._everywhere)(tree)
        host = jax.tree.map(np.array, tree)
        return [jax.tree.map(lambda leaf, run=run: leaf[run, ...], host) for run in range(count)]

    def call(
        self, function: Callable[..., Tree], shared: Tree, *per_run: Tree, donate: bool = False
    ) -> Tree:
        """`function(shared, *per_run)` for each run, compiled once for each set of shapes.

        Args:
            donate: Let the result reuse the memory of the first of `per_run`.
        """
        leaves, structure = jax.tree.flatten((shared, per_run))
        signature = function, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if signature not in self._programs:
            start = time.perf_counter()
            jitted = self.jitted(function, len(per_run), donate=donate)
            self._programs[signature] = jitted.lower(shared, *per_run).compile()
            self.compile_seconds += time.perf_counter() - start
        return self._programs[signature](shared, *per_run)

    def jitted(self, function: Callable[..., Tree], arguments: int, *, donate: bool = False) -> Any:
        def on_device(shared: Tree, *per_run: Tree) -> Tree:
            if self._runs_per_device > 1:
                return jax.vmap(lambda *run: function(shared, *run))(*per_run)
            # No vmap for a single run: it would make both branches of every cond execute.
            return jax.tree.map(lambda leaf: leaf[None], function(shared, *trees.take(per_run, 0)))

        program = on_device
        if self._split_runs:
            specs = (PartitionSpec(), *[self._by_run.spec] * arguments)
            program = jax.shard_map(
                on_device,
                mesh=self._mesh,
                in_specs=specs,
                out_specs=self._by_run.spec,
                check_vma=False,
            )
        return jax.jit(program, out_shardings=self._by_run, donate_argnums=(1,) if donate else ())

    def _stacked(self, per_run: Sequence[Tree]) -> Tree:
        padded = [*per_run, *[per_run[-1]] * (self.width - len(per_run))]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)


def _identity(tree: Tree) -> Tree:
    return tree


def _place(tree: Tree, sharding: NamedSharding) -> Tree:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, lambda at: leaf[at]), tree
    )
