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
    """The final accuracy, with every domain counted equally (Lopez-Paz and Ranzato, 2017).

    It is the mean over domains d of accuracy[S, d].

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(average_accuracy(accuracy))
        70.0
    """
    chex.assert_rank(accuracy, 2)
    return jnp.mean(accuracy[-1])


def example_accuracy(accuracy: Array, sizes: Array) -> Array:
    """The final accuracy, with every test example counted equally.

    It is sum(sizes * accuracy[S]) / sum(sizes), where `sizes` [D] are the test sets'.

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(example_accuracy(accuracy, jnp.array([3, 1])))
        65.0
    """
    chex.assert_shape(accuracy, (None, len(sizes)))
    return jnp.sum(accuracy[-1] * sizes) / jnp.sum(sizes)


def worst_accuracy(accuracy: Array) -> Array:
    """The final accuracy on the worst domain: the least accuracy[S, d].

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(worst_accuracy(accuracy))
        60.0
    """
    chex.assert_rank(accuracy, 2)
    return jnp.min(accuracy[-1])


def target_accuracy(accuracy: Array, trained: Array) -> Array:
    """The mean of accuracy[S, d] over the domains that no stage trained on (Kim and Saad, 2024).

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(target_accuracy(accuracy, jnp.array([[True, False], [True, False]])))
        80.0
    """
    return jnp.mean(accuracy[-1], where=~_seen(accuracy, trained)[-1])


def forgetting(accuracy: Array, trained: Array) -> Array:
    """Peak minus final accuracy (Chaudhry et al., 2018), over domains met before the last stage.

    With t the row just after domain d's first training, it is the mean over d of::

        max(accuracy[t:S, d]) - accuracy[S, d]

    The paper's peak is over every earlier row; ours leaves out those before the domain was met.

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(forgetting(accuracy, jnp.eye(2, dtype=bool)))
        30.0
    """
    seen = _seen(accuracy, trained)[:-1]
    peak = jnp.max(accuracy[:-1], axis=0, where=seen, initial=-jnp.inf)
    return jnp.mean(peak - accuracy[-1], where=seen[-1])


def backward_transfer(accuracy: Array, trained: Array) -> Array:
    """What later stages did for earlier domains (Lopez-Paz and Ranzato, 2017).

    With t the row just after domain d's first training, it is the mean, over the domains met before
    the last stage, of::

        accuracy[S, d] - accuracy[t, d]

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(backward_transfer(accuracy, jnp.eye(2, dtype=bool)))
        -30.0
    """
    seen = _seen(accuracy, trained)
    first = jnp.take_along_axis(accuracy, jnp.argmax(seen, axis=0)[None], axis=0)[0]
    return jnp.mean(accuracy[-1] - first, where=seen[-2])


def forward_transfer(accuracy: Array, trained: Array) -> Array:
    """What earlier stages did for later domains (Lopez-Paz and Ranzato, 2017).

    With t the row just after domain d's first training, it is the mean, over the domains first met
    after the first stage, of::

        accuracy[t - 1, d] - accuracy[0, d]

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(forward_transfer(accuracy, jnp.eye(2, dtype=bool)))
        10.0
    """
    row = jnp.argmax(_seen(accuracy, trained), axis=0) - 1
    before = jnp.take_along_axis(accuracy, jnp.maximum(row, 0)[None], axis=0)[0]
    return jnp.mean(before - accuracy[0], where=row > 0)


def _seen(accuracy: Array, trained: Array) -> Array:
    """Whether each row's model has trained on each domain [S + 1, D]."""
    chex.assert_rank([accuracy, trained], 2)
    chex.assert_shape(trained, (accuracy.shape[0] - 1, accuracy.shape[1]))
    return jnp.pad(jnp.cumsum(trained, axis=0), ((1, 0), (0, 0))) > 0
