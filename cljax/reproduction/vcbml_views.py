"""The tables and figures of the episodic methods, with ours beside the published."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from cljax.experiment.config import dataset_names, flag
from cljax.experiment.console import percent
from cljax.experiment.presets import BENCHMARKS
from cljax.reproduction import published_vcbml as published
from cljax.reproduction.entries import Entry
from cljax.reproduction.tables import Entries, markdown, ours, paired, per_seed

_TITLES = {
    "omniglot": "Omniglot",
    "cifar_fs": "CIFAR-FS",
    "mini_imagenet": "miniImageNet",
    "vgg_flowers": "Flowers",
}
_NAMES = list(_TITLES.values())
_MEAN = "average_accuracy"


def _finished(entry: Entry) -> list[dict[str, Any]]:
    return [seed["by_domain"] for seed in entry["seeds"].values() if "by_domain" in seed]


def _cell(entry: Entry, row: int, domains: slice, score: str = "accuracy") -> str:
    """The mean over some domains and the seeds, with its 95% interval over test episodes."""
    seeds, scale = _finished(entry), 1 if score == "negative_log_likelihood" else 100
    if not seeds:
        return "diverged"
    values = scale * np.array([seed[score][row][domains] for seed in seeds])
    halves = scale * np.array([seed["intervals"][score][row][domains] for seed in seeds], float)
    half = np.linalg.norm(halves, axis=1).mean() / halves.shape[1]
    return f"{values.mean():.2f} ± {half:.2f}"


def _seeds(entry: Entry) -> str:
    lost = len(entry["seeds"]) - len(_finished(entry))
    return str(len(_finished(entry))) + (f" ({lost} diverged)" if lost else "")


def _theirs(row: published.Row | None) -> list[str]:
    return [f"{mean:.2f}" for mean, _ in row] if row else [""] * 4


def _so_far(entry: Entry) -> list[str]:
    return [_cell(entry, stage, slice(stage)) for stage in range(1, 5)]


def _each(entry: Entry, row: int) -> list[str]:
    return [_cell(entry, row, slice(index, index + 1)) for index in range(4)]


def _beside(first: Sequence[str], columns: Sequence[str], rows: Any) -> str:
    labelled = [f"{whose}: {name}" for whose in ("Ours", "Published") for name in columns]
    return markdown((*first, *labelled), rows)


def _by_stage(title: str, figures: dict[Any, published.Row]) -> Callable[[Entries], str]:
    def table(entries: Entries) -> str:
        rows = (
            [f"`{key}`", _seeds(entry), *_so_far(entry), *_theirs(figures.get(key))]
            for key, entry in entries.items()
        )
        return _beside((title, "Seeds"), [f"stage {stage}" for stage in range(1, 5)], rows)

    return table


def _table_2(entries: Entries) -> str:
    rows = (
        [
            stage,
            f"`{method}`",
            *_each(entry, stage),
            *_theirs(published.TABLE_2.get((stage, method))),
        ]
        for stage in (1, 4)
        for method, entry in entries.items()
    )
    return _beside(("After stage", "Method"), _NAMES, rows)


def _each_seed(entry: Entry, metric: str) -> str:
    return ", ".join(f"{100 * value:.2f}" for value in per_seed(entry, metric))


def _forgetting(entries: Entries) -> str:
    rows = (
        [f"`{method}`", _each_seed(entry, "average_accuracy"), _each_seed(entry, "forgetting")]
        for method, entry in entries.items()
    )
    return markdown(("Method", "Final mean, by seed", "Forgetting, by seed"), rows)


def _order(entries: Entries) -> str:
    names = dataset_names(BENCHMARKS["four-domains"], next(iter(entries.values()))["settings"])
    rows = (
        [
            f"`{method}`",
            *_each(entry, 4),
            _cell(entry, 4, slice(4)),
            _each_seed(entry, "forgetting"),
        ]
        for method, entry in entries.items()
    )
    return markdown(("Method", *(_TITLES[name] for name in names), "Mean", "Forgetting"), rows)


def _uncertainty(entries: Entries) -> str:
    rows = []
    for method, entry in entries.items():
        scores = ("negative_log_likelihood", "calibration_error")
        chosen = entry.get("sweep", {}).get("winner", {})
        flags = " ".join(f"`{flag(name)} {value:g}`" for name, value in chosen.items())
        rows.append([f"`{method}`", *(_cell(entry, 4, slice(4), s) for s in scores), flags])
    return markdown(("Method", "NLL, nats", "Calibration error", "Tuning chose"), rows)


def _separation(entries: Entries) -> str:
    """How often the first component, which Omniglot opened, has the most weight."""
    rows = []
    for seed, found in entries["vcbml"]["seeds"].items():
        if tables := found.get("by_domain"):
            led = np.array(tables["episodes_led"])
            right = led[0, 0] + led[1:, 1:].sum()
            shares = [*(led[:, 0] / led.sum(1)), right / led.sum()]
            rows.append([seed, tables["components"], *(f"{share:.1%}" for share in shares)])
    leads = (f"Component 1 leads on {name}" for name in _NAMES)
    return markdown(("Seed", "Components", *leads, "Omniglot told from photographs"), rows)


def _final(entries: Entries) -> str:
    """Each method after the last stage, and any `vcbml`'s lead over it on the same seeds."""
    rows, compared = [], "vcbml" in entries
    for name, entry in entries.items():
        seeds, means = _finished(entry), per_seed(entry, _MEAN)
        final = np.mean([seed["accuracy"][-1] for seed in seeds] or [[np.nan] * 4], 0)
        row = [f"`{name}`", *(f"{value:.2f}" for value in 100 * final), ours(entry, _MEAN)]
        if compared:
            row.append("" if name == "vcbml" else paired(per_seed(entries["vcbml"], _MEAN), means))
        row += [ours(entry, "forgetting"), ours(entry, "calibration_error")]
        rows.append([*row, " ".join(str(seed.get("components", "")) for seed in seeds).strip()])
    header = ("Mean", *["`vcbml`'s lead"] * compared, "Forgetting", "Calibration error")
    return markdown(("Method", *_NAMES, *header, "Components"), rows)


