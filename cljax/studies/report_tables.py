"""A report's tables: a paper's, the paired differences, and every setting side by side."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cljax.checks import require
from cljax.experiment.results_table import Table, cell
from cljax.studies import comparison
from cljax.studies.estimates import Spread, difference, summary
from cljax.studies.finished import Finished
from cljax.studies.writers import Bold

Runs = Sequence[Finished]

_MAIN = ("average", "micro", "macro", "target", "online", "anytime", "forgetting")
_LOWER_IS_BETTER = ("forgetting", "stability_gap", "calibration_error", "likelihood")
_SHORT = {"example_accuracy": "Final", "average_incremental_accuracy": "Average"}
_SPREADS = {"std": "the standard deviation", "interval": "a 95% t interval"}


class _Entry(NamedTuple):
    """A metric over one method's repeats."""

    text: str = "n/a"
    mean: float = math.nan
    spread: float = math.nan
    repeats: int = 0


def paper_table(runs: Runs, metrics: Sequence[str] | None, spread: Spread) -> Table:
    """Methods as rows, and a column for each benchmark, memory and metric.

    A method with no memory stands in every memory's column.
    """
    metrics = [name.replace("-", "_") for name in metrics or ()]
    for name in metrics:
        require("metric of these runs", name, dict.fromkeys(m for run in runs for m in run.metrics))
    columns = {
        (data, memory, metric): _column(members, metric, spread)
        for data, alike in comparison.by_data(runs).items()
        for memory, members in comparison.by_memory(alike).items()
        for metric in metrics or _usual_metrics(alike)
    }
    rows, records = [], []
    for method in dict.fromkeys(run.row for run in runs):
        entries = {key: column.get(method, _Entry()) for key, column in columns.items()}
        rows.append([method, *(entry.text for entry in entries.values())])
        record: dict[str, Any] = {"method": method}
        for key, entry in entries.items():
            numbers = {"mean": entry.mean, spread: entry.spread, "repeats": entry.repeats}
            numbers["best"] = isinstance(entry.text, Bold)
            record |= {f"{_joined(key)}: {name}": value for name, value in numbers.items()}
        records.append(record)
    headings = [(data, memory, _SHORT.get(m, _heading(m))) for data, memory, m in columns]
    return Table(
        ["Method", *map(_joined, headings)],
        rows,
        _paper_caption(runs, {metric for *_, metric in columns}, spread),
        levels=[level for level in zip(*headings, strict=True) if any(level)],
        records=records,
    )


def paired_table(title: str, runs: Runs, spread: Spread) -> Table:
    """Each run's main metrics, and their differences from the first run's. Records have all."""
    first, metrics = runs[0], _defined_metrics(runs)
    header = ["Run", "Repeats" if _has_orders(runs) else "Seeds"]
    rows = [[run.name, str(len(run.repeats))] for run in runs]
    main = ("learning", *_MAIN) if any(run.test_on == "current" for run in runs) else _MAIN
    for metric in (name for start in main for name in metrics if name.startswith(start)):
        header.append(_heading(metric))
        for run, row in zip(runs, rows, strict=True):
            row.append(_entry(run, metric, spread).text)
        if len(runs) > 1 and metric != "forgetting":
            header.append("Difference")
            for run, row in zip(runs, rows, strict=True):
                differences = _differences(run, first, metric)
                row.append(difference(differences, in_percent=run.in_percent(metric)))
    caption = _caption(runs, spread)
    if len(runs) > 1:
        repeated = any(len(run.repeats) > 1 for run in runs)
        how = ", paired by seed, with 95% t intervals in brackets" if repeated else ""
        caption += f" Differences are from {first.name}{how}."
    records = [_record(run, first, name) | {"data": title} for run in runs for name in metrics]
    return Table(header, rows, caption, records=records)


def settings_table(runs: Runs) -> Table:
    columns = []
    for run in runs:
        results = run.results
        values = {name: results[name] for name in ("method", "benchmark", "seeds")}
        values |= results["config"] | {"data": list(results["config"]["data"])}
        columns.append(values | results.get("versions", {}))

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(text(column.get(name, "")) for column in columns)] for name in names]
    return Table(["", *(run.name for run in runs)], rows)


