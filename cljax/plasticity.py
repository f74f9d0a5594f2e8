"""Loss of plasticity: two remedies as optax transformations, and two signs of it in a network."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cljax import trees
from cljax.checks import Fraction, InputError, Weight, checked
from cljax.types import (
    EVALUATE,
    Array,
    Batch,
    Info,
    Key,
    Learner,
    Model,
    Scalar,
    State,
    Tree,
    no_hook,
)

__all__ = ["dormant", "effective_rank", "l2_init", "measured", "shrink_and_perturb"]

_EXAMPLES = 1000
"""How many of a stage's examples a network is measured on."""


@checked
def l2_init(strength: Weight = 1e-3) -> optax.GradientTransformation:
    """Adds the gradient of strength * |w - w_0|^2, where w_0 is what the optimiser began with.

    Chain it before the optimiser.

    Examples:
        >>> optimizer = optax.chain(l2_init(0.5), optax.sgd(0.1))
        >>> state = optimizer.init(jnp.ones(1))
        >>> round(float(optimizer.update(jnp.zeros(1), state, jnp.full(1, 3.0))[0][0]), 3)
        -0.2

    References:
        Kumar et al., 2023, "Maintaining Plasticity in Continual Learning via Regenerative
        Regularization".
    """

    def update(gradient: Tree, start: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return optax.tree.add_scale(gradient, 2 * strength, optax.tree.sub(params, start)), start

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


class _Noise(NamedTuple):
    key: Array
    deviations: Tree


@checked
def shrink_and_perturb(
    shrink: Fraction = 1e-4, perturb: Weight = 1e-2
) -> optax.GradientTransformation:
    """After each step, w <- (1 - shrink) w + perturb * noise. Chain it after the optimiser.

    Each array's noise is uniform, with the deviation of that array's initial values, so a bias
    that starts at zero gets none. Those values also seed it.

    Examples:
        >>> optimizer = optax.chain(optax.sgd(1.0), shrink_and_perturb(0.5, 0.0))
        >>> w = jnp.full(1, 3.0)
        >>> (w + optimizer.update(jnp.ones(1), optimizer.init(w), w)[0]).tolist()
        [1.0]

    References:
        Ash and Adams, 2020, "On Warm-Starting Neural Network Training".
    """

    def init(params: Tree) -> _Noise:
        params = trees.widened(params)
        bits = jax.tree.map(lambda w: jax.lax.bitcast_convert_type(w, jnp.uint32).sum(), params)
        key = jax.random.key(sum(jax.tree.leaves(bits), jnp.uint32(0)))
        return _Noise(jax.random.key_data(key), jax.tree.map(jnp.std, params))

    def update(updates: Tree, state: _Noise, params: Tree = None) -> tuple[Tree, _Noise]:
        key, own = jax.random.split(jax.random.wrap_key_data(state.key))

        def changed(key: Key, step: Array, w: Array, deviation: Array) -> Array:
            return step - shrink * (w + step) + perturb * deviation * _unit_noise(key, w.shape)

        keys = optax.tree.split_key_like(own, params)
        updates = jax.tree.map(changed, keys, updates, params, state.deviations)
        return updates, state._replace(key=jax.random.key_data(key))

    return optax.GradientTransformation(init, update)


def _unit_noise(key: Key, shape: tuple[int, ...]) -> Array:
    """A byte for each value. Drawing a whole word for each would triple a small network's step."""
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 4),), jnp.uint32)
    levels = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[:size].reshape(shape)
    return (levels - 127.5) / math.sqrt((256**2 - 1) / 12)


def dormant(activations: Array, mask: Array, threshold: Scalar = 0.025) -> Array:
    """Whether each unit's mean absolute activation is at most `threshold` of its layer's mean.

    Args:
        activations: One layer's [N, ..., units].
        mask: Which of the N examples count.

    Examples:
        >>> dormant(jnp.array([[0.0, 1.0], [0.0, 3.0]]), jnp.ones(2, bool)).tolist()
        [True, False]

    References:
        Sokar et al., 2023, "The Dormant Neuron Phenomenon in Deep Reinforcement Learning".
    """
    sizes = jnp.abs(activations).reshape(len(mask), -1, activations.shape[-1]).mean(1)
    totals = jnp.where(mask[:, None], sizes, 0).sum(0)
    return totals <= threshold * totals.mean()


def effective_rank(features: Array) -> Array:
    """The exponential of the entropy of the singular values of `features` [N, D], as shares.

    Examples:
        >>> round(float(effective_rank(jnp.diag(jnp.array([2.0, 2.0, 0.0])))), 3)
        2.0

    References:
        Roy and Vetterli, 2007, "The Effective Rank: A Measure of Effective Dimensionality".
    """
    values = jnp.linalg.svd(features.astype(jnp.float32), compute_uv=False)
    shares = values / jnp.maximum(values.sum(), 1e-30)
    return jnp.where(values.any(), jnp.exp(jax.scipy.special.entr(shares).sum()), 0)


def measured(learner: Learner, model: Model) -> Learner:
    """A stream learner that also reports on its network at the end of each stage.

    The stage's info gains "dormant_units", the share of the units that feed a dense layer and are
    `dormant`, and "feature_rank", the `effective_rank` of the last such layer's inputs. Both are
    over 1,000 of the stage's training examples.

    Examples:
        >>> import cljax
        >>> model, batch = cljax.networks.mlp(3), cljax.testing.toy_batch(shape=(2, 8))
        >>> learner, key = measured(cljax.sgd(model, optax.sgd(0.1)), model), jax.random.key(0)
        >>> sorted(learner.end_stage(key, learner.init(key, trees.take(batch, 0)), batch)[1])
        ['dormant_units', 'feature_rank']
    """
    if (dense_inputs := model.dense_inputs) is None:
        raise InputError("plasticity is measured at dense layers, so it needs a Flax module")

    def first(sample: Batch, examples: int) -> Batch:
        return trees.take(sample, slice(-(-examples // sample.mask.shape[1])))

    def begin_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        return learner.begin_stage(key, state, first(sample, learner.hook_size))

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        batch = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), first(sample, _EXAMPLES))
        weights = state.params, state.model_state
        inputs = [x for _, x in dense_inputs(key, *weights, batch.x, mode=EVALUATE)[0]]
        if not inputs:
            raise InputError("plasticity is measured at dense layers, and the model has none")
        asleep = jnp.concatenate([dormant(x, batch.mask) for x in inputs[1:] or inputs])
        features = jnp.where(batch.mask[:, None], inputs[-1].reshape(len(batch.mask), -1), 0)
        found = {"dormant_units": asleep.mean(), "feature_rank": effective_rank(features)}
        state, info = learner.end_stage(key, state, first(sample, learner.hook_size))
        return state, info | found

    hooks = {"end_stage": end_stage}
    if learner.begin_stage is not no_hook:
        hooks["begin_stage"] = begin_stage
    return replace(learner, hook_size=max(learner.hook_size, _EXAMPLES), **hooks)  # type: ignore[arg-type]
