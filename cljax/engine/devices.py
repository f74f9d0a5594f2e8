"""Where runs are placed on devices and hosts, and the compiled programs that advance them.

A *group* is the runs that advance together. Every per-run array has a leading axis over them.
"""

import functools
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cljax import frozen, trees
from cljax.checks import InputError
from cljax.data.limits import require_room
from cljax.engine import compiler
from cljax.types import Tree

_AXIS = "devices"
_MOST_PROGRAMS = 256
_MOST_RUNS_PER_DEVICE = 32


class Layout:
    """Spreads either the runs of a group, or one run's meta-batch, over `devices`.

    With "episodes" the compiler divides a `vmap` over the meta-batch. With "turns" the devices
    divide a loop over it, as `trees.sum_over_devices` describes.

    Attributes:
        width: The runs in a group. A smaller group is padded with copies of its last run.
        runs_per_device: Those of them that share one device, under `vmap`.
        compile_seconds: The time spent tracing, and waiting for the compiler, so far.
        compilations: How many programs have been traced or loaded.
    """

    def __init__(
        self,
        devices: Sequence[Any] | None = None,
        *,
        spread: Literal["runs", "episodes", "turns"] = "runs",
        runs_per_device: int = 1,
    ) -> None:
        axis = trees.TURNS if spread == "turns" else _AXIS
        self._mesh = Mesh(np.array(devices or jax.local_devices()[:1]), (axis,))
        self._spread = spread if self._mesh.size > 1 else None
        self._split_runs = self._spread == "runs"
        self.episode_devices = self._mesh.size if spread == "episodes" else 1
        self.runs_per_device = runs_per_device
        self.width = runs_per_device * (self._mesh.size if self._split_runs else 1)
        self._everywhere = NamedSharding(self._mesh, PartitionSpec())
        self._by_run = NamedSharding(self._mesh, PartitionSpec(_AXIS if self._split_runs else None))
        self._programs: dict[Any, Any] = {}
        self._weights: dict[str, Tree] = {}
        self.compile_seconds, self.compilations = 0.0, 0

    def share(self, tree: Tree) -> Tree:
        """Puts host arrays that all runs use on every device."""
        return _place(tree, self._everywhere)

    def share_frozen(self, state: Tree) -> dict[str, Tree]:
        """The frozen weights that a state refers to, by their hashes. Groups reuse one copy."""
        self._weights = {
            o.sha256: self._weights[o.sha256] if o.sha256 in self._weights else self.share(o.arrays)
            for o in frozen.origins(state)
        }
        return self._weights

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
        host = jax.tree.map(np.array, jax.copy_to_host_async(tree))
        return [jax.tree.map(lambda leaf, run=run: leaf[run, ...], host) for run in range(count)]

    def call(
        self, function: Callable[..., Tree], shared: Tree, *per_run: Tree, **options: Any
    ) -> Tree:
        """`function(shared, *per_run)` for each run, compiled once for each set of shapes.

        It does not wait for the result. Under `jax.disable_jit` or `jax.debug_nans` the function
        is called as it is, one run at a time. The options are those of `prepare`.
        """
        if is_debugging():
            each = [function(shared, *trees.take(per_run, run)) for run in range(self.width)]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
        program = self.prepare(function, shared, *per_run, **options)
        if not program.checked:
            start = time.perf_counter()
            if usage := program.compiled.result().memory_analysis():
                require_room(peak_bytes(usage), f"the run's {function.__name__} program")
            program.checked = True
            self.compile_seconds += time.perf_counter() - start
        return program(jax.tree.leaves((shared, per_run)))

    def prepare(
        self,
        function: Callable[..., Tree],
        shared: Tree,
        *per_run: Tree,
        donate: bool = False,
        runs_once: bool = False,
        check: Callable[[Tree], None] | None = None,
    ) -> compiler.Program:
        """Starts to compile what `call` would run. Shapes may stand in for the arrays.

        `compiler.build` describes the options.
        """
        leaves, structure = jax.tree.flatten((shared, per_run))
        signature = function, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if (program := self._programs.pop(signature, None)) is None:
            start = time.perf_counter()
            program = compiler.build(
                self._for_each_run(function, len(per_run)),
                (shared, *per_run),
                sharding=self._by_run,
                identity=(function, donate, self._spread, self.width, self._mesh.size),
                donate=donate,
                runs_once=runs_once,
                check=check,
            )
            self.compile_seconds += time.perf_counter() - start
            self.compilations += 1
        self._programs[signature] = program  # The least recently used comes first.
        if len(self._programs) > _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program

    def jitted(self, function: Callable[..., Tree], arguments: int, *, donate: bool = False) -> Any:
        program = self._for_each_run(function, arguments)
        return jax.jit(program, out_shardings=self._by_run, donate_argnums=(1,) if donate else ())

    def _for_each_run(self, function: Callable[..., Tree], arguments: int) -> Callable[..., Tree]:
        def on_device(shared: Tree, *per_run: Tree) -> Tree:
            if self.runs_per_device > 1:
                return jax.vmap(lambda *run: function(shared, *run))(*per_run)
            # No vmap for a single run: it would make both branches of every cond execute.
            return jax.tree.map(lambda leaf: leaf[None], function(shared, *trees.take(per_run, 0)))

        if self._spread in (None, "episodes"):
            return on_device
        specs = (PartitionSpec(), *[self._by_run.spec] * arguments)
        return jax.shard_map(
            on_device, mesh=self._mesh, in_specs=specs, out_specs=self._by_run.spec, check_vma=False
        )

    def _stacked(self, per_run: Sequence[Tree]) -> Tree:
        padded = [*per_run, *[per_run[-1]] * (self.width - len(per_run))]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)


