"""Measures of the tail of a set of risks (Kim and Saad, 2024; Eastwood et al., 2022).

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

__all__ = ["by_environment", "cvar", "gaussian_quantile", "kde_quantile"]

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


def cvar(
    risks: Array,
    alpha: Scalar | None = None,
    *,
    tail: Scalar | None = None,
    mask: Array | None = None,
) -> Array:
    """The mean of the worst 1 - alpha of the risks. Arguments as in `gaussian_quantile`.

    This is the conditional value at risk (Rockafellar and Uryasev, 2000). The risk on the edge of
    the tail counts in part.

    >>> float(cvar(jnp.array([1.0, 2.0, 3.0, 5.0]), 0.5))
    4.0
    """
    mask = _mask_for(risks, mask)
    size = _tail(alpha, tail) * jnp.maximum(mask.sum(), 1)
    worst_first = jnp.argsort(jnp.where(mask, -risks, jnp.inf))
    weights = jnp.clip(size - jnp.arange(len(risks)), 0, 1) / size
    return jnp.sum(weights * jnp.where(mask, risks, 0)[worst_first])


def by_environment(
    risks: Array, arrival: Array, *, windows: int, mask: Array | None = None
) -> tuple[Array, Array]:
    """The mean risk in each equal window of time up to the last arrival, and which are not empty.

    >>> means, mask = by_environment(jnp.array([1.0, 3.0, 7.0]), jnp.array([0, 1, 8]), windows=3)
    >>> means.tolist(), mask.tolist()
    ([2.0, 0.0, 7.0], [True, False, True])

    Args:
        arrival: When each example came, from 0, as in `Buffer.arrival` [N].
    """
    mask = _mask_for(risks, mask)
    length = jnp.max(arrival, where=mask, initial=0) // windows + 1
    members = (arrival[None] // length == jnp.arange(windows)[:, None]) & mask[None]
    return jax.vmap(masked_mean, (None, 0))(risks, members), members.any(1)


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
