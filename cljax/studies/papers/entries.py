"""The stored results of `cljax.reproduce`: for each recipe, one small file with every seed's."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cljax.checks import InputError
from cljax.experiment.store import folder
from cljax.io import atomic
from cljax.io.formats import FORMATS, check_format
from cljax.studies.papers.recipes import Recipe

Entry = dict[str, Any]
Entries = dict[Any, Entry]
"""A target's entries, under the keys of its recipes."""

_TABLES = ("settings", "seeds")


def read(out: Path, recipe: Recipe, budget: str) -> Entry:
    """What is stored for a recipe, or an entry with no seeds."""
    path = _path(out, recipe)
    if not path.exists():
        return {
            "format": FORMATS["reproduce entry"],
            "method": recipe.method,
            "benchmark": recipe.benchmark,
            "settings": recipe.config(budget).settings,
            "seeds": {},
        }
    try:
        entry = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}): delete it to run it again") from error
    check_format("reproduce entry", entry.get("format"), path)
    if lacking := [name for name in _TABLES if not isinstance(entry.get(name), dict)]:
        raise InputError(f"{path} is damaged (it has no {lacking[0]}): delete it to run it again")
    return entry


def check(
    out: Path, recipe: Recipe, budget: str, entry: Entry, data: dict[str, Any] | None = None
) -> None:
    """Refuses an entry that was made with other settings or, if their summaries are given, data."""
    config, tuning = recipe.config(budget), recipe.tuning(budget)
    swept = {name: config.settings[name] for name in (recipe.tuned_as or recipe).grid}
    stored = asdict(config) | {"settings": entry["settings"] | swept}  # No run had their presets.
    stored["data"] = {name: {"sha256": digest} for name, digest in entry.get("data", {}).items()}
    if tuning and "sweep" in entry:
        tried = entry["sweep"]["candidates"]
        stored["sweep"] = {name: [*dict.fromkeys(c[name] for c in tried)] for name in tried[0]}
        config = replace(config, sweep=tuning.sweep)
    folder.check_request(_path(out, recipe), stored, config, data if "data" in entry else None)


def write(out: Path, recipe: Recipe, entry: Entry) -> None:
    atomic.write_json(_path(out, recipe), entry)
    atomic.write_bytes(_mark(out, recipe), b"")


def ran_here(out: Path, recipe: Recipe) -> bool:
    """Whether an entry was made in this folder. The data of one copied in are somebody else's."""
    return _mark(out, recipe).exists()


def was_deleted(out: Path, recipe: Recipe) -> bool:
    return ran_here(out, recipe) and not _path(out, recipe).exists()


def missing_seeds(recipe: Recipe, entry: Entry) -> list[int]:
    return [seed for seed in range(recipe.seeds) if str(seed) not in entry["seeds"]]


def seconds_left(recipe: Recipe, entry: Entry) -> float:
    seconds = len(missing_seeds(recipe, entry)) * recipe.seconds
    return seconds + recipe.tuning_seconds if seconds and "sweep" not in entry else seconds


def _path(out: Path, recipe: Recipe) -> Path:
    return out / f"{recipe.name}.json"


def _mark(out: Path, recipe: Recipe) -> Path:
    return out / f".{recipe.name}.ran"
