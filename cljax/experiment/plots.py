"""The plot that a run leaves in its folder, and what other figures share with it."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cljax.experiment.results_table import untested

_LINES_AN_INCH = 4.6
_MOST_NAMED = 20
MOST_MARKED = 40
"""With more domains or stages, a figure has no line or mark for each."""


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def pdf(figure: Figure) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many venues refuse the default, Type 3.
        figure.savefig(content, format="pdf")
    return content.getvalue()


def as_text(name: object, longest: int = 60) -> str:
    """A user's words, which matplotlib must neither typeset as maths nor hide from a legend."""
    text = str(name)
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-longest // 2 + 1 :]}"
    text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def with_legend(figure: Figure) -> Figure:
    """Adds grids, and a legend on the right. The figure widens by as much as the legend takes."""
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    count = sum(len(axes.get_legend_handles_labels()[1]) for axes in figure.axes)
    columns = max(math.ceil(count / (_LINES_AN_INCH * figure.get_figheight())), 1)
    legend = figure.legend(
        loc="outside right upper", frameon=False, fontsize="small", ncols=columns
    )
    figure.set_figwidth(figure.get_figwidth() - 1 + legend.get_window_extent().width / figure.dpi)
    return figure


def scores_of(results: dict[str, Any]) -> tuple[np.ndarray, str]:
    """A run's main figures [seed, row, domain], and their unit. An untested domain's are NaN."""
    if "score" in results:
        scores, unit = np.array(results["score"], float), as_text(results["score_name"])
    else:
        scores, unit = 100 * np.array(results["accuracy"], float), "accuracy (%)"
    scores[:, :, np.isin(results["domains"], untested(results))] = np.nan
    return scores, unit


def band(
    axes: Any, x: np.ndarray, values: np.ndarray, colour: Any, label: str = "", line: str = "-"
) -> None:
    """The mean of `values` [seed, x], with a band of one standard deviation."""
    mean = values.mean(0)
    axes.plot(x, mean, line, color=colour, label=as_text(label), markersize=4)
    if len(values) > 1:
        std = values.std(0, ddof=1)
        axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.15, linewidth=0)


def by_stage(results: dict[str, Any]) -> dict[str, np.ndarray]:
    """What each stage reported of its own training, if it did, under a label [seed, stage]."""

    def column(name: str) -> np.ndarray:
        return np.array([[stage.get(name) for stage in seed] for seed in results["stages"]], float)

    online = column("online_total") / column("online_count")
    unit = f"online {scores_of(results)[1]}"
    found = {
        unit: online if "score" in results else 100 * online,
        "dormant units (%)": 100 * column("dormant_units"),
        "effective rank": column("feature_rank"),
    }
    return {label: values for label, values in found.items() if np.isfinite(values).any()}


def curves_by_stage(runs: dict[str, dict[str, np.ndarray]]) -> Figure:
    """A panel for each label of `by_stage`, with a line for each of some named runs.

    Long runs are drawn as means over equal stretches, so that their lines stay apart.
    """
    labels = list(dict.fromkeys(label for run in runs.values() for label in run))
    figure = Figure(figsize=(3.6 * len(labels) + 1, 3.2), layout="constrained")
    for axes, label in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels, strict=True):
        for index, (name, run) in enumerate(runs.items()):
            if label in run:
                count, shown = run[label].shape[1], label == next(iter(run))
                parts = np.array_split(np.arange(count), min(count, MOST_MARKED))
                stages = np.array([part.mean() + 1 for part in parts])
                values = np.stack([run[label][:, part].mean(1) for part in parts], axis=1)
                band(axes, stages, values, f"C{index}", name if shown else "")
        axes.set(xlabel="stages finished", ylabel=label)
    return with_legend(figure)


def of_run(results: dict[str, Any]) -> Figure:
    is_long = len(results["domains"]) > MOST_MARKED
    is_current = results["config"].get("test_on") == "current"
    return _along_the_stages(results) if is_long or is_current else accuracy_by_domain(results)


def _along_the_stages(results: dict[str, Any]) -> Figure:
    """A few means, which stay readable however many domains there are."""
    (scores, unit), others = scores_of(results), by_stage(results)
    trained = np.array([np.isin(results["domains"], stage) for stage in results["stage_domains"]])
    figure = Figure(figsize=(7.5, 2.4 * (len(others) + 1.5)), layout="constrained")
    panels = figure.subplots(len(others) + 1, sharex=True, squeeze=False)[:, 0]
    stages, lines = np.arange(1, len(trained) + 1), {"the stage's own domains": trained}
    if results["config"].get("test_on") != "current":
        lines["all domains so far"] = trained.cumsum(0) > 0
    style = "-" if len(stages) > MOST_MARKED else "o-"
    for index, (label, counted) in enumerate(lines.items()):
        band(panels[0], stages, scores[:, 1:].mean(2, where=counted), f"C{index}", label, style)
    panels[0].legend(frameon=False)
    panels[0].set(title=_title(results), ylabel=f"{results['config']['test_split']} {unit}")
    for axes, (label, values) in zip(panels[1:], others.items(), strict=True):
        band(axes, stages, values, "C0", line=style)
        axes.set(ylabel=label)
    for axes in panels:
        axes.grid(alpha=0.3)
    panels[-1].set(xlabel="stages finished")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _title(results: dict[str, Any]) -> str:
    return as_text(f"{results['method']} on {results['benchmark']}")


def accuracy_by_domain(results: dict[str, Any]) -> Figure:
    """Each domain's accuracy through the stages, with a band of one standard deviation."""
    (accuracy, unit), names = scores_of(results), results["domains"]
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, rows = figure.subplots(), np.arange(accuracy.shape[1])
    few = len(names) <= _MOST_NAMED
    learnt = untested(results)
    colours = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    if not few:  # Colours would repeat, so they run in order along a bar.
        colours = matplotlib.colormaps["viridis"].resampled(len(names))
    for index, name in enumerate(names):
        values, colour = accuracy[:, :, index], colours(index)
        trained = [s + 1 for s, stage in enumerate(results["stage_domains"]) if name in stage]
        label, line = (name, "-") if trained else (f"{name} (held out)", "--")
        if name in learnt:
            label = f"{name} (nothing held out)"
        band(axes, rows, values if few else values.mean(0)[None], colour, label, line)
        axes.plot(trained, values.mean(0)[trained], "o", color=colour, markersize=6 if few else 3)
    axes.set(
        title=_title(results),
        xlabel="stages finished (a dot marks training on that domain)",
        ylabel=f"{results['config']['test_split']} {unit}",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if few:
        return with_legend(figure)
    axes.grid(alpha=0.3)
    bar = figure.colorbar(ScalarMappable(Normalize(-0.5, len(names) - 0.5), colours), ax=axes)
    ticks = np.linspace(0, len(names) - 1, 12).round().astype(int).tolist()
    bar.set_ticks(ticks, labels=[as_text(names[tick], 30) for tick in ticks], fontsize="small")
    return figure
