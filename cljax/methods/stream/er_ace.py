"""Experience replay with an asymmetric cross-entropy."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax.checks import Count, checked
from cljax.losses import FLOOR, cross_entropy
from cljax.methods.stream import parts
from cljax.types import Array, Batch, Info, Key, Learner, Model, State


@checked
def er_ace(
    model: Model, optimizer: parts.Optimizer, *, memory_size: Count = 500, replay_size: Count = 64
) -> Learner:
    """Keeps new examples from pushing down the logits of old classes (Caccia et al., 2022).

    The stream's loss leaves out classes that have been seen but are absent from the batch. The
    loss on replayed examples is the ordinary one.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
    """

    def init(key: Key, batch: Batch) -> State:
        state = parts.init_with_memory(model, optimizer, memory_size, key, batch)
        classes = parts.zero_outputs(model, state, batch.x).shape[1]
        return replace(state, extras={"seen": jnp.zeros(classes, bool)})

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        replay, seen = parts.recall(draw_key, state.memory, replay_size), state.extras["seen"]
        present = parts.classes_in(batch, len(seen))

        def objective(new: Array, old: Array) -> Array:
            new = jnp.where((seen & ~present)[None], FLOOR, new)
            value = parts.mean_loss(cross_entropy, new, batch)
            return value + parts.mean_loss(cross_entropy, old, replay)

        state, value, _ = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )
        state = replace(state, extras={"seen": seen | present})
        return parts.remember(store_key, state, batch, value), {"loss": value}

    return Learner(init=init, step=step, predict=partial(parts.predict, model))
