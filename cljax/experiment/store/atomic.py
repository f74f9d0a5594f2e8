"""Writes that leave either the old file or the whole new one, even if the power fails."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from cljax.checks import RunFailed


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        publish(partial, path)
    except OSError as error:
        raise RunFailed(f"cannot write {path} ({error.strerror}): remove the cause") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    text = json.dumps(_finite(value), indent=indent, allow_nan=False, ensure_ascii=False)
    write_bytes(path, (text + "\n").encode())


def publish(partial: Path, path: Path) -> None:
    """Flushes a file or folder to the disk, then gives it its real name."""
    for written in (*partial.rglob("*"), partial):
        _flush(written)
    os.replace(partial, path)
    _flush(path.parent)


def _flush(path: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder, nor flush through a read-only handle.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so an undefined number becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
