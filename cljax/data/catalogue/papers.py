"""Turns the few-shot data sets, as their authors publish them, into arrays with class splits."""

import contextlib
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from cljax.checks import InputError
from cljax.data.catalogue.downloads import fetched
from cljax.data.readers import directories, images, paths
from cljax.data.readers.contents import Options
from cljax.data.splits import SPLITS

Pack = dict[str, np.ndarray]

MINI_IMAGENET_LAYOUT = (
    "ImageNet's terms forbid downloading miniImageNet. Put your copy in {}, as images/ beside "
    "Ravi and Larochelle's train.csv, val.csv and test.csv (columns filename and label), or as "
    "train/, val/ and test/ with a folder for each class"
)
_SIDE = 32

# Vinyals et al. (2016). Gurmukhi's last four characters are for testing.
_OMNIGLOT_VAL = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_OMNIGLOT_TEST = (
    *(f"Gurmukhi/character{number}" for number in range(42, 46)),
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
)
# Lake et al. (2015). The other 30 alphabets are the background set.
OMNIGLOT_EVALUATION = (
    *("Angelic", "Atemayar_Qelisayer", "Atlantean", "Aurek-Besh", "Avesta", "Ge_ez", "Glagolitic"),
    *("Gurmukhi", *(name for name in _OMNIGLOT_TEST if "/" not in name)),
)
# Bertinetto et al. (2019).
_CIFAR_VAL = (
    *("beaver", "beetle", "butterfly", "camel", "cattle", "crab", "crocodile", "flatfish", "lamp"),
    *("maple_tree", "motorcycle", "otter", "sea", "shark", "television", "tractor"),
)
_CIFAR_TEST = (
    *("baby", "bed", "bicycle", "chimpanzee", "fox", "leopard", "man", "pickup_truck", "plain"),
    *("poppy", "rocket", "rose", "snail", "sweet_pepper", "table", "telephone", "wardrobe"),
    *("whale", "woman", "worm"),
)
# Triantafillou et al. (2020), by the numbers in imagelabels.mat.
_FLOWERS_VAL = (10, 16, 17, 23, 26, 47, 53, 56, 57, 62, 82, 83, 86, 97, 102)
_FLOWERS_TEST = (5, 9, 15, 19, 35, 40, 41, 42, 45, 46, 65, 85, 89, 94, 96, 98)


def omniglot(root: Path) -> Pack:
    found: list[tuple[str, Path | bytes]] = []
    for part in ("images_background", "images_evaluation"):
        if (folder := root / "omniglot" / part).is_dir():
            found += [(p.relative_to(folder).as_posix(), p) for p in folder.glob("*/*/[!.]*.png")]
            continue
        with zipfile.ZipFile(fetched("omniglot", f"{part}.zip", root)) as archive:
            names = [n for n in archive.namelist() if n.startswith(part) and n.endswith(".png")]
            found += [(n.partition("/")[2], archive.read(n)) for n in names if "/." not in n]
    found.sort(key=lambda item: item[0])
    classes = [name.rpartition("/")[0] for name, _ in found]
    return _pack(
        255 - _decoded(root / "omniglot", found, 28, 1),
        classes,
        [name.rpartition("/")[2] for name, _ in found],
        lambda name: _split({name, name.partition("/")[0]}, _OMNIGLOT_VAL, _OMNIGLOT_TEST),
    )


def cifar_fs(root: Path) -> Pack:
    """From CIFAR-100's binary archive, whose rows are two labels and three planes of pixels."""
    path = fetched("cifar_fs", "cifar-100-binary.tar.gz", root)
    files = dict(_members(path, (".bin", "fine_label_names.txt")))
    names = np.array(files["fine_label_names.txt"].decode().split())
    parts = {s: np.frombuffer(files[f"{s}.bin"], np.uint8).reshape(-1, 3074) for s in SPLITS[::2]}
    rows = np.concatenate(list(parts.values()))
    return _pack(
        rows[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
        names[rows[:, 1]].tolist(),
        [f"{split}/{row}" for split, part in parts.items() for row in range(len(part))],
        lambda name: _split({name}, _CIFAR_VAL, _CIFAR_TEST),
    )


def vgg_flowers(root: Path) -> Pack:
    """Every image is pooled: the set's official split is of images, and episodes need classes."""
    import scipy.io  # Slow to import, and only needed once.

    numbers = scipy.io.loadmat(fetched("vgg_flowers", "imagelabels.mat", root))["labels"].ravel()
    found: list[tuple[str, Path | bytes]] = [
        (p.name, p) for p in root.glob("vgg_flowers/jpg/image_*.jpg")
    ]
    found = found or list(_members(fetched("vgg_flowers", "102flowers.tgz", root), (".jpg",)))
    found.sort(key=lambda item: item[0])
    files = [name for name, _ in found]
    return _pack(
        _decoded(root / "vgg_flowers", found, _SIDE, 3),
        [f"{numbers[int(name[6:11]) - 1]:03}" for name in files],
        files,
        lambda name: _split({int(name)}, _FLOWERS_VAL, _FLOWERS_TEST),
    )


def mini_imagenet(root: Path) -> Pack:
    """From the user's copy, which names its own splits."""
    folder, rows = root / "mini_imagenet", []
    for split in SPLITS:
        if (listing := folder / f"{split}.csv").is_file():
            table = paths.table_of(listing, listing, Options(), ["filename"])
            for file, label in zip(
                *(table.cells(key).to_pylist() for key in ("filename", "label")), strict=True
            ):
                if not (file and label):
                    raise InputError(f"{listing} needs a filename and a label in every row")
                rows.append((label, folder / "images" / file, split))
        elif (folder / split).is_dir():
            rows += [
                (p.parent.name, p, split)
                for _, p, _ in directories.tree_of(folder / split).images()
            ]
        else:
            raise InputError(MINI_IMAGENET_LAYOUT.format(folder))
    rows.sort()
    splits = {name: split for name, _, split in rows}
    if len({(name, split) for name, _, split in rows}) > len(splits):
        raise InputError(f"{folder} has a class in two splits: miniImageNet's are of classes")
    x = _decoded(folder, [(path, path) for _, path, _ in rows], _SIDE, 3)
    return _pack(x, [row[0] for row in rows], [row[1].name for row in rows], splits.__getitem__)


def _members(path: Path, endings: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    """Files of a tar archive, read in memory: nothing is unpacked onto the disk."""
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name.endswith(endings) and (file := archive.extractfile(member)):
                with contextlib.closing(file):
                    yield member.name.rpartition("/")[2], file.read()


def _decoded(folder: Path, found: Sequence[images.Picture], side: int, channels: int) -> np.ndarray:
    if not found:
        raise InputError(f"{folder} holds no images: remove its empty folders")
    return images.decoded(folder, found, (side, side, channels))


def _split(names: set, val: Collection, test: Collection) -> str:
    return "val" if names & set(val) else "test" if names & set(test) else "train"


def _pack(x: np.ndarray, classes: list[str], files: list[str], split: Callable[[str], str]) -> Pack:
    names, labels = np.unique(classes, return_inverse=True)
    return {
        "images": x,
        "labels": labels.astype(np.int32),
        "class_names": names,
        "class_split": np.array([split(name) for name in names.tolist()]),
        "source_files": np.array(files),
    }
