"""One run, from Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError, Seed, checked
from cljax.data.streams import Stream
from cljax.engine.devices import Layout
from cljax.engine.evaluation import SCORES
from cljax.engine.history import Run
from cljax.engine.loop import Group
from cljax.engine.scalars import Row
from cljax.types import Learner, Score, State


class NonFiniteLoss(FloatingPointError):
    """Training diverged. The message names the step."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run.

    Attributes:
        scores: The accuracy, or a regression's score [S + 1, D]. Row 0 is before training, and a
            row follows each stage.
        online: The same over the training data, if the run was `online`.
        stages: For each stage, the hooks' info and the last step's.
    """

    state: State
    scores: np.ndarray
    stages: list[dict[str, Any]]
    online: float | None = None

    @property
    def accuracy(self) -> np.ndarray:
        """`scores`, under the name that a classification gives them."""
        return self.scores


@checked
def run(
    learner: Learner | Sequence[Learner],
    stream: Stream,
    *,
    seed: Seed = 0,
    task_free: bool = False,
    state: State | None = None,
    score: Score | None = None,
    online: bool = False,
    callback: Callable[[Row], None] | None = None,
) -> Result:
    """Trains a learner, or one for each stage, on a stream, and tests it after every stage.

    Args:
        seed: Decides the initial weights and the method's random draws. The stream's own seed
            decides the order of the data.
        task_free: Never call the learner's hooks.
        state: An earlier run's state, to go on from. It is left as it is.
        score: What a regression is judged by; the mean squared error by default.
        online: Also predict each step's data before training on it.
        callback: Gets a flat dictionary of numbers for each step and each test.

    Raises:
        NonFiniteLoss: If training diverges.
    """
    learners = [learner] * len(stream.stages) if isinstance(learner, Learner) else learner
    if len(learners) != len(stream.stages):
        raise InputError(f"{len(learners)} learners for {len(stream.stages)} stages: give one each")
    recipes = {one: jax.tree_util.Partial(lambda one=one: one) for one in learners}
    if score and not stream.regression:
        raise InputError("a score is for regression, and this stream's data have classes")
    only = Run(
        recipes=[recipes[one] for one in learners],
        stream=stream,
        seed=seed,
        score=(score or SCORES["squared_error"]) if stream.regression else None,
        online=online,
    )

    def observe(_: int, rows: list[Row]) -> None:
        if callback:
            for row in rows:
                callback(row)

    layout = Layout()
    inputs, observer = layout.share(stream.inputs()), observe if callback else None
    group = Group([only], layout, inputs, hooks=not task_free, observer=observer, state=state)
    record = group.records[0]
    for _ in group.advance():
        if record.failure:
            raise NonFiniteLoss(record.failure)
    state = jax.device_put(group.to_host(group.state)[0])
    return Result(state=state, scores=record.scores, stages=record.stages, online=record.online)
