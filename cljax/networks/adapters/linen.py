"""Makes a `Model` from a Flax Linen module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.checks import InputError
from cljax.networks.adapters.steering import Steering, finished
from cljax.networks.convolution import conv_general_dilated
from cljax.types import EVALUATE, Array, Key, Mode, Model, Tree, as_float


def from_linen(module: nn.Module, *, head: tuple[str, ...] | None = None) -> Model:
    """Adapts a module that maps inputs [N, ...] to outputs [N, D].

    The adapter switches batch norm, dropout and attention's dropout by the `Mode`, keeps padding
    out of batch statistics, and steers each `nn.Conv` away from XLA's slow CPU path. A layer that
    the module turns off even in training, such as `BatchNorm(use_running_average=True)`, stays off.

    If the module's `__call__` takes `train`, `training`, `is_training`, `deterministic`,
    `use_running_average` or `mode`, it gets them. It gets the rows that are not padding as
    `row_mask`, or as `mask` if that has no default or comes with `mode`.

    Args:
        head: The path of the last layer, such as ("Dense_1",). It gives the model `features`.

    Examples:
        >>> model = from_linen(nn.Sequential([nn.Dense(4), nn.Dense(2)]), head=("layers_1",))
        >>> params, _ = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 3)))
        >>> params["layers_1"]["kernel"].shape
        (4, 2)
    """

    def run(function: Callable[..., Any], x: Array, steering: Steering) -> Any:
        with nn.intercept_methods(functools.partial(_steer, steering)):
            return function(as_float(x), **steering.arguments(module))

    def init(key: Key, x: Array) -> tuple[Tree, Tree]:
        variables = dict(run(functools.partial(module.init, key), x, Steering(EVALUATE)))
        return variables.pop("params"), variables

    def apply(
        key: Key,
        params: Tree,
        model_state: Tree,
        x: Array,
        *,
        mode: Mode,
        mask: Array | None = None,
    ) -> tuple[Array, Tree]:
        variables, steering = {"params": params, **model_state}, Steering(mode, mask)
        rngs = {"dropout": key, "params": key}  # Other streams fall back on "params".
        forward = functools.partial(module.apply, variables, rngs=rngs, mutable=list(model_state))
        steering.find_frozen(module, functools.partial(run, forward, x))
        outputs, model_state = run(forward, x, steering)
        return finished(outputs), dict(model_state)

    def calls(*args: Any, **kwargs: Any) -> tuple[list[tuple[nn.Module, Array]], Tree]:
        """Each dense layer and the head, with its input."""
        found: list[tuple[nn.Module, Array]] = []

        def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "__call__":
                layer = context.module
                if not layer.path:  # The steering may have tried the module before.
                    found.clear()
                if layer.path == head or isinstance(layer, nn.Dense):
                    found.append((layer, args[0] if args else kwargs["inputs"]))
            return call(*args, **kwargs)

        with nn.intercept_methods(watch):
            _, model_state = apply(*args, **kwargs)
        return found, model_state

    def features(*args: Any, **kwargs: Any) -> tuple[Array, Tree]:
        found, model_state = calls(*args, **kwargs)
        if not (inputs := [x for layer, x in found if layer.path == head]):
            raise InputError(f"the module never calls a layer at {head}: correct `head`")
        return inputs[-1].astype(jnp.float32), model_state

    def dense_inputs(*args: Any, **kwargs: Any) -> tuple[list[Any], Tree]:
        found, model_state = calls(*args, **kwargs)
        return [(layer.path, x) for layer, x in found if isinstance(layer, nn.Dense)], model_state

    own = features if head else None
    return Model(init=init, apply=apply, features=own, head=head, dense_inputs=dense_inputs)


def last_dense(module: nn.Module, x: Array) -> tuple[str, ...] | None:
    """The path of the `nn.Dense` whose output is the module's, if there is one."""
    seen: list[tuple[tuple[str, ...] | None, Any]] = []

    def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        outputs, layer = call(*args, **kwargs), context.module
        if context.method_name == "__call__":
            seen.append((layer.path if isinstance(layer, nn.Dense) else None, outputs))
        return outputs

    with nn.intercept_methods(watch):
        jax.eval_shape(from_linen(module).init, jax.random.key(0), x)
    return next((path for path, outputs in seen if path and outputs is seen[-1][1]), None)


def _steer(
    steering: Steering, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    layer = context.module
    if isinstance(layer, nn.BatchNorm | nn.Dropout | nn.MultiHeadDotProductAttention):
        switch = "use_running_average" if isinstance(layer, nn.BatchNorm) else "deterministic"
        given = inspect.signature(context.orig_method.func).bind(layer, *args, **kwargs)
        return steering.call(layer, switch, layer.path, call, given)
    if isinstance(layer, nn.Conv) and layer.conv_general_dilated is None:
        object.__setattr__(layer, "conv_general_dilated", conv_general_dilated)
    return call(*args, **kwargs)
