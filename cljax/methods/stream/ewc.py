"""Online elastic weight consolidation."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from cljax import trees
from cljax.checks import AtOnce, Count, Fraction, Weight, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend
from cljax.methods.stream import parts
from cljax.methods.stream.anchoring import penalised
from cljax.types import Array, Batch, Info, Key, Learner, Model, State, Tree


@checked
def ewc(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    strength: Weight = 0.7,
    decay: Fraction = 1.0,
    fisher: Literal["label", "exact"] = "label",
    fisher_examples: Count = 2000,
    chunk_size: AtOnce = 32,
) -> Learner:
    """Holds weights near the last stage's, by their Fisher information (Schwarz et al., 2018).

    The Fisher is estimated from some of a stage's batches, not from all of them.

    Args:
        strength: The weight, lambda, of sum(F (theta - anchor)^2).
        decay: What a stage's end multiplies the earlier Fisher by, gamma.
        fisher: Square the true label's gradient and weight it by its probability, as Mammoth
            does, or sum that over every class, which is the exact diagonal.
        fisher_examples: The examples, rounded up to whole batches, behind each stage's Fisher.
        chunk_size: The per-example gradients computed at once.
    """

    def init(key: Key, batch: Batch) -> State:
        state = parts.init_plain(model, optimizer, key, batch)
        zeros = partial(trees.zeros_like, state.params)
        return replace(state, extras={"anchor": zeros(), "importance": zeros()})

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        objective = partial(parts.mean_loss, cross_entropy, batch=batch)
        value, gradient, model_state, _ = parts.loss_and_gradient(
            key, model, state, objective, batch
        )
        value, gradient = penalised(
            value, gradient, state.params, **state.extras, strength=strength
        )
        return descend(optimizer, state, gradient, model_state=model_state), {"loss": value}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        def log_probability(params: Tree, x: Array, label: Array) -> Array:
            return -cross_entropy(
                parts.outputs_of(key, model, state, params, x[None]), label[None]
            )[0]

        def of_label(example: Batch, label: Array) -> Tree:
            log_p, gradient = jax.value_and_grad(log_probability)(state.params, example.x, label)
            weight = jnp.where(example.mask, jnp.exp(log_p), 0)
            return jax.tree.map(lambda g: weight * g**2, gradient)

        def of_example(example: Batch) -> Tree:
            if fisher == "label":
                return of_label(example, example.y)
            labels = jnp.arange(parts.zero_outputs(model, state, example.x[None]).shape[1])
            return trees.sum_over(partial(of_label, example), labels, 1)

        examples = parts.flattened(sample)
        count = jnp.maximum(examples.mask.sum(), 1)
        importance = jax.tree.map(
            lambda old, new: decay * old + new / count,
            state.extras["importance"],
            trees.sum_over(of_example, examples, chunk_size),
        )
        return replace(state, extras={"anchor": state.params, "importance": importance}), {}

    return Learner(
        init=init,
        step=step,
        predict=partial(parts.predict, model),
        end_stage=end_stage,
        hook_size=fisher_examples,
    )
