"""Makes a `Model` from whatever a user has."""

from typing import Any

import flax.linen as nn

from cljax.checks import InputError
from cljax.networks.linen import from_linen, last_dense
from cljax.networks.nnx import from_nnx, last_linear
from cljax.types import Array, Model


def as_model(network: Any, example: Array) -> Model:
    """Adapts a Linen module, or anything that `from_nnx` takes, and finds its last layer.

    Args:
        example: Some inputs [N, ...]. Only their shape and dtype are used.
    """
    if isinstance(network, Model):
        return network
    if isinstance(network, nn.Module):
        return from_linen(network, head=last_dense(network, example))
    if not callable(network):
        raise InputError(f"a network is a Flax module or a cljax.Model, not {network!r:.60}")
    return from_nnx(network, head=last_linear(network, example))
