"""Model-agnostic meta-learning, trained on through every stage."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax

from cljax.adaptation import adapt
from cljax.checks import Count, Natural, Positive, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend, initial_state
from cljax.methods.episodic import parts
from cljax.types import (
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


@checked
def maml(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    inner_rate: Positive = 0.1,
    inner_steps: Count = 1,
    test_steps: Count = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: bool = False,
    chunk_size: Natural = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Descends the query loss after a few steps on the support set (Finn et al., 2017).

    Args:
        inner_rate: The inner loop's step size.
        inner_steps: The inner loop's steps in training.
        test_steps: Its steps in testing.
        first_order: Leave second derivatives out of the meta-gradient.
        transductive: Normalise queries by their own statistics, not the support set's.
        remat: Save memory by recomputing each inner step in the backward pass.
        chunk_size: The episodes computed at once; 0 means one on a CPU, and all elsewhere.
    """
    training = parts.Network(model, loss, transductive, stochastic=True)
    testing = replace(training, stochastic=False)
    inner_loop = partial(adapt, rate=inner_rate, first_order=first_order, remat=remat)

    def init(key: Key, episodes: Episode) -> State:
        return initial_state(key, model, optimizer, episodes.support.x[0])

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        def query_loss(params: Tree, key: Key, episode: Episode) -> Array:
            inner_key, outer_key = jax.random.split(key)
            data = state.model_state, episode.support
            params, _ = inner_loop(
                inner_key, training.support_loss, params, *data, steps=inner_steps
            )
            return training.episode_losses(outer_key, params, state.model_state, episode)[1]

        one = partial(jax.value_and_grad(query_loss), state.params)
        sums, count = parts.sum_episodes(key, one, episodes, chunk_size)
        value, gradient = jax.tree.map(lambda total: total / count, sums)
        return descend(optimizer, state, gradient), {"loss": value}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        data = state.model_state, parts.required(support)
        params, _ = inner_loop(key, testing.support_loss, state.params, *data, steps=test_steps)
        _, outputs = testing.both_outputs(key, params, *data, x, jnp.ones(len(x), bool))
        return Prediction(outputs=outputs[None], weights=jnp.ones(1))

    return Learner(init=init, step=step, predict=predict)
