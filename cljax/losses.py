"""Losses of single examples, and means that leave out padding."""

import chex
import jax
import jax.numpy as jnp

from cljax.checks import InputError
from cljax.types import Array

__all__ = ["absolute_error", "cross_entropy", "masked_mean", "squared_error"]

FLOOR = -1e9
"""Stands for the logarithm of zero. Minus infinity would give NaN gradients."""


def cross_entropy(logits: Array, labels: Array) -> Array:
    """-log softmax(logits)[label] for logits [N, D] and integer labels [N].

    A label outside 0..D-1 gives NaN, which stops a run, where a zero would go unnoticed.
    """
    if jnp.issubdtype(labels.dtype, jnp.floating):
        raise InputError("cross-entropy needs whole labels: for regression, give the method a loss")
    chex.assert_rank([logits, labels], [2, 1])
    chex.assert_type([logits, labels], [float, int])
    classes = logits.shape[1]
    chosen = labels[:, None] == jnp.arange(classes)[None]
    loss = -jnp.where(chosen, jax.nn.log_softmax(logits), 0).sum(1)
    return jnp.where((labels >= 0) & (labels < classes), loss, jnp.nan)


def squared_error(outputs: Array, targets: Array) -> Array:
    """The mean squared difference in each of N rows."""
    chex.assert_equal_shape([outputs, targets])
    return jnp.square(outputs - targets).reshape(len(outputs), -1).mean(1)


def absolute_error(outputs: Array, targets: Array) -> Array:
    """The mean absolute difference in each of N rows."""
    chex.assert_equal_shape([outputs, targets])
    return jnp.abs(outputs - targets).reshape(len(outputs), -1).mean(1)


def masked_mean(values: Array, mask: Array) -> Array:
    """The mean of the `values` [N] that `mask` [N] selects, or 0 if it selects none."""
    chex.assert_equal_shape([values, mask])
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)
