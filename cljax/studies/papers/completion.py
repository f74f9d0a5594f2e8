"""Runs the sweep and the seeds that an entry still lacks, and stores them as they finish."""

import contextlib
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from cljax import parts, trees
from cljax.checks import InputError
from cljax.data import Dataset, Stream
from cljax.engine import api
from cljax.engine.compiler import cache_compilations
from cljax.engine.devices import forget_programs, layout_of
from cljax.engine.history import Record
from cljax.experiment import build_data, results, run
from cljax.experiment.config import Config, Options
from cljax.experiment.console import Console
from cljax.experiment.executor import Executor
from cljax.io.checkpoints import Checkpoints
from cljax.methods.registry import METHODS
from cljax.model import building
from cljax.model.defaults import Values
from cljax.model.staging import schema_of
from cljax.studies.papers import calibration, entries, oracle
from cljax.studies.papers.recipes import Recipe
from cljax.types import Episode, Prediction, State


def complete(out: Path, recipe: Recipe, budget: str, options: Options) -> None:
    """Two processes may share a folder: each waits while the other has the same entry in hand."""
    cache_compilations()
    chosen = _tuned(out, recipe.tuned_as or recipe, budget, options)
    fixed = METHODS[recipe.method].variant
    free = {name: value for name, value in chosen.items() if name not in fixed}
    config = recipe.config(budget).with_settings(free)
    episodic = config.family == "episodic"
    is_long = episodic and config.budget in ("long", "gpu", "paper")
    console = Console(quiet=not is_long)
    saver = Checkpoints(_checkpoints(out, recipe), console.warn) if is_long else None
    width = layout_of(episodic, recipe.seeds).width
    with _held(out, recipe, budget, options) as entry:
        if recipe.tuned_as:
            entry["chosen"] = {name: config.settings[name] for name in chosen}
        if saver:  # The entry says which settings and data its checkpoints have.
            entries.write(out, recipe, entry)
        datasets = build_data.datasets_of(config, options.data_dir)
        while seeds := entries.missing_seeds(recipe, entry)[:width]:
            streams = run.streams_of(replace(config, seeds=seeds), datasets)
            states: dict[str, State] = {}
            is_studied = recipe.oracle or recipe.calibration
            at_end = states.__setitem__ if is_studied or recipe.ways else None
            executor = Executor(console, saver, at_end=at_end)
            records = run.run_seeds(
                config, streams, executor, options, every_stage=episodic, may_diverge=True
            )
            for seed, record in zip(seeds, records, strict=True):
                found = _findings(record, streams[seed])
                if is_studied and not record.failure:
                    found |= _studies(recipe, config, datasets, seed, states[f"seed-{seed}"])
                if recipe.ways and not record.failure:
                    curve = _by_ways(recipe.ways, config, datasets, seed, states[f"seed-{seed}"])
                    own = {str(config.settings["test_ways"]): found["average_accuracy"]}
                    found["by_ways"] = curve | own
                entry["seeds"][str(seed)] = jax.tree.map(_rounded, found)
            entries.write(out, recipe, entry)
    if episodic:
        forget_programs()


def data_of(recipe: Recipe, budget: str, options: Options) -> dict[str, Any]:
    """The summary of each data set that a recipe runs on."""
    datasets = build_data.datasets_of(recipe.config(budget), options.data_dir)
    return {dataset.name: dataset.summary for dataset in datasets}


def _tuned(out: Path, recipe: Recipe, budget: str, options: Options) -> Values:
    """The settings that a recipe's sweep chose, running it if need be."""
    config = recipe.tuning(budget)
    if config is None:
        return {}
    entry = entries.read(out, recipe, budget)
    entries.check(out, recipe, budget, entry)
    if "sweep" not in entry:
        with _held(out, recipe, budget, options) as entry:
            if "sweep" not in entry:  # Another process may have run it meanwhile.
                datasets = build_data.datasets_of(config, options.data_dir)
                entry["sweep"] = run.sweep(config, datasets, Executor(Console(quiet=True)), options)
                entries.write(out, recipe, entry)
    return entry["sweep"]["winner"]


