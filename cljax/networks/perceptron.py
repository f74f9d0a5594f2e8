"""Networks of dense layers."""

from typing import Literal

import flax.linen as nn

from cljax.checks import Count, Natural, checked
from cljax.networks.adapters.linen import from_linen
from cljax.types import Array, Model


@checked
def mlp(
    outputs: int,
    *,
    width: Count = 100,
    depth: Natural = 2,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> Model:
    """A multilayer perceptron on flattened inputs, with Glorot-uniform weights.

    Each hidden layer computes relu(x W + b), and a linear head gives the outputs. The defaults are
    the network of Kim and Saad (2024) and of Buzzega et al. (2020).

    Args:
        outputs: The number of classes, or of a regression's targets.
        width: The units in each hidden layer.
        depth: The number of hidden layers. With 0, the model is linear.
        dtype: What the layers compute in. The weights are float32.

    Examples:
        >>> import jax, numpy as np
        >>> model, x = mlp(10), np.zeros((1, 28, 28, 1), "uint8")
        >>> jax.eval_shape(model.init, jax.random.key(0), x)[0]["head"]["kernel"].shape
        (100, 10)
    """
    return from_linen(_Mlp(outputs, width, depth, dtype), head=("head",))


@checked
def bottleneck(
    outputs: int, *, width: Count = 32, dtype: Literal["float32", "bfloat16"] = "float32"
) -> Model:
    """A linear projection, batch norm, and a head that starts at zero, for episodes of features.

    Batch norm takes away what an episode's inputs share, and keeps an inner loop's steps in
    scale. MAML learns far more with it than with `mlp`, whose arguments it has.

    Examples:
        >>> import jax, numpy as np
        >>> model, x = bottleneck(5), np.zeros((1, 384), "float32")
        >>> jax.eval_shape(model.init, jax.random.key(0), x)[0]["head"]["kernel"].shape
        (32, 5)
    """
    return from_linen(_Bottleneck(outputs, width, dtype), head=("head",))


class _Bottleneck(nn.Module):
    outputs: int
    width: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        glorot = nn.initializers.glorot_uniform()
        project = nn.Dense(self.width, use_bias=False, kernel_init=glorot, dtype=self.dtype)
        x = nn.BatchNorm()(project(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="head")(x)


class _Mlp(nn.Module):
    outputs: int
    width: int
    depth: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        glorot = nn.initializers.glorot_uniform()
        x = x.reshape(len(x), -1)
        for _ in range(self.depth):
            x = nn.relu(nn.Dense(self.width, kernel_init=glorot, dtype=self.dtype)(x))
        return nn.Dense(self.outputs, kernel_init=glorot, dtype=self.dtype, name="head")(x)
