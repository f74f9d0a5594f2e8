"""What a run is, what it has found so far, and those findings as flat rows of numbers."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data.streams import Stream
from cljax.types import Learner, Score, Stage
from cljax.uncertainty import calibration_error, jackknife_interval

Row = dict[str, float]
"""Has "stage", from 0, and "step": the steps taken since the run began."""

_LONGEST_VECTOR = 64


@dataclass(frozen=True, kw_only=True)
class Run:
    """A stream, a seed, and for each stage a `jax.tree_util.Partial` that builds its learner.

    Attributes:
        score: What a regression is judged by. A classification has none, and gets its accuracy.
        online: Whether to predict each step's new examples before training on them.
        hooks: Whether to tell the learner of stage boundaries.
        every_stage: Whether to test before training and after each stage, or only at the end.
        test_every: If not 0, the domains trained on so far are also tested every so many steps.
        in_numpy: Whether its learner and its stream stay on the host, for a `NumpyGroup`.
        before: The stages and the steps of the runs that this one goes on from.
    """

    recipes: Sequence[Callable[[Stage], Learner]]
    stream: Stream
    seed: int
    score: Score | None = None
    online: bool = False
    hooks: bool = True
    every_stage: bool = True
    test_every: int = 0
    in_numpy: bool = False
    before: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if self.test_every and self.stream.test_on == "current":
            raise InputError(
                "--test-every tests every domain so far, which --test-on current is there to "
                "avoid: give --test-on seen, or follow the current stage with --online"
            )

    def stage(self, index: int, step: int = 0) -> Stage:
        start, steps = self.stream.starts[index], self.stream.stages[index].steps
        index, start = index + self.before[0], start + self.before[1]
        own, first, length, taken = map(np.int32, (index, start, steps, step))
        return Stage(index=own, start=first, steps=length, step=taken)

    def learner(self, index: int) -> Learner:
        return self.recipes[index](self.stage(index))

    def steps_taken(self, record: "Record") -> int:
        return self.stream.starts[record.stage] + record.step


@dataclass(kw_only=True)
class Record:
    """A run's position and findings, as plain data that a checkpoint stores.

    Attributes:
        stage: The stage in hand. For a finished run, the number of stages.
        step: The steps taken in it.
        ended: Whether its closing hook has run.
        stages: For each stage begun, the hooks' info and the last step's.
        tests: For each evaluation, what `totals` gives for each domain that it `tested`.
        checks: For each test within a stage: its "stage" and "step", the "scores" of the domains
            (None for one not yet trained on), and the "overall" score over all their examples.
        failure: Where the loss first was not finite.
    """

    stage: int = 0
    step: int = 0
    ended: bool = False
    stages: list[dict[str, Any]] = field(default_factory=list)
    tests: list[list[dict[str, Any]]] = field(default_factory=list)
    checks: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None

    def copy(self) -> "Record":
        """Only the last stage's info ever changes, so the other entries are shared."""
        stages = self.stages[:-1] + copy.deepcopy(self.stages[-1:])
        return replace(self, stages=stages, tests=self.tests[:], checks=self.checks[:])

    @property
    def position(self) -> tuple[int, ...]:
        return (
            self.stage,
            self.step,
            self.ended,
            len(self.stages),
            len(self.tests),
            len(self.checks),
        )

    @property
    def measures(self) -> list[str]:
        """The `MEASURES` that the tests give, the main one first."""
        return measures_of(self.tests[-1][0])

    @property
    def online(self) -> float | None:
        """The same over the training data, each example predicted before it was first learnt."""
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

    def by_domain(self, stream: Stream) -> list[dict[int, dict[str, Any]]]:
        """A finished run's `tests`, each as a mapping from a domain's number to its totals."""
        rows = enumerate(self.tests, len(stream.stages) + 1 - len(self.tests))
        return [dict(zip(stream.tested(stages), row, strict=True)) for stages, row in rows]

    def last_totals(self, stream: Stream) -> list[dict[str, Any]]:
        """Those of each domain's last test."""
        found = {domain: test for row in self.by_domain(stream) for domain, test in row.items()}
        return [found[domain] for domain in range(len(stream.tests))]

    def matrix(self, stream: Stream, name: str | None = None) -> list[list[float]]:
        """One of `MEASURES`, by default the main one, for each evaluation and domain, or NaN."""
        found = []
        for row in self.by_domain(stream):
            values = measured(name or self.measures[0], [*row.values()]).tolist() if row else []
            own = dict(zip(row, values, strict=True))
            found.append([own.get(domain, math.nan) for domain in range(len(stream.tests))])
        return found

    def latest(self, name: str | None = None) -> np.ndarray:
        """One of `MEASURES`, by default the main one, for each domain of the last evaluation."""
        return measured(name or self.measures[0], self.tests[-1])


