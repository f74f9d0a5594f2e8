"""Recycling dormant units."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax import parts
from cljax.checks import Count, Fraction, InputError, checked
from cljax.losses import cross_entropy
from cljax.methods.stream.sgd import sgd
from cljax.plasticity import dormant
from cljax.types import EVALUATE, Array, Batch, Info, Key, Learner, Loss, Model, State, Tree

Path = tuple[str, ...]


@checked
def redo(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    threshold: Fraction = 0.025,
    period: Count = 1000,
    loss: Loss = cross_entropy,
) -> Learner:
    """ReDo: plain training, which every so often starts its dormant units afresh.

    A unit between two dense layers is dormant if, over the step's batch::

        its mean |activation| <= threshold * the mean of that over its layer

    Its incoming weights are drawn anew, and its outgoing ones become zero, so the outputs barely
    change. The optimiser's state for both starts again.

    Args:
        threshold: How inactive a dormant unit is. With 0, only dead units are.
        period: The steps between resets.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.redo(model, optax.adam(0.01), period=1)
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, batch), batch)
        >>> int(state.extras["steps"])
        1

    References:
        Sokar et al., 2023, "The Dormant Neuron Phenomenon in Deep Reinforcement Learning".
    """
    plain = sgd(model, optimizer, loss=loss)

    def recycled(key: Key, state: State, batch: Batch) -> State:
        incoming, outgoing = _dormant_weights(key, model, state, batch, threshold)
        params = _replaced(state.params, model.init(key, batch.x)[0], incoming)
        params = _replaced(params, jax.tree.map(jnp.zeros_like, params), outgoing)
        opt_state = _replaced(state.opt_state, optimizer.init(params), incoming + outgoing)
        return replace(state, params=params, opt_state=opt_state)

    def init(key: Key, batch: Batch) -> State:
        return replace(plain.init(key, batch), extras={"steps": jnp.int32(0)})

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        state, info = plain.step(key, state, batch)
        state = parts.with_extras(state, steps=state.extras["steps"] + 1)
        is_due = (state.extras["steps"] % period == 0) & batch.mask.any()
        arguments = jax.random.fold_in(key, 1), state, batch
        return jax.lax.cond(is_due, recycled, lambda key, same, _: same, *arguments), info

    return replace(plain, init=init, step=step)


def _dormant_weights(
    key: Key, model: Model, state: State, batch: Batch, threshold: float
) -> tuple[list[tuple[Path, Array]], list[tuple[Path, Array]]]:
    """The arrays that lead into dormant units and out of them, with masks of those entries."""
    layers: Tree = []
    if model.dense_inputs:
        weights = state.params, state.model_state
        layers, _ = model.dense_inputs(key, *weights, batch.x, mode=EVALUATE, mask=batch.mask)
    incoming, outgoing = [], []
    for (before, _), (after, units) in itertools.pairwise(layers):
        kernel = parts.head_of(replace(model, head=before), state.params, "redo")["kernel"]
        if kernel.shape[1] == units.shape[-1]:
            asleep = dormant(units, batch.mask, threshold)
            incoming += [((*before, "kernel"), asleep[None]), ((*before, "bias"), asleep)]
            outgoing += [((*after, "kernel"), asleep[:, None])]
    if not outgoing:
        raise InputError("redo resets units between two dense layers, and this model has none")
    return incoming, outgoing


def _replaced(old: Tree, new: Tree, masks: list[tuple[Path, Array]]) -> Tree:
    """An optimiser keeps its copies of a weight under paths that end like the weight's own."""

    def leaf(path: Tree, kept: Array, fresh: Array) -> Array:
        names = tuple(getattr(entry, "key", None) for entry in path)
        for ending, mask in masks:
            if names[-len(ending) :] == ending and kept.ndim == mask.ndim:
                kept = jnp.where(mask, fresh, kept).astype(kept.dtype)
        return kept

    return jax.tree.map_with_path(leaf, old, new)
