"""Inner loops: a few differentiable gradient steps from a starting point."""

import functools
from collections.abc import Callable
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp

from cljax import trees
from cljax.gaussian import Gaussian
from cljax.types import Array, Key, Scalar, Tree

__all__ = ["adapt", "adapt_variational"]

_STATIC = "steps", "first_order", "remat"


@functools.partial(jax.jit, static_argnames=("loss", *_STATIC))
def adapt(
    key: Key,
    loss: Callable[..., Array],
    params: Tree,
    *data: Tree,
    rate: Tree,
    steps: int,
    first_order: bool = False,
    remat: bool = False,
) -> tuple[Tree, Array]:
    """MAML's inner loop (Finn et al., 2017): a few differentiable steps of gradient descent.

    Each step has a key of its own, and computes in at least float32::

        params <- params - rate * gradient of loss(key, params, *data)

    Args:
        loss: (key, params, *data) -> a scalar. Each new function compiles afresh, so pass what
            changes between calls as `data`.
        rate: The step size, or a tree of them that is a prefix of `params`, such as one for each
            layer. A rate of 0 holds its part as it is.
        first_order: Treat the gradients as constants when differentiating the result.
        remat: Recompute each step in the backward pass, so that memory holds the activations of
            one step, whatever their number.

    Returns:
        The adapted parameters, and the loss before each step [steps].

    Examples:
        >>> key, half_square = jax.random.key(0), lambda key, w: w**2 / 2
        >>> adapted = lambda w: adapt(key, half_square, w, rate=0.1, steps=1)[0]
        >>> round(float(jax.jit(jax.grad(lambda w: half_square(key, adapted(w))))(1.0)), 2)
        0.81
    """
    rates = trees.for_each_leaf("rate", rate, params)

    def descend(params: Tree, key: Key) -> tuple[Tree, Array]:
        value, gradient = _gradient(key, loss, params, data, first_order)
        return jax.tree.map(lambda p, r, g: p - r * g, params, rates, gradient), value

    return _iterate(key, descend, params, steps, remat)


@functools.partial(jax.jit, static_argnames=("expected_loss", *_STATIC))
def adapt_variational(
    key: Key,
    expected_loss: Callable[..., Array],
    start: Gaussian,
    *data: Tree,
    rate: Tree,
    kl_weight: Scalar,
    steps: int,
    first_order: bool = False,
    remat: bool = False,
) -> tuple[Gaussian, Array]:
    """VC-BML's inner loop (Zhang et al., 2021, eq. 15), in a Gaussian's means and log-variances.

    From q = start, each step descends::

        expected_loss(key, q, *data) + kl_weight * KL(q || start)

    The KL pulls a mean back by rate * kl_weight / variance of its displacement, which diverges
    once that passes 2. Unlike the authors, we cap the pull at 1, so it never overshoots.

    Args:
        expected_loss: (key, q, *data) -> an estimate of the loss under the Gaussian q.
        start: Both the starting point and the prior. The rest is as in `adapt`.

    Returns:
        The adapted Gaussian, and the expected loss before each step [steps].

    Examples:
        >>> start = Gaussian(mean=jnp.float32(1), log_variance=jnp.float32(0))
        >>> key, loss = jax.random.key(0), lambda key, q: q.mean**2 / 2
        >>> q, _ = adapt_variational(key, loss, start, rate=0.5, kl_weight=0.1, steps=1)
        >>> float(q.mean)
        0.5
    """
    chex.assert_trees_all_equal_shapes(start.mean, start.log_variance)
    rates = trees.for_each_leaf("rate", rate, start.mean)

    def mean_step(m: Array, r: Array, g: Array, m0: Array, v0: Array) -> Array:
        pull = r * kl_weight
        return m - r * g - pull / jnp.maximum(jnp.exp(v0), pull + 1e-12) * (m - m0)

    def variance_step(v: Array, r: Array, g: Array, v0: Array) -> Array:
        return v - r * g - r * kl_weight * jnp.expm1(v - v0) / 2

    def descend(q: Gaussian, key: Key) -> tuple[Gaussian, Array]:
        value, g = _gradient(key, expected_loss, q, data, first_order)
        m0, v0 = start.mean, start.log_variance
        return replace(
            q,
            mean=jax.tree.map(mean_step, q.mean, rates, g.mean, m0, v0),
            log_variance=jax.tree.map(variance_step, q.log_variance, rates, g.log_variance, v0),
        ), value

    return _iterate(key, descend, start, steps, remat)


def _gradient(
    key: Key, loss: Callable[..., Array], point: Tree, data: Tree, first_order: bool
) -> Tree:
    if first_order:
        point, data = jax.lax.stop_gradient((point, data))
    return jax.value_and_grad(loss, argnums=1)(key, point, *data)


def _iterate(
    key: Key,
    descend: Callable[[Tree, Key], tuple[Tree, Array]],
    start: Tree,
    steps: int,
    remat: bool,
) -> tuple[Tree, Array]:
    chex.assert_scalar_non_negative(steps)
    keys, start = jax.random.split(key, steps), trees.widened(start)
    step = jax.checkpoint(descend, prevent_cse=steps == 1) if remat else descend
    if steps == 1:  # A scan of one step would only cost time to trace.
        point, value = step(start, keys[0])
        return point, value[None]
    return jax.lax.scan(step, start, keys)
