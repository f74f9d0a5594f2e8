"""Means, intervals and paired differences, and whether runs can be compared at all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.stats

if TYPE_CHECKING:
    from cljax.reporting.finished import Finished

_SHOWN = ("average", "target", "online", "forgetting")
_DATA = (
    "test_split", "held_out", "order", "task_incremental", "examples", "scenario", "stages", "ways",
    "shots", "test_episodes", "test_queries", "switch_every",
)  # fmt: skip
_BUDGET = (
    "budget", "epochs", "episodes", "queries", "memory_size", "model", "network", "width",
    "augment",
)  # fmt: skip

Interval = tuple[float, float]
"""A mean, and the half-width of its 95% t interval. What is undefined is NaN."""


def interval(values: Sequence[float] | np.ndarray) -> Interval:
    if len(values) < 2:
        return float(values[0]) if len(values) else math.nan, math.nan
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    return float(np.mean(values)), float(half)


@dataclass(frozen=True)
class Table:
    """Each run's metrics, and their differences from the first run's."""

    runs: Sequence["Finished"]
    metrics: list[str]

    @property
    def caption(self) -> str:
        unit = "In percent" if self.runs[0].measure == "accuracy" else f"In {self.runs[0].measure}"
        paired = f" Differences are from {self.runs[0].name}, paired by seed." * (
            len(self.runs) > 1
        )
        return f"{unit}. ± is a 95% t interval over seeds, and needs two.{paired}"

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """A header and rows of text, for the main metrics."""
        header, rows = ["Run", "Seeds"], [[r.name, str(len(r.results["seeds"]))] for r in self.runs]
        for metric in (m for start in _SHOWN for m in self.metrics if m.startswith(start)):
            compared = len(self.runs) > 1 and metric != "forgetting"
            header += [metric.replace("_", " ").capitalize(), *["Difference"] * compared]
            for run, row in zip(self.runs, rows, strict=True):
                own, differences = self._values(run, metric)
                row += [self._text(own, ""), *[self._text(differences, "+")] * compared]
        return header, rows

    def records(self) -> list[dict[str, Any]]:
        """Every metric, as numbers. Accuracies run from 0 to 1."""
        found = []
        for run in self.runs:
            for metric in self.metrics:
                record: dict[str, Any] = {"run": run.name, "metric": metric}
                names = (
                    ("mean", "half_width", "seeds"),
                    ("difference", "difference_half_width", "pairs"),
                )
                for keys, values in zip(names, self._values(run, metric), strict=True):
                    record |= dict(zip(keys, (*interval(values), len(values)), strict=True))
                found.append(record)
        return found

    def _values(self, run: "Finished", metric: str) -> tuple[list[float], list[float]]:
        own, first = run.metrics.get(metric, {}), self.runs[0].metrics.get(metric, {})
        shared = [] if run is self.runs[0] else [seed for seed in own if seed in first]
        return list(own.values()), [own[seed] - first[seed] for seed in shared]

    def _text(self, values: list[float], sign: str) -> str:
        scale, form = (100, ".2f") if self.runs[0].measure == "accuracy" else (1, ".4g")
        mean, half = (scale * value for value in interval(values))
        spread = "" if math.isnan(half) else f" ± {half:{form}}"
        return "" if math.isnan(mean) else f"{mean:{sign}{form}}{spread}"


def table(runs: Sequence["Finished"]) -> Table:
    defined = (
        m for r in runs for m, values in r.metrics.items() if np.isfinite([*values.values()]).any()
    )
    return Table(runs, list(dict.fromkeys(defined)))


def warnings(runs: Sequence["Finished"]) -> list[str]:
    """How each run differs from the first in what it was given."""
    first, found = runs[0], []
    for run in runs[1:]:
        theirs, own = first.results["config"], run.results["config"]
        data, budget = (
            [
                f"{n} {own[n]} against {theirs[n]}"
                for n in names
                if n in own and own[n] != theirs.get(n, own[n])
            ]
            for names in (_DATA, _BUDGET)
        )
        if run.results["domains"] != first.results["domains"]:
            data.insert(0, "other domains")
        elif _hashes(own) != _hashes(theirs):
            data.insert(0, "other examples")
        for kind, differences in (("data", data), ("budget", budget)):
            if differences:
                found.append(
                    f"{run.name} differs from {first.name} in {kind}: {', '.join(differences)}"
                )
        if not set(run.results["seeds"]) & set(first.results["seeds"]):
            found.append(f"{run.name} shares no seed with {first.name}, so nothing is paired")
    return found


def _hashes(config: dict[str, Any]) -> list[str]:
    return [data["sha256"] for data in config["data"].values()]
