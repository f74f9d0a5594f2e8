"""A mixture's posteriors as distrax distributions, to read, sample and compare.

Only this module imports distrax, and training never imports this module.
"""

import distrax
import jax
import jax.numpy as jnp

from cljax import crp
from cljax.gaussian import Gaussian
from cljax.types import Array, Scalar

__all__ = ["over_components", "over_sticks", "over_weights"]


def over_weights(q: Gaussian, component: int | None = None) -> distrax.Joint:
    """The distribution of a network's weights. Its samples are trees that the model can apply.

    Args:
        q: One Gaussian, such as `bomvi`'s `params`, or a `crp.Mixture`'s `posterior` or `prior`.
        component: Which of a mixture's to take.

    Examples:
        >>> from cljax.gaussian import around
        >>> q, p = (over_weights(around({"w": jnp.full(2, mean)}, 0.0)) for mean in (1.0, 0.0))
        >>> float(q.kl_divergence(p)), q.sample(seed=0)["w"].shape
        (1.0, (2,))
    """

    def normal(mean: Array, log_variance: Array) -> distrax.Independent:
        if component is not None:
            mean, log_variance = mean[component], log_variance[component]
        return distrax.Independent(distrax.Normal(mean, jnp.exp(log_variance / 2)), mean.ndim)

    return distrax.Joint(jax.tree.map(normal, q.mean, q.log_variance))


def over_sticks(counts: Array, concentration: Scalar = 1.0) -> distrax.Beta:
    """The K - 1 sticks, given a `crp.Mixture`'s `counts`. `crp.stick_weights` takes a sample.

    Examples:
        >>> over_sticks(jnp.array([2.0, 0.0])).mean().tolist()
        [0.75]
    """
    return distrax.Beta(*crp.stick_posterior(jnp.asarray(counts), concentration).T)


def over_components(weights: Array) -> distrax.Categorical:
    """Which component an episode is from, given a prediction's `weights` or the responsibilities.

    Examples:
        >>> int(over_components(jnp.array([0.1, 0.9, 0.0])).mode())
        1
    """
    return distrax.Categorical(probs=weights)
