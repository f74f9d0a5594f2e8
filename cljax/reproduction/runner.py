"""Runs the seeds that a job still lacks, and stores them as they finish."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import jax

from cljax.checks import InputError
from cljax.data import Stream
from cljax.engine.devices import layout_of
from cljax.engine.history import Record
from cljax.experiment import build_data, build_learner, results, run
from cljax.experiment.config import Options
from cljax.experiment.console import Console
from cljax.experiment.executor import Executor
from cljax.experiment.presets import Values
from cljax.experiment.problem import Problem
from cljax.experiment.store.checkpoints import Checkpoints
from cljax.methods.registry import METHODS
from cljax.reproduction import entries, oracle
from cljax.reproduction.jobs import Job
from cljax.types import State


def complete(folder: Path, job: Job, budget: str, options: Options) -> None:
    """Two processes may share a folder: each waits while the other has the same job in hand."""
    chosen = tuned(folder, job.tuned_as or job, budget, options)
    fixed = METHODS[job.method].variant
    config = job.config(budget)
    episodic = config.family == "episodic"
    width = layout_of(episodic, job.seeds).width
    with _held(folder, job, budget, options) as entry:
        config = config.with_settings(entries.own_settings(job, entry))
        config = config.with_settings({n: v for n, v in chosen.items() if n not in fixed})
        if job.tuned_as:
            entry["chosen"] = {name: config.settings[name] for name in chosen}
        while seeds := entries.missing_seeds(job, entry)[:width]:
            # A long run is saved as it goes.
            long = episodic and config.budget in ("long", "gpu", "paper")
            console = Console(quiet=not long)
            saver = Checkpoints(folder / "checkpoints" / job.name, console.warn) if long else None
            datasets = build_data.datasets_of(config, options.data_dir)
            streams = run.streams_of(replace(config, seeds=seeds), datasets)
            states: dict[str, State] = {}
            executor = Executor(console, saver, at_end=states.__setitem__ if job.oracle else None)
            records = run.run_seeds(
                config, streams, executor, options, every_stage=episodic, may_diverge=True
            )
            for seed, record in zip(seeds, records, strict=True):
                found = _findings(record, streams[seed])
                if not record.failure and (state := states.get(f"seed-{seed}")):
                    learner = build_learner.final_learner(config, Problem.of(config, streams[seed]))
                    found["oracle"] = oracle.accuracies(learner, state, streams[seed])
                entry["seeds"][str(seed)] = jax.tree.map(_rounded, found)
            entries.write(folder, job, entry)


def tuned(folder: Path, job: Job, budget: str, options: Options) -> Values:
    """The settings that a job's sweep chose, running it if need be."""
    config = job.tuning(budget)
    if config is None:
        return {}
    entry = entries.read(folder, job, budget)
    if "sweep" not in entry:
        with _held(folder, job, budget, options) as entry:
            if "sweep" not in entry:
                datasets = build_data.datasets_of(config, options.data_dir)
                entry["sweep"] = run.sweep(config, datasets, Executor(Console(quiet=True)), options)
                entries.write(folder, job, entry)
    return entry["sweep"]["winner"]


@contextlib.contextmanager
def _held(folder: Path, job: Job, budget: str, options: Options) -> Iterator[entries.Entry]:
    datasets = build_data.datasets_of(job.config(budget), options.data_dir)
    data = {dataset.name: dataset.summary["sha256"] for dataset in datasets}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / f".{job.name}.lock").acquire()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): change --out") from error
    with lock:
        entry = entries.read(folder, job, budget)
        if entry.setdefault("data", data) != data:
            raise InputError(f"{folder} holds {job.name} on other data: change --out")
        entry.setdefault("versions", results.versions())
        yield entry


def _findings(record: Record, stream: Stream) -> dict[str, Any]:
    if record.failure:
        return {"failure": record.failure}
    found: dict[str, Any] = {
        n: v for n, v in results.metrics_of(record, stream).items() if not math.isnan(v)
    }
    if stream.episodic:
        found["by_domain"] = results.tables_of(record, stream)
    elif not (seen := stream.trained.any(0)).all():
        found["seen_accuracies"] = record.latest()[seen].tolist()
    return found


def _rounded(value: Any) -> Any:
    return round(value, 5) if isinstance(value, float) else value
