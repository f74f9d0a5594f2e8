"""A convolution whose gradients stay fast inside `scan` on a CPU.

XLA's CPU backend takes a slow path for a convolution's weight gradient inside a loop. On a CPU
we therefore write it as shifted slices and one matrix product; elsewhere it stays native.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from cljax.types import Array

_CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def conv_general_dilated(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """A stand-in for `lax.conv_general_dilated`, which it calls for all but plain 2-D cases."""

    def native(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    if x.ndim != 4 or not _is_plain(x, kernel, options):
        return native(x, kernel)
    pads = padding
    if isinstance(padding, str):
        pads = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    by_product = functools.partial(
        _by_product, strides=tuple(strides), pads=tuple(tuple(pad) for pad in pads)
    )
    return lax.platform_dependent(x, kernel, cpu=by_product, default=native)


def convolve(x: Array, kernel: Array) -> Array:
    """Convolves images [N, H, W, C] with a kernel [h, w, C, O], keeping their size."""
    return conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=_CHANNELS_LAST)


def patches(x: Array, window: Sequence[int], strides: Sequence[int]) -> Array:
    """Every window of images [N, H, W, C], flattened onto the channel axis."""
    rows, columns = x.shape[1] - window[0] + 1, x.shape[2] - window[1] + 1
    shifted = [
        lax.slice(x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[3]), (1, *strides, 1))
        for i in range(window[0])
        for j in range(window[1])
    ]
    return jnp.concatenate(shifted, axis=3)


def _is_plain(x: Array, kernel: Array, options: dict[str, Any]) -> bool:
    layout = functools.partial(lax.conv_dimension_numbers, x.shape, kernel.shape)
    dilations = (*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ()))
    return (
        layout(options.get("dimension_numbers")) == layout(_CHANNELS_LAST)
        and all(dilation == 1 for dilation in dilations)
        and options.get("feature_group_count", 1) == options.get("batch_group_count", 1) == 1
    )


def _by_product(x: Array, kernel: Array, *, strides: Sequence[int], pads: Any) -> Array:
    height, width, inputs, outputs = kernel.shape

    def pad(x: Array, rows: Sequence[int], columns: Sequence[int]) -> Array:
        edges = ((0, 0, 0), (rows[0], rows[1], 0), (columns[0], columns[1], 0), (0, 0, 0))
        return lax.pad(x, jnp.zeros((), x.dtype), edges)

    def product(x: Array, matrix: Array) -> Array:
        return (x.reshape(-1, len(matrix)) @ matrix).reshape(*x.shape[:3], -1)

    if strides != (1, 1) or inputs * width < outputs:
        windows = patches(pad(x, *pads), (height, width), strides)
        return product(windows, kernel.reshape(-1, outputs))
    # Shifting columns before the product and rows after it moves 3 + 3 copies, not 9 + 1.
    windows = patches(pad(x, (0, 0), pads[1]), (1, width), strides)
    matrix = kernel.reshape(height, -1, outputs).swapaxes(0, 1).reshape(width * inputs, -1)
    # A split's gradient is one concatenation, where slices' would be padded and summed.
    parts = lax.split(product(windows, matrix), [outputs] * height, axis=3)
    top, bottom = pads[0]
    moved = [pad(y, (top - i, bottom + i + 1 - height), (0, 0)) for i, y in enumerate(parts)]
    return functools.reduce(operator.add, moved)
