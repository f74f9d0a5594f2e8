"""Means, intervals and paired differences, and whether runs can be compared at all."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.stats

from cljax.experiment.config import flag, weakness
from cljax.reporting.finished import Finished

_SHOWN = ("average", "target", "online", "anytime", "forgetting")
_DATA = (
    "test_split", "order", "examples", "scenario", "test_episodes", "test_queries", "switch_every",
)  # fmt: skip
_BUDGET = (
    "budget", "epochs", "episodes", "queries", "memory_size", "model", "network", "width",
    "augment", "encoder",
)  # fmt: skip
_SPREADS = {"std": "the standard deviation", "interval": "a 95% t interval"}

Spread = Literal["std", "interval"]
Interval = tuple[float, float]
"""A mean, and the half-width of its 95% t interval. What is undefined is NaN."""


def interval(values: Sequence[float] | np.ndarray) -> Interval:
    if len(values) < 2:
        return float(values[0]) if len(values) else math.nan, math.nan
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    return float(np.mean(values)), float(half)


def summary(values: Sequence[float], spread: Spread) -> tuple[float, float]:
    """The mean, and the sample standard deviation or the interval's half-width."""
    mean, half = interval(values)
    return mean, float(np.std(values, ddof=1)) if spread == "std" and len(values) > 1 else half


def shown(run: Finished, metric: str, mean: float, spread: float = math.nan, sign: str = "") -> str:
    in_percent = run.measure == "accuracy" and "likelihood" not in metric
    scale, form = (100, ".2f") if in_percent else (1, ".4g")
    after = "" if math.isnan(spread) else f" ± {scale * spread:{form}}"
    return "" if math.isnan(mean) else f"{scale * mean:{sign}{form}}{after}"


def caption(runs: Sequence[Finished], spread: Spread) -> str:
    unit = "percent" if runs[0].measure == "accuracy" else runs[0].measure
    orders = _has_orders(runs)
    counts = {len(run.repeats) for run in runs}
    if counts == {1}:
        return f"In {unit}, from one seed."
    over = f"{'up to ' * (len(counts) > 1)}{max(counts)} {'runs' if orders else 'seeds'}"
    which = ", which differ in class order or seed" * orders
    return f"In {unit}. ± is {_SPREADS[spread]} over {over}{which}."


def by_data(runs: Sequence[Finished]) -> dict[str, list[Finished]]:
    """The runs that can be compared, under titles that say what tells the groups apart."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.data].append(run)

    def title(data: tuple[str, ...]) -> str:
        shared = set(data[1:]).intersection(*(other for other in groups if other[0] == data[0]))
        return ", ".join(part for part in data if part not in shared)

    return {title(data): members for data, members in groups.items()}


def by_memory(runs: Sequence[Finished]) -> dict[str, list[Finished]]:
    """The runs with each memory, together with those that have none."""
    memories = sorted({run.memory for run in runs if run.memory})
    found = {m[1]: [run for run in runs if run.memory in (m, None)] for m in memories}
    return found or {"": list(runs)}


@dataclass(frozen=True)
class Table:
    """Each run's metrics, and their differences from the first run's."""

    title: str
    runs: Sequence[Finished]
    metrics: list[str]
    spread: Spread

    @property
    def caption(self) -> str:
        repeated = any(len(run.repeats) > 1 for run in self.runs)
        how = ", paired by seed, with 95% t intervals in brackets" * repeated
        paired = f" Differences are from {self.runs[0].name}{how}."
        return caption(self.runs, self.spread) + paired * (len(self.runs) > 1)

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """A header and rows of text, for the main metrics."""
        header, rows = (
            ["Run", "Repeats" if _has_orders(self.runs) else "Seeds"],
            [[r.name, str(len(r.repeats))] for r in self.runs],
        )
        for metric in (m for start in _SHOWN for m in self.metrics if m.startswith(start)):
            compared = len(self.runs) > 1 and metric != "forgetting"
            header += [metric.replace("_", " ").capitalize(), *["Difference"] * compared]
            for run, row in zip(self.runs, rows, strict=True):
                own, differences = self._values(run, metric)
                row.append(shown(run, metric, *summary(own, self.spread)))
                mean, half = interval(differences)
                values = mean, mean - half, mean + half
                middle, *ends = (shown(run, metric, value, sign="+") for value in values)
                row += [middle + f" [{', '.join(ends)}]" * all(ends)] * compared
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
                std = summary(self._values(run, metric)[0], "std")[1]
                found.append(record | {"std": std, "data": self.title})
        return found

    def _values(self, run: Finished, metric: str) -> tuple[list[float], list[float]]:
        own, first = run.metrics.get(metric, {}), self.runs[0].metrics.get(metric, {})
        shared = [] if run is self.runs[0] else [seed for seed in own if seed in first]
        return list(own.values()), [own[seed] - first[seed] for seed in shared]


def tables(runs: Sequence[Finished], spread: Spread) -> list[Table]:
    """One for each kind of data, and for each memory if a name stands for several."""
    found = []
    for title, alike in by_data(runs).items():
        repeated = len({run.name for run in alike}) < len(alike)
        for memory, members in (by_memory(alike) if repeated else {"": alike}).items():
            metrics = (pair for run in members for pair in run.metrics.items())
            defined = {name: 0 for name, values in metrics if np.isfinite([*values.values()]).any()}
            found.append(
                Table(", ".join(filter(None, (title, memory))), members, [*defined], spread)
            )
    return found


def warnings(runs: Sequence[Finished]) -> list[str]:
    """How each run differs from the first in what it was given, and what may understate it."""
    first, found = runs[0], []
    for run in runs[1:]:
        theirs, own = first.results["config"], run.results["config"]
        if "joint" in (run.results["method"], first.results["method"]):  # It always shuffles.
            own = own | {"order": theirs.get("order")}
        data, budget = (
            [
                f"{n} {str(own[n]) or 'none'} against {str(theirs[n]) or 'none'}"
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
        if not run.repeats.keys() & first.repeats.keys():
            found.append(
                f"{run.name} shares no seed and class order with {first.name}, so nothing is paired"
            )
    for run in runs:
        if cause := weakness(run.results["config"]):
            found.append(f"{run.name} {cause}")
        sweep = run.results.get("sweep", {})
        for name, chosen in sweep.get("winner", {}).items():
            tried = sorted({values[name] for values in sweep["candidates"]})
            if len(tried) > 2 and chosen in (tried[0], tried[-1]):
                found.append(f"{run.name} chose {flag(name)} {chosen:g}, at the edge of its sweep")
    return found


def _has_orders(runs: Sequence[Finished]) -> bool:
    return any(len({order for order, _ in run.repeats}) > 1 for run in runs)


def _hashes(config: dict[str, Any]) -> list[str]:
    return [data["sha256"] for data in config["data"].values()]
