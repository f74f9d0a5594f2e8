"""Memory-aware synapses."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax import parts, trees
from cljax.checks import AtOnce, Count, Weight, checked
from cljax.losses import cross_entropy
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, State, Tree


@checked
def mas(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    strength: Weight = 0.1,
    importance_examples: Count = 2000,
    chunk_size: AtOnce = 32,
    loss: Loss = cross_entropy,
) -> Learner:
    """MAS: holds each weight by how much the outputs depend on it, which needs no labels.

    With weights w, the loss and the update at a stage's end are::

        L = mean loss(f(x), y) + strength * sum importance (w - anchor)^2
        importance <- the mean over the stages so far of mean_x |d |f(x)|^2 / dw|
        anchor <- w

    The absolute value is of each example's gradient, as in the paper. Its authors' code, and
    Avalanche, take that of a batch's. The paper's strength of 1 diverges under SGD at usual rates.

    Args:
        strength: The weight, lambda, of sum(importance (theta - anchor)^2).
        importance_examples: The examples, rounded up to whole batches, behind a stage's importance.
        chunk_size: The per-example gradients computed at once.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.mas(model, optax.sgd(0.1))
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> sample = cljax.testing.toy_batch(shape=(2, 8))  # Two batches of the stage.
        >>> state, info = jax.jit(learner.end_stage)(key, state, sample)
        >>> bool((state.extras["importance"]["head"]["bias"] > 0).all())
        True

    References:
        Aljundi et al., 2018, "Memory Aware Synapses: Learning what (not) to forget".
    """

    def init(key: Key, batch: Batch) -> State:
        state = parts.initial_state(model, optimizer, key, batch)
        anchor = trees.widened(state.params)
        extras = {"anchor": anchor, "importance": trees.zeros_like(anchor), "stages": jnp.int32(0)}
        return replace(state, extras=extras)

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        def sensitivity(example: Batch) -> Tree:
            def size(params: Tree) -> Array:
                return jnp.square(
                    parts.outputs_of(key, model, state, params, example.x[None])
                ).sum()

            gradient = trees.widened(jax.grad(size)(state.params))
            return jax.tree.map(lambda g: jnp.where(example.mask, jnp.abs(g), 0), gradient)

        sums = trees.sum_over(sensitivity, parts.flattened(sample), chunk_size)
        count, stages = jnp.maximum(sample.mask.sum(), 1), state.extras["stages"] + 1
        importance = jax.tree.map(
            lambda old, new: old + (new / count - old) / stages, state.extras["importance"], sums
        )
        extras = {"anchor": trees.widened(state.params), "importance": importance, "stages": stages}
        return replace(state, extras=extras), {}

    return Learner(
        init=init,
        step=partial(parts.penalised_step, model, optimizer, loss, strength),
        predict=partial(parts.predict, model),
        end_stage=end_stage,
        hook_size=importance_examples,
        hook_padding=True,
    )
