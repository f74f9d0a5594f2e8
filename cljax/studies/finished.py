"""Finished runs, as a report reads them."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.experiment.results_table import untested
from cljax.experiment.store import logs
from cljax.io.stored_models import read_results
from cljax.studies import grid_plan

Repeat = tuple[str, int]
"""A class order and a seed."""

_PROTOCOL = {
    "first_classes": "{} classes first",
    "later_shots": "{} later shots",
    "blur": "blur {}",
    "held_out": "{} held out",
    "task_incremental": "task-incremental",
    "ways": "{}-way",
    "shots": "{}-shot",
    "test_ways": "tested {}-way",
    "test_shots": "tested {}-shot",
}
_BY_REPEAT = ("seeds", "accuracy", "score", "risk_counts", "calibration_bins", "checks", "stages")
_TEST_THEN_TRAIN = ("online_", "last_label_", "majority_")


@dataclass(frozen=True, kw_only=True)
class Finished:
    """A run's results, or those of several that differ only in their class orders and seeds.

    Attributes:
        row: Its method's row in a paper's table, which runs on other data or memories share.
        trained: Whether each stage trained on each domain [S, D].
        metrics: Each one's value for each repeat, NaN where it is undefined. A run that was
            tested on examples that it had learnt has only those of test-then-train.
        repeats: The file of each repeat's scalars.
    """

    name: str
    row: str
    results: dict[str, Any]
    trained: np.ndarray
    metrics: dict[str, dict[Repeat, float]]
    repeats: dict[Repeat, Path]

    @property
    def measure(self) -> str:
        return self.results.get("score_name", "accuracy")

    @property
    def test_on(self) -> str:
        return self.results["config"].get("test_on", "all")

    @property
    def data(self) -> tuple[str, ...]:
        """Its benchmark, and how that was cut. Only runs that share these can be compared."""
        results, settings = self.results, self.results["config"]
        sources = [Path(source).name for source in results.get("sources", [])]
        name = ", ".join(sources) if len(sources) < 4 else f"{sources[0]} to {sources[-1]}"
        name = name.encode(errors="backslashreplace").decode()  # A file name may not be UTF-8.
        domains = f"{len(results['domains'])} {'stages' if self.brings_classes else 'domains'}"
        given = (each for each in _PROTOCOL if settings.get(each) and settings[each] != "none")
        cuts = (_PROTOCOL[each].format(settings[each]) for each in given)
        return name or results["benchmark"], domains, *cuts

    @property
    def memory(self) -> tuple[int, str] | None:
        """A stream method's memory, as a size to sort by and a label."""
        settings = self.results["config"]
        if not isinstance(size := settings.get("memory_size"), int) or "ways" in settings:
            return None
        each = settings.get("memory_per_class")
        return size, f"{each} per class" if each else f"memory {size}"

    @property
    def brings_classes(self) -> bool:
        return (
            self.results["benchmark"].startswith("split-")
            or self.results["config"].get("scenario") == "splits"
            or "task_incremental_accuracy" in self.metrics
        )

    @property
    def place(self) -> tuple[Any, ...]:
        """Where it stands in a paper's table. Runs that share a place are pooled."""
        return self.row, self.data, self.memory

    def in_percent(self, metric: str) -> bool:
        return self.measure == "accuracy" and "likelihood" not in metric

    def steps(self, repeat: Repeat) -> list[dict[str, float]]:
        """The scalars of each training step, if they are still beside the results."""
        return [row for row in logs.read(self.repeats[repeat]) if "loss" in row]


def load(
    paths: Sequence[str], names: Sequence[str] | None, warn: Callable[[str], None] = print
) -> list[Finished]:
    """Runs are named by their methods, or by their folders where methods repeat.

    A grid's folder stands for its finished runs, under its own names. Runs with one name, on the
    same data and with the same memory, become one.
    """
    if names is not None and len(names) != len(paths):
        raise InputError(f"--names has {len(names)} names for {len(paths)} runs: give one each")
    runs: list[Finished] = []
    unnamed = {}
    for index, text in enumerate(paths):
        path = Path(text).expanduser()
        if (path / grid_plan.LISTING).exists():
            if names is not None:
                raise InputError(f"{path} is a grid, whose runs have their names: drop --names")
            runs += _of_grid(path, warn)
        else:
            if names is None:
                unnamed[len(runs)] = path
            runs.append(_finished(names[index] if names else None, path))
    if not runs:
        raise InputError("none of these runs has finished")
    for run in runs:
        if run.measure != runs[0].measure:
            raise InputError(
                f"{runs[0].name} measures {runs[0].measure}, and {run.name} {run.measure}: "
                "report them apart"
            )
    _name_apart(runs, unnamed)
    alike = collections.defaultdict(list)
    for run in runs:
        alike[run.place].append(run)
    return list(map(_pooled, alike.values()))


