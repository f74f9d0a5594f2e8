"""What a run is, and what it has found so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cljax.data.streams import Stream
from cljax.types import Learner
from cljax.uncertainty import calibration_error, jackknife_interval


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
        tests: For each evaluation and domain, what `totals` gives.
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
        return self.matrix("accuracy")

    def matrix(self, name: str) -> np.ndarray:
        """One of `SCORES` for each evaluation and domain."""
        function, *needs = SCORES[name]
        return np.array(
            [[function(*(np.array(test[n]) for n in needs)) for test in row] for row in self.tests]
        )


SCORES: dict[str, tuple[Any, ...]] = {
    "accuracy": (np.divide, "correct", "count"),
    "negative_log_likelihood": (np.divide, "loss", "count"),
    "calibration_error": (calibration_error, "bins"),
}
"""Name -> a function, and the totals that it takes."""


def totals(sums: dict[str, np.ndarray], episodic: bool) -> dict[str, Any]:
    """Adds up what `programs.test` gave for one domain.

    Episodes also get the "intervals" of the `SCORES`, and the number that each component "led".
    """
    units = {name: values[sums["count"] > 0] for name, values in sums.items()}
    found = {name: values.sum(0).tolist() for name, values in units.items()}
    if episodic:
        weights = units["weights"]
        found["led"] = np.bincount(weights.argmax(1), minlength=weights.shape[1]).tolist()
        if len(weights) > 1:
            found["intervals"] = {
                name: jackknife_interval(function, *(units[n] for n in needs))
                for name, (function, *needs) in SCORES.items()
            }
    return found
