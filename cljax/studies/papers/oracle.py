"""What VC-BML would score if the query labels weighted its components, as in its authors' code.

No learner can reach these figures, since it is not given the labels that it must predict. This is
the only module that lets them near a prediction.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cljax import parts, trees
from cljax.data import Stream
from cljax.losses import cross_entropy, masked_mean
from cljax.types import Array, Batch, Episode, Key, Learner, Prediction, State


def episode_accuracies(prediction: Prediction, query: Batch, is_open: Array) -> dict[str, Array]:
    """An episode's accuracy under three rules for weighting the same components.

    "support" is the learner's own. "query_loss" is a softmax of minus each component's mean loss
    on the queries. "best" takes the component that gets most queries right.
    """

    def accuracy(scores: Array) -> Array:
        return masked_mean(scores.argmax(1) == query.y, query.mask)

    def loss(outputs: Array) -> Array:
        return masked_mean(cross_entropy(outputs, query.y), query.mask)

    weights = jax.nn.softmax(-jax.vmap(loss)(prediction.outputs), where=is_open)
    return {
        "support": accuracy(prediction.probabilities()),
        "query_loss": accuracy(replace(prediction, weights=weights).probabilities()),
        "best": jnp.max(jax.vmap(accuracy)(prediction.outputs), where=is_open, initial=0),
    }


def accuracies(learner: Learner, state: State, stream: Stream) -> dict[str, list[float]]:
    """For each rule, the mean of `episode_accuracies` over each domain's test episodes."""

    @jax.jit
    def one(key: Key, state: State, episode: Episode) -> dict[str, Array]:
        prediction = learner.predict(key, state, episode.query.x, support=episode.support)
        return episode_accuracies(prediction, episode.query, parts.mixture_of(state).is_open)

    state, by_domain = jax.device_put(state), []
    for test in stream.tests:
        batches = map(jax.device_get, stream.iterate(test))
        episodes = (trees.take(b, i) for b in batches for i in range(parts.is_real(b).sum()))
        by_domain.append([one(jax.random.key(i), state, each) for i, each in enumerate(episodes)])
    return {
        rule: [float(np.mean([each[rule] for each in domain])) for domain in by_domain]
        for rule in by_domain[0][0]
    }