def _oracle(entries: Entries) -> str:
    rules = {
        "support": "The support set, as `vcbml` does",
        "query_loss": "**Oracle:** the loss on the query labels",
        "best": "**Oracle:** the best component for each episode",
    }
    rows = []
    for setting, entry in entries.items():
        seeds = [seed["oracle"] for seed in entry["seeds"].values() if "oracle" in seed]
        if not seeds:
            rows.append([setting, "Not stored: delete the entry's file to run it again", *[""] * 6])
            continue
        found = {rule: np.array([seed[rule] for seed in seeds]) for rule in rules}
        for rule, values in found.items():
            gain = "" if rule == "support" else paired(values.mean(1), found["support"].mean(1))
            each = (f"{value:.2f}" for value in 100 * values.mean(0))
            rows.append([setting, rules[rule], *each, percent(values.mean(1)), gain])
    return markdown(("Setting", "Components weighted by", *_NAMES, "Mean", "Gain"), rows)


def accuracy_figure(entries: Entries) -> Figure:
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    colours = matplotlib.colormaps["tab10"]
    for domain, axes in enumerate(figure.subplots(2, 2, sharex=True).flat):
        for index, (method, entry) in enumerate(entries.items()):
            if seeds := _finished(entry):
                values = 100 * np.mean([seed["accuracy"] for seed in seeds], 0)[1:, domain]
                style: dict[str, Any] = {
                    "color": colours(index % 10),
                    "ls": "-" if index < 10 else "--",
                }
                style |= {"color": "black", "lw": 2.5} if method == "vcbml" else {"lw": 1.2}
                axes.plot(range(1, 5), values, marker=".", label=method, **style)
        axes.set(title=_NAMES[domain], ylabel="test accuracy (%)")
        axes.set_xticks(range(1, 5), _NAMES)
        axes.grid(alpha=0.3)
    figure.supxlabel("after training on")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False
    )
    return figure


def weights_figure(entries: Entries) -> Figure:
    seeds = _finished(entries["vcbml"])
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for domain, axes in enumerate(figure.subplots(1, 4, sharey=True)):
        for index, seed in enumerate(seeds):
            weights, width = seed["component_weights"][domain], 0.8 / len(seeds)
            places = np.arange(1, len(weights) + 1) + (index + 0.5) * width - 0.4
            axes.bar(places, weights, width, label=f"seed {index}")
            axes.set_xticks(range(1, len(weights) + 1))
        axes.set(title=_NAMES[domain], xlabel="component")
    figure.axes[0].set(ylabel="mean weight in testing", ylim=(0, 1))
    figure.axes[0].legend(frameon=False)
    return figure


TABLES: dict[str, Callable[[Entries], str]] = {
    "vcbml-table-1": _by_stage("Method", published.TABLE_1),
    "vcbml-table-2": _table_2,
    "vcbml-table-3": _by_stage("K", published.TABLE_3),
    "vcbml-table-4": _by_stage("Method", published.TABLE_4),
    "vcbml-figure-3": _forgetting,
    "vcbml-figure-4": _separation,
    "vcbml-order": _order,
    "vcbml-uncertainty": _uncertainty,
    "vcbml-inputs": _final,
    "vcbml-features": _final,
    "vcbml-features-ablations": _final,
    "vcbml-oracle": _oracle,
    "routed-long": _final,
    "plda": _final,
}
FIGURES = {"vcbml-figure-3": accuracy_figure, "vcbml-figure-4": weights_figure}
