"""The plot that a run leaves in its folder."""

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


def accuracy_by_domain(results: dict[str, Any]) -> Figure:
    """Each domain's accuracy through the stages, with a band of one standard deviation."""
    accuracy, names = 100 * np.array(results["accuracy"], float), results["domains"]
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, rows = figure.subplots(), np.arange(accuracy.shape[1])
    colours = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    for index, name in enumerate(names):
        values, colour = accuracy[:, :, index], colours(index % colours.N)
        trained = [s + 1 for s, stage in enumerate(results["stage_domains"]) if name in stage]
        mean, label = values.mean(0), name if trained else f"{name} (held out)"
        axes.plot(rows, mean, "-" if trained else "--", color=colour, label=label)
        axes.plot(trained, mean[trained], "o", color=colour)
        if len(values) > 1:
            std = values.std(0, ddof=1)
            axes.fill_between(rows, mean - std, mean + std, color=colour, alpha=0.15, linewidth=0)
    axes.set(
        title=f"{results['method']} on {results['benchmark']}",
        xlabel="stages finished (a dot marks training on that domain)",
        ylabel=f"{results['config']['test_split']} accuracy (%)",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure
