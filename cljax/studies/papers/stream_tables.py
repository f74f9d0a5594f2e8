"""The tables of the stream methods, with ours beside the published."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cljax.experiment.results_table import over_seeds
from cljax.studies.papers import entry_cells as cells
from cljax.studies.papers import published_quantile as published
from cljax.studies.papers.entries import Entries, Entry
from cljax.studies.papers.entry_cells import AVERAGE, TARGET, by_entry, markdown, ours, per_seed

_BESIDE = ("Avg", "published", "Target", "published")


def beside(entry: Entry, metric: str, figure: published.Figure, tolerance: float = 0) -> list[str]:
    """Our figure and the published one. A dagger marks a difference beyond `tolerance`.

    With no tolerance, that is 3 points or two published deviations, whichever is more.
    """
    mean, spread = figure
    miss = abs(100 * per_seed(entry, metric).mean() - mean)
    mark = "" if miss <= (tolerance or max(3, 2 * (spread or 0))) else " †"
    theirs = f"{mean:.2f}" if spread is None else f"{mean:.2f} ± {spread:g}"
    return [ours(entry, metric) + mark, theirs]


def _both(entry: Entry, average: published.Figure, target: published.Figure) -> list[str]:
    if entry["method"] in ("quantile", "er"):
        return beside(entry, AVERAGE, average, 1.5) + beside(entry, TARGET, target, 3)
    return beside(entry, AVERAGE, average) + beside(entry, TARGET, target)


def _with_gains(entry: Entry, first: Entry, second: Entry) -> list[str]:
    """An entry's Avg and Target, each followed by how far `first` lies above `second` in it."""
    row = []
    for metric in (AVERAGE, TARGET):
        gain = cells.paired(per_seed(first, metric), per_seed(second, metric))
        row += [ours(entry, metric), gain if first is not second and ours(entry, metric) else ""]
    return row


def _rate(entry: Entry) -> float:
    return (entry["settings"] | cells.chosen(entry))["learning_rate"]


def _stored(entry: Entry) -> str:
    return "All" if entry["method"] == "joint" else f"{entry['settings'].get('memory_size', 0):,}"


@by_entry("Method", "Held out", *_BESIDE)
def table_1(key: tuple[str, int], entry: Entry) -> list[Any]:
    method, angle = key
    return [f"`{method}`", f"{angle}°", *_both(entry, *published.TABLE_1[entry["method"]][angle])]


@by_entry("alpha", *_BESIDE)
def table_2(alpha: float, entry: Entry) -> list[Any]:
    return [alpha, *_both(entry, *published.TABLE_2[alpha])]


@by_entry("Memory", "Risk batches", "Memorisation", "Target", "Avg")
def figure_1(key: tuple[int, int], entry: Entry) -> list[Any]:
    size, draws = key
    return [f"{size:,}", draws, *(ours(entry, m) for m in ("memorisation", TARGET, AVERAGE))]


@by_entry("Method", "Examples stored", "Rate", "Seeds", "Class-incremental", "Task-incremental")
def baselines(method: str, entry: Entry) -> list[Any]:
    figures = (ours(entry, f"{kind}_accuracy") for kind in ("example", "task_incremental"))
    return [f"`{method}`", _stored(entry), _rate(entry), len(entry["seeds"]), *figures]


def on_features(name: str) -> Callable[[Entries], str]:
    """The learners on fixed features, beside what has been published for that setting."""

    @by_entry("Method", "Examples stored", "Seeds", "Accuracy", "Calibration error", "Published")
    def table(method: str, entry: Entry) -> list[Any]:
        label = "A linear probe on all stages at once" if method == "joint" else f"`{method}`"
        figures = (ours(entry, f"example_{kind}") for kind in ("accuracy", "calibration_error"))
        theirs = published.ON_FEATURES.get(name, {}).get(method, "")
        return [label, _stored(entry), len(entry["seeds"]), *figures, theirs]

    return table


def fair(entries: Entries) -> str:
    rows = (
        [order, f"`{method}`", _rate(entry), *_with_gains(entry, entries[order, "quantile"], entry)]
        for (order, method), entry in entries.items()
    )
    lead = "`quantile`'s lead"
    return markdown(("Order", "Method", "Rate", "Avg", lead, "Target", lead), rows)


