"""The networks of the stream benchmarks."""

import functools
from typing import Literal

import flax.linen as nn

from cljax.checks import Count, checked
from cljax.networks.linen import from_linen
from cljax.types import Array, Model


@checked
def mlp(
    outputs: int,
    *,
    width: Count = 100,
    depth: Count = 2,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> Model:
    """`depth` hidden layers of ReLUs, with Glorot-uniform weights, that compute in `dtype`."""
    return from_linen(_Mlp(outputs, width, depth, dtype), head=("head",))


@checked
def resnet18(
    outputs: int, *, width: Count = 64, dtype: Literal["float32", "bfloat16"] = "float32"
) -> Model:
    """ResNet-18 with batch norm (He et al., 2016), with the 3x3 stem used for small images."""
    return from_linen(_ResNet18(outputs, width, dtype), head=("head",))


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


class _ResNet18(nn.Module):
    outputs: int
    width: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)

        def layer(x: Array, width: int, size: int, stride: int = 1) -> Array:
            x = conv(width, (size, size), stride, padding=size // 2)(x)
            return nn.BatchNorm(momentum=0.9, dtype=self.dtype)(x)

        x = nn.relu(layer(x, self.width, 3))
        for block in range(8):
            width, stride = self.width * 2 ** (block // 2), 2 if block in (2, 4, 6) else 1
            residual = layer(nn.relu(layer(x, width, 3, stride)), width, 3)
            x = nn.relu(residual + (layer(x, width, 1, stride) if stride > 1 else x))
        return nn.Dense(self.outputs, dtype=self.dtype, name="head")(x.mean((1, 2)))