def micro_f1(labels: np.ndarray) -> np.ndarray:
    """The F1 of all labels together, from how often each is hit, claimed and true [..., 3, C]."""
    hits, claimed, true = np.moveaxis(labels.sum(-1), -1, 0)
    return 2 * hits / np.maximum(claimed + true, 1)


def macro_f1(labels: np.ndarray) -> np.ndarray:
    """The mean of each label's own F1, over those that are ever claimed or true."""
    hits, claimed, true = np.moveaxis(labels, -2, 0)
    each = 2 * hits / np.maximum(claimed + true, 1)
    return each.sum(-1) / np.maximum((claimed + true > 0).sum(-1), 1)


F1 = {"micro_f1": micro_f1, "macro_f1": macro_f1}
MEASURES: dict[str, tuple[Any, ...]] = {
    "accuracy": (np.divide, "correct", "count"),
    "negative_log_likelihood": (np.divide, "loss", "count"),
    "calibration_error": (calibration_error, "bins"),
    "score": (np.divide, "score", "count"),
    **{name: (function, "labels") for name, function in F1.items()},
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
                if name in measures_of(found)
            }
    return found


def measures_of(found: dict[str, Any]) -> list[str]:
    return [name for name, (_, *needs) in MEASURES.items() if set(needs) <= set(found)]


def measured(name: str, tests: Sequence[dict[str, Any]]) -> np.ndarray:
    """One of `MEASURES` for each of some domains' `totals`."""
    function, *needs = MEASURES[name]
    return function(*(np.array([test[need] for test in tests]) for need in needs))


def overall(tests: Sequence[dict[str, Any]]) -> float:
    """The main measure over all the examples of some domains' `totals`."""
    values = measured(measures_of(tests[0])[0], tests)
    return float(np.average(values, weights=[test["count"] for test in tests]))


def rows_of_steps(run: Run, stage: int, start: int, info: dict[str, np.ndarray]) -> list[Row]:
    """A row for each step. A short vector in the info becomes "name/0", "name/1" and so on."""
    first = run.stream.starts[stage] + start + 1
    columns = {"step": list(range(first, first + len(info["loss"])))}
    for name, values in info.items():
        if values.ndim == 1 and name not in ONLINE:
            columns[name] = _short(values)
        elif values.ndim == 2 and values.shape[1] <= _LONGEST_VECTOR:
            columns |= {f"{name}/{index}": _short(column) for index, column in enumerate(values.T)}
    rows = [
        {"stage": stage, **dict(zip(columns, row, strict=True))}
        for row in zip(*columns.values(), strict=True)
    ]
    if run.online:
        total, count = (info[name] for name in ONLINE)
        scored = np.flatnonzero(count)
        for index, value in zip(scored, _short(total[scored] / count[scored]), strict=True):
            rows[index]["online"] = value
    return rows


def main_scores(domains: Sequence[int], tests: Sequence[dict[str, Any]]) -> dict[int, float]:
    """The main measure of each of some domains, from their `totals`."""
    values = measured(measures_of(tests[0])[0], tests).tolist() if tests else []
    return dict(zip(domains, values, strict=True))


def row_of_test(run: Run, record: Record, scores: dict[int, float]) -> Row:
    """A row in which "test/DOMAIN" is the accuracy, or a regression's score."""
    found = {f"test/{run.stream.domains[domain]}": value for domain, value in scores.items()}
    return {"stage": record.stage, "step": run.steps_taken(record), **found}


def _short(values: np.ndarray) -> list:
    return [float(f"{value:.6g}") for value in values.astype(float).tolist()]
