"""Experience replay."""

from functools import partial
from typing import Literal

import jax

from cljax.checks import Count, checked
from cljax.losses import cross_entropy
from cljax.methods.stream import parts
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, State


@checked
def er(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    means: Literal["one", "two"] = "one",
    loss: Loss = cross_entropy,
) -> Learner:
    """Trains on each batch and a draw from a reservoir (Chaudhry et al., 2019).

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        means: One mean loss over stream and replay, as is standard, or the sum of two means, as
            in Kim and Saad's code.
    """

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        replay = parts.recall(draw_key, state.memory, replay_size)

        def objective(new: Array, old: Array) -> Array:
            if means == "two":
                return parts.mean_loss(loss, new, batch) + parts.mean_loss(loss, old, replay)
            return parts.pooled_loss(loss, batch, replay, new, old)

        state, value, _ = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )
        return parts.remember(store_key, state, batch, value), {"loss": value}

    return Learner(
        init=partial(parts.init_with_memory, model, optimizer, memory_size),
        step=step,
        predict=partial(parts.predict, model),
    )
