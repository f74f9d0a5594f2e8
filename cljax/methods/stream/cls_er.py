"""Replay with complementary learning systems."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax.checks import Count, Fraction, Weight, checked
from cljax.losses import cross_entropy, squared_error
from cljax.methods.stream import parts
from cljax.methods.wrappers import follow
from cljax.types import Array, Batch, Info, Key, Learner, Model, Prediction, State


@checked
def cls_er(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    consistency: Weight = 0.75,
    fast_decay: Fraction = 0.99,
    slow_decay: Fraction = 0.999,
) -> Learner:
    """ER, with replayed logits drawn towards two weight averages' (Arani et al., 2022).

    Each example's teacher is the average that is surer of its true class, and the slow average
    predicts. The paper updates the averages on random steps; here both move on every step. Until
    a decay's horizon has passed, its average is the plain mean of the steps so far.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        consistency: The weight of the mean squared error to the teacher's logits.
        fast_decay: The fast average's decay.
        slow_decay: The slow average's decay.
    """

    def init(key: Key, batch: Batch) -> State:
        state = parts.init_with_memory(model, optimizer, memory_size, key, batch)
        copy = partial(jax.tree.map, jnp.copy, (state.params, state.model_state))
        return replace(state, extras={"fast": copy(), "slow": copy(), "steps": jnp.int32(0)})

    def averaged(state: State, which: str) -> State:
        params, model_state = state.extras[which]
        return replace(state, params=params, model_state=model_state)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        replay = parts.recall(draw_key, state.memory, replay_size)
        fast, slow = (
            parts.predict(model, model_key, averaged(state, which), replay.x).outputs[0]
            for which in ("fast", "slow")
        )
        slow_is_surer = cross_entropy(slow, replay.y) < cross_entropy(fast, replay.y)
        taught = replace(replay, y=jnp.where(slow_is_surer[:, None], slow, fast))

        def objective(new: Array, old: Array) -> Array:
            value = parts.pooled_loss(cross_entropy, batch, replay, new, old)
            return value + consistency * parts.mean_loss(squared_error, old, taught)

        state, value, _ = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )
        steps = state.extras["steps"] + 1
        extras = {
            which: follow(state.extras[which], (state.params, state.model_state), decay, steps)
            for which, decay in (("fast", fast_decay), ("slow", slow_decay))
        }
        state = replace(state, extras=extras | {"steps": steps})
        return parts.remember(store_key, state, batch, value), {"loss": value}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        return parts.predict(model, key, averaged(state, "slow"), x, support=support)

    return Learner(init=init, step=step, predict=predict)
