"""Prototypical networks."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax

from cljax.checks import ChunkSize, Positive, checked
from cljax.losses import FLOOR, cross_entropy
from cljax.methods.episodic import parts
from cljax.methods.episodic.features import body_of, learner_from, ways_of
from cljax.types import Array, Batch, Key, Learner, Model, Tree


@checked
def protonet(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    scale: Positive = 0.1,
    transductive: bool = True,
    chunk_size: ChunkSize = 0,
) -> Learner:
    """Classifies by the distance to each class's mean features (Snell et al., 2017).

    The model's last layer only gives the number of classes. The other arguments are `maml`'s.

    Args:
        scale: What squared distances are multiplied by. The paper has 1.
    """
    body = body_of(model, "protonet")
    training = parts.Network(body, cross_entropy, transductive, stochastic=True)

    def outputs(
        network: parts.Network,
        key: Key,
        params: Tree,
        model_state: Tree,
        support: Batch,
        *query: Array,
    ) -> Array:
        ways = ways_of(model, params, model_state, support)
        known, asked = network.both_outputs(key, params, model_state, support, *query)
        members = jax.nn.one_hot(support.y, ways) * support.mask[:, None]
        counts = members.sum(0)
        prototypes = members.T @ known / jnp.maximum(counts, 1)[:, None]
        distances = jnp.square(asked[:, None] - prototypes[None]).sum(2)
        return jnp.where(counts[None] > 0, -scale * distances, FLOOR)

    return learner_from(
        model,
        optimizer,
        cross_entropy,
        chunk_size,
        training=partial(outputs, training),
        testing=partial(outputs, replace(training, stochastic=False)),
    )
