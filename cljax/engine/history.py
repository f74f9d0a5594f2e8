"""What a run is, and what it has found so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cljax.data.streams import Stream
from cljax.types import Learner, Score
from cljax.uncertainty import calibration_error, jackknife_interval


@dataclass(frozen=True, kw_only=True)
class Run:
    """A stream, a seed, and for each stage a `jax.tree_util.Partial` that builds its learner.

    Attributes:
        score: What a regression is judged by. A classification has none, and gets its accuracy.
        online: Whether to predict each step's data before training on it.
    """

    recipes: Sequence[Callable[[], Learner]]
    stream: Stream
    seed: int
    score: Score | None = None
    online: bool = False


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
    def measures(self) -> list[str]:
        """The `MEASURES` that the tests give, the main one first."""
        return _measures(self.tests[0][0])

    @property
    def scores(self) -> np.ndarray:
        """The accuracy, or a regression's score, for each evaluation and domain."""
        return self.matrix(self.measures[0])

    @property
    def online(self) -> float | None:
        """The same over the training data, each step's predicted before it was learnt."""
        if "online_count" not in self.stages[0]:
            return None
        total, count = (sum(stage[name] for stage in self.stages) for name in ONLINE)
        return total / count

    def note(self, info: dict[str, np.ndarray]) -> None:
        self.stages[-1] |= {name: value.tolist() for name, value in info.items()}

    def note_steps(self, info: dict[str, np.ndarray]) -> None:
        """Keeps the last of some steps' info, and adds up their online totals."""
        for name, values in info.items():
            if name in ONLINE:  # One by one, so that the sum does not depend on the pauses.
                values = np.cumsum([self.stages[-1].get(name, 0), *values.tolist()])
            self.note({name: values[-1]})

    def matrix(self, name: str) -> np.ndarray:
        """One of `MEASURES` for each evaluation and domain."""
        function, *needs = MEASURES[name]
        return np.array(
            [[function(*(np.array(test[n]) for n in needs)) for test in row] for row in self.tests]
        )


MEASURES: dict[str, tuple[Any, ...]] = {
    "accuracy": (np.divide, "correct", "count"),
    "negative_log_likelihood": (np.divide, "loss", "count"),
    "calibration_error": (calibration_error, "bins"),
    "score": (np.divide, "score", "count"),
}
"""Name -> a function, and the totals that it takes."""
ONLINE = ("online_total", "online_count")


def totals(sums: dict[str, np.ndarray], episodic: bool) -> dict[str, Any]:
    """Adds up what `programs.test` gave for one domain.

    Episodes also get the "intervals" of the `MEASURES`, and the number that each component "led".
    """
    units = {name: values[sums["count"] > 0] for name, values in sums.items()}
    found = {name: values.sum(0).tolist() for name, values in units.items()}
    if episodic:
        weights = units["weights"]
        found["led"] = np.bincount(weights.argmax(1), minlength=weights.shape[1]).tolist()
        if len(weights) > 1:
            found["intervals"] = {
                name: jackknife_interval(function, *(units[n] for n in needs))
                for name, (function, *needs) in MEASURES.items()
                if name in _measures(found)
            }
    return found


def _measures(found: dict[str, Any]) -> list[str]:
    return [name for name, (_, *needs) in MEASURES.items() if set(needs) <= set(found)]
