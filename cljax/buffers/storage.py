"""The buffer itself: allocating, writing and sampling."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp

from cljax.checks import Count, checked
from cljax.types import Array, Key, Tree, record

_ROUNDS = 24


@record
class Buffer:
    """Up to M examples. Slots fill from the front.

    Attributes:
        data: The examples: each leaf is [M, ...].
        arrival: The number, from 0, of each slot's example among those offered; -1 if empty [M].
        seen: How many examples were offered, at most 2**31 - 1 [].
        scores: Each slot's score [M], in a gradient-scored buffer.
    """

    data: Tree
    arrival: Array
    seen: Array
    scores: Array | None = None

    @property
    def capacity(self) -> int:
        return self.arrival.shape[-1]

    @property
    def size(self) -> Array:
        return jnp.minimum(self.seen, self.capacity)


@checked
def empty(example: Tree, *, capacity: Count) -> Buffer:
    """An empty buffer for examples shaped like `example`, which has no batch axis."""
    leaves = jax.tree.map(jnp.asarray, example)
    data = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), leaves)
    return Buffer(data=data, arrival=jnp.full(capacity, -1, jnp.int32), seen=jnp.int32(0))


def arrivals(buffer: Buffer, examples: Tree, mask: Array | None) -> tuple[Array, Array]:
    """Checks a batch, and returns each example's number in the stream, and the mask."""
    chex.assert_trees_all_equal_structs(buffer.data, examples)
    count = len(jax.tree.leaves(examples)[0])
    for stored, new in zip(jax.tree.leaves(buffer.data), jax.tree.leaves(examples), strict=True):
        chex.assert_shape(new, (count, *stored.shape[1:]))
        if not jnp.can_cast(jnp.asarray(new).dtype, stored.dtype, "same_kind"):
            raise TypeError(f"a buffer of {stored.dtype} cannot hold {new.dtype} examples")
    mask = jnp.ones(count, bool) if mask is None else jnp.asarray(mask)
    chex.assert_shape(mask, (count,))
    return buffer.seen + jnp.cumsum(mask, dtype=jnp.int32) - 1, mask


def write(buffer: Buffer, examples: Tree, slots: Array, numbers: Array, mask: Array) -> Buffer:
    """Writes examples to slots. A slot past the end drops its example; the last writer wins."""
    slots = jnp.where(mask, slots, buffer.capacity)
    # A scatter with repeated indices has no defined winner, but a scatter-max has.
    arrival = buffer.arrival.at[slots].max(numbers, mode="drop")
    slots = jnp.where(arrival.at[slots].get(mode="clip") == numbers, slots, buffer.capacity)
    data = jax.tree.map(
        lambda stored, new: stored.at[slots].set(new.astype(stored.dtype), mode="drop"),
        buffer.data,
        examples,
    )
    return replace(buffer, data=data, arrival=arrival, seen=numbers[-1] + 1)


@checked
def sample(key: Key, buffer: Buffer, *, size: Count, draws: Count = 1) -> tuple[Tree, Array]:
    """Draws `size` examples without replacement, in O(size).

    Args:
        size: The examples in one draw.
        draws: How many independent draws to make. They come back one after another.

    Returns:
        The examples [draws * size, ...], and a mask that is false where the buffer ran out.
    """
    position = jnp.arange(size, dtype=jnp.int32)
    bits = jax.random.bits(key, (draws, _ROUNDS, 2), jnp.uint32)
    held = jnp.maximum(buffer.size, 1)
    slots = jax.vmap(_shuffle, (0, None, None))(bits, jnp.minimum(position, held - 1), held)
    examples = jax.tree.map(lambda leaf: leaf[slots.reshape(-1)], buffer.data)
    return examples, jnp.tile(position < buffer.size, draws)


def _shuffle(bits: Array, index: Array, count: Array) -> Array:
    """Where a random permutation of 0..count-1 sends `index`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which permutes a range of
    any length without touching the rest of it. Each round halves the distance from uniform.
    """
    pivots = (bits[:, 0] % count.astype(jnp.uint32)).astype(jnp.int32)

    def swap_or_not(index: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = drawn
        partner = jnp.where(pivot >= index, pivot - index, pivot - index + count)
        mixed = (jnp.maximum(index, partner).astype(jnp.uint32) ^ salt) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        return jnp.where(mixed >> 31 == 1, partner, index), None

    return jax.lax.scan(swap_or_not, index, (pivots, bits[:, 1]))[0]
