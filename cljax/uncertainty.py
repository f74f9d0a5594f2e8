"""Calibration, and intervals over test episodes."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cljax.types import Array

__all__ = ["calibration_bins", "calibration_error", "jackknife_interval"]

_Z_95 = 1.959964


def calibration_bins(confidence: Array, correct: Array, mask: Array, *, bins: int = 15) -> Array:
    """For equal ranges of confidence: the count, summed confidence and number right [bins, 3].

    The bins of several batches add up.

    Args:
        confidence: The probability given to each guess [N].
        correct: Whether each guess is right [N].
    """
    chex.assert_equal_shape([confidence, correct, mask])
    members = jax.nn.one_hot(
        jnp.clip(jnp.ceil(confidence * bins) - 1, 0, bins - 1).astype(int), bins
    )
    values = jnp.stack([jnp.ones_like(confidence), confidence, correct], 1)
    return jnp.matmul(members.T, jnp.where(mask[:, None], values, 0), precision="highest")


def calibration_error(bins: Array | np.ndarray) -> Array | np.ndarray:
    """The expected calibration error (Guo et al., 2017) of `calibration_bins` [..., bins, 3].

    >>> sure, right = jnp.full(4, 0.75), jnp.array([True, False, False, True])
    >>> float(calibration_error(calibration_bins(sure, right, jnp.ones(4, bool))))
    0.25
    """
    return abs(bins[..., 1] - bins[..., 2]).sum(-1) / bins[..., 0].sum(-1)


def jackknife_interval(statistic: Callable[..., Array | np.ndarray], *sums: np.ndarray) -> float:
    """The half-width of a normal 95% interval, from leaving out each of E episodes in turn.

    For a mean, this is the usual 1.96 standard errors. With one episode it is NaN.

    Args:
        statistic: A function of totals over episodes. It must take a leading axis.
        sums: Each episode's part of those totals [E, ...].
    """
    count = len(sums[0])
    if count < 2:
        return float("nan")
    without = np.asarray(statistic(*(each.sum(0, np.float64) - each for each in sums)))
    return float(_Z_95 * np.sqrt((count - 1) * without.var()))
