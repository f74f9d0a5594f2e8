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
    """The alpha-quantile of a Gaussian that is fitted to the risks (Kim and Saad, 2024).

    With the unbiased variance, and Phi the standard normal distribution function, it is::

        mean + std * Phi^-1(alpha)

    Args:
        risks: The risks [N].
        alpha: The level, between 0 and 1.
        tail: 1 - alpha, in place of `alpha`.
        mask: False for padding [N].
        use_variance: Put the variance for the standard deviation, as the paper's Algorithm 1
            prints it. The result is then not a quantile.

    Examples:
        >>> round(float(jax.jit(gaussian_quantile)(jnp.array([1.0, 2.0, 3.0]), 0.975)), 2)
        3.96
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
    """The alpha-quantile of a Gaussian kernel density estimate (Eastwood et al., 2022).

    With the bandwidth h = 1.06 std N^(-1/5), bisection finds the q for which::

        mean_i Phi((q - r_i) / h) = alpha

    Its first derivative is the implicit one, and does not go through the bisection. The kernel
    weights are constant in higher derivatives. The arguments are `gaussian_quantile`'s.

    Examples:
        >>> round(float(jax.jit(kde_quantile)(jnp.array([1.0, 2.0, 3.0]), 0.5)), 3)
        2.0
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
    """The conditional value at risk: the mean of the worst 1 - alpha of the risks.

    The risk on the edge of the tail counts in part, so it equals Rockafellar and Uryasev's (2000)::

        min over t of t + mean_i max(r_i - t, 0) / (1 - alpha)

    The arguments are `gaussian_quantile`'s.

    Examples:
        >>> float(jax.jit(cvar)(jnp.array([1.0, 2.0, 3.0, 5.0]), 0.5))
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
    """The mean risk in each of some equal windows of time, and whether each window has any.

    An example that arrived at time t is in window t // (last arrival // windows + 1). The windows
    stand for the environments of Eastwood et al. (2022), which a stream does not label.

    Args:
        arrival: When each example came, from 0, as in `Buffer.arrival` [N].

    Examples:
        >>> risks, arrival = jnp.array([1.0, 3.0, 7.0]), jnp.array([0, 1, 8])
        >>> means, mask = by_environment(risks, arrival, windows=3)
        >>> means.tolist(), mask.tolist()
        ([2.0, 0.0, 7.0], [True, False, True])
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
