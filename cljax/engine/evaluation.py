"""Judging a learner's predictions. It gets the inputs alone: labels never leave this module."""

import jax
import jax.numpy as jnp
import numpy as np

from cljax import trees
from cljax.checks import InputError
from cljax.losses import absolute_error, cross_entropy, squared_error
from cljax.types import Array, Batch, Episode, Info, Key, Learner, Prediction, Score, State, Tree
from cljax.uncertainty import calibration_bins

SCORES = {f.__name__: Score(name=f.__name__, function=f) for f in (squared_error, absolute_error)}
RISK_EDGES = np.logspace(-4, 1.5, 23)
"""Where the histogram of single examples' losses is cut. Its two outer bins are open."""


def sums(
    learner: Learner,
    key: Key,
    state: State,
    data: Batch | Episode,
    score: Score | None,
    episode_devices: int,
    allowed: Array | None = None,
) -> Info:
    """Sums over a batch [1, ...], or over each episode [meta-batch, ...].

    They are "count" and the components' "weights"; then a regression's "score", or else "correct",
    "loss", the calibration "bins" and the histogram of "risks".

    Args:
        allowed: The classes that a guess is made among [D].
    """

    def judge(key: Key, query: Batch, support: Batch | None = None) -> Info:
        prediction, count = learner.predict(key, state, query.x, support=support), query.mask.sum()
        found = {"count": count, "weights": jnp.where(count > 0, count * prediction.weights, 0)}
        given = prediction.outputs.shape[2]
        wanted = query.y.shape[1] if score else 0 if allowed is None else len(allowed)
        if given < wanted or (score and given > wanted):
            raise InputError(f"the model has {given} outputs, but the data need {wanted}")
        if score is None:
            return found | _classified(prediction, query, allowed)
        values = score.function(prediction.mean(), query.y)
        return found | {"score": jnp.where(query.mask, values, 0).sum()}

    if isinstance(data, Batch):
        return jax.tree.map(lambda total: total[None], judge(key, data))
    size = trees.length(data)

    def in_its_row(item: Tree) -> Info:
        # Summed, so that a meta-batch spread over devices stays spread.
        found = judge(*item[1:])
        return jax.vmap(lambda own: trees.where(own, found, trees.zeros_like(found)))(item[0])

    items = jnp.eye(size, dtype=bool), trees.keys_for(key, size), data.query, data.support
    return trees.sum_over(in_its_row, items, episode_devices)


def _classified(prediction: Prediction, query: Batch, allowed: Array | None) -> Info:
    logs = jax.nn.log_softmax(prediction.outputs)
    offered = logs = jax.nn.logsumexp(logs, 0, b=prediction.weights[:, None, None])
    if allowed is not None:  # Outputs past the data's classes are spare, and never chosen.
        allowed = jnp.pad(allowed, (0, logs.shape[1] - len(allowed)))
        offered = jnp.where(allowed[None], logs, -jnp.inf)
    correct, risks = query.mask & (offered.argmax(1) == query.y), cross_entropy(logs, query.y)
    places = (risks[:, None] > RISK_EDGES[None]).sum(1)
    return {
        "correct": correct.sum(),
        "bins": calibration_bins(jax.nn.softmax(offered).max(1), correct, query.mask),
        "loss": jnp.where(query.mask, risks, 0).sum(),
        "risks": jnp.zeros(len(RISK_EDGES) + 1, int).at[places].add(query.mask.astype(int)),
    }
