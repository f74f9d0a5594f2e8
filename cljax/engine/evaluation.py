"""Judging a learner's predictions. It gets the inputs alone: labels never leave this module."""

from dataclasses import field, replace

import jax
import jax.numpy as jnp
import numpy as np

from cljax import trees
from cljax.checks import InputError
from cljax.losses import FLOOR, absolute_error, cross_entropy, squared_error
from cljax.types import Array, Batch, Info, Key, Learner, Prediction, Score, State, Tree, record
from cljax.uncertainty import calibration_bins

SCORES = {f.__name__: Score(name=f.__name__, function=f) for f in (squared_error, absolute_error)}
RISK_EDGES = np.logspace(-4, 1.5, 23)
"""Where the histogram of single examples' losses is cut. Its two outer bins are open."""


@record
class Judge:
    """How a run's predictions are judged. Every measure uses the same classes.

    Attributes:
        allowed: For each domain, the classes that a guess is made among [D, C]. An example takes
            the first row that has its label. Outputs past the data's classes are never chosen.
        own: Each domain's own classes [D, C], for the task-incremental accuracy.
        score: What a regression is judged by. It has no classes.
        ways: The classes of a training episode, or 0 if the data are not episodes of classes.
        episode_devices: How many devices a meta-batch is spread over.
        repeating: Whether a stage has more than one epoch.
        growing: Whether the learner may still lack outputs for classes that come later.
    """

    allowed: Array | None = None
    own: Array | None = None
    score: Score | None = field(default=None, metadata={"static": True})
    ways: int = field(default=0, metadata={"static": True})
    episode_devices: int = field(default=1, metadata={"static": True})
    repeating: bool = field(default=False, metadata={"static": True})
    growing: bool = field(default=False, metadata={"static": True})

    def of_test(self, index: Array) -> "Judge":
        return jax.tree.map(lambda rows: rows[index][None], self)


def sums(learner: Learner, key: Key, state: State, data: Tree, judge: Judge) -> Info:
    """Sums over a batch [1, ...], or over each episode [meta-batch, ...].

    `judged` says what they are.
    """

    def one(key: Key, query: Batch, support: Batch | None = None) -> Info:
        return judged(learner.predict(key, state, query.x, support=support), query, judge)

    if isinstance(data, Batch):
        return jax.tree.map(lambda total: total[None], one(key, data))
    size = trees.length(data)

    def in_its_row(item: Tree) -> Info:
        # Summed, so that a meta-batch spread over devices stays spread.
        found = one(*item[1:])
        return jax.vmap(lambda own: trees.where(own, found, trees.zeros_like(found)))(item[0])

    items = jnp.eye(size, dtype=bool), trees.keys_for(key, size), data.query, data.support
    return trees.sum_over_devices(in_its_row, items, judge.episode_devices)


def judged(prediction: Prediction, query: Batch, judge: Judge) -> Info:
    """Sums over one batch: its "count", the components' "weights", and what its labels allow.

    A regression has its "score". Classes have "correct", "loss", the calibration "bins", the
    histogram of "risks", and the number "correct_in_task"; an episode's also have the number
    "correct_by_place". Several labels an example have the number that are wholly "correct", and
    how often each of the "labels" is hit, claimed and true.
    """
    count = query.mask.sum()
    found = {"count": count, "weights": jnp.where(count > 0, count * prediction.weights, 0)}
    given = prediction.outputs.shape[2]
    wanted = (query.y if judge.allowed is None else judge.allowed).shape[1]
    if (given < wanted and not judge.growing) or (judge.score and given != wanted):
        raise InputError(f"the model has {given} outputs, but the data need {wanted}")
    if judge.score:
        values = judge.score.function(prediction.mean(), query.y)
        return found | {"score": jnp.where(query.mask, values, 0).sum()}
    if query.y.ndim == 1:
        return found | _classified(prediction, query, judge)
    claimed = prediction.mean() > 0
    labels = jnp.stack([claimed & query.y, claimed, query.y]) & query.mask[None, :, None]
    correct = query.mask & (claimed == query.y).all(1)
    return found | {"correct": correct.sum(), "labels": labels.sum(1)}


def online(learner: Learner, key: Key, state: State, data: Tree, judge: Judge) -> Info:
    """A training step's part of the test-then-train score."""
    if judge.ways:  # The tests' episodes may have other classes than training's.
        judge = replace(judge, allowed=jnp.ones((1, judge.ways), bool))

    def scored() -> tuple[Array, Array]:
        found = sums(learner, key, state, data, replace(judge, own=None))
        return found["score" if judge.score else "correct"].sum(), found["count"].sum()

    # A later epoch has nothing new to predict. With none, the compiler can reuse the step's pass.
    if isinstance(data, Batch) and judge.repeating:
        nothing = jnp.zeros((), float if judge.score else int), jnp.zeros((), int)
        total, count = jax.lax.cond(data.mask.any(), scored, lambda: nothing)
    else:
        total, count = scored()
    return {"online_total": total, "online_count": count}


def _classified(prediction: Prediction, query: Batch, judge: Judge) -> Info:
    def offered(rows: Array) -> Array:
        """The log-probabilities [N, C] among each example's own choice of classes."""
        outputs = prediction.outputs[..., : rows.shape[1]]
        lacking = [(0, 0), (0, 0), (0, rows.shape[1] - outputs.shape[2])]
        outputs = jnp.pad(outputs, lacking, constant_values=FLOOR)
        among = rows if len(rows) == 1 else rows[rows[:, query.y].argmax(0)]
        logs = jax.nn.log_softmax(jnp.where(among[None], outputs, 2 * FLOOR))
        return jax.nn.logsumexp(logs, 0, b=prediction.weights[:, None, None])

    logs = offered(jnp.asarray(judge.allowed))
    correct, risks = query.mask & (logs.argmax(1) == query.y), cross_entropy(logs, query.y)
    places = (risks[:, None] > RISK_EDGES[None]).sum(1)
    found = {
        "correct": correct.sum(),
        "bins": calibration_bins(jax.nn.softmax(logs).max(1), correct, query.mask),
        "loss": jnp.where(query.mask, risks, 0).sum(),
        "risks": jnp.zeros(len(RISK_EDGES) + 1, int).at[places].add(query.mask.astype(int)),
    }
    if judge.ways:
        found["correct_by_place"] = jnp.zeros(logs.shape[1], int).at[query.y].add(correct)
    if judge.own is not None:
        found["correct_in_task"] = (query.mask & (offered(judge.own).argmax(1) == query.y)).sum()
    return found
