"""Calibrating few-shot predictions by how far apart the support set's classes lie."""

from dataclasses import replace

import jax.numpy as jnp

from cljax import parts
from cljax.checks import Positive, checked
from cljax.types import Array, Batch, Key, Learner, Prediction, Scalar, State


@checked
def sharpened(learner: Learner, *, sharpness: Positive = 1.0) -> Learner:
    """An episodic classifier that is surer where its support set's classes lie further apart.

    A few steps from one starting point leave a network too timid on easy domains and too bold on
    hard ones, so no one temperature suits them all. As in a linear discriminant, each component's
    logits are scaled by the variance of its support features between and within classes::

        logits <- sharpness * between / within * logits

    That ratio counts as 1 with one shot, or if the learner reports no `Prediction.scatter`.

    Args:
        learner: Any episodic classifier. It trains as it did.
        sharpness: The factor. Choose it by the likelihood of validation episodes.

    Examples:
        >>> import cljax, jax, optax
        >>> plain = cljax.maml(cljax.networks.mlp(3, depth=1), optax.sgd(0.1))
        >>> learner, episodes = sharpened(plain, sharpness=2.0), cljax.testing.toy_episodes()
        >>> key, support = jax.random.key(0), cljax.testing.toy_batch(1)
        >>> state = learner.init(key, episodes)
        >>> jax.jit(learner.predict)(key, state, support.x, support=support).outputs.shape
        (1, 8, 3)
    """

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        found = learner.predict(key, state, x, support=support)
        return sharpen(found, parts.required(support), sharpness)

    return replace(learner, predict=predict)


def sharpen(prediction: Prediction, support: Batch, sharpness: Scalar) -> Prediction:
    ratios = jnp.ones_like(prediction.weights)
    if prediction.scatter is not None:
        pairs = (support.y[:, None] == support.y[None]) & support.mask[:, None] & support.mask[None]
        is_measured = (pairs.sum() > support.mask.sum()) & (prediction.scatter < 0)
        ratios = jnp.where(is_measured, jnp.expm1(-prediction.scatter), 1)
    return replace(prediction, outputs=sharpness * ratios[:, None, None] * prediction.outputs)
