"""Online elastic weight consolidation."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import parts, trees
from cljax.checks import AtOnce, Fraction, Natural, Weight, checked
from cljax.losses import cross_entropy
from cljax.types import Array, Batch, Fold, Info, Key, Learner, Model, State, Tree


@checked
def ewc(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    strength: Weight = 0.7,
    decay: Fraction = 1.0,
    fisher: Literal["label", "exact"] = "label",
    fisher_examples: Natural = 2000,
    chunk_size: AtOnce = 32,
) -> Learner:
    """Online EWC: holds each weight near the last stage's, by its Fisher information.

    With weights w, the loss and the update at a stage's end are::

        L = mean CE(f(x), y) + strength * sum F (w - anchor)^2
        F <- decay * F + mean over examples of sum_c p(c | x) (d log p(c | x) / dw)^2
        anchor <- w

    By default, the sum over classes c has the true label's term alone, as in Mammoth, and the mean
    is over the stage's first examples. `fisher="exact", fisher_examples=0` is the full diagonal.

    Args:
        strength: The weight, lambda, of sum(F (theta - anchor)^2).
        decay: What a stage's end multiplies the earlier Fisher by, gamma.
        fisher: Square the true label's gradient and weight it by its probability, as Mammoth
            does, or sum that over every class, which is the exact diagonal.
        fisher_examples: The examples, rounded up to whole batches, behind each stage's Fisher;
            0 means every example of the stage, once each.
        chunk_size: The per-example gradients computed at once.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.ewc(model, optax.sgd(0.1), strength=10.0)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> state.extras["importance"]["head"]["bias"].tolist()  # Nothing is held in stage 1.
        [0.0, 0.0, 0.0]

    References:
        Schwarz et al., 2018, "Progress & Compress: A scalable framework for continual learning".
    """

    def start(key: Key, state: State) -> tuple[Tree, Array]:
        return trees.zeros_like(trees.widened(state.params)), jnp.int32(0)

    def add(key: Key, state: State, total: Tree, batch: Batch) -> Tree:
        of_example = partial(_fisher, key, model, state, fisher == "exact")
        found = trees.sum_over(of_example, batch, chunk_size), batch.mask.sum()
        return optax.tree.add(total, found)

    def finish(key: Key, state: State, total: Tree) -> tuple[State, Info]:
        sums, count = total[0], jnp.maximum(total[1], 1)
        earlier = state.extras["importance"]
        importance = jax.tree.map(lambda old, new: decay * old + new / count, earlier, sums)
        return replace(state, extras={"anchor": state.params, "importance": importance}), {}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        return finish(key, state, add(key, state, start(key, state), parts.flattened(sample)))

    def init(key: Key, batch: Batch) -> State:
        state = parts.initial_state(model, optimizer, key, batch)
        extras = {"anchor": trees.zeros_like(state.params), "importance": start(key, state)[0]}
        return replace(state, extras=extras)

    step = partial(parts.penalised_step, model, optimizer, cross_entropy, strength)
    learner = Learner(init=init, step=step, predict=partial(parts.predict, model))
    if fisher_examples:
        return replace(learner, end_stage=end_stage, hook_size=fisher_examples, hook_padding=True)
    return replace(learner, review=Fold(start=start, add=add, finish=finish))


def _fisher(key: Key, model: Model, state: State, exact: bool, example: Batch) -> Tree:
    """One example's term of the Fisher's diagonal, or zeros if it is padding."""
    x = example.x[None]

    def log_probability(params: Tree, label: Array) -> Array:
        return -cross_entropy(parts.outputs_of(key, model, state, params, x), label[None])[0]

    def of_label(label: Array) -> Tree:
        log_p, gradient = jax.value_and_grad(log_probability)(state.params, label)
        weight = jnp.where(example.mask, jnp.exp(log_p), 0)
        return jax.tree.map(lambda g: weight * g**2, trees.widened(gradient))

    if not exact:
        return of_label(example.y)
    return trees.sum_over(of_label, jnp.arange(parts.zero_outputs(model, state, x).shape[1]), 1)
