"""One run, from Python."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np

from cljax import frozen
from cljax.checks import InputError, Natural, Seed, checked
from cljax.data.streams import Stream
from cljax.engine.devices import Layout
from cljax.engine.divergence import NonFiniteLoss, Watch
from cljax.engine.evaluation import SCORES
from cljax.engine.history import Row, Run, main_scores
from cljax.engine.in_numpy import NumpyGroup
from cljax.engine.loop import Group
from cljax.types import Learner, Score, Stage, State

Recipe = Learner | Callable[[Stage], Learner]

_layout = functools.cache(Layout)  # A learner's later runs then compile nothing.


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run.

    Attributes:
        scores: The accuracy, or a regression's score [S + 1, D]. Row 0 is before training, and a
            row follows each stage. A test that was not made is NaN.
        domains: The names of the columns of `scores`.
        online: The score over the training data, if the run was `online`.
        stages: For each stage, the hooks' info and the last step's.
        checks: For each test that `test_every` asked for: its "stage" and "step", each domain's
            "scores" (None if not yet trained on), and the "overall" score on all their examples.
    """

    state: State
    scores: np.ndarray
    stages: list[dict[str, Any]]
    online: float | None = None
    checks: list[dict[str, Any]] = field(default_factory=list)
    domains: tuple[str, ...] = ()

    @property
    def accuracy(self) -> np.ndarray:
        """`scores`, under the name that a classification gives them."""
        return self.scores


@checked
def run(
    learner: Recipe | Sequence[Recipe],
    stream: Stream,
    *,
    seed: Seed = 0,
    task_free: bool = False,
    state: State | None = None,
    score: Score | None = None,
    online: bool = False,
    test_on: Literal["all", "seen", "current"] = "all",
    test_every: Natural = 0,
    callback: Callable[[Row], None] | None = None,
) -> Result:
    """Trains a learner on a stream, and tests it after every stage.

    Args:
        learner: One learner; or one for each stage, where a later one may have more classes; or
            a function from a `Stage` to a learner, which can set its rate by a schedule.
        stream: What to train and test on.
        seed: Decides the initial weights and the method's random draws. The stream's own seed
            decides the order of the data.
        task_free: Never call the learner's hooks.
        state: An earlier run's state, to go on from. It is left as it is. If the learner has more
            classes, a copy grows to hold them.
        score: What a regression is judged by; the mean squared error by default.
        online: Also predict each example just before it is first trained on.
        test_on: After each stage, test all domains, those trained on so far, or the stage's own.
            Only the last costs time in proportion to the stages.
        test_every: If not 0, also test the domains met so far after every so many steps.
        callback: Gets a flat dictionary of numbers for each step and each test.

    Raises:
        NonFiniteLoss: If training diverges.
    """
    learners = learner if isinstance(learner, Sequence) else [learner] * len(stream.stages)
    if len(learners) != len(stream.stages):
        raise InputError(f"{len(learners)} learners for {len(stream.stages)} stages: give one each")
    only = Run(
        recipes=[recipe_of(each, len(learners)) for each in learners],
        stream=replace(stream, test_on=test_on),
        seed=seed,
        score=_score_for(stream, score),
        online=online,
        hooks=not task_free,
        test_every=test_every,
    )
    return finish(only, state, callback)


@checked
def evaluate(
    learner: Recipe, state: State, stream: Stream, *, seed: Seed = 0, score: Score | None = None
) -> np.ndarray:
    """Tests a state on each of a stream's domains, and trains on nothing.

    Returns:
        The accuracy, or a regression's score, on each of `stream.domains` [D]. For a run's own
        state, stream and seed, that is the last row of its `scores`.

    Examples:
        >>> import cljax, optax
        >>> from cljax import data
        >>> stream = data.batch_stream([data.whole(data.load("digits"))], batch_size=64)
        >>> learner = cljax.sgd(cljax.networks.mlp(10), optax.sgd(0.1))
        >>> result = cljax.run(learner, stream)
        >>> bool(evaluate(learner, result.state, stream) == result.scores[-1])
        True
    """
    recipes = [recipe_of(learner, len(stream.stages))] * len(stream.stages)
    judged = _score_for(stream, score)
    only = Run(recipes=recipes, stream=stream, seed=seed, score=judged, every_stage=False)
    layout = _layout()
    (tests,) = Group([only], layout, layout.share(stream.inputs()), states=[state]).test_all()
    return np.array([*main_scores(range(len(tests)), tests).values()])


def finish(
    only: Run, state: State | None = None, callback: Callable[[Row], None] | None = None
) -> Result:
    """Takes one run to its end. `run` describes the arguments."""

    def observe(_: int, rows: list[Row]) -> None:
        for row in rows:
            callback(row)  # type: ignore[misc]

    layout, states = _layout(), None if state is None else [state]
    observer = observe if callback else None
    if only.in_numpy:
        group: Group = NumpyGroup([only], layout, observer=observer, states=states)
        list(group.advance())
        (final,) = group.state  # type: ignore[misc]
    else:
        inputs = layout.share(only.stream.inputs())
        group = Group([only], layout, inputs, observer=observer, states=states)
        final = _watched(group)
    record = group.records[0]
    return Result(
        state=final,
        scores=np.array(record.matrix(only.stream)),
        stages=record.stages,
        online=record.online,
        checks=record.checks,
        domains=only.stream.domains,
    )


def _watched(group: Group) -> State:
    """The last state of a group of one run, unless it diverges."""
    group.prepare()
    watch = Watch(group)
    for kind, _ in group.advance():
        if group.records[0].failure:
            raise NonFiniteLoss(watch.explain(0))
        if kind == "stage":
            (final,) = watch.look()
    return frozen.restored(jax.device_put(final), group.layout.share_frozen(final))


def _score_for(stream: Stream, score: Score | None) -> Score | None:
    if score and not stream.regression:
        raise InputError("a score is for regression, and this stream's data have classes")
    return (score or SCORES["squared_error"]) if stream.regression else None


def recipe_of(learner: Recipe, stages: int = 1) -> Callable[[Stage], Learner]:
    """A plain learner's is the same for a stream of any length, so that it compiles once."""
    return _recipe(learner, stages if callable(learner) else 1)


@functools.lru_cache(maxsize=256)
def _recipe(learner: Recipe, stages: int) -> Callable[[Stage], Learner]:
    def build(stage: Stage) -> Learner:
        return learner(replace(stage, count=stages)) if callable(learner) else learner

    return jax.tree_util.Partial(build)
