"""Makes a `Model` from a Flax NNX module."""

import functools
import inspect
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from cljax.checks import InputError
from cljax.networks.adapters.steering import Steering, finished
from cljax.networks.convolution import conv_general_dilated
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

    def dense_inputs(*args: Any, **kwargs: Any) -> tuple[list[Any], Tree]:
        _, model_state, calls = run(*args, **kwargs)
        return [(path, x) for path, (x, _) in calls.items()], model_state

    own = features if head else None
    return Model(init=init, apply=apply, features=own, head=head, dense_inputs=dense_inputs)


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
    template = source if is_module else nnx.eval_shape(lambda: source(nnx.Rngs(0)))
    graph, *states = _parts(template)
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
        states = list(map(jax.tree.unflatten, structures, leaves))

        def forward(steering: Steering) -> tuple[Array, Tree, Calls]:
            module, calls = nnx.merge(graph, *states, copy=True), Calls()
            for path, layer in list(nnx.iter_graph(module)):
                _steer(layer, path, key, steering, calls)
            outputs = module(as_float(x), **steering.arguments(module))
            return outputs, nnx.to_pure_dict(_parts(module)[3]), calls

        steering = Steering(mode, mask)
        steering.find_frozen(template, lambda training: forward(training)[0])
        return forward(steering)

    return run


def _reseeded(key: Key, leaf: Any) -> Array:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.split(key, leaf.shape) if is_key else jnp.zeros(leaf.shape, leaf.dtype)


def _steer(layer: Any, path: Path, key: Key, steering: Steering, calls: Calls) -> None:
    """Changes one layer of a private copy. NNX has no interceptors, so it gets a subclass."""
    kind: Any = type(layer)

    def switched(self: Any, *args: Any, **kwargs: Any) -> Array:
        given = inspect.signature(kind.__call__).bind(self, *args, **kwargs)
        if (
            "rngs" in given.signature.parameters
            and kwargs.get("rngs") is None
            and self.rngs is None
        ):
            given.arguments["rngs"] = nnx.Rngs(
                jax.random.fold_in(key, zlib.crc32(repr(path).encode()))
            )
        switch = "use_running_average" if isinstance(self, nnx.BatchNorm) else "deterministic"
        return steering.call(self, switch, path, functools.partial(kind.__call__, self), given)

    def watch(self: Any, x: Array, *args: Any, **given: Any) -> Array:
        calls[path] = x, kind.__call__(self, x, *args, **given)
        return calls[path][1]

    if isinstance(layer, nnx.BatchNorm | nnx.Dropout | nnx.MultiHeadAttention | nnx.Linear):
        object.__setattr__(layer, "__class__", _steerable(kind))
        object.__setattr__(
            layer, "steered_call", watch if isinstance(layer, nnx.Linear) else switched
        )
    if isinstance(layer, nnx.MultiHeadAttention) and layer.decode is None:
        layer.decode = False
    if isinstance(layer, nnx.Conv) and layer.conv_general_dilated is jax.lax.conv_general_dilated:
        layer.conv_general_dilated = conv_general_dilated


@functools.cache
def _steerable(kind: type) -> type:
    def call(self: Any, *args: Any, **given: Any) -> Array:
        return self.steered_call(self, *args, **given)

    return type(kind.__name__, (kind,), {"__call__": call})
