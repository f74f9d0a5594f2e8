"""From a function to a compiled program: traced by the caller, and compiled by other threads."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.export

from cljax.data.limits import cache_folder
from cljax.engine.program_cache import ProgramCache
from cljax.types import Tree

_HASTY = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
_threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "cljax-compiler")
_cache: ProgramCache | None = None


def keep_traces_in(cache: ProgramCache | None) -> None:
    """From now on, programs that can be named are read from `cache`, or stored in it."""
    global _cache
    _cache = cache


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has set up JAX's cache.

    Several hosts use none by default. Only the first would write it, and if they do not share a
    home, it would then skip autotuning that the others wait for.
    """
    unset = jax.config.jax_compilation_cache_dir is None  # type: ignore[attr-defined]
    if unset and jax.process_count() == 1:
        home = cache_folder() / "jax"
        with contextlib.suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(home))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.01)


@dataclass(kw_only=True)
class Program:
    """A function of flat arrays, which may still be compiling.

    Attributes:
        results: The shapes, dtypes and shardings of what it returns, as a tree.
        constants: Arrays that it takes before its arguments.
        checked: Whether it is known to fit in memory.
    """

    compiled: Future[Any]
    results: Tree
    constants: list[Any]
    checked: bool = False

    def __call__(self, leaves: list[Any]) -> Tree:
        results = self.compiled.result()(*self.constants, *leaves)
        return jax.tree.unflatten(self._structure, results)

    @functools.cached_property
    def _structure(self) -> Any:
        return jax.tree.structure(self.results)


def build(
    function: Callable[..., Tree],
    arguments: tuple[Tree, ...],
    *,
    sharding: Any,
    identity: tuple[Any, ...],
    donate: bool,
    runs_once: bool,
    check: Callable[[Tree], None] | None,
) -> Program:
    """Traces `function(*arguments)`, and starts to compile it.

    Args:
        sharding: That of every result.
        identity: All that `function` closes over, for the cache.
        donate: Let the results reuse the memory of the second argument.
        runs_once: Spend little on optimising it, and pass the arrays that it closes over, such as
            a module's loaded weights, as arguments, so that they are not compiled into it.
        check: Sees the results' shapes first, and may refuse them.
    """
    arguments = jax.tree.map(_abstract, arguments)
    leaves, given = jax.tree.flatten(arguments)
    first = len(jax.tree.leaves(arguments[0]))
    donated = range(first, first + len(jax.tree.leaves(arguments[1]))) if donate else ()
    key = _cache.key(arguments, *identity) if _cache else None
    stored = _cache.load(key) if _cache and key else None
    constants: list[Any] = []
    if stored:
        structure, outputs = stored[1], stored[0].out_avals
    else:
        structures = []

        def flat(*leaves: Any) -> list[Any]:
            results, structure = jax.tree.flatten(function(*jax.tree.unflatten(given, leaves)))
            structures.append(structure)
            return results

        jitted = jax.jit(flat, out_shardings=sharding, donate_argnums=tuple(donated))
        traced = jitted.trace(*leaves)
        structure, outputs = structures[0], traced.out_info
    shapes = [jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=sharding) for s in outputs]
    results = jax.tree.unflatten(structure, shapes)
    if check:
        check(results)
    if _cache and key and not stored and (exported := _exported(jitted, leaves)):
        stored = _cache.store(key, exported, structure)
    if stored:  # A first run takes this path too, so that a later one finds it in JAX's cache.
        call = stored[0].call
        options: Any = {"out_shardings": sharding, "donate_argnums": tuple(donated)}
        traced = jax.jit(lambda *leaves: call(*leaves), **options).trace(*leaves)
    elif runs_once and (closed := traced.jaxpr).consts:
        constants = [list(closed.consts)]
        # A compiled program drops the arguments that it does not use, such as frozen weights.
        evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        traced = jax.jit(evaluate, out_shardings=sharding).trace(*constants, *leaves)
    hasty = runs_once and jax.default_backend() == "cpu"
    compiled = _threads.submit(traced.lower().compile, _HASTY if hasty else None)
    return Program(compiled=compiled, results=results, constants=constants)


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """With no weak type, which a state loses in a checkpoint."""
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=getattr(leaf, "sharding", None))


def _exported(jitted: Any, leaves: list[Any]) -> jax.export.Exported | None:
    try:
        return jax.export.export(jitted)(*leaves)
    except (ValueError, NotImplementedError):  # It calls a kernel that has no stable form.
        return None