def _of_grid(path: Path, warn: Callable[[str], None]) -> list[Finished]:
    found = []
    for key, run in grid_plan.read(path).items():
        if (path / key / "results.json").exists():
            found.append(_finished(run["name"], path / key))
        else:
            warn(f"{key} has not finished, and is left out")
    return found


def _name_apart(runs: list[Finished], unnamed: dict[int, Path]) -> None:
    """Where methods repeat, renames runs by their folders, or else by their whole paths.

    Args:
        unnamed: The path of each run that was given no name, under its index in `runs`.
    """
    names = [runs[index].name for index in unnamed]
    if len(set(names)) < len(names):
        names = [path.resolve().name if path.is_dir() else path.stem for path in unnamed.values()]
    if len(set(names)) < len(names):
        names = [str(path) for path in unnamed.values()]
    places = collections.Counter(run.place for run in runs)
    for index, name in zip(unnamed, map(_printable, names), strict=True):
        run = runs[index]
        runs[index] = replace(run, name=name, row=run.row if places[run.place] == 1 else name)


def _pooled(runs: Sequence[Finished]) -> Finished:
    first = runs[0]
    if len(runs) == 1:
        return first
    repeats = {repeat: log for run in runs for repeat, log in run.repeats.items()}
    if len(repeats) < sum(len(run.repeats) for run in runs):
        raise InputError(f"{first.name} is named twice, with the same seed and class order")
    for run in runs:
        own, theirs = ({"method": r.results["method"], **r.results["config"]} for r in (run, first))
        if changed := [n for n in own if n != "class_order" and own[n] != theirs.get(n, own[n])]:
            raise InputError(f"{first.name} is named twice, and its runs differ in {changed[0]}")
    results = {n: v for n, v in first.results.items() if n not in _BY_REPEAT}
    for name in (n for n in _BY_REPEAT if all(n in run.results for run in runs)):
        results[name] = [each for run in runs for each in run.results[name]]
    if any(run.results["domains"] != results["domains"] for run in runs):
        results["domains"] = [f"stage {index + 1}" for index in range(len(results["domains"]))]
        results["config"] = results["config"] | {"class_order": [*dict(repeats.keys())]}
    metrics = {
        name: {key: value for run in runs for key, value in run.metrics.get(name, {}).items()}
        for name in first.metrics
    }
    return replace(first, results=results, metrics=metrics, repeats=repeats)


def _finished(name: str | None, path: Path) -> Finished:
    results = read_results(path)
    home = path if path.is_dir() else path.parent
    try:
        seeds, domains, stages = (results[key] for key in ("seeds", "domains", "stage_domains"))
        scores = np.array(results["score" if "score_name" in results else "accuracy"], float)
        if scores.shape != (len(seeds), len(stages) + 1, len(domains)) or not scores.size:
            raise ValueError(f"its scores have the shape {scores.shape}")
        order = results["config"].get("class_order", "natural")
        repeats = [(str(seeds[0]) if order == "random" else order, seed) for seed in seeds]
        metrics = {
            metric: dict(zip(repeats, np.array(values["per_seed"], float).tolist(), strict=True))
            for metric, values in results["metrics"].items()
            if metric.startswith(_TEST_THEN_TRAIN) or not untested(results)
        }
        dict(results["config"]["data"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the results in {path} are damaged ({error!r})") from error
    name = _printable(str(results["method"]) if name is None else name)
    return Finished(
        name=name,
        row=name,
        results=results,
        trained=np.array([[domain in stage for domain in domains] for stage in stages]),
        metrics=metrics,
        repeats={key: logs.path_of(home, f"seed-{key[1]}") for key in repeats},
    )


def _printable(name: str) -> str:
    return "".join(c if c.isprintable() else " " for c in name)
