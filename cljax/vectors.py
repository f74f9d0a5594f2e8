"""Functions of each example's vector, for a batch of them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from cljax import trees
from cljax.types import Array, as_float


def as_rows(x: Array) -> Array:
    """Inputs [N, ...] as float32 rows [N, D]. Bytes are read as 0 to 1."""
    return as_float(jnp.asarray(x)).astype(jnp.float32).reshape(x.shape[0], math.prod(x.shape[1:]))


def unit_length(rows: Array) -> Array:
    """Each of the rows [N, D] over its length, in at least float32. A row of zeros stays so.

    Examples:
        >>> unit_length(jnp.array([[0.0, 2.0], [0.0, 0.0]])).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    rows = trees.widened(rows)
    square = (rows * rows).sum(-1, keepdims=True)
    return rows / jnp.sqrt(jnp.where(square == 0, 1, square))


def checksums(x: Array) -> Array:
    """A hash of each input's values [N], in integer arithmetic, so that every device agrees."""
    rows = x.astype(jnp.float32).reshape(x.shape[0], math.prod(x.shape[1:]))
    bits = jax.lax.bitcast_convert_type(jnp.where(rows == 0, 0, rows), jnp.uint32)
    salts = scrambled(jnp.arange(1, rows.shape[1] + 1, dtype=jnp.uint32))
    return scrambled(scrambled(bits ^ salts[None]).sum(1, dtype=jnp.uint32))


def scrambled(bits: Array) -> Array:
    """MurmurHash3's finaliser, on JAX's arrays or NumPy's."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