def plus(entries: Entries) -> str:
    rows = []
    for (benchmark, name), entry in entries.items():
        figures = _with_gains(entry, entry, entries[benchmark, "`quantile-plus`"])
        rows.append([f"`{benchmark}`", name, len(entry["seeds"]), _rate(entry), *figures])
    header = ("Benchmark", "Learner", "Seeds", "Rate", "Avg", "Change", "Target", "Change")
    return markdown(header, rows)


def _over_domains(entries: Entries, row: str) -> np.ndarray:
    """The unseen domain, the worst seen one, and the mean [3, held-out domains, seeds]."""

    def worst(entry: Entry) -> list[float]:
        seeds = sorted(entry["seeds"], key=int)
        return [min(entry["seeds"][seed].get("seen_accuracies", [np.nan])) for seed in seeds]

    own = [entry for (name, _), entry in entries.items() if name == row]
    figures = [(per_seed(each, TARGET), worst(each), per_seed(each, AVERAGE)) for each in own]
    return np.array(figures).swapaxes(0, 1)


def pacs(entries: Entries) -> str:
    names, domains = (list(dict.fromkeys(each)) for each in zip(*entries, strict=True))
    found = {name: _over_domains(entries, name) for name in names}
    rows = (
        [name, *cells.percents(values[0].mean(1)), *map(over_seeds, values.mean(1))]
        for name, values in found.items()
    )
    return markdown(("Method", *domains, "Unseen", "Worst seen", "Mean of all four"), rows)


def pacs_risk(entries: Entries) -> str:
    """A change is from the same method's first row, which has no risk measure."""
    rows = []
    plain: dict[str, np.ndarray] = {}
    for name, method in {name: entry["method"] for (name, _), entry in entries.items()}.items():
        values = _over_domains(entries, name).mean(1)
        first = plain.setdefault(method, values)
        rows.append([name])
        for own, theirs in zip(values, first, strict=True):
            rows[-1] += [over_seeds(own), "" if first is values else cells.paired(own, theirs)]
    header = ("Unseen", "Change", "Worst seen", "Change", "Mean of all four", "Change")
    return markdown(("Learner", *header), rows)


def standard(entries: Entries) -> str:
    rows = []
    for method in dict.fromkeys(method for _, method in entries):
        row = [f"`{method}`"]
        for index, benchmark in enumerate(published.STANDARD_BENCHMARKS):
            entry = entries.get((benchmark, method), {})
            if not entry:
                row += ["", ""]
            elif method in published.STANDARD:
                figure = published.STANDARD[method][index]
                row += beside(entry, AVERAGE, figure, 2 if method in ("er", "der", "derpp") else 0)
            else:
                row += [ours(entry, AVERAGE), ""]
            if "sweep" in entry:
                row[-2] += f" (rate {_rate(entry)})"
        rows.append(row)
    header = [cell for name in published.STANDARD_BENCHMARKS for cell in (f"`{name}`", "published")]
    return markdown(("Method", *header), rows)


def bounds(entries: Entries) -> str:
    from cljax.studies.papers import theory

    def table(simulate: Callable[[int], dict], sizes: Sequence[int], *header: str) -> str:
        rows = []
        for size in sizes:
            found = simulate(size)
            bound = "vacuous" if found["vacuous"] else f"{found['bound']:.3f}"
            rows.append([size, bound, f"{found['observed']:.3f}", f"{found['error']:.5f}"])
        return markdown(("Environments", *header), rows)

    first = table(
        theory.memorisation,
        (1, 2, 4, 8, 16, 64),
        "Theorem 1: at least",
        f"Observed: every excess risk ≤ {theory.MEMORISATION_EPSILON}",
        "Worst excess risk, 95th percentile",
    )
    second = table(
        theory.generalisation,
        (4, 16, 64, 1024, 4096, 8192),
        "Proposition 1: at most",
        f"Observed: quantile short by > {theory.GENERALISATION_EPSILON}",
        "Shortfall, 95th percentile",
    )
    return f"{first}\n\n{second}"
