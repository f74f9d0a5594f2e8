"""The figures that some targets of `cljax.reproduce` have beside their tables."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from cljax.experiment.plots import band, curves_by_stage, with_legend
from cljax.studies.papers import long_streams
from cljax.studies.papers.entries import Entries
from cljax.studies.papers.entry_cells import TARGET, per_seed
from cljax.studies.papers.episodic_tables import DOMAINS, by_domain


def memory_figure(entries: Entries) -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = {"memorisation": "Memorisation: the memory", TARGET: "Generalisation: 150° held out"}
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


def accuracy_figure(entries: Entries) -> Figure:
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    colours = matplotlib.colormaps["tab10"]
    for domain, axes in enumerate(figure.subplots(2, 2, sharex=True).flat):
        for index, (method, entry) in enumerate(entries.items()):
            if seeds := by_domain(entry):
                values = 100 * np.mean([seed["accuracy"] for seed in seeds], 0)[1:, domain]
                style: dict[str, Any] = {
                    "color": colours(index % 10),
                    "ls": "-" if index < 10 else "--",
                }
                style |= {"color": "black", "lw": 2.5} if method == "vcbml" else {"lw": 1.2}
                axes.plot(range(1, 5), values, marker=".", label=method, **style)
        axes.set(title=DOMAINS[domain], ylabel="test accuracy (%)")
        axes.set_xticks(range(1, 5), DOMAINS)
        axes.grid(alpha=0.3)
    figure.supxlabel("after training on")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False
    )
    return figure


def weights_figure(entries: Entries) -> Figure:
    seeds = by_domain(entries["vcbml"])
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for domain, axes in enumerate(figure.subplots(1, 4, sharey=True)):
        for index, seed in enumerate(seeds):
            weights, width = seed["component_weights"][domain], 0.8 / len(seeds)
            places = np.arange(1, len(weights) + 1) + (index + 0.5) * width - 0.4
            axes.bar(places, weights, width, label=f"seed {index}")
            axes.set_xticks(range(1, len(weights) + 1))
        axes.set(title=DOMAINS[domain], xlabel="component")
    figure.axes[0].set(ylabel="mean weight in testing", ylim=(0, 1))
    figure.axes[0].legend(frameon=False)
    return figure


def classes_figure(entries: Entries) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_count, by_place = figure.subplots(1, 2, sharey=True)
    for index, (method, entry) in enumerate(entries.items()):
        if curves := long_streams.of_seeds(entry, "by_ways"):
            counts = np.array(sorted(map(int, curves[0])))
            values = 100 * np.array([[curve[str(count)] for count in counts] for curve in curves])
            band(by_count, counts, values, f"C{index}", method, "o-")
            middles = (np.arange(20) + 0.5) * counts[-1] / 20
            band(by_place, middles, 100 * long_streams.by_place(entry, 20), f"C{index}")
    by_count.set(xlabel="classes learnt", ylabel="test accuracy (%)", ylim=(0, 100))
    by_place.set(xlabel="a class's place in the longest stream")
    return with_legend(figure)


def plasticity_figure(entries: Entries) -> Figure:
    columns = {
        "online accuracy (%)": (100, "online"),
        "dormant units (%)": (100, "dormant_units"),
        "effective rank": (1, "feature_rank"),
    }
    return curves_by_stage(
        {
            name: {k: scale * long_streams.by_stage(entry, n) for k, (scale, n) in columns.items()}
            for name, entry in entries.items()
            if long_streams.of_seeds(entry, "by_stage")
        }
    )


FIGURES = {
    "meta-continual": classes_figure,
    "plasticity": plasticity_figure,
    "quantile-figure-1": memory_figure,
    "vcbml-figure-3": accuracy_figure,
    "vcbml-figure-4": weights_figure,
}
