"""Checkpoints of single runs.

`<folder>/<run>/<number>/` holds `state.npz`, the state's arrays by their paths in the tree, and
`record.json`: the format, the run's position and a checksum of both. The run's findings only grow,
so they are appended to `<folder>/<run>.jsonl`, and a checkpoint says how much of that is its own.
A checkpoint gets its name only once it is whole, and the one before it is kept.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError, RunFailed
from cljax.io import atomic, closed_form_states, migrations
from cljax.io.formats import FORMATS, check_format
from cljax.types import State

_KEPT = 2
_GROWING = ("stages", "tests", "checks")

Arrays = dict[str, np.ndarray]


@dataclass
class _Journal:
    """How much of a run's findings its file holds: bytes, their hash, and entries of each kind."""

    size: int = 0
    digest: Any = field(default_factory=hashlib.sha256)
    entries: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_GROWING, 0))


class Checkpoints:
    """Saves in the background, one save at a time. Call `wait` before leaving."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._journals: dict[str, _Journal] = {}

    def save(self, runs: dict[str, tuple[Any, Any]], seconds: dict[str, float]) -> None:
        """Starts saving host copies of some runs, by name: an engine's `Record` and a state."""
        self.wait()
        copies = [(name, record.copy(), flat(state)) for name, (record, state) in runs.items()]

        def write_all(seconds: dict[str, float]) -> None:
            for name, record, arrays in copies:
                journal = self._journals.setdefault(name, _Journal())
                notes = _append(self._folder / name, journal, record) | {"seconds": seconds}
                _write(self._folder / name, notes, arrays)

        self._pending = self._thread.submit(write_all, dict(seconds))

    def check(self) -> None:
        """Raises if a save has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and (error := pending.exception()):
            cause = getattr(error.__cause__ or error, "strerror", None) or str(error)[:200]
            raise RunFailed(
                f"cannot save a checkpoint in {self._folder} ({cause}); the last good one is "
                "intact: remove the cause, then add --resume"
            ) from error

    def newest(self, name: str) -> tuple[dict[str, Any], Arrays] | None:
        """The contents of a run's newest sound checkpoint. Damaged ones are set aside."""
        for path in reversed(_numbered(self._folder / name)):
            try:
                notes, arrays = _read(path)
                self._journals[name] = _add_findings(path.parent, notes)
                return notes, arrays
            except (InputError, MemoryError):
                raise
            except Exception as error:  # Damage shows in many ways.
                self._warn(f"{path} is damaged ({str(error)[:80]}); going back to what came before")
                aside = path.with_name(f"{path.name}.damaged")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
        return None


def final(folder: Path, stages: int) -> Arrays:
    """The arrays of a finished run's last checkpoint. Nothing on the disk is changed."""
    remedy = f"python -m cljax.train --resume --out {folder.parent.parent} trains that part again"
    try:
        notes, arrays = _read(_numbered(folder)[-1])
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error)[:80]
        raise InputError(f"{folder} has no sound last checkpoint ({cause}): {remedy}") from error
    if notes["record"]["stage"] < stages:
        raise InputError(f"the last checkpoint in {folder} is from before the run's end: {remedy}")
    return arrays


def filled(template: State, arrays: Arrays) -> State:
    """A state shaped like `template`, from a checkpoint's arrays."""
    arrays = closed_form_states.migrated(arrays)

    def stored(path: Any, leaf: np.ndarray) -> np.ndarray:
        found = arrays.get(_name(path))
        if not leaf.size or (found is None and migrations.starts_at_zero(_name(path))):
            found = np.zeros(leaf.shape, leaf.dtype)
        if found is not None and found.dtype == np.dtype((np.void, leaf.dtype.itemsize)):
            found = found.view(leaf.dtype)  # NumPy's format has no name for bfloat16.
        if found is not None and (found.dtype.name, leaf.dtype.name) == ("bfloat16", "float32"):
            found = found.astype("float32")  # Format 1 kept sums in the weights' type.
        if found is None or (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"the stored {_name(path)} does not fit the learner: train again")
        return found

    return jax.tree_util.tree_map_with_path(stored, template)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def flat(state: State | Arrays) -> Arrays:
    """A state's arrays by their paths in the tree, as `filled` takes them."""
    if isinstance(state, dict):  # A closed-form learner has packed its own.
        return state
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.size}


