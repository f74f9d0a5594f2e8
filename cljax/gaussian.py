"""Mean-field Gaussians over parameter pytrees."""

import chex
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cljax import trees
from cljax.types import Array, Key, Scalar, Tree, record

__all__ = ["Gaussian", "around", "kl", "log_prob", "sample"]


@record
class Gaussian:
    """Independent normals. `mean` and `log_variance` both have the parameters' structure."""

    mean: Tree
    log_variance: Tree


def around(params: Tree, log_variance: Scalar) -> Gaussian:
    """A Gaussian centred on `params`, with one variance for every weight.

    It is kept in at least float32, since bfloat16 cannot hold a small change to a log-variance.

    Examples:
        >>> around({"w": jnp.ones(2)}, -4.0).log_variance["w"].tolist()
        [-4.0, -4.0]
    """
    mean = trees.widened(params)
    spread = jax.tree.map(lambda leaf: jnp.full(leaf.shape, log_variance, leaf.dtype), mean)
    return Gaussian(mean=mean, log_variance=spread)


def sample(key: Key, q: Gaussian) -> Tree:
    """One draw of the parameters, which gradients pass through (Kingma and Welling, 2014).

    With standard normal noise e, it is::

        mean + exp(log_variance / 2) * e

    Examples:
        >>> sample(jax.random.key(0), around(jnp.ones(2), -80.0)).tolist()
        [1.0, 1.0]
    """
    chex.assert_trees_all_equal_shapes(q.mean, q.log_variance)
    flat, unravel = ravel_pytree(q.mean)
    # One draw for all leaves compiles and runs faster than a draw for each.
    noise = unravel(jax.random.normal(key, flat.shape, flat.dtype))
    return jax.tree.map(lambda m, v, e: m + jnp.exp(v / 2) * e, q.mean, q.log_variance, noise)


def log_prob(q: Gaussian, params: Tree) -> Array:
    """The log density of `params`. For weights w with means m and variances s^2, it is::

        -1/2 sum ((w - m)^2 / s^2 + log s^2 + log 2 pi)

    Examples:
        >>> round(float(log_prob(around(jnp.zeros(2), 0.0), jnp.zeros(2))), 3)
        -1.838
    """
    chex.assert_trees_all_equal_shapes(q.mean, params)
    m, v, w = _flat(q.mean, q.log_variance, params)
    return -(jnp.square((w - m) * jnp.exp(-v / 2)) + v + jnp.log(2 * jnp.pi)).sum() / 2


def kl(q: Gaussian, p: Gaussian) -> Array:
    """KL(q || p). With means m, variances s^2, and d = log s_q^2 - log s_p^2, it is::

        1/2 sum ((m_q - m_p)^2 / s_p^2 + exp(d) - 1 - d)

    Examples:
        >>> float(kl(around(jnp.ones(2), 0.0), around(jnp.zeros(2), 0.0)))
        1.0
    """
    chex.assert_trees_all_equal_shapes(q, p)
    m_q, v_q, m_p, v_p = _flat(q.mean, q.log_variance, p.mean, p.log_variance)
    distance, d = jnp.square((m_q - m_p) * jnp.exp(-v_p / 2)), v_q - v_p
    return (distance + jnp.expm1(d) - d).sum() / 2


def _flat(*each: Tree) -> list[Array]:
    return [ravel_pytree(trees.widened(tree))[0] for tree in each]
