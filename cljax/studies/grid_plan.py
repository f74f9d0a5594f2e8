"""The runs of a grid, and the `grid.json` that lists them. This module does not import JAX."""

import itertools
import json
import os
import re
import shlex
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cljax.checks import InputError, require
from cljax.experiment.store import folder
from cljax.io import atomic
from cljax.io.formats import FORMATS, check_format
from cljax.model.settings import flag, settings_of

LISTING = "grid.json"
_RESERVED = ("report", "checkpoints", "scalars", "tensorboard")

Flags = dict[str, list[str]]
"""Each flag of `cljax.train`, with its values."""


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One run of `cljax.train`, with all its seeds.

    Attributes:
        name: Its method's row in the table.
        folder: Its folder within the grid's.
        tuned_by: The folder of the run whose sweep it takes its settings from, if any.
    """

    name: str
    folder: str
    flags: Flags
    tuned_by: str = ""

    @property
    def arguments(self) -> list[str]:
        return [word for name, values in self.flags.items() for word in (name, *values)]

    @property
    def settings(self) -> Flags:
        """The flags that decide its results."""
        deciding = _flags_of(self.flags["--method"][0]) | {"--method", "--sweep", "--budget"}
        return {name: values for name, values in self.flags.items() if name in deciding}

    def with_winner(self, winner: dict[str, float]) -> "Cell":
        flags = {name: values for name, values in self.flags.items() if name != "--sweep"}
        return replace(self, flags=flags | {flag(n): [repr(v)] for n, v in winner.items()})


def cells(
    methods: Sequence[str],
    names: Sequence[str] | None,
    axes: dict[str, Sequence[str]],
    shared: Sequence[str],
) -> list[Cell]:
    """A run for each method and each combination of values on the axes that it has.

    Args:
        methods: Each is a name, which flags of its own may follow.
        axes: Flags and their values. A sweep runs on the first class order alone.
        shared: Further flags. A setting goes only to the methods that have it.
    """
    own = [_grouped(["--method", *_words(text)]) for text in methods]
    names = names or [re.sub(r"^\S*:", "", text.strip()) for text in methods]
    if len(names) != len(methods):
        raise InputError(f"--names has {len(names)} names for {len(methods)} methods")
    for label, values in (("the methods", names), *axes.items()):
        if len({value.casefold() for value in values}) < len(values):
            remedy = "tell them apart with --names" if values is names else "drop one"
            raise InputError(f"two of {label} are the same: {remedy}")
    common = _grouped(shared)
    offered = [_flags_of(flags["--method"][0]) for flags in own]
    settings = set().union(*offered)
    for name in (*map(_swept, common.get("--sweep", [])), *axes.keys() - {"--benchmark"}):
        require("setting of any of these methods", name, settings)
    found = []
    for name, flags, has in zip(names, own, offered, strict=True):
        if taken := sorted({"--out", *axes} & flags.keys()):
            raise InputError(f"the grid sets {taken[0]}, so {name} cannot")
        lacks = (settings - has) | flags.keys() | {*map(_swept, flags.get("--sweep", []))}
        sweep = [text for text in common.get("--sweep", []) if _swept(text) not in lacks]
        sweep += flags.get("--sweep", [])
        flags = {n: v for n, v in common.items() if n not in lacks} | flags | {"--sweep": sweep}
        if not sweep:
            del flags["--sweep"]
        found += _along(name, flags, {n: v for n, v in axes.items() if n not in settings - has})
    return found


def read(path: Path) -> dict[str, dict[str, Any]]:
    """Each run's folder in a grid's, with its "name" and "settings"."""
    file = path / LISTING
    try:
        stored = json.loads(file.read_bytes())
        check_format("grid", stored["format"], file)
        return {
            key: {"name": str(run["name"]), "settings": dict(run["settings"])}
            for key, run in stored["runs"].items()
        }
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is damaged ({error!r}): delete it, and repeat the grid's command"
        ) from error


def record(path: Path, wanted: Sequence[Cell]) -> None:
    """Adds runs to a grid's list. An earlier command's stay while their folders do."""
    listed = read(path) if (path / LISTING).exists() else {}
    runs = {key: run for key, run in listed.items() if folder.has_progress(path / key)}
    for cell in wanted:
        old, new = runs.get(cell.folder, {}).get("settings", cell.settings), cell.settings
        if changed := sorted(name for name in old | new if old.get(name) != new.get(name)):
            raise InputError(
                f"{path / cell.folder} had another {changed[0]}: delete it, or change --out"
            )
        runs[cell.folder] = {"name": cell.name, "settings": new}
    in_order = {key: runs[key] for key in (*listed, *runs) if key in runs}
    atomic.write_json(path / LISTING, {"format": FORMATS["grid"], "runs": in_order})


def _along(name: str, flags: Flags, axes: dict[str, Sequence[str]]) -> list[Cell]:
    def folder_of(point: dict[str, str]) -> str:
        words = [v if n == "--benchmark" else f"{n[2:]}-{v}" for n, v in point.items()]
        return "_".join(map(_file_name, (name, *words)))

    found = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        first = point | {n: v[0] for n, v in axes.items() if n == "--class-order"}
        own = flags | {n: [value] for n, value in point.items()}
        tuned_by = folder_of(first) if "--sweep" in flags and first != point else ""
        found.append(Cell(name=name, folder=folder_of(point), flags=own, tuned_by=tuned_by))
    return found


def _file_name(text: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9+_-]+", "-", text).strip("-")[:40]
    if plain == text and text.lower() not in _RESERVED:
        return text
    return f"{plain}-{zlib.crc32(os.fsencode(text)):08x}".lstrip("-")


def _words(text: str) -> list[str]:
    try:
        words = shlex.split(text, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"cannot read the method {text!r}: {error}") from error
    if not words or words[0].startswith("--"):
        raise InputError(f"a method starts with its name, and {text!r} does not")
    return words


def _grouped(words: Sequence[str]) -> Flags:
    flags: Flags = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            earlier = flags.get(name, []) if name in ("--sweep", "--data") else []
            values = flags[name] = [*earlier, value] if equals else earlier
        elif not flags:
            raise InputError(f"{word!r} follows no flag (see --help)")
        else:
            values.append(word)
    return flags


def _swept(text: str) -> str:
    return flag(text.partition("=")[0].strip())


def _flags_of(method: str) -> set[str]:
    names = settings_of(method) | settings_of(method, own_data=True)
    return {flag(prefix + name) for name in names for prefix in ("", "no_")}
