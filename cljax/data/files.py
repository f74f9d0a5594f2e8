"""Readers of idx and npz files. Neither ever unpickles."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cljax.checks import InputError

_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile)


def read_idx(path: Path) -> np.ndarray:
    """An idx file of bytes, gzipped or not, whatever its name says."""
    try:
        content = path.read_bytes()
        while content[:2] == b"\x1f\x8b":  # A browser may have compressed it a second time.
            content = gzip.decompress(content)
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} ({error}): fetch it again") from error
    if len(content) < 4 or content[:3] != b"\0\0\x08" or len(content) < 4 + 4 * content[3]:
        raise InputError(f"{path} is not an idx file of bytes: fetch it again")
    shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise InputError(
            f"{path} holds {len(values)} values, but its header says {math.prod(shape)}: "
            "fetch it again"
        )
    return values.reshape(shape)


def read_npz(path: Path, keys: Sequence[str]) -> list[np.ndarray]:
    """The named arrays of an npz file. Byte strings come back as text."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a complete npz file: fetch or save it again")
    try:
        with np.load(path, allow_pickle=False) as archive:
            present = archive.files
            arrays = [archive[key] for key in keys if key in present]
        arrays = [np.char.decode(a, "utf-8") if a.dtype.kind == "S" else a for a in arrays]
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} ({error}): save it again as plain arrays") from error
    if missing := [key for key in keys if key not in present]:
        raise InputError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(present)}")
    return arrays
