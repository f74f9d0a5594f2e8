"""Where runs' scalars go: a JSON Lines file each, and perhaps TensorBoard and a callback."""

import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cljax.checks import InputError, RunFailed
from cljax.io import atomic

Row = dict[str, float]
Callback = Callable[[dict[str, Any]], None]


class Logs:
    def __init__(self, folder: Path, tensorboard: bool, callback: Callback | None) -> None:
        if tensorboard and not importlib.util.find_spec("tensorboardX"):
            raise InputError("--tensorboard needs a writer: pip install tensorboardX")
        self._folder, self._tensorboard, self._callback = folder, tensorboard, callback
        self._writers: dict[str, Any] = {}

    def rewind(self, run: str, steps: int, tests: int) -> None:
        """Drops what a run logged after its checkpoint, which held so many steps and tests."""
        path, kept = path_of(self._folder, run), []
        for row in read(path):
            is_test = "loss" not in row
            tests -= is_test
            if row["step"] <= steps and not (is_test and tests < 0):
                kept.append(row)
        path.parent.mkdir(exist_ok=True)
        atomic.write_bytes(path, _lines(kept))
        if self._tensorboard:
            import tensorboardX

            place = str(self._folder / "tensorboard" / run)
            self._writers[run] = tensorboardX.SummaryWriter(place, purge_step=steps + 1)

    def write(self, run: str, rows: Sequence[Row]) -> None:
        path = path_of(self._folder, run)
        try:
            with path.open("ab") as file:
                file.write(_lines(rows))
        except OSError as error:
            raise RunFailed(
                f"cannot write {path} ({error.strerror}): remove the cause, then add --resume"
            ) from error
        for row in rows:
            if run in self._writers:
                for name in row.keys() - {"step"}:
                    self._writers[run].add_scalar(name, row[name], row["step"])
            if self._callback:
                self._callback({"run": run, **row})

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


def path_of(folder: Path, run: str) -> Path:
    return folder / "scalars" / f"{run}.jsonl"


def read(path: Path) -> list[Row]:
    """A file's rows, less any that a kill cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and "step" in row:
            rows.append(row)
    return rows


def _lines(rows: Sequence[Row]) -> bytes:
    finite = (
        {k: v if v is not None and math.isfinite(v) else None for k, v in r.items()} for r in rows
    )
    return "".join(json.dumps(row) + "\n" for row in finite).encode()
