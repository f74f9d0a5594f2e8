"""The quadratic penalty that EWC and SI share."""

import jax

from cljax import trees
from cljax.types import Array, Scalar, Tree


def penalised(
    value: Array, gradient: Tree, params: Tree, anchor: Tree, importance: Tree, strength: Scalar
) -> tuple[Array, Tree]:
    """Adds strength * sum(importance * (params - anchor)^2) to a loss and its gradient."""

    def penalty(params: Tree) -> Array:
        terms = jax.tree.map(lambda p, a, f: f * (p - a) ** 2, params, anchor, importance)
        return strength * trees.total(terms)

    extra, pull = jax.value_and_grad(penalty)(params)
    return value + extra, jax.tree.map(lambda g, p: g + p, gradient, pull)
