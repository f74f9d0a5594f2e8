"""Finished runs, as a report reads them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.experiment.store import folder, logs


@dataclass(frozen=True, kw_only=True)
class Finished:
    """A run's results.

    Attributes:
        scores: The accuracy, from 0 to 1, or a regression's score [seed, row, domain].
        trained: Whether each stage trained on each domain [S, D].
        metrics: Each one's value for each seed, NaN where it is undefined.
    """

    name: str
    path: Path
    results: dict[str, Any]
    scores: np.ndarray
    trained: np.ndarray
    metrics: dict[str, dict[int, float]]

    @property
    def measure(self) -> str:
        return self.results.get("score_name", "accuracy")

    def steps(self, seed: int) -> list[dict[str, float]]:
        """The scalars of each training step, if they are still beside the results."""
        return [row for row in logs.read(logs.path_of(self.path, f"seed-{seed}")) if "loss" in row]


def load(paths: Sequence[str], names: Sequence[str] | None) -> list[Finished]:
    """Runs are named by their methods, or by their folders where methods repeat."""
    places = [Path(path).expanduser() for path in paths]
    found = [folder.read_results(place) for place in places]
    if names is None:
        short = [place.resolve().name if place.is_dir() else place.stem for place in places]
        choices = [str(results["method"]) for results in found], short, paths
        names = next((each for each in choices if len(set(each)) == len(each)), paths)
    if len(names) != len(paths):
        raise InputError(f"--names has {len(names)} names for {len(paths)} runs: give one each")
    if (repeated := collections.Counter(names).most_common(1)[0])[1] > 1:
        raise InputError(f"{repeated[0]} is named twice")
    runs = [_finished(*each) for each in zip(names, places, found, strict=True)]
    for run in runs:
        if run.measure != runs[0].measure:
            raise InputError(
                f"{runs[0].name} measures {runs[0].measure}, and {run.name} {run.measure}: "
                "report them apart"
            )
    return runs


def _finished(name: str, path: Path, results: dict[str, Any]) -> Finished:
    try:
        seeds, domains, stages = (results[key] for key in ("seeds", "domains", "stage_domains"))
        scores = np.array(results["score" if "score_name" in results else "accuracy"], float)
        if scores.shape != (len(seeds), len(stages) + 1, len(domains)) or not scores.size:
            raise ValueError(f"its scores have the shape {scores.shape}")
        metrics = {
            metric: dict(zip(seeds, np.array(values["per_seed"], float).tolist(), strict=True))
            for metric, values in results["metrics"].items()
        }
        dict(results["config"]["data"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the results in {path} are damaged ({error!r})") from error
    return Finished(
        name="".join(c if c.isprintable() else " " for c in name),
        path=path if path.is_dir() else path.parent,
        results=results,
        scores=scores,
        trained=np.array([[domain in stage for domain in domains] for stage in stages]),
        metrics=metrics,
    )
