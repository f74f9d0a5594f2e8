"""Checkpoints of single runs, through Orbax.

`<folder>/<run>/<number>/` holds `state/`, the state's arrays by their paths in the tree, and
`record.json`: the format, the run's record and a checksum of both. A checkpoint gets its name
only once it is whole, and the one before it is kept.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError
from cljax.engine.history import Record
from cljax.experiment.request import RunFailed
from cljax.experiment.store import disk
from cljax.types import State

FORMAT = 1
_KEPT = 2

Arrays = dict[str, np.ndarray]


class Checkpoints:
    """Saves in the background, one save at a time. Call `wait` before leaving."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, runs: dict[str, tuple[Record, State]], seconds: dict[str, float]) -> None:
        """Starts saving host copies of some runs, by name."""
        self.wait()
        snapshots = [
            (
                self._folder / name,
                {"record": asdict(record), "seconds": dict(seconds)},
                _flat(state),
            )
            for name, (record, state) in runs.items()
        ]

        def write_all() -> None:
            for snapshot in snapshots:
                _write(*snapshot)

        self._pending = self._thread.submit(write_all)

    def check(self) -> None:
        """Raises if a save has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and (error := pending.exception()):
            cause = getattr(error, "strerror", None) or str(error)[:200]
            raise RunFailed(
                f"cannot save a checkpoint in {self._folder} ({cause}); the last good one is "
                "intact: remove the cause, then add --resume"
            ) from error

    def newest(self, name: str) -> tuple[dict[str, Any], Arrays] | None:
        """The contents of a run's newest sound checkpoint. Damaged ones are set aside."""
        for path in reversed(_numbered(self._folder / name)):
            try:
                return _read(path)
            except (InputError, MemoryError):
                raise
            except Exception as error:  # Orbax and TensorStore report damage in many ways.
                self._warn(f"{path} is damaged ({str(error)[:80]}); going back to what came before")
                aside = path.with_name(f"{path.name}.damaged")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
        return None


def final(folder: Path, stages: int) -> Arrays:
    """The arrays of a finished run's last checkpoint. Nothing on the disk is changed."""
    try:
        notes, arrays = _read(_numbered(folder)[-1])
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{folder} has no sound last checkpoint ({str(error)[:80]})") from error
    if notes["record"]["stage"] < stages:
        raise InputError(f"the last checkpoint in {folder} is from before the run's end")
    return arrays


def filled(template: State, arrays: Arrays) -> State:
    """A state shaped like `template`, from a checkpoint's arrays."""

    def stored(path: Any, leaf: np.ndarray) -> np.ndarray:
        found = arrays.get(_name(path)) if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        if found is None or (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"the checkpoint's {_name(path)} does not fit this run: change --out")
        return found

    return jax.tree_util.tree_map_with_path(stored, template)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _flat(state: State) -> Arrays:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return {_name(path): leaf for path, leaf in leaves if leaf.size}  # Orbax refuses empty arrays.


def _numbered(folder: Path) -> list[Path]:
    return sorted((p for p in folder.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def _checksum(notes: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Its import takes a second, which the saving thread can spend.

    logging.getLogger("absl").setLevel(logging.ERROR)
    # One host writes whole arrays, so Orbax must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    # Orbax's OCDBT layout globs its own path, and loses the arrays if that holds a bracket.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_compression=False, multiprocessing_options=alone
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _write(folder: Path, notes: dict[str, Any], arrays: Arrays) -> None:
    partial, earlier = folder / "partial", _numbered(folder)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        _checkpointer().save(partial / "state", arrays)
        content = {"format": FORMAT, "sha256": _checksum(notes, arrays), "notes": notes}
        (partial / "record.json").write_text(json.dumps(content), "utf-8")
        disk.publish(partial, folder / f"{int(earlier[-1].name) + 1 if earlier else 1:06}")
        for path in earlier[: 1 - _KEPT]:
            path.rename(partial)  # First, so that a kill leaves no half-deleted checkpoint.
            shutil.rmtree(partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _read(path: Path) -> tuple[dict[str, Any], Arrays]:
    content = json.loads((path / "record.json").read_text("utf-8-sig"))
    if content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}: upgrade cljax to open it")
    arrays = {name: np.asarray(a) for name, a in _checkpointer().restore(path / "state").items()}
    if _checksum(content["notes"], arrays) != content["sha256"]:
        raise ValueError("its checksum does not match")
    return content["notes"], arrays
