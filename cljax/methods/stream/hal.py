"""Hindsight anchor learning."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax import buffers, trees
from cljax.checks import Count, Fraction, InputError, Positive, Weight, checked
from cljax.losses import cross_entropy, masked_mean, squared_error
from cljax.methods.common import descend
from cljax.methods.stream import parts
from cljax.types import EVALUATE, Array, Batch, Info, Key, Learner, Model, State, Tree


@checked
def hal(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    strength: Weight = 0.1,
    feature_decay: Fraction = 0.5,
    feature_weight: Weight = 0.1,
    anchors: Count = 200,
    anchor_steps: Count = 100,
    anchor_rate: Positive = 0.1,
) -> Learner:
    """ER, and a penalty on how a step would move the outputs at anchors (Chaudhry et al., 2021).

    At a stage's end, each of its classes gets an anchor: an input, learned from noise, that one
    more step on the memory would forget. The paper's memory is a ring; this one is a reservoir,
    as behind Buzzega et al.'s figures. The model needs `features`.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        strength: The weight, lambda, of the mean squared change at the anchors.
        feature_decay: The decay, beta, of the stage's running mean of features.
        feature_weight: The weight, gamma, that keeps an anchor's features near that mean.
        anchors: The most anchors kept. Newer ones replace the oldest.
        anchor_steps: The gradient steps that make an anchor.
        anchor_rate: Their size.
    """
    if (model_features := model.features) is None:
        raise InputError("hal needs a model with features: give from_linen the `head` layer's path")

    def features(key: Key, state: State, x: Array) -> Array:
        return model_features(key, state.params, state.model_state, x, mode=EVALUATE)[0]

    def init(key: Key, batch: Batch) -> State:
        state = parts.init_with_memory(model, optimizer, memory_size, key, batch)
        extras = {
            "anchors": buffers.empty(jnp.zeros(batch.x.shape[1:]), capacity=anchors),
            "features": jnp.zeros_like(features(key, state, batch.x)[0]),
            "classes": jnp.zeros(parts.zero_outputs(model, state, batch.x).shape[1], bool),
        }
        return replace(state, extras=extras)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        kept, replay = state.extras, parts.recall(draw_key, state.memory, replay_size)
        objective = partial(parts.pooled_loss, cross_entropy, batch, replay)
        value, gradient, model_state, _ = parts.loss_and_gradient(
            model_key, model, state, objective, batch, replay
        )
        at_anchors = partial(parts.outputs_of, model_key, model, state, x=kept["anchors"].data)

        def anchored() -> tuple[Array, Tree]:
            ahead = at_anchors(descend(optimizer, state, gradient).params)

            def drift(params: Tree) -> Array:
                change = squared_error(at_anchors(params), ahead)
                return strength * masked_mean(change, kept["anchors"].arrival >= 0)

            extra, pull = jax.value_and_grad(drift)(state.params)
            return value + extra, jax.tree.map(jnp.add, gradient, pull)

        total, whole = jax.lax.cond(kept["anchors"].seen > 0, anchored, lambda: (value, gradient))
        state = descend(optimizer, state, whole, model_state=model_state)
        mean = jax.vmap(masked_mean, (1, None))(features(model_key, state, batch.x), batch.mask)
        kept = kept | {
            "features": feature_decay * kept["features"] + (1 - feature_decay) * mean,
            "classes": kept["classes"] | parts.classes_in(batch, len(kept["classes"])),
        }
        state = parts.remember(store_key, replace(state, extras=kept), batch, total)
        return state, {"loss": total}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        draw_key, model_key, noise_key = jax.random.split(key, 3)
        kept, replay = state.extras, parts.recall(draw_key, state.memory, replay_size)
        objective = partial(parts.mean_loss, cross_entropy, batch=replay)
        hindsight = parts.train_on(model_key, model, optimizer, state, objective, replay)[0].params
        labels = jnp.arange(len(kept["classes"]))

        def anchor_loss(x: Array) -> Array:
            now, later = (
                cross_entropy(parts.outputs_of(model_key, model, state, params, x), labels)
                for params in (state.params, hindsight)
            )
            distance = jnp.square(features(model_key, state, x) - kept["features"][None]).sum()
            return (now - later).sum() + feature_weight * distance

        noise = jax.random.uniform(noise_key, (len(labels), *kept["anchors"].data.shape[1:]))
        learned = jax.lax.fori_loop(
            0, anchor_steps, lambda _, x: x - anchor_rate * jax.grad(anchor_loss)(x), noise
        )
        grown = buffers.ring_add(kept["anchors"], learned, kept["classes"])
        return replace(state, extras=trees.zeros_like(kept) | {"anchors": grown}), {}

    return Learner(init=init, step=step, predict=partial(parts.predict, model), end_stage=end_stage)
