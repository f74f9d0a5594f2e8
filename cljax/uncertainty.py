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

    Bin b holds the confidences in (b / bins, (b + 1) / bins], as in Guo et al. (2017). The bins of
    several batches add up.

    Args:
        confidence: The probability given to each guess [N].
        correct: Whether each guess is right [N].

    Examples:
        >>> sure, right = jnp.full(4, 0.75), jnp.array([True, False, False, True])
        >>> calibration_bins(sure, right, jnp.ones(4, bool), bins=2).tolist()
        [[0.0, 0.0, 0.0], [4.0, 3.0, 2.0]]
    """
    chex.assert_equal_shape([confidence, correct, mask])
    members = jax.nn.one_hot(
        jnp.clip(jnp.ceil(confidence * bins) - 1, 0, bins - 1).astype(int), bins
    )
    values = jnp.stack([jnp.ones_like(confidence), confidence, correct], 1)
    return jnp.matmul(members.T, jnp.where(mask[:, None], values, 0), precision="highest")


def calibration_error(bins: Array | np.ndarray) -> Array | np.ndarray:
    """The expected calibration error (Guo et al., 2017) of `calibration_bins` [..., bins, 3].

    For N examples, of which n_b are in bin b, it is::

        sum_b n_b / N * |the bin's accuracy - its mean confidence|

    Examples:
        >>> float(calibration_error(np.array([[0.0, 0.0, 0.0], [4.0, 3.0, 2.0]])))
        0.25
    """
    return abs(bins[..., 1] - bins[..., 2]).sum(-1) / bins[..., 0].sum(-1)


def jackknife_interval(statistic: Callable[..., Array | np.ndarray], *sums: np.ndarray) -> float:
    """The half-width of a normal 95% interval, by the jackknife (Tukey, 1958).

    With s_e the statistic when episode e of E is left out, it is::

        1.96 * sqrt((E - 1) * mean_e (s_e - mean(s))^2)

    For a mean, this is the usual 1.96 standard errors. With one episode it is NaN.

    Args:
        statistic: A function of totals over episodes. It must take a leading axis.
        sums: Each episode's part of those totals [E, ...].

    Examples:
        >>> right, count = np.array([1.0, 3.0]), np.array([4.0, 4.0])
        >>> round(jackknife_interval(np.divide, right, count), 2)
        0.49
    """
    count = len(sums[0])
    if count < 2:
        return float("nan")
    without = np.asarray(statistic(*(each.sum(0, np.float64) - each for each in sums)))
    return float(_Z_95 * np.sqrt((count - 1) * without.var()))
