"""Readers of idx and npz files. Neither ever unpickles, nor allocates before checking a size."""

import gzip
import math
import os
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from cljax.checks import InputError
from cljax.data import limits

FORMAT = 1
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, struct.error)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_PIECE = 2**24
_MOST_GZIP_LAYERS = 3


def read_idx(path: Path) -> np.ndarray:
    """An idx file, gzipped or not, whatever its name says."""
    try:
        with path.open("rb") as raw:
            file: Any = raw
            for _ in range(_MOST_GZIP_LAYERS):  # A browser may have compressed it a second time.
                if file.peek(2)[:2] == b"\x1f\x8b":
                    file = gzip.GzipFile(fileobj=file, mode="rb")
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
                raise InputError(f"{path} is not an idx file: fetch it again")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            return _filled(path, file, limits.allocate(path, shape, _IDX_TYPES[magic[2]]))
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} ({error}): fetch it again") from error


def npz_keys(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except _DAMAGE as error:
        raise InputError(f"{path} is not a complete npz file: fetch or save it again") from error


def read_npz(path: Path, keys: Iterable[str]) -> list[np.ndarray]:
    """The named arrays of an npz file. Large uncompressed ones are memory-mapped."""
    keys, present = list(keys), npz_keys(path)
    if missing := [key for key in keys if key not in present]:
        raise InputError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(present)}")
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = [_member(path, archive, archive.infolist()[present.index(k)]) for k in keys]
        return [np.char.decode(a, "utf-8") if a.dtype.kind == "S" else a for a in arrays]
    except InputError:
        raise
    except (*_DAMAGE, RuntimeError) as error:
        raise InputError(f"cannot read {path} ({error}): save it again as plain arrays") from error


def write_versioned(path: Path, arrays: dict[str, Any]) -> None:
    """Writes prepared data, which gets its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, format=FORMAT, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_versioned(path: Path, keys: Iterable[str]) -> list[np.ndarray]:
    """`read_npz` for prepared data. A file with no number has the first format."""
    if "format" in npz_keys(path) and (number := read_npz(path, ["format"])[0]) != FORMAT:
        raise InputError(f"{path} has format {number}: upgrade cljax to open it")
    return read_npz(path, keys)


def _member(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        )
        shape, by_column, dtype = header(file)
        if dtype.hasobject:
            raise ValueError(f"{entry.filename} holds Python objects, which only unpickling reads")
        limits.check_shape(path, shape)
        size = math.prod(shape) * dtype.itemsize
        if size != entry.file_size - file.tell():
            raise ValueError(f"{entry.filename} is not the size that its header says")
        if size > limits.MOST_IN_MEMORY and entry.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as raw:
                raw.seek(entry.header_offset + 26)  # Where the lengths of its name and extras are.
                start = sum(struct.unpack("<HH", raw.read(4))) + raw.tell() + file.tell()
            return np.memmap(path, dtype, "r", start, shape, "F" if by_column else "C")
        values = _filled(path, file, limits.allocate(path, shape, dtype))
        return values.reshape(shape[::-1]).T if by_column else values


def _filled(path: Path, file: IO[bytes], array: np.ndarray) -> np.ndarray:
    space, done = array.reshape(-1).view(np.uint8), 0
    while piece := file.read(min(_PIECE, len(space) - done)):
        space[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
        done += len(piece)
    if done < len(space) or file.read(1):
        raise InputError(f"{path} does not hold the {array.size} values that its header says")
    return array
