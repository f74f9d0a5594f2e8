"""One run, from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError, Seed, checked
from cljax.data.streams import Stream
from cljax.layout import Layout
from cljax.loop import Group
from cljax.records import Run
from cljax.types import Learner, State


class NonFiniteLoss(FloatingPointError):
    """Training diverged. The message names the step."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run.

    Attributes:
        accuracy: [S + 1, D]. Row 0 is before training, and a row follows each stage.
        stages: For each stage, the hooks' info and the last step's.
    """

    state: State
    accuracy: np.ndarray
    stages: list[dict[str, Any]]


@checked
def run(
    learner: Learner | Sequence[Learner], stream: Stream, *, seed: Seed = 0, task_free: bool = False
) -> Result:
    """Trains a learner, or one for each stage, on a stream, and tests it after every stage.

    Args:
        seed: Decides the initial weights and the method's random draws. The stream's own seed
            decides the order of the data.
        task_free: Never call the learner's hooks.

    Raises:
        NonFiniteLoss: If training diverges.
    """
    learners = [learner] * len(stream.stages) if isinstance(learner, Learner) else learner
    if len(learners) != len(stream.stages):
        raise InputError(f"{len(learners)} learners for {len(stream.stages)} stages: give one each")
    recipes = {one: jax.tree_util.Partial(lambda one=one: one) for one in learners}
    layout = Layout()
    only = Run(recipes=[recipes[one] for one in learners], stream=stream, seed=seed)
    group = Group([only], layout, layout.share(stream.catalogue.inputs()), hooks=not task_free)
    record = group.records[0]
    for _ in group.advance():
        if record.failure:
            raise NonFiniteLoss(record.failure)
    state = jax.device_put(group.to_host(group.state)[0])
    return Result(state=state, accuracy=record.accuracy, stages=record.stages)
