"""The tables of the long streams: of classes in one episode, and of permutations."""

from typing import Any

import numpy as np

from cljax.experiment.results_table import over_seeds
from cljax.model.settings import flag
from cljax.studies.papers.entries import Entry
from cljax.studies.papers.entry_cells import by_entry, chosen

WAYS = (10, 50, 100, 200, 400, 600)
"""The numbers of classes at which meta-continual learners are tested."""
_WINDOW = 50
"""The stages that a figure of plasticity is a mean over."""


def of_seeds(entry: Entry, name: str) -> list[Any]:
    return [seed[name] for seed in entry["seeds"].values() if name in seed]


def by_place(entry: Entry, parts: int) -> np.ndarray:
    """The accuracy in each of some equal parts of the stream of classes [seed, part]."""
    places = np.array([tables["accuracy_by_place"][0] for tables in of_seeds(entry, "by_domain")])
    return np.stack([part.mean(1) for part in np.array_split(places, parts, axis=1)], axis=1)


def by_stage(entry: Entry, name: str) -> np.ndarray:
    """One of the figures that each stage reports [seed, stage]."""
    return np.array([found[name] for found in of_seeds(entry, "by_stage")])


def _settings(entry: Entry) -> str:
    return " ".join(f"`{flag(name)} {value:g}`" for name, value in chosen(entry).items())


@by_entry("Method", "Seeds", *(f"{ways} classes" for ways in WAYS), "First tenth", "Last tenth")
def meta_continual(method: str, entry: Entry) -> list[Any]:
    if not (curves := of_seeds(entry, "by_ways")):
        return [f"`{method}`", "diverged"]
    each = (over_seeds([curve.get(str(ways), np.nan) for curve in curves]) for ways in WAYS)
    return [f"`{method}`", len(curves), *each, *map(over_seeds, by_place(entry, 10).T[[0, -1]])]


@by_entry("Method", "Chosen", "Seeds", "Best 50 stages", "Last 50", "Dormant units", "Rank")
def plasticity(name: str, entry: Entry) -> list[Any]:
    if not len(online := by_stage(entry, "online")):
        return [name, "diverged"]
    window = min(_WINDOW, online.shape[1])
    means = np.lib.stride_tricks.sliding_window_view(online, window, axis=1).mean(2)
    dormant, rank = (
        by_stage(entry, each)[:, -window:].mean() for each in ("dormant_units", "feature_rank")
    )
    figures = over_seeds(means.max(1)), over_seeds(means[:, -1]), f"{dormant:.0%}", f"{rank:.0f}"
    return [name, _settings(entry), len(online), *figures]
