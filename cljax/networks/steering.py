"""What the Linen and NNX adapters share."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

from cljax.checks import InputError
from cljax.types import Array, Mode


def call_arguments(module: Any, mode: Mode, mask: Array | None) -> dict[str, Any]:
    """The switches that a module's `__call__` asks for by name."""
    offered: dict[str, Any] = dict.fromkeys(("train", "training", "is_training"), mode.stochastic)
    offered |= {"deterministic": not mode.stochastic, "mode": mode, "mask": mask}
    accepted = inspect.signature(type(module).__call__).parameters
    return {name: value for name, value in offered.items() if name in accepted}


def rows_mask(x: Array, mask: Array | None, own: Array | None) -> Array | None:
    """The mask for a batch norm of `x`: the module's `own`, or else one that leaves out padding."""
    if own is not None or mask is None or len(x) != len(mask):
        return own
    return jax.lax.broadcast_in_dim(mask | ~mask.any(), x.shape, (0,))


def finished(outputs: Any) -> Array:
    if getattr(outputs, "ndim", None) != 2:
        found = getattr(outputs, "shape", type(outputs).__name__)
        raise InputError(f"a module must give one array of outputs [N, D], not {found}")
    return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
