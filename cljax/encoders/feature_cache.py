"""Stores each input's features on the disk, so that they are computed once.

An encoder has one SQLite file, named after a hash of its record, with a row for each input, keyed
by a hash of the input's content. SQLite's transactions make it safe to kill a pass at any moment,
and to share the file between processes.
"""

import contextlib
import hashlib
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cljax import progress
from cljax.checks import InputError
from cljax.data.limits import cache_folder
from cljax.encoders import pictures
from cljax.encoders.interface import Encoded, Encoder, Inputs, OnError
from cljax.io.formats import FORMATS
from cljax.types import Array, Tree

_KEYS_A_QUERY = 500
_SECONDS_BETWEEN_WRITES = 2.0
_SECONDS_TO_WAIT_FOR_A_WRITER = 600.0


def cached(
    encoder: Encoder, folder: str | os.PathLike[str] | None = None, *, progress: bool = True
) -> Encoder:
    """The same encoder, computing only the features that are not yet on the disk.

    An input is recognised by its content, whatever its file's name or its place in the list. An
    encoder is recognised by its weights, pooling, precision and preprocessing, and a user's
    function by its name, its code, the values that this reaches, and its features of a sample.

    Args:
        folder: Where to keep the features. The default is `features` in cljax's cache folder.
        progress: Whether a pass that takes a while shows its progress on standard error.
    """
    inner = encoder._inner if isinstance(encoder, _Cached) else encoder
    return _Cached(inner, Path(folder or cache_folder() / "features"), progress)


def forget(encoder: Encoder, inputs: Inputs) -> None:
    """Removes some inputs' features from an encoder's cache, and from its file's free space."""
    own = encoder
    if not isinstance(own, _Cached) and "sha256" in own.record:  # A command may have cached them.
        own = cached(encoder)
    if isinstance(own, _Cached) and own._path.exists():
        keys = [key for _, key in _keys(own.modality, inputs, range(len(inputs)), None)]
        with contextlib.closing(_Table(own._path, own.record)) as table:
            table.delete(keys)


class _Cached(Encoder):
    def __init__(self, inner: Encoder, folder: Path, progress: bool) -> None:
        super().__init__(inner.record)
        self._inner, self._progress, self.weights = inner, progress, inner.weights
        digest = hashlib.sha256(json.dumps(inner._identity(), sort_keys=True).encode()).hexdigest()
        self._path = folder / f"v{FORMATS['feature cache']}-{digest[:32]}.sqlite"

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cached, (self._inner, self._path.parent, self._progress)

    def prepare(self, inputs: Inputs) -> np.ndarray:
        return self._inner.prepare(inputs)

    def apply(self, weights: Tree, prepared: Array, **changes: Any) -> Array:
        return self._inner.apply(weights, prepared, **changes)

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> list[Path]:
        return self._inner.save_preprocessing(folder)

    def _encode(self, inputs: Inputs, rows: Sequence[int], on_error: OnError) -> Encoded:
        places: dict[bytes, list[int]] = {}
        for row, key in _keys(self.modality, inputs, rows, on_error):
            places.setdefault(key, []).append(row)
        with contextlib.closing(_Table(self._path, self._record)) as table:
            for key, feature in table.read(list(places)):
                yield from ((row, feature) for row in places.pop(key))
            if not places:
                return
            # Of equal inputs, only the first is encoded.
            keys = {copies[0]: key for key, copies in places.items()}
            failed: list[int] = []

            def report(row: int, error: InputError) -> None:
                failed.append(row)
                if on_error:
                    on_error(row, error)

            computed = self._inner._finite(inputs, list(keys), on_error and report)
            done = len(rows) - len(keys)
            with self._progress_shown(len(rows)) as show:
                for some in _in_spells(computed):
                    table.write([(keys[row], feature) for row, feature in some])
                    done += len(some)
                    show(done)
                    # If another process wrote a row first, every reader gets that one's rounding.
                    stored = dict(table.read([keys[row] for row, _ in some]))
                    for first, feature in some:
                        key = keys[first]
                        yield from ((row, stored.get(key, feature)) for row in places[key])
        # Each copy of an unreadable file is reported under its own name.
        copies = [row for first in failed for row in places[keys[first]][1:]]
        yield from self._inner._finite(inputs, copies, on_error)

    def _progress_shown(self, total: int) -> contextlib.AbstractContextManager[Any]:
        if not self._progress:
            return contextlib.nullcontext(lambda done: None)
        return progress.shown(f"Encoding {self.modality}s with {Path(self.name).name}", total)


