"""Cells and Markdown tables from stored results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cljax.experiment.console import percent
from cljax.reporting import writers
from cljax.reporting.comparison import interval
from cljax.reproduction import published_quantile as published
from cljax.reproduction.entries import Entry

Entries = dict[Any, Entry]


def markdown(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    return writers.markdown(header, list(rows), escape=False)


def per_seed(entry: Entry, metric: str) -> np.ndarray:
    """A metric in the order of the seeds, and NaN where one diverged."""
    seeds = sorted(entry["seeds"], key=int)
    return np.array([entry["seeds"][seed].get(metric, np.nan) for seed in seeds])


def ours(entry: Entry, metric: str) -> str:
    values = per_seed(entry, metric)
    lost = np.isnan(values)
    if lost.all():
        return "diverged"
    return percent(values[~lost]) + (f" ({lost.sum()} diverged)" if lost.any() else "")


def beside(entry: Entry, metric: str, figure: published.Figure, tolerance: float) -> list[str]:
    """Our figure and the published one. A dagger marks a difference beyond `tolerance`."""
    near = abs(100 * per_seed(entry, metric).mean() - figure[0]) <= tolerance
    theirs = f"{figure[0]:.2f}" + ("" if figure[1] is None else f" ± {figure[1]:g}")
    return [ours(entry, metric) + ("" if near else " †"), theirs]


def paired(first: np.ndarray, second: np.ndarray) -> str:
    """The mean difference over shared seeds in points, and its 95% t interval."""
    count = min(len(first), len(second))
    differences = 100 * (first[:count] - second[:count])
    if np.isnan(differences).any() or count < 2:
        return "n/a"
    mean, half = interval(differences)
    return f"{mean:+.2f} [{mean - half:+.2f}, {mean + half:+.2f}]"
