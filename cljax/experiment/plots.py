"""The plot that a run leaves in its folder, and what other figures share with it."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def pdf(figure: Figure) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many venues refuse the default, Type 3.
        figure.savefig(content, format="pdf")
    return content.getvalue()


def as_text(name: object) -> str:
    """A user's words, which matplotlib must neither typeset as maths nor hide from a legend."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def scores_of(results: dict[str, Any]) -> tuple[np.ndarray, str]:
    """A run's main figures [seed, row, domain], and their unit."""
    if "score" in results:
        return np.array(results["score"], float), as_text(results["score_name"])
    return 100 * np.array(results["accuracy"], float), "accuracy (%)"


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
    colours = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    for index, name in enumerate(names):
        values, colour = accuracy[:, :, index], colours(index % colours.N)
        trained = [s + 1 for s, stage in enumerate(results["stage_domains"]) if name in stage]
        label, line = (name, "-") if trained else (f"{name} (held out)", "--")
        band(axes, rows, values, colour, label, line)
        axes.plot(trained, values.mean(0)[trained], "o", color=colour)
    axes.set(
        title=as_text(f"{results['method']} on {results['benchmark']}"),
        xlabel="stages finished (a dot marks training on that domain)",
        ylabel=f"{results['config']['test_split']} {unit}",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure
