"""Generative meta-continual learning."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from cljax import parts
from cljax.checks import ChunkSize, Positive, checked
from cljax.losses import FLOOR, cross_entropy
from cljax.trees import exact_product
from cljax.types import Array, Batch, Key, Learner, Model, State, Tree


@checked
def gemcl(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    prior_shape: Positive = 100.0,
    prior_variance: Positive = 10.0,
    running_statistics: bool = True,
    chunk_size: ChunkSize = 0,
    ways: int | None = None,
) -> Learner:
    """GeMCL: each class is a diagonal Gaussian over the features, learnt by Bayes's rule.

    Each feature has a flat prior on its mean, and Gamma(a, b) on its precision. After a class's n
    examples, with mean m and squared deviations that sum to s, the feature follows a Student t::

        degrees of freedom = 2a + n,   centre = m,   scale^2 = (2b + s) / (2a + n) * (1 + 1 / n)

    A class's logit is its log-density of a query. The network, a and b descend the queries'
    cross-entropy. No class changes another's Gaussian, so nothing is forgotten, in any order.

    Args:
        prior_shape: Where a starts. The prior is worth twice so many examples.
        prior_variance: Where b / a starts.
        running_statistics: In tests, batch norm uses the statistics of training, so that no
            example's features depend on another's. Otherwise it uses the support set's.
        ways: The number of classes in a prediction, which is by default the width of the model's
            last layer. The state does not depend on it.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.gemcl(model, optax.sgd(0.1), ways=8)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> support, x = cljax.testing.toy_batch(1), episodes.query.x[0]
        >>> jax.jit(learner.predict)(key, state, x, support=support).outputs.shape
        (1, 6, 8)

    References:
        Banayeeanzade et al., 2021, "Generative vs. Discriminative: Rethinking The Meta-Continual
        Learning".
    """
    start = jnp.float32([prior_shape, prior_shape * prior_variance])
    model = parts.with_own_weights(model, lambda key, size: jnp.log(start))

    def classify(key: Key, state: State, support: Batch, features: Tree, training: bool) -> Array:
        width = parts.zero_outputs(model, state, support.x).shape[1]
        shape, rate = jnp.exp(state.params["own"])
        known = replace(support, x=features[0])
        return log_densities(known, features[1], width if training else ways or width, shape, rate)

    body = parts.Network(parts.body_of(model, "gemcl"), cross_entropy, transductive=False)
    return parts.feature_learner(model, optimizer, body, classify, chunk_size, running_statistics)


def log_densities(known: Batch, asked: Array, ways: int, shape: Array, rate: Array) -> Array:
    """Each class's predictive log-density [N, ways] of the features `asked`."""
    members = jax.nn.one_hot(known.y, ways) * known.mask[:, None]
    counts = jnp.maximum(members.sum(0), 1)[:, None]
    means = exact_product(members.T, known.x) / counts
    squares = exact_product(members.T, jnp.square(known.x - means[known.y]))
    half_freedom = shape + counts / 2
    spread = (2 * rate + squares) * (1 + 1 / counts)  # The degrees of freedom times scale^2.
    peaks = gammaln(half_freedom + 0.5) - gammaln(half_freedom) - jnp.log(jnp.pi * spread) / 2
    tails = jnp.log1p(jnp.square(asked[:, None] - means[None]) / spread[None]).sum(2)
    found = peaks.sum(1)[None] - (half_freedom + 0.5).T * tails
    return jnp.where(members.any(0)[None], found, FLOOR)
