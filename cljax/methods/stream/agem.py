"""Averaged gradient episodic memory."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

from cljax import trees
from cljax.checks import Count, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend
from cljax.methods.stream import parts
from cljax.types import Batch, Info, Key, Learner, Loss, Model, State


@checked
def agem(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    loss: Loss = cross_entropy,
) -> Learner:
    """Removes the part of a gradient that would raise the memory's loss (Chaudhry et al., 2019).

    The paper's memory holds finished stages only, in equal shares. So does this one: each stage's
    end offers `memory_size` of its examples to a reservoir.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples behind the reference gradient.
    """

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, replay_key = jax.random.split(key, 3)
        replay = parts.recall(draw_key, state.memory, replay_size)
        value, gradient, model_state, _ = parts.loss_and_gradient(
            model_key, model, state, partial(parts.mean_loss, loss, batch=batch), batch
        )
        _, reference, _, _ = parts.loss_and_gradient(
            replay_key, model, state, partial(parts.mean_loss, loss, batch=replay), replay
        )
        conflict = jnp.minimum(trees.dot(gradient, reference), 0)
        along = conflict / jnp.maximum(trees.dot(reference, reference), 1e-30)
        gradient = optax.tree.add_scale(gradient, -along, reference)
        return descend(optimizer, state, gradient, model_state=model_state), {"loss": value}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        examples = trees.take(parts.flattened(sample), slice(memory_size))
        return parts.remember(key, state, examples, jnp.zeros(())), {}

    return Learner(
        init=partial(parts.init_with_memory, model, optimizer, memory_size),
        step=step,
        predict=partial(parts.predict, model),
        end_stage=end_stage,
        hook_size=memory_size,
    )
