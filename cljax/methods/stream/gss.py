"""Greedy gradient-based sample selection."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cljax import buffers, parts, trees
from cljax.checks import Count, checked
from cljax.losses import cross_entropy, masked_mean
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, State, Tree

_CHUNK = 16
_FIRST_SCORE = 0.1  # The authors' score for the first batch, which has nothing to be compared with.


@checked
def gss(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    offer: Literal["always", "once"] = "always",
    comparisons: Count = 10,
    loss: Loss = cross_entropy,
) -> Learner:
    """Greedy GSS: replay whose memory prefers examples with unusual gradients.

    It trains as `er` does. With g_j the gradients of a few stored examples, a batch or an example
    with gradient g scores::

        score = 1 + max_j cosine(g, g_j)

    `buffers.scored_add` then decides what is stored. A full memory ignores any batch that scores 1
    or more, which the signs of the inner products show. One forward-mode pass gives those, so
    per-example gradients are computed only for the batches that can enter. This is the paper's
    greedy form, and not its quadratic program.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.
        comparisons: The stored examples that a gradient is compared with.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.gss(model, optax.sgd(0.1), memory_size=20)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> state.memory.scores.shape
        (20,)

    References:
        Aljundi et al., 2019, "Gradient based sample selection for online continual learning".
    """

    def init(key: Key, batch: Batch) -> State:
        example = trees.take(parts.examples_of(batch), 0)
        memory = buffers.scored_empty(example, capacity=memory_size)
        return replace(parts.initial_state(model, optimizer, key, batch), memory=memory)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, compare_key, store_key = jax.random.split(key, 4)
        replay = parts.recall(draw_key, state.memory, replay_size)
        objective = partial(parts.pooled_loss, loss, batch, replay)
        state, value, _ = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )

        def losses(params: Tree, examples: Batch) -> Array:
            return loss(parts.outputs_of(model_key, model, state, params, examples.x), examples.y)

        stored = parts.recall(compare_key, state.memory, comparisons)
        batch = replace(batch, mask=parts.offered(batch, offer))
        batch_score, scores = _scores(losses, state, batch, stored)
        offers = parts.examples_of(batch), parts.ordered_after(value + batch_score, batch.mask)
        memory = buffers.scored_add(
            store_key, state.memory, *offers, batch_score=batch_score, scores=scores
        )
        return replace(state, memory=memory), {"loss": value, "batch_score": batch_score}

    predict = partial(parts.predict, model)
    return Learner(init=init, step=step, predict=predict, asks_fresh=offer == "once")


def _scores(
    losses: Callable[[Tree, Batch], Array], state: State, batch: Batch, stored: Batch
) -> tuple[Array, Array]:
    """The batch's score and its examples'. Those that the memory cannot use are left at 1."""
    params, memory = state.params, state.memory
    gradient = jax.grad(lambda p: masked_mean(losses(p, batch), batch.mask))(params)
    _, products = jax.jvp(lambda p: losses(p, stored), (params,), (gradient,))
    opposed = jnp.all(products < 0, where=stored.mask)
    overflows = memory.seen + batch.mask.sum() > memory.capacity
    ones = jnp.ones(len(batch.mask))

    def direction(tree: Tree) -> Array:
        flat = ravel_pytree(trees.widened(tree))[0]
        return flat / jnp.maximum(jnp.linalg.norm(flat), 1e-20)

    def direction_of(example: Batch) -> Array:
        single = jax.tree.map(lambda leaf: leaf[None], example)
        return direction(jax.grad(lambda p: losses(p, single)[0])(params))

    def exact() -> tuple[Array, Array]:
        references = jax.lax.map(direction_of, stored, batch_size=_CHUNK)

        def score(unit: Array) -> Array:
            largest = jnp.max(trees.exact_product(references, unit), where=stored.mask, initial=-1)
            return jnp.where(stored.mask.any(), 1 + largest, _FIRST_SCORE)

        def each() -> Array:
            return jax.lax.map(lambda e: score(direction_of(e)), batch, batch_size=_CHUNK)

        return score(direction(gradient)), jax.lax.cond(opposed & overflows, each, lambda: ones)

    return jax.lax.cond(opposed | (memory.seen < memory.capacity), exact, lambda: (ones[0], ones))
