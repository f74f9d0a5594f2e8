"""Makes a `Model` from whatever a user has."""

from types import ModuleType
from typing import Any

import flax.linen as nn

from cljax.checks import InputError
from cljax.networks.adapters.linen import from_linen, last_dense
from cljax.types import Array, Model


def as_model(network: Any, example: Array) -> Model:
    """Adapts a Linen module, or anything that `from_nnx` takes, and finds its last layer.

    Args:
        example: Some inputs [N, ...]. Only their shape and dtype are used.

    Examples:
        >>> import numpy as np
        >>> as_model(nn.Sequential([nn.Dense(4), nn.Dense(2)]), np.zeros((1, 3))).head
        ('layers_1',)
    """
    if isinstance(network, Model):
        return network
    if isinstance(network, nn.Module):
        return from_linen(network, head=last_dense(network, example))
    if not callable(network):
        raise InputError(f"a network is a Flax module or a cljax.Model, not {network!r:.60}")
    return from_nnx(network, head=_nnx().last_linear(network, example))


def from_nnx(source: Any, *, head: tuple[Any, ...] | None = None) -> Model:
    """Adapts a module, or a function from `nnx.Rngs` to one, as `from_linen` does.

    A function gives each seed its own initial weights. A module always starts from those that it
    has, such as pretrained ones, and is never changed. Batch norm and dropout that
    `module.eval()` has turned off stay off, so call `module.train()` first to train them.

    Args:
        head: The path of the last layer, such as ("layers", 2). It gives the model `features`.

    Examples:
        >>> def make(rngs):
        ...     from flax import nnx
        ...     return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
        >>> from_nnx(make, head=("layers", 1)).head
        ('layers', 1)
    """
    return _nnx().adapt(source, head)


def _nnx() -> ModuleType:
    """Imported late: NNX uses JAX's internals, so a new JAX can break it while Linen works."""
    from cljax.networks.adapters import nnx

    return nnx
