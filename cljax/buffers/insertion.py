"""Reservoir and ring insertion. Both cost O(batch) and equal one-by-one insertion."""

import jax
import jax.numpy as jnp

from cljax.buffers.storage import Buffer, arrivals, write
from cljax.types import Array, Key, Tree


def reservoir_add(key: Key, buffer: Buffer, examples: Tree, mask: Array | None = None) -> Buffer:
    """Offers a batch to a uniform sample of the stream (Vitter, 1985).

    Example n takes slot n while there is room. Later it draws j from 0..n, and takes slot j if
    that exists. The draw depends on `key` and n alone, so how a stream is cut into batches
    makes no difference.
    """
    numbers, mask = arrivals(buffer, examples, mask)
    drawn = jax.vmap(lambda n: jax.random.randint(jax.random.fold_in(key, n), (), 0, n + 1))(
        numbers
    )
    slots = jnp.where(numbers < buffer.capacity, numbers, drawn)
    return write(buffer, examples, slots, numbers, mask)


def ring_add(buffer: Buffer, examples: Tree, mask: Array | None = None) -> Buffer:
    """Adds a batch, each example replacing the oldest once the buffer is full."""
    numbers, mask = arrivals(buffer, examples, mask)
    return write(buffer, examples, numbers % buffer.capacity, numbers, mask)
