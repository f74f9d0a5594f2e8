"""Hindsight anchor learning."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import buffers, parts, trees
from cljax.checks import Count, Fraction, Positive, Weight, checked
from cljax.losses import cross_entropy, masked_mean, squared_error
from cljax.types import Array, Batch, Info, Key, Learner, Model, State, Tree


@checked
def hal(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    offer: Literal["always", "once"] = "always",
    strength: Weight = 0.1,
    feature_decay: Fraction = 0.5,
    feature_weight: Weight = 0.1,
    anchors: Count = 200,
    anchor_steps: Count = 100,
    anchor_rate: Positive = 0.1,
) -> Learner:
    """Hindsight anchor learning: replay, and a penalty on how a step would move some anchors.

    Let w' be the weights w after a step of `er`, held constant. Over the anchors e::

        L = er's loss + strength * mean_e (f(e; w) - f(e; w'))^2

    At a stage's end, each of its classes c gets an anchor: an input, learned from noise, that the
    weights w_M after one more step on the memory would forget. With phi the model's `features`,
    and m their running mean over the stage, it descends::

        CE(f(e; w), c) - CE(f(e; w_M), c) + feature_weight * |phi(e) - m|^2

    The paper's memory is a ring. This one is a reservoir, as behind Buzzega et al.'s figures.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.
        strength: The weight, lambda, of the mean squared change at the anchors.
        feature_decay: The decay, beta, of the stage's running mean of features.
        feature_weight: The weight, gamma, that keeps an anchor's features near that mean.
        anchors: The most anchors kept. Newer ones replace the oldest.
        anchor_steps: The gradient steps that make an anchor.
        anchor_rate: Their size.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.hal(model, optax.sgd(0.1), anchors=20)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> state.extras["anchors"].data.shape  # Anchors are inputs.
        (20, 4)

    References:
        Chaudhry et al., 2021, "Using Hindsight to Anchor Past Knowledge in Continual Learning".
    """
    body, predict = parts.body_of(model, "hal"), partial(parts.predict, model)
    return _Hal(**locals()).learner(asks_fresh=offer == "once")


class _Hal(parts.Algorithm):
    def features(self, key: Key, state: State, x: Array) -> Array:
        return trees.widened(parts.outputs_of(key, self.body, state, state.params, x))

    def init(self, key: Key, batch: Batch) -> State:
        state = parts.initial_state(self.model, self.optimizer, key, batch)
        extras = {
            "anchors": buffers.empty(jnp.zeros(batch.x.shape[1:]), capacity=self.anchors),
            "features": jnp.zeros_like(self.features(key, state, batch.x)[0]),
            "classes": jnp.zeros(parts.zero_outputs(self.model, state, batch.x).shape[1], bool),
        }
        return parts.with_memory(replace(state, extras=extras), batch, self.memory_size)

    def step(self, key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, key, store_key = jax.random.split(key, 3)
        kept, replay = state.extras, parts.recall(draw_key, state.memory, self.replay_size)
        objective = partial(parts.pooled_loss, cross_entropy, batch, replay)
        value, gradient, model_state, _ = parts.loss_and_gradient(
            key, self.model, state, objective, batch, replay
        )
        at_anchors = partial(parts.outputs_of, key, self.model, state, x=kept["anchors"].data)

        def anchored() -> tuple[Array, Tree]:
            ahead = at_anchors(parts.descend(self.optimizer, state, gradient).params)

            def drift(params: Tree) -> Array:
                change = squared_error(at_anchors(params), ahead)
                return self.strength * masked_mean(change, kept["anchors"].arrival >= 0)

            return optax.tree.add((value, gradient), jax.value_and_grad(drift)(state.params))

        total, whole = jax.lax.cond(kept["anchors"].seen > 0, anchored, lambda: (value, gradient))
        state = parts.descend(self.optimizer, state, whole, model_state=model_state)
        mean = jax.vmap(masked_mean, (1, None))(self.features(key, state, batch.x), batch.mask)
        kept = kept | {
            "features": self.feature_decay * kept["features"] + (1 - self.feature_decay) * mean,
            "classes": kept["classes"] | parts.classes_in(batch, len(kept["classes"])),
        }
        state = parts.remember(store_key, replace(state, extras=kept), batch, total, self.offer)
        return state, {"loss": total}

    def end_stage(self, key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        draw_key, key, noise_key = jax.random.split(key, 3)
        kept, replay = state.extras, parts.recall(draw_key, state.memory, self.replay_size)
        objective = partial(parts.mean_loss, cross_entropy, batch=replay)
        hindsight, _, _ = parts.train_on(key, self.model, self.optimizer, state, objective, replay)
        labels = jnp.arange(len(kept["classes"]))

        def anchor_loss(x: Array) -> Array:
            now, later = (
                cross_entropy(parts.outputs_of(key, self.model, state, params, x), labels)
                for params in (state.params, hindsight.params)
            )
            distance = jnp.square(self.features(key, state, x) - kept["features"][None]).sum()
            return (now - later).sum() + self.feature_weight * distance

        noise = jax.random.uniform(noise_key, (len(labels), *kept["anchors"].data.shape[1:]))
        learned = jax.lax.fori_loop(
            0,
            self.anchor_steps,
            lambda _, x: x - self.anchor_rate * jax.grad(anchor_loss)(x),
            noise,
        )
        grown = buffers.ring_add(kept["anchors"], learned, kept["classes"])
        return replace(state, extras=trees.zeros_like(kept) | {"anchors": grown}), {}
