"""Synaptic intelligence."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax import trees
from cljax.checks import Positive, Weight, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend
from cljax.methods.stream import parts
from cljax.methods.stream.anchoring import penalised
from cljax.types import Batch, Info, Key, Learner, Loss, Model, State


@checked
def si(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    strength: Weight = 1.0,
    damping: Positive = 1.0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Holds each weight by how much its movement lowered the loss (Zenke et al., 2017).

    A weight's credit is the path integral of minus the loss's gradient along its updates. A
    stage's negative credit counts as zero, since a negative penalty would have no minimum.

    Args:
        strength: The weight, c, of sum(importance (theta - anchor)^2).
        damping: The xi that is added to a weight's squared movement over a stage.
    """

    def init(key: Key, batch: Batch) -> State:
        state = parts.init_plain(model, optimizer, key, batch)
        zeros = partial(trees.zeros_like, state.params)
        anchor = jax.tree.map(jnp.copy, state.params)
        return replace(state, extras={"anchor": anchor, "importance": zeros(), "credit": zeros()})

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        kept, objective = state.extras, partial(parts.mean_loss, loss, batch=batch)
        value, gradient, model_state, _ = parts.loss_and_gradient(
            key, model, state, objective, batch
        )
        value, whole = penalised(
            value, gradient, state.params, kept["anchor"], kept["importance"], strength
        )
        moved = descend(optimizer, state, whole, model_state=model_state)
        credit = jax.tree.map(
            lambda c, g, new, old: c - g * (new - old),
            kept["credit"],
            gradient,
            moved.params,
            state.params,
        )
        return replace(moved, extras=kept | {"credit": credit}), {"loss": value}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        kept = state.extras
        importance = jax.tree.map(
            lambda old, credit, p, a: old + jnp.maximum(credit, 0) / ((p - a) ** 2 + damping),
            kept["importance"],
            kept["credit"],
            state.params,
            kept["anchor"],
        )
        credit = trees.zeros_like(state.params)
        extras = {"anchor": state.params, "importance": importance, "credit": credit}
        return replace(state, extras=extras), {}

    return Learner(init=init, step=step, predict=partial(parts.predict, model), end_stage=end_stage)
