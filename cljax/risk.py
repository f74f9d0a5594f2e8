"""The alpha-quantile of a set of risks (Kim and Saad, 2024; Eastwood et al., 2022).

Float32 keeps few digits of 1 - 0.99999. A Python `alpha` is therefore turned into its tail
probability in double precision. Where the level is traced and that close to 1, pass `tail`.
"""

import chex
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri

from cljax.checks import InputError
from cljax.losses import FLOOR, masked_mean
from cljax.types import Array, Scalar

__all__ = ["gaussian_quantile", "kde_quantile"]

_TINY = 1e-12
_BISECTIONS = 32


def gaussian_quantile(
    risks: Array,
    alpha: Scalar | None = None,
    *,
    tail: Scalar | None = None,
    mask: Array | None = None,
    use_variance: bool = False,
) -> Array:
    """mean + std * Phi^-1(alpha), with the unbiased variance.

    >>> round(float(gaussian_quantile(jnp.array([1.0, 2.0, 3.0]), 0.975)), 2)
    3.96

    Args:
        risks: The risks [N].
        alpha: The level, between 0 and 1.
        tail: 1 - alpha, in place of `alpha`.
        mask: False for padding [N].
        use_variance: Put the variance for the standard deviation, as the paper's Algorithm 1
            prints it. The result is then not a quantile.
    """
    mask = _mask_for(risks, mask)
    mean, variance = _moments(risks, mask)
    spread = variance if use_variance else jnp.sqrt(variance + _TINY)
    return mean - spread * ndtri(_tail(alpha, tail))


def kde_quantile(
    risks: Array,
    alpha: Scalar | None = None,
    *,
    tail: Scalar | None = None,
    mask: Array | None = None,
) -> Array:
    """The quantile of a Gaussian kernel density estimate. Arguments as in `gaussian_quantile`.

    Solves mean_i Phi((q - r_i) / h) = alpha by bisection, with h = 1.06 std N^(-1/5). The first
    derivative is the implicit one; the kernel weights are constant in higher ones.
    """
    mask = _mask_for(risks, mask)
    tail = _tail(alpha, tail)
    risks = jnp.where(mask, risks, masked_mean(risks, mask))
    width = 1.06 * jnp.sqrt(_moments(risks, mask)[1] + _TINY) * jnp.maximum(mask.sum(), 1) ** -0.2
    r, h, tail = jax.lax.stop_gradient((risks, width, tail))

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        below = masked_mean(ndtr((r - middle) / h), mask) > tail
        return jnp.where(below, middle, low), jnp.where(below, high, middle)

    offset = -h * ndtri(tail)
    _, q = jax.lax.fori_loop(0, _BISECTIONS, halve, (r.min() + offset, r.max() + offset))
    z = (q - r) / h
    weights = jax.nn.softmax(jnp.where(mask, -(z**2) / 2, FLOOR))
    # The sum is zero in value, and has the derivatives that the implicit function theorem gives.
    return q + jnp.sum(weights * (risks - r + z * (width - h)))


def _mask_for(risks: Array, mask: Array | None) -> Array:
    chex.assert_rank(risks, 1)
    chex.assert_type(risks, float)
    return jnp.ones(len(risks), bool) if mask is None else mask


def _tail(alpha: Scalar | None, tail: Scalar | None) -> Array:
    if alpha is not None and tail is None:
        tail = 1 - alpha
    elif alpha is not None or tail is None:
        raise InputError("give either alpha or tail")
    if isinstance(tail, int | float) and not 0 < tail < 1:
        raise InputError(f"alpha must be above 0 and below 1, not {1 - tail}")
    return jnp.asarray(tail)


def _moments(risks: Array, mask: Array) -> tuple[Array, Array]:
    mean = masked_mean(risks, mask)
    squares = jnp.square(jnp.where(mask, risks - mean, 0))
    return mean, squares.sum() / jnp.maximum(mask.sum() - 1, 1)
