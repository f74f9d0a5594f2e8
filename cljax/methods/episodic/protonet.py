"""Prototypical networks."""

from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp

from cljax import parts
from cljax.checks import ChunkSize, Positive, checked
from cljax.losses import FLOOR, cross_entropy
from cljax.methods.episodic import prototypes
from cljax.trees import exact_product
from cljax.types import Array, Batch, Key, Learner, Model, State, Tree


@checked
def protonet(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    scale: Positive = 0.1,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    transductive: bool = True,
    running_statistics: bool = False,
    chunk_size: ChunkSize = 0,
    ways: int | None = None,
) -> Learner:
    """Prototypical networks: classifies by the distance to each class's mean features.

    With phi the model's features, and m_c their mean over class c's support examples::

        logit_c(x) = -scale * |phi(x) - m_c|^2

    It descends the queries' cross-entropy. A class with no support example has probability 0. The
    paper's scale is 1. The other arguments are `maml`'s.

    Args:
        scale: What squared distances or cosines are multiplied by. The paper has 1.
        metric: The paper's distance, or `routed`'s cosine about the support set's mean.
        running_statistics: In tests, batch norm uses the statistics of training, so that no
            example's features depend on another's.
        ways: The number of classes, which is by default the width of the model's last layer.
            The state does not depend on it, so a trained state can predict for any number.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.protonet(model, optax.sgd(0.1), ways=8)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> support, x = cljax.testing.toy_batch(1), episodes.query.x[0]
        >>> jax.jit(learner.predict)(key, state, x, support=support).outputs.shape
        (1, 6, 8)

    References:
        Snell et al., 2017, "Prototypical Networks for Few-shot Learning".
    """

    def classify(key: Key, state: State, support: Batch, features: Tree, training: bool) -> Array:
        known, asked = features
        classes = ways or parts.zero_outputs(model, state, support.x).shape[1]
        if metric == "cosine":
            return prototypes.logits(replace(support, x=known), asked, classes, scale)
        members = jax.nn.one_hot(support.y, classes) * support.mask[:, None]
        counts = members.sum(0)
        means = exact_product(members.T, known) / jnp.maximum(counts, 1)[:, None]
        distances = jnp.square(asked[:, None] - means[None]).sum(2)
        return jnp.where(counts[None] > 0, -scale * distances, FLOOR)

    body = parts.Network(parts.body_of(model, "protonet"), cross_entropy, transductive)
    return parts.feature_learner(model, optimizer, body, classify, chunk_size, running_statistics)
