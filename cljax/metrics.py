"""Metrics from an accuracy matrix.

`accuracy` is [S + 1, D]: row 0 is before training, and row s + 1 follows stage s. `trained` is
[S, D], true where a stage trained on a domain. A metric with nothing to average is NaN, and
so is one that needs a test which is NaN because it was not made.
"""

import chex
import jax.numpy as jnp

from cljax.types import Array

__all__ = [
    "average_accuracy",
    "average_incremental_accuracy",
    "backward_transfer",
    "example_accuracy",
    "forgetting",
    "forward_transfer",
    "learning_accuracy",
    "minimum_accuracy",
    "stability_gap",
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


def average_incremental_accuracy(accuracy: Array, trained: Array, sizes: Array) -> Array:
    """The mean over stages of the accuracy on all classes so far (Rebuffi et al., 2017).

    A stage's accuracy is over the test examples of the domains trained on by its end, where
    `sizes` [D] are the test sets'. The first stage counts.

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(average_incremental_accuracy(accuracy, jnp.eye(2, dtype=bool), jnp.array([3, 1])))
        77.5
    """
    seen = _seen(accuracy, trained)[1:]
    return jnp.mean(_pooled(accuracy[1:], seen, sizes), where=seen.any(1))


def learning_accuracy(accuracy: Array, trained: Array) -> Array:
    """The mean accuracy on a domain just after a stage has trained on it (Riemer et al., 2019).

    Examples:
        >>> accuracy = jnp.array([[10.0, 10.0], [90.0, 20.0], [60.0, 80.0]])
        >>> float(learning_accuracy(accuracy, jnp.eye(2, dtype=bool)))
        85.0
    """
    chex.assert_equal_shape([accuracy[1:], trained])
    return jnp.mean(accuracy[1:], where=trained)


def minimum_accuracy(
    accuracy: Array, trained: Array, sizes: Array, checks: Array, stages: Array
) -> Array:
    """The lowest accuracy on earlier stages' test examples during a later stage.

    Args:
        checks: Each domain's accuracy at K moments within stages [K, D].
        stages: The stage, from 0, of each moment [K].

    Examples:
        >>> accuracy, trained = jnp.array([[10.0, 10], [90, 20], [60, 80]]), jnp.eye(2, dtype=bool)
        >>> checks, stages = jnp.array([[25.0, 0], [40, 70], [55, 75]]), jnp.array([0, 1, 1])
        >>> float(minimum_accuracy(accuracy, trained, jnp.array([3, 1]), checks, stages))
        40.0
    """
    return jnp.nanmin(_pooled(checks, _seen(accuracy, trained)[stages], sizes))


def stability_gap(
    accuracy: Array, trained: Array, sizes: Array, checks: Array, stages: Array
) -> Array:
    """How far that accuracy ever falls below its value at the stage's start.

    It shows the brief forgetting that tests at stages' ends miss (De Lange et al., 2023). The
    arguments are those of `minimum_accuracy`.

    Examples:
        >>> accuracy, trained = jnp.array([[10.0, 10], [90, 20], [60, 80]]), jnp.eye(2, dtype=bool)
        >>> checks, stages = jnp.array([[25.0, 0], [40, 70], [55, 75]]), jnp.array([0, 1, 1])
        >>> float(stability_gap(accuracy, trained, jnp.array([3, 1]), checks, stages))
        50.0
    """
    falls = _pooled(accuracy[stages] - checks, _seen(accuracy, trained)[stages], sizes)
    return jnp.maximum(jnp.nanmax(falls), 0)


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


def _pooled(rows: Array, counted: Array, sizes: Array) -> Array:
    """Each row's mean over the examples of its `counted` domains. The others may be NaN."""
    weights = counted * jnp.asarray(sizes)[None]
    return jnp.where(counted, rows * weights, 0).sum(1) / weights.sum(1)


def _seen(accuracy: Array, trained: Array) -> Array:
    """Whether each row's model has trained on each domain [S + 1, D]."""
    chex.assert_rank([accuracy, trained], 2)
    chex.assert_shape(trained, (accuracy.shape[0] - 1, accuracy.shape[1]))
    return jnp.pad(jnp.cumsum(trained, axis=0), ((1, 0), (0, 0))) > 0
