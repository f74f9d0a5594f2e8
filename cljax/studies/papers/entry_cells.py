"""The cells of the papers' tables, from the stored entries of `cljax.reproduce`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cljax.experiment.results_table import Table, over_seeds
from cljax.studies.estimates import difference
from cljax.studies.papers.entries import Entry

AVERAGE = "average_accuracy"
TARGET = "target_accuracy"


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A table whose cells are Markdown already."""
    return Table(header, list(rows)).laid_out("pipe", align="left")


def by_entry(*header: str) -> Callable[[Callable[[Any, Entry], list[Any]]], Callable[..., str]]:
    """Makes a table's function from one that gives the row of a key and its entry, if that ran."""
    return lambda row: (
        lambda entries: markdown(
            header, (row(key, entry) for key, entry in entries.items() if entry["seeds"])
        )
    )


def per_seed(entry: Entry, metric: str) -> np.ndarray:
    """A metric in the order of the seeds, and NaN for one that lacks it."""
    seeds = sorted(entry["seeds"], key=int)
    return np.array([entry["seeds"][seed].get(metric, np.nan) for seed in seeds])


def percents(values: np.ndarray) -> list[str]:
    return [f"{100 * value:.2f}" for value in values]


def ours(entry: Entry, metric: str) -> str:
    """A metric over the seeds that have it, and a note of any that do not."""
    values = [value for value in per_seed(entry, metric) if not np.isnan(value)]
    diverged = sum("failure" in seed for seed in entry["seeds"].values())
    if not values:
        return "diverged" if diverged else ""
    text = over_seeds(values)
    if len(values) + diverged < len(entry["seeds"]):  # Some seeds are older than the metric.
        text += f" (n = {len(values)})"
    return f"{text} ({diverged} diverged)" if diverged else text


def paired(first: np.ndarray, second: np.ndarray) -> str:
    """The mean difference over shared seeds in points, and its 95% t interval."""
    count = min(len(first), len(second))
    text = difference(first[:count] - second[:count]) if count > 1 else ""
    return text or "n/a"


def chosen(entry: Entry) -> dict[str, float]:
    """The settings that an entry's sweep chose, if it had one."""
    return entry.get("sweep", {}).get("winner", {})
