"""Mean-field Gaussians over parameter pytrees."""

import chex
import distrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cljax.types import Array, Key, Scalar, Tree, record

__all__ = ["Gaussian", "around", "kl", "log_prob", "sample"]


@record
class Gaussian:
    """Independent normals. `mean` and `log_variance` both have the parameters' structure."""

    mean: Tree
    log_variance: Tree


def around(params: Tree, log_variance: Scalar) -> Gaussian:
    """A Gaussian centred on `params`, with one variance for every weight."""
    spread = jax.tree.map(lambda leaf: jnp.full(leaf.shape, log_variance, leaf.dtype), params)
    return Gaussian(mean=params, log_variance=spread)


def sample(key: Key, q: Gaussian) -> Tree:
    """One reparameterised draw of the parameters."""
    chex.assert_trees_all_equal_shapes(q.mean, q.log_variance)
    flat, unravel = ravel_pytree(q.mean)
    # One draw for all leaves compiles and runs faster than a draw for each.
    noise = unravel(jax.random.normal(key, flat.shape, flat.dtype))
    return jax.tree.map(lambda m, v, e: m + jnp.exp(v / 2) * e, q.mean, q.log_variance, noise)


def log_prob(q: Gaussian, params: Tree) -> Array:
    """The log density of `params`, summed over all weights."""
    chex.assert_trees_all_equal_shapes(q.mean, params)
    return _normal(q).log_prob(ravel_pytree(params)[0]).sum()


def kl(q: Gaussian, p: Gaussian) -> Array:
    """KL(q || p), summed over all weights.

    >>> float(kl(around({"w": jnp.ones(4)}, 0.0), around({"w": jnp.zeros(4)}, 0.0)))
    2.0
    """
    chex.assert_trees_all_equal_shapes(q, p)
    return _normal(q).kl_divergence(_normal(p)).sum()


def _normal(q: Gaussian) -> distrax.Normal:
    return distrax.Normal(ravel_pytree(q.mean)[0], jnp.exp(ravel_pytree(q.log_variance)[0] / 2))
