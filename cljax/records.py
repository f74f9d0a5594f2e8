"""What a run is, and what it has found so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cljax.data.streams import Stream
from cljax.types import Learner


@dataclass(frozen=True, kw_only=True)
class Run:
    """A stream, a seed, and for each stage a `jax.tree_util.Partial` that builds its learner."""

    recipes: Sequence[Callable[[], Learner]]
    stream: Stream
    seed: int


@dataclass(kw_only=True)
class Record:
    """A run's position and findings, as plain data that a checkpoint stores.

    Attributes:
        stage: The stage in hand. For a finished run, the number of stages.
        step: The steps taken in it.
        ended: Whether its closing hook has run.
        stages: For each stage begun, the hooks' info and the last step's.
        tests: For each evaluation and domain, the sums from `programs.test`.
        failure: Where the loss first was not finite.
    """

    stage: int = 0
    step: int = 0
    ended: bool = False
    stages: list[dict[str, Any]] = field(default_factory=list)
    tests: list[list[dict[str, Any]]] = field(default_factory=list)
    failure: str | None = None

    @property
    def position(self) -> tuple[int, ...]:
        return self.stage, self.step, self.ended, len(self.stages), len(self.tests)

    @property
    def accuracy(self) -> np.ndarray:
        return np.array([[test["correct"] / test["count"] for test in row] for row in self.tests])
