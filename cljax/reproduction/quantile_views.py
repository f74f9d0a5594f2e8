"""The tables and figures of the stream methods, with ours beside the published."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure

from cljax.experiment.console import percent
from cljax.reproduction import published_quantile as published
from cljax.reproduction.entries import Entry
from cljax.reproduction.tables import Entries, beside, markdown, ours, paired, per_seed

_AVG, _TARGET = "average_accuracy", "target_accuracy"
_BESIDE = ("Avg", "published", "Target", "published")


def _loose(figure: published.Figure) -> float:
    return max(3, 2 * (figure[1] or 0))


def _both(entry: Entry, method: str, figures: Sequence[published.Figure]) -> list[str]:
    tolerances = (1.5, 3) if method in ("quantile", "er") else [_loose(f) for f in figures]
    columns = zip((_AVG, _TARGET), figures, tolerances, strict=True)
    return [cell for column in columns for cell in beside(entry, *column)]


def _table_1(entries: Entries) -> str:
    rows = (
        [f"`{method}`", f"{angle}°", *_both(entry, method, published.TABLE_1[method][angle])]
        for (method, angle), entry in entries.items()
    )
    return markdown(("Method", "Held out", *_BESIDE), rows)


def _table_2(entries: Entries) -> str:
    rows = ([a, *_both(entry, "quantile", published.TABLE_2[a])] for a, entry in entries.items())
    return markdown(("alpha", *_BESIDE), rows)


def _figure_1(entries: Entries) -> str:
    rows = (
        [f"{size:,}", draws, *(ours(entry, m) for m in ("memorisation", _TARGET, _AVG))]
        for (size, draws), entry in entries.items()
    )
    return markdown(("Memory", "Risk batches", "Memorisation", "Target", "Avg"), rows)


def _fair(entries: Entries) -> str:
    rows = []
    for (order, method), entry in entries.items():
        row = [order, f"`{method}`", entry["sweep"]["winner"]["learning_rate"]]
        for metric in (_AVG, _TARGET):
            lead = paired(per_seed(entries[order, "quantile"], metric), per_seed(entry, metric))
            row += [ours(entry, metric), "" if method == "quantile" else lead]
        rows.append(row)
    lead = "`quantile`'s lead"
    return markdown(("Order", "Method", "Rate", "Avg", lead, "Target", lead), rows)


def _over_domains(entries: Entries, row: str) -> np.ndarray:
    """The unseen domain, the worst seen one, and the mean [3, held-out domains, seeds]."""

    def worst(entry: Entry) -> list[float]:
        seeds = sorted(entry["seeds"], key=int)
        return [min(entry["seeds"][seed].get("seen_accuracies", [np.nan])) for seed in seeds]

    own = [entry for (name, _), entry in entries.items() if name == row]
    return np.array([(per_seed(e, _TARGET), worst(e), per_seed(e, _AVG)) for e in own]).swapaxes(
        0, 1
    )


def _pacs(entries: Entries) -> str:
    names, domains = (list(dict.fromkeys(each)) for each in zip(*entries, strict=True))
    found = {name: _over_domains(entries, name) for name in names}
    rows = (
        [name, *(f"{v:.2f}" for v in 100 * values[0].mean(1)), *map(percent, values.mean(1))]
        for name, values in found.items()
    )
    return markdown(("Method", *domains, "Unseen", "Worst seen", "Mean of all four"), rows)


def _pacs_risk(entries: Entries) -> str:
    """A change is from the same method's first row, which has no risk measure."""
    rows = []
    plain: dict[str, np.ndarray] = {}
    for name, method in {name: entry["method"] for (name, _), entry in entries.items()}.items():
        values = _over_domains(entries, name).mean(1)
        first = plain.setdefault(method, values)
        changes = ["" if first is values else paired(*p) for p in zip(values, first, strict=True)]
        cells = zip(map(percent, values), changes, strict=True)
        rows.append([name, *(cell for pair in cells for cell in pair)])
    header = ("Unseen", "Change", "Worst seen", "Change", "Mean of all four", "Change")
    return markdown(("Learner", *header), rows)


def _standard(entries: Entries) -> str:
    rows = []
    for method in dict.fromkeys(method for _, method in entries):
        row = [f"`{method}`"]
        for index, benchmark in enumerate(published.STANDARD_BENCHMARKS):
            entry = entries.get((benchmark, method), {})
            if not entry:
                row += ["", ""]
            elif method in published.STANDARD:
                figure = published.STANDARD[method][index]
                tolerance = 2 if method in ("er", "der", "derpp") else _loose(figure)
                row += beside(entry, _AVG, figure, tolerance)
            else:
                row += [ours(entry, _AVG), ""]
            if "sweep" in entry:
                row[-2] += f" (rate {entry['sweep']['winner']['learning_rate']})"
        rows.append(row)
    header = [cell for name in published.STANDARD_BENCHMARKS for cell in (f"`{name}`", "published")]
    return markdown(("Method", *header), rows)


def _theory(entries: Entries) -> str:
    from cljax.reproduction import theory

    def table(simulate: Callable[[int], dict], sizes: Sequence[int], *header: str) -> str:
        found = {size: simulate(size) for size in sizes}
        rows = (
            [
                m,
                "vacuous" if f["vacuous"] else f"{f['bound']:.3f}",
                f"{f['observed']:.3f}",
                f"{f['error']:.5f}",
            ]
            for m, f in found.items()
        )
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


def memory_figure(entries: Entries) -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = {"memorisation": "Memorisation: the memory", _TARGET: "Generalisation: 150° held out"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for order, draws in enumerate(sorted({draws for _, draws in entries})):
            sizes = [size for size, d in entries if d == draws]
            values = [100 * per_seed(entries[size, draws], metric) for size in sizes]
            means, spread = np.array([(v.mean(), v.std(ddof=1)) for v in values]).T
            label = f"{draws} risk batches"
            nudged = np.array(sizes) * 1.1**order
            axes.errorbar(nudged, means, spread, fmt="o-", capsize=3, label=label)
        axes.set(title=title, xscale="log", xlabel="memory size", ylabel="accuracy (%)")
        axes.grid(alpha=0.3)
    figure.axes[0].legend(frameon=False)
    return figure


TABLES: dict[str, Callable[[Entries], str]] = {
    "quantile-table-1": _table_1,
    "quantile-table-2": _table_2,
    "quantile-figure-1": _figure_1,
    "quantile-fair": _fair,
    "quantile-pacs": _pacs,
    "quantile-pacs-risk": _pacs_risk,
    "quantile-theory": _theory,
    "standard-mnist": _standard,
}
FIGURES = {"quantile-figure-1": memory_figure}
