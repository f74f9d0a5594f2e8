"""Averaged gradient episodic memory."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

from cljax import parts, trees
from cljax.checks import Count, checked
from cljax.losses import cross_entropy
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
    """A-GEM: removes the part of a gradient that would raise the loss on the memory.

    With g the batch's gradient, and r the gradient on a draw from the memory::

        g <- g - min(g . r, 0) / (r . r) * r

    The paper's memory holds finished stages only, in equal shares. Here each stage's end offers
    up to `memory_size` of its examples, once each, to a reservoir, so shares are equal on average.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples behind the reference gradient.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.agem(model, optax.sgd(0.1), memory_size=20)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> sample = cljax.testing.toy_batch(shape=(2, 8))  # Two batches of the stage.
        >>> state, info = jax.jit(learner.end_stage)(key, state, sample)
        >>> int(state.memory.size)
        16

    References:
        Chaudhry et al., 2019, "Efficient Lifelong Learning with A-GEM".
    """

    def init(key: Key, batch: Batch) -> State:
        state = parts.initial_state(model, optimizer, key, batch)
        return parts.with_memory(state, batch, memory_size)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, replay_key = jax.random.split(key, 3)
        value, gradient, model_state = parts.mean_gradient(model_key, model, state, loss, batch)
        replay = parts.recall(draw_key, state.memory, replay_size)
        reference = parts.mean_gradient(replay_key, model, state, loss, replay)[1]
        gradient, reference = trees.widened((gradient, reference))
        conflict = jnp.minimum(trees.dot(gradient, reference), 0)
        along = conflict / jnp.maximum(trees.dot(reference, reference), 1e-30)
        gradient = optax.tree.add_scale(gradient, -along, reference)
        return parts.descend(optimizer, state, gradient, model_state=model_state), {"loss": value}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        examples = trees.take(parts.flattened(sample), slice(memory_size))
        return parts.remember(key, state, examples, jnp.zeros(())), {}

    predict = partial(parts.predict, model)
    return Learner(
        init=init,
        step=step,
        predict=predict,
        end_stage=end_stage,
        hook_size=memory_size,
        hook_padding=True,
    )
