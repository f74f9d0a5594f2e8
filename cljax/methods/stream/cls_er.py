"""Replay with complementary learning systems."""

from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp

from cljax import parts, trees
from cljax.checks import Count, Fraction, Weight, checked
from cljax.losses import cross_entropy, masked_mean, squared_error
from cljax.methods.wrappers import follow, weights_of
from cljax.types import Array, Batch, Info, Key, Learner, Model, Prediction, State


@checked
def cls_er(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    offer: Literal["always", "once"] = "always",
    consistency: Weight = 0.75,
    fast_decay: Fraction = 0.99,
    slow_decay: Fraction = 0.999,
) -> Learner:
    """Replay whose logits are drawn towards those of two moving averages of the weights.

    For a batch B and a draw R, with z the logits of whichever average gives the example's true
    class the higher probability::

        L = mean over B and R of CE(f(x), y) + consistency * mean_R (f(x) - z)^2

    The slow average predicts. The paper updates the averages on random steps; here both move on
    every step. Until a decay's horizon has passed, its average is the plain mean of the steps.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.
        consistency: The weight of the mean squared error to the teacher's logits.
        fast_decay: The fast average's decay.
        slow_decay: The slow average's decay.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.cls_er(model, optax.sgd(0.1), slow_decay=0.99)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> sorted(state.extras)
        ['fast', 'slow', 'steps']

    References:
        Arani et al., 2022, "Learning Fast, Learning Slow: A General Continual Learning Method
        based on Complementary Learning System".
    """
    decays = {"fast": fast_decay, "slow": slow_decay}

    def average(state: State, which: str) -> State:
        params, model_state = trees.cast_like(state.extras[which], weights_of(state))
        return replace(state, params=params, model_state=model_state)

    def objective(state: State, batch: Batch, replay: Batch, new: Array, old: Array) -> Array:
        key = jax.random.key(0)  # A prediction draws nothing.
        fast, slow = (base.predict(key, average(state, n), replay.x).outputs[0] for n in decays)
        slow_is_surer = cross_entropy(slow, replay.y) < cross_entropy(fast, replay.y)
        errors = squared_error(old, jnp.where(slow_is_surer[:, None], slow, fast))
        value = parts.pooled_loss(cross_entropy, batch, replay, new, old)
        return value + consistency * masked_mean(errors, replay.mask)

    base = parts.replay_learner(model, optimizer, objective, memory_size, replay_size, offer)

    def init(key: Key, batch: Batch) -> State:
        state = base.init(key, batch)
        averages = {which: trees.widened(weights_of(state)) for which in decays}
        return replace(state, extras=averages | {"steps": jnp.int32(0)})

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        (state, info), steps = base.step(key, state, batch), state.extras["steps"] + 1
        averages = {n: follow(state.extras[n], weights_of(state), decays[n], steps) for n in decays}
        return replace(state, extras=averages | {"steps": steps}), info

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        return base.predict(key, average(state, "slow"), x, support=support)

    return replace(base, init=init, step=step, predict=predict)
