"""Makes a `Model` from a Flax NNX module."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from cljax.checks import InputError
from cljax.networks.convolution import conv_general_dilated
from cljax.networks.steering import call_arguments, finished, rows_mask
from cljax.types import EVALUATE, Array, Key, Mode, Model, Tree, as_float

Source = nnx.Module | Callable[[nnx.Rngs], nnx.Module]
Path = tuple[Any, ...]
Calls = dict[Path, tuple[Array, Array]]


def adapt(source: Source, head: Path | None = None) -> Model:
    run = _runner(source)

    def init(key: Key, x: Array) -> tuple[Tree, Tree]:
        module = source if isinstance(source, nnx.Module) else source(nnx.Rngs(key))
        _, params, _, rest = _parts(module)
        return jax.tree.map(jnp.array, (nnx.to_pure_dict(params), nnx.to_pure_dict(rest)))

    def apply(*args: Any, **kwargs: Any) -> tuple[Array, Tree]:
        outputs, model_state, _ = run(*args, **kwargs)
        return finished(outputs), model_state

    def features(*args: Any, **kwargs: Any) -> tuple[Array, Tree]:
        _, model_state, calls = run(*args, **kwargs)
        if head is None or head not in calls:
            raise InputError(f"the module never calls an nnx.Linear at {head}: correct `head`")
        return calls[head][0].astype(jnp.float32), model_state

    return Model(init=init, apply=apply, features=features if head else None, head=head)


def last_linear(source: Source, x: Array) -> Path | None:
    """The path of the `nnx.Linear` whose output is the module's, if there is one."""
    found: list[Path] = []

    def trace(key: Key, x: Array) -> None:
        outputs, _, calls = _runner(source)(key, *adapt(source).init(key, x), x, mode=EVALUATE)
        found.extend(path for path, (_, given) in calls.items() if given is outputs)

    jax.eval_shape(trace, jax.random.key(0), x)
    return next(iter(found), None)


def _parts(module: Any) -> Any:
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _runner(source: Source) -> Callable[..., tuple[Array, Tree, Calls]]:
    """Like a model's `apply`, but also gives each linear layer's input and output."""
    is_module = isinstance(source, nnx.Module)
    graph, *states = _parts(source if is_module else nnx.eval_shape(lambda: source(nnx.Rngs(0))))
    structures, random = list(map(jax.tree.structure, states)), jax.tree.leaves(states[1])

    def run(
        key: Key,
        params: Tree,
        model_state: Tree,
        x: Array,
        *,
        mode: Mode,
        mask: Array | None = None,
    ) -> tuple[Array, Tree, Calls]:
        # The module's own generators would repeat their draws, so each call seeds them afresh.
        fresh = [_reseeded(jax.random.fold_in(key, i), leaf) for i, leaf in enumerate(random)]
        leaves = jax.tree.leaves(params), fresh, jax.tree.leaves(model_state)
        module = nnx.merge(graph, *map(jax.tree.unflatten, structures, leaves), copy=True)
        calls: Calls = {}
        for path, layer in list(nnx.iter_graph(module)):
            _steer(layer, path, key, mode, mask, calls)
        outputs = module(as_float(x), **call_arguments(module, mode, mask))
        return outputs, nnx.to_pure_dict(_parts(module)[3]), calls

    return run


def _reseeded(key: Key, leaf: Any) -> Array:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.split(key, leaf.shape) if is_key else jnp.zeros(leaf.shape, leaf.dtype)


def _steer(layer: Any, path: Path, key: Key, mode: Mode, mask: Array | None, calls: Calls) -> None:
    """Changes one layer of a private copy. NNX has no interceptors, so it gets a subclass."""
    kind: Any = type(layer)

    def normalise(self: Any, x: Array, *_: Any, **given: Any) -> Array:
        running = mode.statistics == "running"
        return kind.__call__(self, x, running, mask=rows_mask(x, mask, given.get("mask")))

    def drop(self: Any, x: Array, **given: Any) -> Array:
        rngs = given.get("rngs", self.rngs)
        if rngs is None:
            rngs = nnx.Rngs(jax.random.fold_in(key, zlib.crc32(repr(path).encode())))
        return kind.__call__(self, x, deterministic=not mode.stochastic, rngs=rngs)

    def watch(self: Any, x: Array, *args: Any, **given: Any) -> Array:
        calls[path] = x, kind.__call__(self, x, *args, **given)
        return calls[path][1]

    for base, call in ((nnx.BatchNorm, normalise), (nnx.Dropout, drop), (nnx.Linear, watch)):
        if isinstance(layer, base):
            object.__setattr__(layer, "__class__", _steerable(kind))
            object.__setattr__(layer, "steered_call", call)
    if isinstance(layer, nnx.Conv) and layer.conv_general_dilated is jax.lax.conv_general_dilated:
        layer.conv_general_dilated = conv_general_dilated


@functools.cache
def _steerable(kind: type) -> type:
    def call(self: Any, *args: Any, **given: Any) -> Array:
        return self.steered_call(self, *args, **given)

    return type(kind.__name__, (kind,), {"__call__": call})
