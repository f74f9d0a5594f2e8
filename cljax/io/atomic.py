"""Writes that leave either the old file or the whole new one, even if the power fails."""

import contextlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from cljax.checks import RunFailed


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A free name beside `path`. The file or folder made there becomes `path` once it is whole.

    Each writer gets a name of its own, so of several at once the last to finish wins, whole. What
    is replaced passes on its permissions, and a link still leads to the new contents.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        _publish(partial, target)
    except OSError as error:
        cause = error.strerror or error
        raise RunFailed(f"cannot write {path} ({cause}): remove the cause") from error
    finally:
        _discard(partial)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the name `path` once it is whole."""
    with replacing(path) as partial, partial.open("xb") as file:
        with contextlib.suppress(FileNotFoundError):  # A private file is never readable meanwhile.
            shutil.copymode(path, partial)
        yield file


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    text = json.dumps(_finite(value), indent=indent, allow_nan=False, ensure_ascii=False)
    # A path that is not UTF-8 holds lone surrogates. Their escapes are valid JSON, and read back.
    write_bytes(path, (text + "\n").encode(errors="backslashreplace"))


def _publish(partial: Path, path: Path) -> None:
    """Flushes a file or folder to the disk, then gives it its real name."""
    for written in (*partial.rglob("*"), partial):
        _flush(written)
    os.replace(partial, path)
    _flush(path.parent)


def _discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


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
