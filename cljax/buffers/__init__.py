"""Replay memories: fixed-size pytrees of any example structure.

>>> import jax, jax.numpy as jnp
>>> from cljax import buffers
>>> key = jax.random.key(0)
>>> memory = buffers.empty({"x": jnp.zeros(3)}, capacity=100)
>>> memory = buffers.reservoir_add(key, memory, {"x": jnp.ones((2, 3))})
>>> examples, mask = buffers.sample(key, memory, size=4)
>>> mask.tolist()
[True, True, False, False]
"""

from cljax.buffers.insertion import reservoir_add, ring_add
from cljax.buffers.scored import scored_add, scored_empty
from cljax.buffers.storage import Buffer, empty, sample

__all__ = [
    "Buffer",
    "empty",
    "reservoir_add",
    "ring_add",
    "sample",
    "scored_add",
    "scored_empty",
]
