"""Makes a `Model` from a Flax Linen module."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.checks import InputError
from cljax.networks.convolution import conv_general_dilated
from cljax.networks.steering import call_arguments, finished, rows_mask
from cljax.types import EVALUATE, Array, Key, Mode, Model, Tree, as_float


def from_linen(module: nn.Module, *, head: tuple[str, ...] | None = None) -> Model:
    """Adapts a module that maps inputs [N, ...] to outputs [N, D].

    The adapter switches each `nn.BatchNorm` and `nn.Dropout` by the `Mode`, keeps padding out of
    batch statistics, and steers each `nn.Conv` away from XLA's slow CPU path. If the module's
    `__call__` takes `train`, `training`, `deterministic`, `mode` or `mask`, it gets those too.

    Args:
        head: The path of the last layer, such as ("Dense_1",). It gives the model `features`.
    """
    arguments = functools.partial(call_arguments, module)

    def init(key: Key, x: Array) -> tuple[Tree, Tree]:
        with nn.intercept_methods(functools.partial(_steer, EVALUATE, None)):
            variables = dict(module.init(key, as_float(x), **arguments(EVALUATE, None)))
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
        with nn.intercept_methods(functools.partial(_steer, mode, mask)):
            outputs, model_state = module.apply(
                {"params": params, **model_state},
                as_float(x),
                rngs={"dropout": key, "params": key},  # Other streams fall back on "params".
                mutable=list(model_state),
                **arguments(mode, mask),
            )
        return finished(outputs), dict(model_state)

    def features(*args: Any, **kwargs: Any) -> tuple[Array, Tree]:
        found = []

        def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "__call__" and context.module.path == head:
                found.append(args[0])
            return call(*args, **kwargs)

        with nn.intercept_methods(watch):
            _, model_state = apply(*args, **kwargs)
        if not found:
            raise InputError(f"the module never calls a layer at {head}: correct `head`")
        return found[-1].astype(jnp.float32), model_state

    return Model(init=init, apply=apply, features=features if head else None, head=head)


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
    mode: Mode, mask: Array | None, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    layer = context.module
    # A bound layer is a private copy, and Flax refuses a switch set both on it and in the call.
    if isinstance(layer, nn.BatchNorm):
        object.__setattr__(layer, "use_running_average", mode.statistics == "running")
        return call(args[0], mask=rows_mask(args[0], mask, kwargs.get("mask")))
    if isinstance(layer, nn.Dropout):
        object.__setattr__(layer, "deterministic", not mode.stochastic)
        return call(args[0], rng=kwargs.get("rng"))
    if isinstance(layer, nn.Conv) and layer.conv_general_dilated is None:
        object.__setattr__(layer, "conv_general_dilated", conv_general_dilated)
    return call(*args, **kwargs)
