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
        title=as_text(f"{results['method']} on {results['benchmark']}"),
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
