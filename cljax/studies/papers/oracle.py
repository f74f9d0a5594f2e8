"""What VC-BML would score if the query labels weighted its components, as in its authors' code.

No learner can reach these figures, since it is not given the labels that it must predict. This is
the only module that lets them near a prediction.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax.losses import cross_entropy, masked_mean
from cljax.methods.episodic.sharpening import sharpen
from cljax.types import Array, Batch, Episode, Prediction


def episode_accuracies(prediction: Prediction, query: Batch, is_open: Array) -> dict[str, Array]:
    """An episode's accuracy under three rules for weighting the same components.

    "support" is the learner's own. "query_loss" is a softmax of minus each component's mean loss
    on the queries. "best" takes the component that gets most queries right.
    """

    def accuracy(scores: Array) -> Array:
        return masked_mean(scores.argmax(1) == query.y, query.mask)

    def loss(outputs: Array) -> Array:
        return masked_mean(cross_entropy(outputs, query.y), query.mask)

    is_open &= prediction.weights > 0  # One that the inputs rule out has no outputs.
    weights = jax.nn.softmax(-jax.vmap(loss)(prediction.outputs), where=is_open)
    return {
        "support": accuracy(prediction.probabilities()),
        "query_loss": accuracy(replace(prediction, weights=weights).probabilities()),
        "best": jnp.max(jax.vmap(accuracy)(prediction.outputs), where=is_open, initial=0),
    }


def accuracies(
    by_domain: Sequence[tuple[Prediction, Episode]], is_open: Array, sharpness: float
) -> dict[str, list[float]]:
    """For each rule, the mean of `episode_accuracies` over each domain's stacked episodes."""

    @jax.jit
    @jax.vmap
    def one(prediction: Prediction, episode: Episode) -> dict[str, Array]:
        if sharpness:
            prediction = sharpen(prediction, episode.support, sharpness)
        return episode_accuracies(prediction, episode.query, is_open)

    found = [one(*domain) for domain in by_domain]
    return {rule: [float(domain[rule].mean()) for domain in found] for rule in found[0]}
