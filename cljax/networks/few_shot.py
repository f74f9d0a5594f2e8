"""Conv4, the network of few-shot learning, and a shorter one, arranged to move little memory.

A block equals convolution, batch norm, ReLU and 2x2 max-pooling. Batch norm and ReLU are
monotonic, so the block pools first and applies them to a quarter of the values.
"""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from cljax.checks import Count, InputError, checked
from cljax.networks.adapters.linen import from_linen
from cljax.networks.convolution import convolve, patches
from cljax.trees import exact_product
from cljax.types import Array, Mode, Model

_MOMENTUM = 0.9
_EPSILON = 1e-5
_SMALL_GLOROT = nn.initializers.variance_scaling(1 / 16, "fan_avg", "uniform")


@checked
def conv4(
    outputs: int, *, width: Count = 64, dtype: Literal["float32", "bfloat16"] = "float32"
) -> Model:
    """Four convolutional blocks and a linear head that starts at zero (Vinyals et al., 2016).

    Each block computes maxpool(relu(batchnorm(conv(x)))), with 3x3 kernels and 2x2 pooling.

    The convolutions have no bias, since batch norm would cancel it. It also cancels their scale,
    so small kernels mean large steps: they start at a quarter of Glorot's size, with which a short
    run of MAML learns much more.

    Args:
        outputs: The number of classes, or of a regression's targets.
        width: The channels of the first block.
        dtype: What the layers compute in. The weights are float32.

    Examples:
        >>> import jax, numpy as np
        >>> model, x = conv4(5), np.zeros((1, 28, 28, 3), "uint8")
        >>> jax.eval_shape(model.init, jax.random.key(0), x)[0]["head"]["kernel"].shape
        (64, 5)
    """
    return from_linen(_Convolutional(outputs, (width,) * 4, 0, dtype), head=("head",))


@checked
def conv3(
    outputs: int, *, width: Count = 64, dtype: Literal["float32", "bfloat16"] = "float32"
) -> Model:
    """Three of `conv4`'s blocks and a linear embedding, for telling many classes apart.

    On 28x28 images `conv4` pools all of an image into one place, and its features are never
    negative. This keeps 3x3 places, and maps them to twice `width` features. Its first two blocks
    are half as wide as the last, so it costs about a third as much.

    Examples:
        >>> import jax, numpy as np
        >>> model, x = conv3(5), np.zeros((1, 28, 28, 1), "uint8")
        >>> jax.eval_shape(model.init, jax.random.key(0), x)[0]["head"]["kernel"].shape
        (128, 5)
    """
    widths = (-(-width // 2), -(-width // 2), width)
    return from_linen(_Convolutional(outputs, widths, 2 * width, dtype), head=("head",))


class _Convolutional(nn.Module):
    outputs: int
    widths: tuple[int, ...]
    embedding: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array, *, mode: Mode, mask: Array | None) -> Array:
        name, side = f"Conv{len(self.widths)}", 2 ** len(self.widths)
        if x.ndim != 4 or min(x.shape[1:3]) < side:
            raise InputError(
                f"{name} needs images [N, H, W, C] of at least {side}x{side}, not {x.shape}"
            )
        rows = jnp.ones(len(x)) if mask is None else mask.astype(jnp.float32)
        rows = rows / jnp.maximum(rows.sum(), 1)
        x = x.astype(self.dtype)
        for index, width in enumerate(self.widths):
            x = _Block(width, index == 0, name=f"block{index}")(x, rows, mode)
        x = x.reshape(len(x), -1)
        if self.embedding:
            x = nn.Dense(self.embedding, use_bias=False, dtype=self.dtype, name="embedding")(x)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="head")(x)


class _Block(nn.Module):
    width: int
    first: bool

    @nn.compact
    def __call__(self, x: Array, rows: Array, mode: Mode) -> Array:
        shape = (3, 3, x.shape[3], self.width)
        kernel = self.param("kernel", _SMALL_GLOROT, shape)
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, self.width)
        running_variance = self.variable("batch_stats", "var", jnp.ones, self.width)

        # A channel with a negative scale needs its minimum: negate it, pool, and negate back.
        sign = jnp.where(scale < 0, -1.0, 1.0)
        pool = _pool_input if self.first else _pool_features
        pooled, mean, variance = pool(x, kernel * sign[None, None, None], rows)
        if mode.statistics == "running":
            mean, variance = running_mean.value * sign, running_variance.value
        else:
            running_mean.value += (1 - _MOMENTUM) * (mean * sign - running_mean.value)
            running_variance.value += (1 - _MOMENTUM) * (variance - running_variance.value)
        gain = scale * sign * jax.lax.rsqrt(jnp.maximum(variance, 0) + _EPSILON)
        y = pooled * gain[None, None, None] + (bias - mean * gain)[None, None, None]
        return nn.relu(y).astype(x.dtype)


def _pool_features(x: Array, kernel: Array, rows: Array) -> tuple[Array, Array, Array]:
    """The pooled convolution, and its mean and variance before pooling, with weighted `rows`."""
    y = convolve(x, kernel.astype(x.dtype))
    flat = y.astype(kernel.dtype).reshape(len(y), -1, y.shape[3])
    mean = (flat.mean(1) * rows[:, None]).sum(0)
    variance = ((flat * flat).mean(1) * rows[:, None]).sum(0) - mean * mean
    return _largest(*_corners(y)), mean, variance


def _pool_input(x: Array, kernel: Array, rows: Array) -> tuple[Array, Array, Array]:
    """As `_pool_features`, but the moments come from those of the few-channel input's patches.

    They do not depend on the weights, so no gradient passes over the network's largest array.
    """
    windows = patches(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 1))
    matrix = kernel.reshape(-1, kernel.shape[3])
    flat = windows.astype(kernel.dtype).reshape(len(x), -1, len(matrix))
    centre = exact_product(rows, flat.mean(1))
    root = jnp.sqrt(rows / flat.shape[1])[:, None, None]
    centred = ((flat - centre[None, None]) * root).reshape(-1, len(matrix))
    variance = (exact_product(exact_product(centred.T, centred), matrix) * matrix).sum(0)
    corners = _corners(windows)
    pooled = _largest(*(c.reshape(-1, len(matrix)) @ matrix.astype(x.dtype) for c in corners))
    return pooled.reshape(*corners[0].shape[:3], -1), exact_product(centre, matrix), variance


def _corners(y: Array) -> list[Array]:
    """The four pixels of each 2x2 window. A split's gradient is cheaper than four slices'."""
    height, width, channels = y.shape[1] // 2, y.shape[2] // 2, y.shape[3]
    y = y[:, : 2 * height, : 2 * width].reshape(len(y), height, 2, width, 2 * channels)
    rows = jax.lax.split(y, [1, 1], axis=2)
    return [part[:, :, 0] for row in rows for part in jax.lax.split(row, [channels] * 2, axis=4)]


def _largest(a: Array, b: Array, c: Array, d: Array) -> Array:
    # Selects have a cheaper gradient than `maximum`, which shares it out between ties.
    top, bottom = jnp.where(a >= b, a, b), jnp.where(c >= d, c, d)
    return jnp.where(top >= bottom, top, bottom)