@contextlib.contextmanager
def _held(out: Path, recipe: Recipe, budget: str, options: Options) -> Iterator[entries.Entry]:
    """A recipe's entry, which no other process changes meanwhile."""
    data = data_of(recipe, budget, options)
    try:
        lock = filelock.FileLock(out / f".{recipe.name}.lock").acquire()
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}): change --out") from error
    with lock:
        if entries.was_deleted(out, recipe):
            shutil.rmtree(_checkpoints(out, recipe), ignore_errors=True)
        entry = entries.read(out, recipe, budget)
        entries.check(out, recipe, budget, entry, data)
        entry.setdefault("data", {name: summary["sha256"] for name, summary in data.items()})
        entry.setdefault("versions", results.versions())
        yield entry


def _checkpoints(out: Path, recipe: Recipe) -> Path:
    return out / "checkpoints" / recipe.name


def _findings(record: Record, stream: Stream) -> dict[str, Any]:
    """What an entry keeps of one seed."""
    if record.failure:
        return {"failure": record.failure}
    found: dict[str, Any] = {
        n: v for n, v in results.metrics_of(record, stream).items() if not math.isnan(v)
    }
    if stream.episodic:
        found["by_domain"] = results.tables_of(record, stream)
    elif stream.test_on == "current":
        names = record.stages[0].keys() & {"dormant_units", "feature_rank"}
        found["by_stage"] = {name: [each[name] for each in record.stages] for name in sorted(names)}
        online = [each["online_total"] / each["online_count"] for each in record.stages]
        found["by_stage"]["online"] = online
    elif not (seen := stream.trained.any(0)).all():
        found["seen_accuracies"] = record.latest()[seen].tolist()
    return found


def _by_ways(
    ways: Sequence[int], config: Config, datasets: Sequence[Dataset], seed: int, state: State
) -> dict[str, float]:
    """The accuracy with fewer classes than the run's own tests had. A short stream comes often."""
    found, most, episodes = {}, config.settings["test_ways"], config.settings["test_episodes"]
    for count in (each for each in ways if each < most):
        own = config.with_settings({"test_ways": count, "test_episodes": episodes * most // count})
        stream = build_data.stream_of(own, datasets, seed)
        learner = building.final_learner(own, schema_of(datasets[0]))
        found[str(count)] = float(api.evaluate(learner, state, stream, seed=seed)[0])
    return found


def _studies(
    recipe: Recipe, config: Config, datasets: Sequence[Dataset], seed: int, state: State
) -> dict[str, Any]:
    """What a recipe asks of a seed's final state."""
    plain = config.with_settings({"sharpness": 0.0})
    predict = jax.jit(building.final_learner(plain, schema_of(datasets[0])).predict)

    def predictions(**changes: Any) -> list[tuple[Prediction, Episode]]:
        """Each domain's test episodes and their predictions, along a leading axis."""
        stream = run.streams_of(replace(config.with_settings(changes), seeds=[seed]), datasets)[
            seed
        ]
        by_domain = []
        for test in stream.tests:
            batches = map(jax.device_get, stream.iterate(test))
            episodes = [trees.take(b, i) for b in batches for i in range(parts.is_real(b).sum())]
            found = [
                (predict(jax.random.key(i), state, each.query.x, support=each.support), each)
                for i, each in enumerate(episodes)
            ]
            by_domain.append(jax.tree.map(lambda *leaves: np.stack(leaves), *found))
        return by_domain

    state = jax.device_put(state)
    tests = predictions()
    found: dict[str, Any] = {}
    if recipe.oracle:
        is_open = parts.mixture_of(state).is_open
        found["oracle"] = oracle.accuracies(tests, is_open, config.settings["sharpness"])
    if recipe.calibration:
        half = max(config.settings["test_episodes"] // 2, 1)
        found["calibration"] = calibration.study(
            predictions(test_split="val", test_episodes=half), tests
        )
    return found


def _rounded(value: Any) -> Any:
    return round(value, 5) if isinstance(value, float) else value
