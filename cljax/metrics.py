"""Metrics from an accuracy matrix.

`accuracy` is [S + 1, D]: row 0 is before training, and row s + 1 follows stage s. `trained` is
[S, D], true where a stage trained on a domain. A metric with nothing to average is NaN.
"""

import chex
import jax.numpy as jnp

from cljax.types import Array

__all__ = [
    "average_accuracy",
    "backward_transfer",
    "example_accuracy",
    "forgetting",
    "forward_transfer",
    "target_accuracy",
    "worst_accuracy",
]


def average_accuracy(accuracy: Array) -> Array:
    """The last row's mean: every domain counts equally."""
    chex.assert_rank(accuracy, 2)
    return jnp.mean(accuracy[-1])


def example_accuracy(accuracy: Array, sizes: Array) -> Array:
    """The last row's mean, weighted by the test sets' `sizes` [D]: every example counts equally."""
    chex.assert_shape(accuracy, (None, len(sizes)))
    return jnp.sum(accuracy[-1] * sizes) / jnp.sum(sizes)


def worst_accuracy(accuracy: Array) -> Array:
    """The last row's lowest entry."""
    chex.assert_rank(accuracy, 2)
    return jnp.min(accuracy[-1])


def target_accuracy(accuracy: Array, trained: Array) -> Array:
    """The final accuracy on the domains that no stage trained on."""
    return jnp.mean(accuracy[-1], where=~_seen(accuracy, trained)[-1])


def forgetting(accuracy: Array, trained: Array) -> Array:
    """Peak minus final accuracy (Chaudhry et al., 2018), over domains met before the last stage.

    The peak is over the rows from a domain's first training up to the last but one.
    """
    seen = _seen(accuracy, trained)[:-1]
    peak = jnp.max(accuracy[:-1], axis=0, where=seen, initial=-jnp.inf)
    return jnp.mean(peak - accuracy[-1], where=seen[-1])


def backward_transfer(accuracy: Array, trained: Array) -> Array:
    """Final accuracy minus that just after first training (Lopez-Paz and Ranzato, 2017)."""
    seen = _seen(accuracy, trained)
    first = jnp.take_along_axis(accuracy, jnp.argmax(seen, axis=0)[None], axis=0)[0]
    return jnp.mean(accuracy[-1] - first, where=seen[-2])


def forward_transfer(accuracy: Array, trained: Array) -> Array:
    """Accuracy just before first training minus the untrained model's, after the first stage."""
    row = jnp.argmax(_seen(accuracy, trained), axis=0) - 1
    before = jnp.take_along_axis(accuracy, jnp.maximum(row, 0)[None], axis=0)[0]
    return jnp.mean(before - accuracy[0], where=row > 0)


def _seen(accuracy: Array, trained: Array) -> Array:
    """Whether each row's model has trained on each domain [S + 1, D]."""
    chex.assert_rank([accuracy, trained], 2)
    chex.assert_shape(trained, (accuracy.shape[0] - 1, accuracy.shape[1]))
    return jnp.pad(jnp.cumsum(trained, axis=0), ((1, 0), (0, 0))) > 0
