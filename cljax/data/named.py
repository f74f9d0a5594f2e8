"""The data sets that have names: the papers', read from a folder, and the generated ones."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from cljax.checks import InputError
from cljax.data import generated
from cljax.data.datasets import Dataset, dataset
from cljax.data.files import read_idx, read_npz

_FEW_SHOT = ("omniglot", "cifar_fs", "mini_imagenet", "vgg_flowers")
_GENERATED = {
    "digits": generated.digits,
    "glyphs": generated.glyphs,
    "textures": generated.textures,
    "palettes": generated.palettes,
}
_SIDE = 28


def load(name: str, data_dir: str | os.PathLike[str] | None = None) -> Dataset:
    """Loads a named data set from `data_dir`, or from the folder in `CLJAX_DATA`.

    Args:
        name: "mnist" or "cifar100", split by image; "omniglot", "cifar_fs", "mini_imagenet" or
            "vgg_flowers", split by class, at 28x28x3; or "digits", "glyphs", "textures" or
            "palettes", which are generated and need no folder.
    """
    if name in _GENERATED:
        return _GENERATED[name]()
    if name not in ("mnist", "cifar100", *_FEW_SHOT):
        known = ", ".join(["mnist", "cifar100", *_FEW_SHOT, *_GENERATED])
        raise InputError(f"no data set is named {name!r}; there are {known}")
    folder = data_dir or os.environ.get("CLJAX_DATA")
    if not folder:
        raise InputError(f"{name} is read from a folder: pass --data-dir or set CLJAX_DATA")
    root = Path(folder).expanduser()
    if name == "mnist":
        return _mnist(root)
    return _cifar100(root) if name == "cifar100" else _few_shot(root, name)


def _find(root: Path, *candidates: str) -> Path:
    for candidate in candidates:
        if (root / candidate).is_file():
            return root / candidate
    raise InputError(f"{root / candidates[0]} is missing: put it there, or correct --data-dir")


def _mnist(root: Path) -> Dataset:
    def read(stem: str) -> np.ndarray:
        folders, stems = ("mnist/", "MNIST/raw/", ""), (stem, stem.replace("-idx", ".idx"))
        return read_idx(
            _find(root, *(f + s + end for f in folders for s in stems for end in (".gz", "")))
        )

    images, labels = [], []
    for part in ("train", "t10k"):
        x, y = read(f"{part}-images-idx3-ubyte"), read(f"{part}-labels-idx1-ubyte")
        if x.shape[1:] != (_SIDE, _SIDE) or y.shape != x.shape[:1]:
            raise InputError(
                f"MNIST's {part} files in {root} disagree: images {x.shape}, labels {y.shape}"
            )
        images.append(x[..., None])
        labels.append(y)
    split = np.repeat(["train", "test"], [len(y) for y in labels])
    x, y = np.concatenate(images), np.concatenate(labels)
    return dataset(x, y, split, name="mnist", class_names=list("0123456789"))


def _read_pack(path: Path, side_data: str) -> list[np.ndarray]:
    x, y, names, extra = read_npz(path, ("images", "labels", "class_names", side_data))
    x = x[..., None] if x.ndim == 3 else x
    if x.dtype != np.uint8 or x.ndim != 4 or x.shape[3] not in (1, 3):
        raise InputError(f"{path} needs uint8 images [N, H, W, 1 or 3], not {x.dtype} {x.shape}")
    if names.ndim != 1 or not np.isin(y, np.arange(len(names))).all():
        raise InputError(f"the labels in {path} must be indices into its class_names")
    return [x, y.astype(np.int32), names, extra]


def _cifar100(root: Path) -> Dataset:
    x, y, names, files = _read_pack(_find(root, "cifar_fs.npz"), "source_files")
    split = np.array([str(file).replace("\\", "/").partition("/")[0] for file in files])
    return dataset(x, y, split, name="cifar100", class_names=names.tolist())


def _few_shot(root: Path, name: str) -> Dataset:
    path = _find(root, f"{name}.npz")
    x, y, names, class_split = _read_pack(path, "class_split")
    if class_split.shape != names.shape:
        raise InputError(f"{path} has {len(names)} class_names but {class_split.size} class_split")
    x = np.stack([_standardised(image) for image in x]) if len(x) else x
    return dataset(x, y, class_split[y], name=name, class_names=names.tolist())


def _standardised(image: np.ndarray) -> np.ndarray:
    """An image at 28x28x3, stretched over 0 to 255 as in VC-BML's published setting."""
    image = np.repeat(image, 3 // image.shape[2], axis=2)
    if image.shape[:2] != (_SIDE, _SIDE):
        image = np.asarray(Image.fromarray(image).resize((_SIDE, _SIDE), Image.Resampling.LANCZOS))
    low, high = image.min(), image.max()
    if high - low == 255:
        return image
    return np.rint((image - low) * np.float32(255 / max(int(high - low), 1))).astype(np.uint8)
