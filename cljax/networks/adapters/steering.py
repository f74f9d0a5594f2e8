"""What the Linen and NNX adapters share: running a module's layers as a `Mode` asks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from cljax.checks import InputError
from cljax.types import TRAIN, Array, Mode

_ON_IN_TRAINING = ("train", "training", "is_training")
_OFF_IN_TRAINING = ("deterministic", "use_running_average")


@dataclass
class Steering:
    """One pass through a module. A layer that the module keeps off in training stays off.

    Attributes:
        frozen: The paths of the batch norms that keep their running statistics in training. If it
            is None, they are those that ask to in this pass.
        asked: The paths of the layers that the module has switched off in this pass.
    """

    mode: Mode
    mask: Array | None = None
    frozen: set[Any] | None = None
    asked: set[Any] = field(default_factory=set)

    def arguments(self, module: Any) -> dict[str, Any]:
        """The switches and the mask that a module's `__call__` asks for by name."""
        accepted = inspect.signature(type(module).__call__).parameters
        offered: dict[str, Any] = {"mode": self.mode, "row_mask": self.mask}
        offered |= dict.fromkeys(_ON_IN_TRAINING, self.mode.stochastic)
        offered |= dict.fromkeys(_OFF_IN_TRAINING, not self.mode.stochastic)
        # An optional `mask` usually means an attention mask.
        mask = accepted.get("mask")
        if mask and ("mode" in accepted or mask.default is mask.empty):
            offered["mask"] = self.mask
        return {name: value for name, value in offered.items() if name in accepted}

    def find_frozen(self, module: Any, run: Callable[["Steering"], Any]) -> None:
        """Traces a training pass, if only that can tell which batch norms are frozen.

        An episode's test uses batch statistics with `train` false, so any layer that follows
        `train` then asks for its running ones.
        """
        switched = self.arguments(module).keys() & {*_ON_IN_TRAINING, *_OFF_IN_TRAINING}
        if switched and not self.mode.stochastic and self.mode.statistics == "batch":
            training = Steering(TRAIN, self.mask)
            jax.eval_shape(lambda: run(training))
            self.frozen = training.asked

    def call(
        self, layer: Any, switch: str, path: Any, call: Callable[..., Any], given: Any
    ) -> Array:
        """Calls a batch norm, or a layer with dropout.

        Args:
            switch: The attribute, and perhaps argument, that turns the layer's training off.
            given: The module's call of it, as `inspect.BoundArguments` that start with the layer.
        """
        built, arguments, accepted = (
            getattr(layer, switch),
            given.arguments,
            given.signature.parameters,
        )
        own = built if arguments.get(switch) is None else arguments[switch]
        if own:
            self.asked.add(path)
        if switch == "deterministic":
            off = bool(own) or not self.mode.stochastic
        else:
            is_frozen = bool(own) and (self.frozen is None or path in self.frozen)
            off = is_frozen or self.mode.statistics == "running"
            if "mask" in accepted and arguments.get("mask") is None:
                arguments["mask"] = self._rows(arguments[list(accepted)[1]])
        if switch in accepted:
            arguments[switch] = off
        # The layer is a private copy, and Linen refuses a switch set both on it and in the call.
        object.__setattr__(layer, switch, None if switch in accepted else off)
        try:
            return call(*given.args[1:], **given.kwargs)
        finally:
            object.__setattr__(layer, switch, built)

    def _rows(self, x: Array) -> Array | None:
        """The mask that keeps padding out of the statistics of `x`."""
        if self.mask is None or len(x) != len(self.mask):
            return None
        return jax.lax.broadcast_in_dim(self.mask | ~self.mask.any(), x.shape, (0,))


def finished(outputs: Any) -> Array:
    if getattr(outputs, "ndim", None) != 2:
        found = getattr(outputs, "shape", type(outputs).__name__)
        raise InputError(f"a module must give one array of outputs [N, D], not {found}")
    return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
