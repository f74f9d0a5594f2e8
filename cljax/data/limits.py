"""Size limits, and arrays that live on the disk when they are too large for memory."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import platformdirs

from cljax.checks import InputError, TooLarge

MOST_EXAMPLES = 100_000_000
MOST_VALUES = 2**24
"""In one example."""
MOST_CLASSES = 100_000
MOST_STAGES = 10_000
MOST_TABLE_BYTES = 2**29
MOST_IN_MEMORY = 2**31
"""The bytes of one array. A larger one is kept in a temporary file."""
_BLOCK_VALUES = 2**23
_SHRINK = "lower the network's width, the memory's size or the batch size"


def cache_folder() -> Path:
    """In XDG_CACHE_HOME, or ~/.cache if cljax has used it, or else the platform's own cache."""
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen, "cljax")
    used = Path.home() / ".cache" / "cljax"
    return used if used.is_dir() else platformdirs.user_cache_path("cljax", appauthor=False)


def check_shape(name: object, shape: Sequence[int]) -> None:
    if shape and shape[0] > MOST_EXAMPLES:
        raise InputError(
            f"{name} has {shape[0]:,} examples, past the limit of {MOST_EXAMPLES:,}: use a part"
        )
    if (values := math.prod(shape[1:])) > MOST_VALUES:
        raise InputError(
            f"an example of {name} has {values:,} values, past the limit of {MOST_VALUES:,}: "
            "make them smaller"
        )


def check_stages(count: int) -> None:
    if count > MOST_STAGES:
        raise InputError(f"{count:,} stages are past the limit of {MOST_STAGES:,}: ask for fewer")


def check_table(name: object, size: int) -> None:
    """Refuses a table by the bytes that it takes once it is unpacked."""
    if size > MOST_TABLE_BYTES:
        raise InputError(
            f"{name} is past a table's limit of {MOST_TABLE_BYTES:,} bytes, once it is unpacked: "
            "use a part of it, or save it as Parquet or .npz"
        )


def require_room(size: float, what: str, remedy: str = _SHRINK) -> None:
    """Refuses work that needs more bytes than a device has, before any are allocated."""
    import jax  # The command line uses this module before JAX has loaded.
    import psutil

    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(AttributeError):  # Only some systems have such limits.
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    stats = jax.local_devices()[0].memory_stats() or {}
    room = stats.get("bytes_limit") or min(limit for limit in limits if limit > 0)
    if size > room:
        raise TooLarge(
            f"{what} needs {size / 1e9:,.1f} GB, and there are {room / 1e9:,.1f}: {remedy}"
        )


def allocate(name: object, shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
    """An empty array, once it is known to be within the limits."""
    check_shape(name, shape)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MOST_IN_MEMORY:
        return np.empty(shape, dtype)
    folder = cache_folder()  # The system's temporary folder is often held in memory.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(0, f"{free / 1e9:,.1f} GB are free")
        with tempfile.TemporaryFile(dir=folder) as file:
            return np.memmap(file, dtype, "w+", shape=tuple(shape))
    except OSError as error:
        raise InputError(
            f"{name} needs {size / 1e9:,.1f} GB in {folder} ({error.strerror}): use a part of it, "
            "or point XDG_CACHE_HOME at a larger disk"
        ) from error


def blocks(x: np.ndarray) -> Iterator[slice]:
    """Runs of rows that are small enough to work on in memory."""
    rows = max(1, _BLOCK_VALUES // max(math.prod(x.shape[1:]), 1))
    return (slice(start, start + rows) for start in range(0, len(x), rows))
