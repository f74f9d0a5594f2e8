"""Folders of images by class, and folders of idx files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays
from cljax.data.readers import images
from cljax.data.readers.files import read_idx
from cljax.data.splits import SPELLINGS

Parts = dict[str, np.ndarray]
"""Arguments of `dataset`."""

_STRAY = ("__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir")
_IDX = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]\w+(\.gz)*", re.IGNORECASE)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, less hidden and system files."""
    try:
        found = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name not in _STRAY]
    except OSError as error:
        raise InputError(f"cannot read {folder} ({error.strerror})") from error
    return sorted(found, key=lambda path: path.name)


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """A folder's idx files by the start of their names and by "images" or "labels"."""
    matches = ((_IDX.fullmatch(path.name), path) for path in entries(folder) if path.is_file())
    return {(m[1].lower(), m[2].lower()): path for m, path in matches if m}


def read_idx_folder(folder: Path) -> Parts:
    files, parts = idx_files(folder), {}
    for prefix in dict.fromkeys(prefix for prefix, _ in files):
        for kind in ("images", "labels"):
            if (prefix, kind) not in files:
                raise InputError(f"{folder} has no idx file of {prefix}{kind}: put it there")
        x, y = (read_idx(files[prefix, kind]) for kind in ("images", "labels"))
        if y.shape != x.shape[:1]:
            raise InputError(
                f"{files[prefix, 'images']} has {len(x)} images, but labels of shape {y.shape}"
            )
        words = [SPELLINGS[word] for word in re.split(r"[-._]", prefix) if word in SPELLINGS]
        if (split := words[-1] if words else "train") in parts:
            raise InputError(f"{folder} has two sets of {split} idx files: keep one")
        parts[split] = x, y
    return joined(folder, parts)


def joined(name: object, parts: dict[str, tuple[np.ndarray, np.ndarray]]) -> Parts:
    """The inputs and labels of each split, as one set, with training examples first."""
    order = sorted(parts, key=lambda split: split != "train")
    xs, ys = zip(*(parts[split] for split in order), strict=True)
    if len({(x.shape[1:], x.dtype) for x in xs}) > 1 or list(map(len, xs)) != list(map(len, ys)):
        found = ", ".join(f"{s}: {x.dtype} {x.shape} and {y.shape}" for s, (x, y) in parts.items())
        raise InputError(f"the inputs and labels of {name} disagree ({found})")
    split = np.repeat(order, [len(y) for y in ys])
    return {"x": arrays.concatenated(name, xs), "y": np.concatenate(ys), "split": split}


def read_image_folder(folder: Path, side: int = 0, class_depth: int = 0) -> Parts:
    """Images in a folder for each class, which may be inside train, val and test folders.

    Args:
        class_depth: How many levels of folders name a class. With 0, there must be no doubt.
    """
    tops = [path for path in entries(folder) if path.is_dir()]
    splits = [SPELLINGS.get(path.name.lower()) for path in tops]
    if "train" in splits and len(tops) == 1 + sum(s not in (None, "train") for s in splits):
        roots = sorted(zip(splits, tops, strict=True), key=lambda pair: pair[0] != "train")
    elif "train" in splits and any(path.is_dir() for path in entries(tops[splits.index("train")])):
        raise InputError(f"{folder} has other folders beside train, val and test: move them out")
    else:
        roots = [("train", folder)]
    found = [(split, root, path) for split, root in roots for path in images_in(root)]
    places = [path.parent.relative_to(root).parts for _, root, path in found]
    for place, (_, _, path) in zip(places, found, strict=True):
        if len(place) < max(class_depth, 1):
            raise InputError(f"{path} is in no class's folder: move it into one, or remove it")
    if not class_depth and len({place[0] for place in places}) < len(set(places)):
        deepest = max(places, key=len)
        raise InputError(
            f"{folder} has folders within folders, such as {'/'.join(deepest)}: give a class depth "
            f"of 1 if {deepest[0]} is a class, or 2 if {'/'.join(deepest[:2])} is (--class-depth)"
        )
    labels = np.array(["/".join(place[: class_depth or 1]) for place in places])
    x = images.stacked(folder, [(path, path) for _, _, path in found], side)
    return {"x": x, "y": labels, "split": np.array([split for split, _, _ in found])}


def images_in(root: Path) -> Iterator[Path]:
    seen = set()

    def walk(folder: Path) -> Iterator[Path]:
        if (real := os.path.realpath(folder)) in seen:
            raise InputError(f"{folder} is a link to a folder that was already read: remove it")
        seen.add(real)
        for path in entries(folder):
            if path.is_dir():
                yield from walk(path)
            elif path.suffix.lower() in images.SUFFIXES:
                yield path

    if not any(path.is_dir() for path in entries(root)):
        raise InputError(f"{root} holds neither a folder of images for each class nor idx files")
    found = list(walk(root))
    filled = {path.relative_to(root).parts[0] for path in found}
    for path in entries(root):
        if path.is_dir() and path.name not in filled:
            raise InputError(f"{path} holds no images: add some, or remove it")
    return iter(found)
