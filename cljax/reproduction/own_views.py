"""The tables of cljax's own methods."""

from collections.abc import Callable

import numpy as np

from cljax.experiment.console import percent
from cljax.reproduction.entries import Entry
from cljax.reproduction.tables import Entries, markdown, ours, paired, per_seed

_AVG, _TARGET = "average_accuracy", "target_accuracy"


def _by_domain(entry: Entry, name: str) -> np.ndarray:
    return np.array([seed["by_domain"][name] for seed in entry["seeds"].values()])


def _routed_home(entry: Entry) -> str:
    """The test episodes led by a component that had most of its training from their data set."""
    if "episodes_routed" not in next(iter(entry["seeds"].values()))["by_domain"]:
        return ""
    led, homes = _by_domain(entry, "episodes_led"), _by_domain(entry, "episodes_routed").argmax(1)
    at_home = homes[:, None] == np.arange(led.shape[1])[None, :, None]
    return percent((led * at_home).sum((1, 2)) / led.sum((1, 2)))


def _routed(entries: Entries) -> str:
    rows = (
        [
            f"`{method}`",
            *(f"{value:.2f}" for value in 100 * _by_domain(entry, "accuracy")[:, -1].mean(0)),
            ours(entry, _AVG),
            ", ".join(f"{value:.2f}" for value in 100 * per_seed(entry, _AVG)),
            ours(entry, "forgetting"),
            _routed_home(entry),
        ]
        for method, entry in entries.items()
    )
    domains = ("Omniglot", "CIFAR-FS", "miniImageNet", "Flowers")
    return markdown(("Method", *domains, "Mean", "By seed", "Forgetting", "Routed home"), rows)


def _switching(entries: Entries) -> str:
    rows = (
        [
            f"`{method}`",
            len(entry["seeds"]),
            ours(entry, "online_accuracy"),
            ours(entry, _AVG),
            " ".join(str(s["by_domain"].get("components", "")) for s in entry["seeds"].values()),
        ]
        for method, entry in entries.items()
        if entry["seeds"]
    )
    return markdown(("Method", "Seeds", "Online", "Final test mean", "Components"), rows)


def _plus(entries: Entries) -> str:
    rows = []
    for (benchmark, name), entry in entries.items():
        whole = entries[benchmark, "`quantile-plus`"]
        rate = entry.get("sweep", {}).get("winner", entry["settings"])["learning_rate"]
        row = [f"`{benchmark}`", name, len(entry["seeds"]), rate]
        for metric in (_AVG, _TARGET):
            if metric == _TARGET and entry["settings"]["held_out"] == "none":
                row += ["", ""]
            else:
                change = paired(per_seed(entry, metric), per_seed(whole, metric))
                row += [ours(entry, metric), "" if entry is whole else change]
        rows.append(row)
    header = ("Benchmark", "Learner", "Seeds", "Rate", "Avg", "Change", "Target", "Change")
    return markdown(header, rows)


TABLES: dict[str, Callable[[Entries], str]] = {
    "routed": _routed,
    "routed-switching": _switching,
    "plda-switching": _switching,
    "quantile-plus": _plus,
}
