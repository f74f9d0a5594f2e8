"""The gradient-scored buffer of greedy GSS (Aljundi et al., 2019)."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp

from cljax.buffers.storage import Buffer, arrivals, empty, write
from cljax.types import Array, Key, Scalar, Tree


def scored_empty(example: Tree, *, capacity: int) -> Buffer:
    """An empty buffer that keeps a score beside each example."""
    return replace(empty(example, capacity=capacity), scores=jnp.zeros(capacity, jnp.float32))


def scored_add(
    key: Key,
    buffer: Buffer,
    examples: Tree,
    mask: Array | None = None,
    *,
    batch_score: Scalar,
    scores: Array,
) -> Buffer:
    """Offers a batch of N examples, one by one. A low score means an unusual gradient.

    While there is room, an example is stored with `batch_score`. After that, and only if
    `batch_score` is below 1, an example with score c draws slot i in proportion to its score
    S_i, and replaces it with probability S_i / (S_i + c). Only such a draw costs O(capacity).

    Args:
        batch_score: 1 + the largest cosine between the batch's gradient and stored examples'.
        scores: The same for each example [N].
    """
    if buffer.scores is None:
        raise TypeError("scored_add needs a buffer from scored_empty")
    numbers, mask = arrivals(buffer, examples, mask)
    chex.assert_equal_shape([scores, mask])
    capacity = buffer.capacity
    slots = jnp.where(mask & (numbers < capacity), numbers, capacity)
    stored = buffer.scores.at[slots].set(batch_score, mode="drop")

    def contest(stored: Array, offer: tuple[Array, ...]) -> tuple[Array, Array]:
        number, real, score, slot = offer
        pick, accept = jax.random.uniform(jax.random.fold_in(key, number), (2,))
        cumulative = jnp.cumsum(stored)
        rival = jnp.minimum(jnp.sum(cumulative <= pick * cumulative[-1]), capacity - 1)
        wins = real & (number >= capacity) & (accept * (stored[rival] + score) < stored[rival])
        stored = stored.at[jnp.where(wins, rival, capacity)].set(score, mode="drop")
        return stored, jnp.where(wins, rival, slot)

    stored, slots = jax.lax.cond(
        (batch_score < 1) & (numbers[-1] >= capacity),
        lambda: jax.lax.scan(contest, stored, (numbers, mask, jnp.asarray(scores), slots)),
        lambda: (stored, slots),
    )
    return replace(write(buffer, examples, slots, numbers, mask), scores=stored)
