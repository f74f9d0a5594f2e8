"""Classifying features by their cosine to each class's prototype."""

import jax
import jax.numpy as jnp

from cljax.losses import FLOOR, cross_entropy
from cljax.trees import exact_product
from cljax.types import Array, Batch, Scalar


def logits(known: Batch, asked: Array, ways: int, scale: Scalar, refinements: int = 0) -> Array:
    """The logits [N, ways] of the features `asked`, given labelled ones.

    Each refinement adds the asked features to the prototypes, weighted by their current
    probabilities (Ren et al., 2018).
    """
    members, centre = _members(known, ways), _centre(known)
    sums, asked = exact_product(members.T, _unit(known.x - centre)), _unit(asked - centre)

    def against(sums: Array) -> Array:
        return jnp.where(members.any(0)[None], scale * exact_product(asked, _unit(sums).T), FLOOR)

    found = against(sums)
    for _ in range(refinements):
        found = against(sums + exact_product(jax.nn.softmax(found).T, asked))
    return found


def left_out_losses(known: Batch, ways: int, scale: Scalar) -> Array:
    """Each example's cross-entropy [N] under the prototypes of the others; 0 if it is alone."""
    members, features = _members(known, ways), _unit(known.x - _centre(known))
    sums = exact_product(members.T, features)
    others = members.sum(0)[None] - members > 0
    own = (features * _unit(exact_product(members, sums) - features)).sum(1, keepdims=True)
    cosines = jnp.where(members > 0, own, exact_product(features, _unit(sums).T))
    losses = cross_entropy(jnp.where(others, scale * cosines, FLOOR), known.y)
    return jnp.where((others & (members > 0)).any(1), losses, 0)


def _members(known: Batch, ways: int) -> Array:
    return jax.nn.one_hot(known.y, ways) * known.mask[:, None]


def _centre(known: Batch) -> Array:
    total = jnp.where(known.mask[:, None], known.x, 0).sum(0, keepdims=True)
    return total / jnp.maximum(known.mask.sum(), 1)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-8)
