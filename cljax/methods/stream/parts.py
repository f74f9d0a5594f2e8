"""The parts from which stream methods are built."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from cljax import buffers, trees
from cljax.buffers import Buffer
from cljax.losses import masked_mean
from cljax.methods.common import descend, initial_state, once
from cljax.types import EVALUATE, TRAIN, Array, Batch, Key, Loss, Model, Prediction, State, Tree

Optimizer: TypeAlias = optax.GradientTransformation


def joined(*batches: Batch) -> Batch:
    """One batch of several, so that a step makes a single pass through the network."""
    return trees.concatenate(*batches)


def mean_loss(loss: Loss, outputs: Array, batch: Batch) -> Array:
    return masked_mean(loss(outputs, batch.y), batch.mask)


def pooled_loss(loss: Loss, batch: Batch, replay: Batch, new: Array, old: Array) -> Array:
    """ER's loss: one mean over the outputs on a batch, `new`, and on a replay, `old`."""
    return mean_loss(loss, jnp.concatenate([new, old]), joined(batch, replay))


def flattened(sample: Batch) -> Batch:
    """A hook's stack of batches as one batch."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), sample)


def classes_in(batch: Batch, classes: int) -> Array:
    """Whether each class is in the batch [classes]."""
    return jnp.zeros(classes, bool).at[batch.y].max(batch.mask)


def loss_and_gradient(
    key: Key,
    model: Model,
    state: State,
    objective: Callable[..., Array],
    *batches: Batch,
) -> tuple[Array, Tree, Tree, list[Array]]:
    """Differentiates `objective`, a function of the outputs on each of `batches`.

    Returns:
        Its value and gradient, the new model state, and those outputs.
    """
    together = joined(*batches)

    def forward(params: Tree) -> tuple[Array, tuple[Tree, list[Array]]]:
        outputs, model_state = model.apply(
            key, params, state.model_state, together.x, mode=TRAIN, mask=together.mask
        )
        parts = list(jax.lax.split(outputs, [len(batch.mask) for batch in batches]))
        return objective(*parts), (model_state, parts)

    (value, (model_state, outputs)), gradient = jax.value_and_grad(forward, has_aux=True)(
        state.params
    )
    return value, gradient, model_state, outputs


def train_on(
    key: Key,
    model: Model,
    optimizer: Optimizer,
    state: State,
    objective: Callable[..., Array],
    *batches: Batch,
) -> tuple[State, Array, list[Array]]:
    """One step on `objective`. Returns the state, and the value and outputs before the step."""
    value, gradient, model_state, outputs = loss_and_gradient(
        key, model, state, objective, *batches
    )
    return descend(optimizer, state, gradient, model_state=model_state), value, outputs


def outputs_of(key: Key, model: Model, state: State, params: Tree, x: Array) -> Array:
    """The outputs under `params`, with no dropout and with running statistics."""
    return model.apply(key, params, state.model_state, x, mode=EVALUATE)[0]


def zero_outputs(model: Model, state: State, x: Array) -> Array:
    """Zeros shaped like the outputs on `x`."""
    forward = functools.partial(outputs_of, jax.random.key(0), model, state, state.params)
    return trees.zeros_like(jax.eval_shape(forward, x))


def predict(
    model: Model, key: Key, state: State, x: Array, *, support: Batch | None = None
) -> Prediction:
    if support is not None:
        raise TypeError("a stream method does not adapt, so it takes no support set")
    outputs = outputs_of(key, model, state, state.params, x)
    return Prediction(outputs=outputs[None], weights=jnp.ones(1))


def init_plain(model: Model, optimizer: Optimizer, key: Key, batch: Batch) -> State:
    return initial_state(key, model, optimizer, batch.x)


def init_with_memory(
    model: Model, optimizer: Optimizer, capacity: int, key: Key, batch: Batch
) -> State:
    memory = buffers.empty(trees.take(examples_of(batch), 0), capacity=capacity)
    return initial_state(key, model, optimizer, batch.x, memory=memory)


def init_with_logits(
    model: Model, optimizer: Optimizer, capacity: int, key: Key, batch: Batch
) -> State:
    state = init_plain(model, optimizer, key, batch)
    examples = examples_of(batch, logits=zero_outputs(model, state, batch.x))
    return replace(state, memory=buffers.empty(trees.take(examples, 0), capacity=capacity))


def examples_of(batch: Batch, **side_data: Any) -> dict[str, Array]:
    """A batch as the memory stores it."""
    return {"x": batch.x, "y": batch.y, **side_data}


def recall(key: Key, memory: Buffer, size: int, draws: int = 1) -> Batch:
    examples, mask = buffers.sample(key, memory, size=size, draws=draws)
    return Batch(x=examples["x"], y=examples["y"], mask=mask)


def remember(key: Key, state: State, batch: Batch, after: Array, **side_data: Any) -> State:
    """Offers a batch to the reservoir, once `after`, such as the step's loss, is known."""
    examples = examples_of(batch, **side_data)
    memory = buffers.reservoir_add(key, state.memory, examples, once(after, batch.mask))
    return replace(state, memory=memory)