def _numbered(folder: Path) -> list[Path]:
    return sorted((p for p in folder.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def _checksum(notes: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def _journal_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.jsonl")


def _append(folder: Path, journal: _Journal, record: Any) -> dict[str, Any]:
    """Writes the findings that are new, and returns the notes that a checkpoint needs beside."""
    rest, lines = vars(record) | {"tests": [], "checks": [], "stages": record.stages[-1:]}, []
    for kind in _GROWING:
        settled = record.stages[:-1] if kind == "stages" else getattr(record, kind)
        lines += [json.dumps([kind, entry]) + "\n" for entry in settled[journal.entries[kind] :]]
        journal.entries[kind] = len(settled)
    content = "".join(lines).encode()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _journal_of(folder).open("ab") as file:
        file.truncate(journal.size)  # A kill may have left more than the checkpoint owns.
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    journal.size += len(content)
    journal.digest.update(content)
    return {
        "record": rest,
        "journal": {"bytes": journal.size, "sha256": journal.digest.hexdigest()},
    }


def _add_findings(folder: Path, notes: dict[str, Any]) -> _Journal:
    """Completes a checkpoint's record from the run's journal. One of format 1 is whole already."""
    if "journal" not in notes:
        return _Journal()
    content = _journal_of(folder).read_bytes()[: notes["journal"]["bytes"]]
    journal = _Journal(len(content), hashlib.sha256(content))
    if journal.digest.hexdigest() != notes["journal"]["sha256"]:
        raise ValueError(f"{_journal_of(folder).name} does not match its checksum")
    for kind, entry in map(json.loads, content.splitlines()):
        notes["record"][kind].insert(journal.entries[kind], entry)
        journal.entries[kind] += 1
    return journal


def _write(folder: Path, notes: dict[str, Any], arrays: Arrays) -> None:
    earlier = _numbered(folder)
    for leftover in folder.glob("*partial"):  # Of a process that was killed.
        shutil.rmtree(leftover, ignore_errors=True)
    number = int(earlier[-1].name) + 1 if earlier else 1
    with atomic.replacing(folder / f"{number:06}") as partial:
        partial.mkdir(parents=True)
        np.savez(partial / "state.npz", **arrays)  # type: ignore[arg-type]
        content = {
            "format": FORMATS["checkpoint"],
            "sha256": _checksum(notes, arrays),
            "notes": notes,
        }
        (partial / "record.json").write_text(json.dumps(content), "utf-8")
    for path in earlier[: 1 - _KEPT]:
        # It loses its number first, so that a kill leaves no half-deleted checkpoint.
        shutil.rmtree(path.rename(folder / "partial"))


def _read(path: Path) -> tuple[dict[str, Any], Arrays]:
    content = json.loads((path / "record.json").read_bytes())
    if check_format("checkpoint", int(content["format"]), path) == 1:
        arrays = _read_orbax(path / "state")
    else:
        with np.load(path / "state.npz", allow_pickle=False) as stored:
            arrays = dict(stored)
    if _checksum(content["notes"], arrays) != content["sha256"]:
        raise ValueError("its checksum does not match")
    return content["notes"], arrays


def _read_orbax(path: Path) -> Arrays:
    try:
        import orbax.checkpoint as ocp
    except ImportError as error:  # Not damage: the checkpoint must not be set aside.
        raise InputError(
            f"{path} needs orbax-checkpoint, which fails to import: {error}"
        ) from error
    logging.getLogger("absl").setLevel(logging.ERROR)
    # One host reads whole arrays, so Orbax must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    stored = ocp.Checkpointer(handler, multiprocessing_options=alone).restore(path)
    return {name: np.asarray(array) for name, array in stored.items()}