def _in_spells(items: Iterator[Any]) -> Iterator[list[Any]]:
    """Groups items by the few seconds in which they came. Those before a failure are not lost."""
    some, start = [], time.monotonic()
    try:
        for item in items:
            some.append(item)
            if time.monotonic() - start >= _SECONDS_BETWEEN_WRITES:
                yield some
                some, start = [], time.monotonic()
    except Exception:
        if some:
            yield some
        raise
    if some:
        yield some


def _keys(
    modality: str, inputs: Inputs, rows: Sequence[int], on_error: OnError
) -> Iterator[tuple[int, bytes]]:
    if modality == "text":
        return ((row, hashlib.sha256(inputs[row].encode()).digest()) for row in rows)
    if isinstance(inputs, np.ndarray) and inputs.dtype == np.uint8:  # No file to wait for.
        return ((row, _pixel_key(inputs[row])) for row in rows)
    return pictures.in_threads(lambda row: _image_key(inputs[row], row), rows, 256, on_error)


def _image_key(image: Any, row: int) -> bytes:
    """A hash of a file's bytes, which spares decoding it, or else of the pixels."""
    with pictures.naming(image, row):
        if isinstance(image, str | os.PathLike):
            with open(image, "rb") as file:
                return b"f" + hashlib.file_digest(file, "sha256").digest()
        if isinstance(image, bytes):
            return b"f" + hashlib.sha256(image).digest()
        if isinstance(image, Image.Image) or callable(image):
            image = pictures.decoded(image, row)
        return _pixel_key(image)


def _pixel_key(image: Any) -> bytes:
    array = pictures.pixels(image)
    return b"p" + hashlib.sha256(str(array.shape).encode() + array.tobytes()).digest()


class _Table:
    """One encoder's file of features."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self._path, self._size = path, record["size"]
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=_SECONDS_TO_WAIT_FOR_A_WRITER)
            # The record is there for whoever wonders what a file holds.
            self._database.executescript(
                "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB NOT NULL);"
                "CREATE TABLE IF NOT EXISTS encoder (record TEXT PRIMARY KEY);"
            )
        self._record = json.dumps(record)

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
        """Those of the keys that are stored, with their features."""
        for start in range(0, len(keys), _KEYS_A_QUERY):
            some = keys[start : start + _KEYS_A_QUERY]
            query = f"SELECT key, value FROM features WHERE key IN ({','.join('?' * len(some))})"
            with self._explained():
                found = self._database.execute(query, some).fetchall()
            for key, value in found:
                if _intact(value, self._size):
                    yield key, np.frombuffer(value, "<f4", self._size)
                else:  # It will be computed and stored again.
                    with self._explained(), self._database:
                        self._database.execute("DELETE FROM features WHERE key = ?", [key])

    def write(self, rows: Sequence[tuple[bytes, np.ndarray]]) -> None:
        values = [(key, _sealed(feature.astype("<f4").tobytes())) for key, feature in rows]
        with self._explained(), self._database:
            self._database.execute("INSERT OR IGNORE INTO encoder VALUES (?)", [self._record])
            self._database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", values)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._explained():
            with self._database:
                query = "DELETE FROM features WHERE key = ?"
                deleted = self._database.executemany(query, [[key] for key in keys]).rowcount
            if deleted:
                self._database.execute("VACUUM")

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(
                f"cannot use the feature cache {self._path} ({error}): free some space, "
                "or point XDG_CACHE_HOME at a folder that you may write to"
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"the feature cache {self._path} is damaged ({error}): delete it"
            ) from error


def _sealed(value: bytes) -> bytes:
    """Appends a checksum, since SQLite does not notice damage inside a value."""
    return value + zlib.crc32(value).to_bytes(4, "little")


def _intact(value: Any, size: int) -> bool:
    return isinstance(value, bytes) and len(value) == 4 * size + 4 and value == _sealed(value[:-4])
