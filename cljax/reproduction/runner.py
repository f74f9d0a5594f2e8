"""Runs the seeds that a job still lacks, and stores them as they finish."""

import math
from dataclasses import replace
from pathlib import Path

import filelock

from cljax.checks import InputError
from cljax.experiment import assembly, results, study
from cljax.experiment.console import Console
from cljax.experiment.execution import Executor
from cljax.experiment.request import Options
from cljax.reproduction import store
from cljax.reproduction.targets import TUNING_SEED, Job


def complete(folder: Path, job: Job, budget: str, options: Options) -> None:
    """Two processes may share a folder: each waits while the other has the same job in hand."""
    config, executor = job.config(budget), Executor(Console(quiet=True))
    data = {d.name: d.summary["sha256"] for d in assembly.datasets_of(config, options.data_dir)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(folder / f".{job.name}.lock").acquire()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): change --out") from error
    with held:
        entry = store.read(folder, job, budget)
        if entry.setdefault("data", data) != data:
            raise InputError(f"{folder} holds {job.name} on other data: change --out")
        entry.setdefault("versions", results.versions())
        if config.sweep and "sweep" not in entry:
            entry["sweep"] = study.sweep(replace(config, seeds=[TUNING_SEED]), executor, options)
            store.write(folder, job, entry)
        if config.sweep:
            config = config.with_settings(entry["sweep"]["winner"])
        width = assembly.layout_of(config.family, job.seeds).width
        while seeds := store.missing_seeds(job, entry)[:width]:
            streams = study.streams_of(replace(config, seeds=seeds), options)
            records = study.run_seeds(
                config, streams, executor, options, every_stage=False, may_diverge=True
            )
            for seed, record in zip(seeds, records, strict=True):
                found = {} if record.failure else results.metrics_of(record, streams[seed])
                kept = {name: round(v, 5) for name, v in found.items() if not math.isnan(v)}
                entry["seeds"][str(seed)] = kept or {"failure": record.failure}
            store.write(folder, job, entry)
