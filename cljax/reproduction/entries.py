"""The folder of per-seed results, one small file for each job. This module does not import JAX."""

import json
from pathlib import Path
from typing import Any

from cljax.checks import InputError
from cljax.experiment.config import settings_of
from cljax.experiment.presets import Values
from cljax.experiment.stored_settings import changed_settings, completed
from cljax.io import atomic
from cljax.methods.registry import method_named
from cljax.reproduction.jobs import Job

FORMAT = 1

Entry = dict[str, Any]


def read(folder: Path, job: Job, budget: str) -> Entry:
    """What is stored for a job, or an entry with no seeds. Another job's results are refused."""
    config, path = job.config(budget), folder / f"{job.name}.json"
    if not path.exists():
        names = {"method": job.method, "benchmark": job.benchmark}
        return {"format": FORMAT, **names, "settings": config.settings, "seeds": {}}
    try:
        entry = json.loads(path.read_bytes())
        newer = entry["format"] > FORMAT
        wanted = {} if newer else config.settings | own_settings(job, entry)
        changes = [] if newer else changed_settings(job.method, entry["settings"], wanted)
        if not newer and not isinstance(entry["seeds"], dict):
            raise TypeError("it has no table of seeds")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}): delete it to run it again") from error
    if newer:
        raise InputError(f"{path} has format {entry['format']}: upgrade cljax to open it")
    if changes:
        raise InputError(f"{path} holds another run ({'; '.join(changes)}): change --out")
    return entry


def own_settings(job: Job, entry: Entry) -> Values:
    """Settings that outrank a newer preset: the method's own, and any newer than the entry."""
    stored, own = completed(job.method, entry["settings"]), method_named(job.method).settings
    table = settings_of(job.method).items()
    return {n: stored.get(n, each.default) for n, each in table if n in own or n not in stored}


def outdated(job: Job, entry: Entry, budget: str) -> list[str]:
    """How the method's preset has changed since an entry began."""
    return changed_settings(job.method, entry["settings"], job.config(budget).settings)


def write(folder: Path, job: Job, entry: Entry) -> None:
    atomic.write_json(folder / f"{job.name}.json", entry)


def missing_seeds(job: Job, entry: Entry) -> list[int]:
    return [seed for seed in range(job.seeds) if str(seed) not in entry["seeds"]]


def seconds_left(job: Job, entry: Entry) -> float:
    runs = len(missing_seeds(job, entry))
    return runs * job.seconds + (job.tuning_seconds if runs and "sweep" not in entry else 0)
