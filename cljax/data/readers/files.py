"""Files of arrays: idx, npz and npy. None is ever unpickled, or allocated before a size check."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError, blaming
from cljax.data import limits
from cljax.data.readers.contents import joined
from cljax.data.splits import SPELLINGS, split_named
from cljax.io import atomic
from cljax.io.formats import FORMATS, check_format

ID_KEYS = ("ids", "tokens", "input_ids")
INPUT_KEYS = ("images", "x", *ID_KEYS)
_PAIRS = (("images", "labels"), ("x", "y"), *((x, y) for x in ID_KEYS for y in ("labels", "y")))
_IDX = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]\w+(\.gz)*", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_PIECE = 2**24


def unpacked(file: Any) -> Any:
    """An open file's contents, however often it was gzipped and whatever its name says."""
    return (
        unpacked(gzip.GzipFile(fileobj=file, mode="rb"))
        if file.peek(2)[:2] == b"\x1f\x8b"
        else file
    )


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """A folder's idx files by the start of their names and by "images" or "labels"."""
    matches = ((_IDX.fullmatch(path.name), path) for path in sorted(folder.glob("[!.]*")))
    return {(m[1].lower(), m[2].lower()): path for m, path in matches if m and path.is_file()}


def read_idx_folder(folder: Path) -> dict[str, Any]:
    files, parts = idx_files(folder), {}
    for prefix in dict.fromkeys(prefix for prefix, _ in files):
        for kind in ("images", "labels"):
            if (prefix, kind) not in files:
                raise InputError(f"{folder} has no idx file of {prefix}{kind}: put it there")
        x, y = (_read_idx(files[prefix, kind]) for kind in ("images", "labels"))
        if y.shape != x.shape[:1]:
            raise InputError(
                f"{files[prefix, 'images']} has {len(x)} images, but labels of shape {y.shape}"
            )
        if (split := split_named(prefix) or "train") in parts:
            raise InputError(f"{folder} has two sets of {split} idx files: keep one")
        parts[split] = x, y
    return joined(folder, parts)


def _read_idx(path: Path) -> np.ndarray:
    with blaming(path, "fetch it again"), path.open("rb") as raw:
        file = unpacked(raw)
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
            raise InputError(f"{path} is not an idx file: fetch it again")
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        return _filled(path, file, limits.allocate(path, shape, _IDX_TYPES[magic[2]]))


def read_examples(path: Path) -> dict[str, Any]:
    """The inputs, labels and any split of a user's npz file, under their usual names."""
    keys = {key.lower(): key for key in _keys(path)}

    def read(*names: str) -> list[np.ndarray]:
        return read_npz(path, [keys[name] for name in names])

    for x, y in _PAIRS:
        if {x, y} <= set(keys):
            parts: dict[str, Any] = dict(zip(("x", "y"), read(x, y), strict=True))
            break
        by_split = {
            split: read(form.format(x, word), form.format(y, word))
            for word, split in SPELLINGS.items()
            for form in ("{0}_{1}", "{1}_{0}")
            if {form.format(x, word), form.format(y, word)} <= set(keys)
        }
        if by_split:
            parts = joined(path, {split: (a, b) for split, (a, b) in by_split.items()})
            break
    else:
        raise InputError(
            f"{path} needs images and labels, x and y, or x_train and y_train; "
            f"it holds {', '.join(keys.values()) or 'nothing'}"
        )
    parts |= {key: read(key)[0] for key in ("split", "groups", "class_names") if key in keys}
    if parts["y"].dtype.kind == "U":
        parts.pop("class_names", None)
    elif "class_split" in keys and "split" not in parts:
        by_class = read("class_split")[0]
        if not np.isin(parts["y"], range(by_class.size)).all():
            raise InputError(f"the labels in {path} must be indices into its class_split")
        parts["split"] = by_class.ravel()[parts["y"].astype(int)]
    return parts | {"ids": x in ID_KEYS}


def read_inputs(path: Path) -> np.ndarray:
    """The inputs of an npy file, or of an npz file that need have no labels."""
    if path.suffix.lower() == ".npy":
        with blaming(path, "save it again as a plain array"):
            return np.lib.format.open_memmap(path, "r")
    keys = _keys(path)
    found = [key for key in keys if key.lower() in INPUT_KEYS] or keys
    return read_npz(path, found)[0] if len(found) == 1 else read_examples(path)["x"]


def read_npz(path: Path, keys: Iterable[str]) -> list[np.ndarray]:
    """The named arrays of an npz file. Large ones are memory-mapped, which `np.load` cannot do."""
    keys, present = list(keys), _keys(path)
    if missing := [key for key in keys if key not in present]:
        raise InputError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(present)}")
    with blaming(path, "save it again as plain arrays"), zipfile.ZipFile(path) as archive:
        arrays = [_member(path, archive, archive.infolist()[present.index(key)]) for key in keys]
        return [np.char.decode(a, "utf-8") if a.dtype.kind == "S" else a for a in arrays]


def write_versioned(path: Path, arrays: dict[str, Any]) -> None:
    """Writes prepared data, which gets its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.writing(path) as file:
        np.savez(file, format=FORMATS["prepared data"], **arrays)


def read_versioned(path: Path, keys: Iterable[str]) -> list[np.ndarray]:
    """`read_npz` for prepared data. A file with no number has the first format."""
    if "format" in _keys(path):
        check_format("prepared data", read_npz(path, ["format"])[0], path)
    return read_npz(path, keys)


def _keys(path: Path) -> list[str]:
    with blaming(path, "fetch or save the npz file again"), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _member(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as file:
        npy = np.lib.format
        first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, by_column, dtype = header(file)
        if dtype.hasobject:
            raise ValueError(f"{entry.filename} holds Python objects, which only unpickling reads")
        limits.check_shape(path, shape)
        if math.prod(shape) * dtype.itemsize != entry.file_size - file.tell():
            raise ValueError(f"{entry.filename} is not the size that its header says")
        if entry.file_size > limits.MOST_IN_MEMORY and entry.compress_type == zipfile.ZIP_STORED:
            lengths = np.fromfile(path, "<u2", 2, offset=entry.header_offset + 26)
            start = entry.header_offset + 30 + int(lengths.sum()) + file.tell()
            return np.memmap(path, dtype, "r", start, shape, "F" if by_column else "C")
        values = _filled(path, file, limits.allocate(path, shape, dtype))
        return values.reshape(shape[::-1]).T if by_column else values


def _filled(path: Path, file: Any, array: np.ndarray) -> np.ndarray:
    space = array.reshape(-1).view(np.uint8)
    done = sum(file.readinto(space[at : at + _PIECE]) for at in range(0, len(space), _PIECE))
    if done < len(space) or file.read(1):
        raise InputError(f"{path} does not hold the {array.size} values that its header says")
    return array
