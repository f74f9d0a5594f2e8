"""iCaRL's frame, which BiC and WA share: a teacher, and a memory of each class's exemplars."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax import buffers, trees
from cljax.checks import InputError
from cljax.losses import masked_mean
from cljax.parts import distillation, steps
from cljax.parts.replay import examples_of, recall
from cljax.types import Array, Batch, Info, Key, Learner, Model, State
from cljax.vectors import unit_length


def exemplar_learner(
    model: Model,
    optimizer: steps.Optimizer,
    objective: Callable[[State, Array, Array, Array], Array],
    memory_size: int,
    memory_per_class: int,
    replay_size: int,
    candidates: int,
    mixing: str = "union",
    *,
    trainable: Callable[[State, Batch], Array] = lambda state, batch: batch.mask,
) -> Learner:
    """A learner that trains on a stage and its memory together, and then herds new exemplars.

    With N examples in the stage and M in the memory, a step descends::

        (N * the mean over its batch + M * the mean over a draw) / (N + M)

    That estimates the mean over their union, which the papers shuffle together.

    Args:
        model: It must have `features`.
        objective: (state, logits, the teacher's logits, labels) -> each example's loss.
        memory_per_class: If not 0, the most exemplars of one class.
        candidates: The most examples of a stage that are counted in N, and herded from.
        mixing: With "equal", the batch and the draw count equally, whatever N and M are.
        trainable: (state, batch or draw) -> which of its examples to train on.
    """
    body = steps.body_of(model, "herding")

    def init(key: Key, batch: Batch) -> State:
        state = steps.initial_state(model, optimizer, key, batch)
        state = distillation.with_teacher(model, state, batch)
        if memory_size < (classes := len(state.extras["old"])):
            raise InputError(f"a memory of {memory_size} cannot hold each of {classes} classes")
        example = trees.take(examples_of(batch), 0)
        memory = buffers.empty(example, capacity=memory_size, removable=True)
        return steps.with_extras(replace(state, memory=memory), stage_size=jnp.int32(0))

    def begin_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        state = distillation.with_classes_of(state, steps.flattened(sample))
        return steps.with_extras(state, stage_size=sample.mask.sum(dtype=jnp.int32)), {}

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, key = jax.random.split(key)
        state = distillation.with_classes_of(state, batch)
        both = steps.joined(batch, recall(draw_key, state.memory, replay_size))
        both = replace(both, mask=trainable(state, both))
        taught = distillation.teacher_outputs(key, model, state, both)
        is_new = jnp.arange(len(both.mask)) < len(batch.mask)
        stored = state.memory.size
        share = stored / (stored + jnp.maximum(state.extras["stage_size"], len(batch.mask)))
        share = (stored > 0) / 2 if mixing == "equal" else share

        def over_the_union(logits: Array) -> Array:
            each = objective(state, logits, taught, both.y)
            new, old = (masked_mean(each, both.mask & part) for part in (is_new, ~is_new))
            return (1 - share) * new + share * old

        state, value, _ = steps.train_on(key, model, optimizer, state, over_the_union, both)
        return state, {"loss": value}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        state = distillation.with_classes_of(state, steps.flattened(sample))
        current, stored = state.extras["current"], stored_examples(state.memory)
        quota = memory_size // jnp.maximum(distillation.seen_classes(state).sum(), 1)
        quota = jnp.minimum(quota, memory_per_class or memory_size)
        # A class that comes back chooses among its exemplars and its new examples.
        returning = replace(stored, mask=stored.mask & current[stored.y])
        pool = steps.joined(returning, steps.flattened(sample))
        features = unit_length(steps.outputs_in_chunks(key, body, state, pool.x))
        ranks = buffers.herding_ranks(features, pool.y, pool.mask, quota, classes=len(current))
        best = jnp.argsort(ranks)[:memory_size]
        memory = buffers.trim(state.memory, jnp.where(current, 0, quota))
        memory = buffers.append(memory, trees.take(examples_of(pool), best), ranks[best] < quota)
        return distillation.next_teacher(replace(state, memory=memory)), {}

    return Learner(
        init=init,
        step=step,
        predict=partial(distillation.predict_seen, model),
        begin_stage=begin_stage,
        end_stage=end_stage,
        hook_size=candidates,
        hook_padding=True,
    )


def stored_examples(memory: buffers.Buffer) -> Batch:
    """A whole memory as one batch, with its empty slots masked."""
    return Batch(x=memory.data["x"], y=memory.data["y"], mask=memory.arrival >= 0)