def _entry(run: Finished, metric: str, spread: Spread) -> _Entry:
    values = list(run.metrics.get(metric, {}).values())
    mean, width = summary(values, spread)
    return _Entry(cell(mean, width, in_percent=run.in_percent(metric)), mean, width, len(values))


def _column(runs: Runs, metric: str, spread: Spread) -> dict[str, _Entry]:
    """Each method's entry. The best as rounded are bold, but never `joint`, an upper reference."""
    joint = {run.row for run in runs if run.results["method"] == "joint"}
    if metric.startswith("average_incremental"):  # Over `joint`'s one stage, it means nothing.
        runs = [run for run in runs if run.row not in joint]
    entries = {run.row: entry for run in runs if (entry := _entry(run, metric, spread)).text}
    rivals = {row: float(each.text.split()[0]) for row, each in entries.items() if row not in joint}
    most = max((entry.repeats for entry in entries.values()), default=0)
    for row, entry in entries.items():
        text = entry.text if entry.repeats == most else f"{entry.text} (n = {entry.repeats})"
        is_best = len(rivals) > 1 and rivals.get(row) == _best(runs[0], metric, [*rivals.values()])
        entries[row] = entry._replace(text=Bold(text) if is_best else text)
    return entries


def _best(run: Finished, metric: str, means: Sequence[float]) -> float:
    is_error = "score" in metric and run.results.get("score_direction") == "lower"
    return min(means) if is_error or any(w in metric for w in _LOWER_IS_BETTER) else max(means)


def _differences(run: Finished, first: Finished, metric: str) -> list[float]:
    """One for each repeat that both runs have."""
    own, theirs = run.metrics.get(metric, {}), first.metrics.get(metric, {})
    return [] if run is first else [own[each] - theirs[each] for each in own if each in theirs]


def _record(run: Finished, first: Finished, metric: str) -> dict[str, Any]:
    own, differences = _entry(run, metric, "interval"), _differences(run, first, metric)
    mean, half_width = summary(differences, "interval")
    return {
        "run": run.name,
        "metric": metric,
        "mean": own.mean,
        "half_width": own.spread,
        "seeds": own.repeats,
        "difference": mean,
        "difference_half_width": half_width,
        "pairs": len(differences),
        "std": _entry(run, metric, "std").spread,
    }


def _usual_metrics(runs: Runs) -> list[str]:
    if all(run.brings_classes and run.test_on != "current" for run in runs):
        return list(_SHORT)
    kind = "online" if runs[0].results["config"].get("order") == "given" else "average"
    if kind == "average" and any(run.test_on == "current" for run in runs):
        kind = "learning"
    return [f"{kind}_{'accuracy' if runs[0].measure == 'accuracy' else 'score'}"]


def _defined_metrics(runs: Runs) -> list[str]:
    metrics = (pair for run in runs for pair in run.metrics.items())
    defined = (name for name, values in metrics if np.isfinite([*values.values()]).any())
    return list(dict.fromkeys(defined))


def _caption(runs: Runs, spread: Spread) -> str:
    unit = "percent" if runs[0].measure == "accuracy" else runs[0].measure
    counts = {len(run.repeats) for run in runs}
    if counts == {1}:
        return f"In {unit}, from one seed."
    count = f"up to {max(counts)}" if len(counts) > 1 else max(counts)
    repeats = "runs, which differ in class order or seed" if _has_orders(runs) else "seeds"
    return f"In {unit}. ± is {_SPREADS[spread]} over {count} {repeats}."


def _paper_caption(runs: Runs, metrics: set[str], spread: Spread) -> str:
    sentences = [_caption(runs, spread)]
    if metrics & _SHORT.keys():
        sentences.append(
            "Final is the last accuracy on all test examples, and Average the average incremental "
            "accuracy."
        )
    if encoders := sorted({run.results["config"].get("encoder") or "" for run in runs} - {""}):
        sentences.append(f"Pretrained encoder: {', '.join(encoders)}.")
    if any(run.results["config"]["budget"] == "smoke" for run in runs):
        sentences.append("The smoke budget uses a small part of the data.")
    return " ".join(sentences)


def _has_orders(runs: Runs) -> bool:
    return any(len({order for order, _ in run.repeats}) > 1 for run in runs)


def _heading(metric: str) -> str:
    return metric.replace("_", " ").capitalize()


def _joined(parts: Sequence[str]) -> str:
    return ", ".join(part for part in parts if part)
