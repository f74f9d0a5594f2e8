"""The data sets that have names: the papers', prepared once in a folder, and generated ones."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cljax.checks import InputError
from cljax.data import limits
from cljax.data.catalogue import generated, papers
from cljax.data.catalogue.downloads import SOURCES, fetched
from cljax.data.datasets import Dataset, dataset
from cljax.data.readers import images
from cljax.data.readers.files import idx_files, read_idx_folder, read_versioned, write_versioned

Folder = str | os.PathLike[str] | None

FEW_SHOT = ("omniglot", "cifar_fs", "mini_imagenet", "vgg_flowers")
_IDX_FOLDERS = {
    "mnist": ("mnist", "MNIST/raw", ""),
    "fashion_mnist": ("fashion_mnist", "FashionMNIST/raw"),
}
_GENERATED = ("digits", "glyphs", "textures", "palettes", "sinusoid")
AS_FILES = ("banking77", "electricity", "pacs")
NAMES = (*_IDX_FOLDERS, "cifar100", "omniglot_rotated", *FEW_SHOT, *AS_FILES, *_GENERATED)


def is_name(source: object) -> bool:
    """Whether a source is a named set. A user's own folder called "pacs" comes first."""
    if not isinstance(source, str):
        return False
    return source in NAMES and not (source in AS_FILES and os.path.exists(source))


def load(name: str, data_dir: Folder, as_stored: bool = False) -> Dataset:
    """With `as_stored`, few-shot images keep their size and range, as an encoder wants them."""
    if name in _GENERATED:
        return getattr(generated, name)()
    if name in FEW_SHOT:
        return _few_shot(_root(data_dir), name, as_stored)
    if name == "omniglot_rotated":
        return _omniglot_rotated(_root(data_dir), name)
    return (_idx if name in _IDX_FOLDERS else _cifar100)(_root(data_dir), name)


def path_of(name: str, data_dir: Folder) -> Path:
    """The file or folder of a set that is read as a user's own would be."""
    root = _root(data_dir)
    if name == "electricity":
        own = root / "electricity.csv"
        return own if own.is_file() else fetched(name, "elec.csv", root)
    if name == "banking77":
        for file in SOURCES[name].files:
            if not (root / name / file).is_file():
                fetched(name, file, root)
    elif not (root / name).is_dir():
        raise InputError(
            f"PACS has no stable address. Put your copy in {root / name}, with a folder for each "
            "domain, and in it one for each class"
        )
    return root / name


def check_available(names: Sequence[str], data_dir: Folder) -> None:
    """Stops before any download, if one of the sets can only come from the user and has not."""
    root, name = _root(data_dir), "mini_imagenet"
    if name in names and not (root / f"{name}.npz").is_file() and not (root / name).is_dir():
        others = ",".join(other for other in names if other != name)
        remedy = f". Or leave it out, with --domains {others}" if others else ""
        raise InputError(papers.MINI_IMAGENET_LAYOUT.format(root / name) + remedy)


def _root(data_dir: Folder) -> Path:
    found = data_dir or os.environ.get("CLJAX_DATA") or limits.cache_folder() / "data"
    return Path(found).expanduser()


def _idx(root: Path, name: str) -> Dataset:
    places = [root / folder for folder in _IDX_FOLDERS[name]]
    whole = [place for place in places if place.is_dir() and len(idx_files(place)) >= 4]
    if not whole:
        for file in sorted(SOURCES[name].files, reverse=True):
            fetched(name, file, root)
    parts = read_idx_folder((whole or places)[0])
    return dataset(
        parts["x"], parts["y"], parts["split"], name=name, class_names=list("0123456789")
    )


def _prepared(root: Path, name: str) -> Path:
    """A data set's pack, made from its published files the first time."""
    path = root / f"{name}.npz"
    if not path.is_file():
        pack = getattr(papers, name)(root)
        try:
            write_versioned(path, pack)
        except OSError as error:
            raise InputError(
                f"cannot write {path} ({error.strerror}): give a --data-dir that can be written"
            ) from error
        print(f"prepared {path}", file=sys.stderr)
    return path


def _read_pack(path: Path, side_data: str) -> list[np.ndarray]:
    x, y, names, extra = read_versioned(path, ("images", "labels", "class_names", side_data))
    x = x[..., None] if x.ndim == 3 else x
    if x.dtype != np.uint8 or x.ndim != 4 or x.shape[3] not in (1, 3):
        raise InputError(f"{path} needs uint8 images [N, H, W, 1 or 3], not {x.dtype} {x.shape}")
    if names.ndim != 1 or not np.isin(y, np.arange(len(names))).all():
        raise InputError(f"the labels in {path} must be indices into its class_names")
    return [x, y.astype(np.int32), names, extra]


def _cifar100(root: Path, name: str) -> Dataset:
    x, y, names, files = _read_pack(_prepared(root, "cifar_fs"), "source_files")
    split = np.array([str(file).replace("\\", "/").partition("/")[0] for file in files])
    return dataset(x, y, split, name=name, class_names=names.tolist())


def _omniglot_rotated(root: Path, name: str) -> Dataset:
    """Each quarter turn of a background character is a training class. The others are tested."""
    x, y, characters, _ = _read_pack(_prepared(root, "omniglot"), "class_split")
    inputs, names, split = [], [], []
    for label, character in enumerate(characters.tolist()):
        is_test = character.partition("/")[0] in papers.OMNIGLOT_EVALUATION
        for turns in range(1 if is_test else 4):
            inputs.append(np.rot90(x[y == label], turns, (1, 2)))
            names.append(f"{character}, {90 * turns}°" if turns else character)
            split.append("test" if is_test else "train")
    y = np.arange(len(names)).repeat([len(each) for each in inputs])
    return dataset(np.concatenate(inputs), y, np.array(split)[y], name=name, class_names=names)


def _few_shot(root: Path, name: str, as_stored: bool) -> Dataset:
    path = _prepared(root, name)
    x, y, names, class_split = _read_pack(path, "class_split")
    if class_split.shape != names.shape:
        raise InputError(f"{path} has {len(names)} class_names but {class_split.size} class_split")
    x = np.stack([images.stretched(image) for image in x]) if len(x) and not as_stored else x
    return dataset(x, y, class_split[y], name=name, class_names=names.tolist())