_layout = functools.cache(Layout)  # Runs in one process then share compiled programs.


def forget_programs() -> None:
    """Frees what has been compiled. A process can map only so many programs into its memory."""
    _layout.cache_clear()
    jax.clear_caches()
    gc.collect()


def layout_of(
    episodic: bool, runs: int, devices: int = 0, runs_per_device: int = 0, *, bundled: bool = False
) -> Layout:
    """Spreads the runs over the devices, or the meta-batch if there are too few runs.

    Args:
        bundled: Whether the method is cljax's, and so keeps the rules of `trees.sum_over_devices`.
    """
    present = jax.devices()
    if devices > len(present):
        raise InputError(f"--devices {devices} is more than the {len(present)} that JAX finds")
    if devices and jax.process_count() > 1:
        raise InputError("a run on several hosts uses all their devices: drop --devices")
    used = present[: devices or len(present)]
    if episodic and runs < len(used):
        return _layout(
            tuple(used), spread="turns" if bundled and trees.prefers_loops() else "episodes"
        )
    if jax.process_count() == 1:
        used = used[:runs]
    if not runs_per_device:
        # An episodic run fills an accelerator by itself; on a CPU, a vmap would undo every cond.
        runs_per_device = 1 if episodic or trees.prefers_loops() else _MOST_RUNS_PER_DEVICE
    return _layout(tuple(used), runs_per_device=min(runs_per_device, -(-runs // len(used))))


def is_debugging() -> bool:
    """Whether programs must run uncompiled, so that a debugger or a traceback sees their lines."""
    return jax.config.jax_disable_jit or jax.config.jax_debug_nans  # type: ignore[attr-defined]


def peak_bytes(usage: Any) -> int:
    """The memory that a program needs on each device, from its `memory_analysis`."""
    held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return held + usage.temp_size_in_bytes


def _identity(tree: Tree) -> Tree:
    return tree


def _place(tree: Tree, sharding: NamedSharding) -> Tree:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, lambda at: leaf[at]), tree
    )
