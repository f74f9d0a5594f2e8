"""What the methods that compute an episode's features once have in common."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax

from cljax.checks import InputError
from cljax.losses import masked_mean
from cljax.methods.common import descend
from cljax.methods.episodic import parts
from cljax.types import (
    EVALUATE,
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Loss,
    Model,
    Prediction,
    State,
    Tree,
)


def body_of(model: Model, method: str) -> Model:
    """The model without its last layer."""
    if model.features is None:
        raise InputError(f"{method} needs a model with features: give from_linen its `head`")
    return replace(model, apply=model.features)


def ways_of(model: Model, params: Tree, model_state: Tree, support: Batch) -> int:
    """The number of classes: the width of the model's last layer."""
    forward = partial(model.apply, jax.random.key(0), mode=EVALUATE)
    return jax.eval_shape(forward, params, model_state, support.x)[0].shape[1]


def learner_from(
    model: Model,
    optimizer: optax.GradientTransformation,
    loss: Loss,
    chunk_size: int,
    *,
    training: Callable[..., Array],
    testing: Callable[..., Array],
) -> Learner:
    """Descends the query loss of (key, params, model_state, support, x, mask) -> outputs."""

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        def query_loss(params: Tree, key: Key, episode: Episode) -> Array:
            query = episode.query
            outputs = training(key, params, state.model_state, episode.support, query.x, query.mask)
            return masked_mean(loss(outputs, query.y), query.mask)

        one = partial(jax.value_and_grad(query_loss), state.params)
        value, gradient = parts.mean_episodes(key, one, episodes, chunk_size)
        return descend(optimizer, state, gradient), {"loss": value}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        data = state.model_state, parts.required(support), x, jnp.ones(len(x), bool)
        return Prediction(outputs=testing(key, state.params, *data)[None], weights=jnp.ones(1))

    return Learner(init=parts.starter(model, optimizer), step=step, predict=predict)
