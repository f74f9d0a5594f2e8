"""The tables of learners on fixed features."""

from collections.abc import Callable

import numpy as np

from cljax.reproduction.tables import Entries, markdown, ours, per_seed
from cljax.reproduction.targets import TARGETS

_CALIBRATION = "example_calibration_error"


def _methods(entries: Entries) -> str:
    rows = [
        [
            "A linear probe on all stages at once" if method == "joint" else f"`{method}`",
            "All" if method == "joint" else f"{entry['settings'].get('memory_size', 0):,}",
            len(entry["seeds"]),
            ours(entry, "example_accuracy"),
            "" if np.isnan(per_seed(entry, _CALIBRATION)).all() else ours(entry, _CALIBRATION),
        ]
        for method, entry in entries.items()
    ]
    return markdown(("Method", "Examples stored", "Seeds", "Accuracy", "Calibration error"), rows)


def _held_out(entries: Entries) -> str:
    methods, domains = (list(dict.fromkeys(each)) for each in zip(*entries, strict=True))
    rows = []
    for method in methods:
        unseen = [100 * per_seed(entries[method, d], "target_accuracy").mean() for d in domains]
        rows.append([f"`{method}`", *(f"{value:.2f}" for value in (*unseen, np.mean(unseen)))])
    return markdown(("Method", *domains, "Mean"), rows)


TABLES: dict[str, Callable[[Entries], str]] = {
    name: _held_out if name == "features-pacs" else _methods
    for name in TARGETS
    if name.startswith("features-")
}
