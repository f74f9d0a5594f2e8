"""`load`, which reads any source of data, and `aligned`, which makes several agree."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cljax.checks import Count, InputError, Natural, checked
from cljax.data import arrays, splits
from cljax.data.catalogue import named, tfds
from cljax.data.datasets import Dataset, SplitBy, dataset
from cljax.data.readers import directories, images
from cljax.data.readers.files import npz_keys, read_npz
from cljax.data.tables import read_table

_TABLES = (".csv", ".tsv", ".txt", ".data")
_PAIRS = (("images", "labels"), ("x", "y"))


@checked
def load(
    source: str | os.PathLike[str],
    data_dir: str | os.PathLike[str] | None = None,
    *,
    split_by: SplitBy = None,
    split_seed: Natural = 0,
    ways: Count = 5,
    regression: bool = False,
    image_size: Natural = 0,
    class_depth: Natural = 0,
    label_column: str = "",
    ignore_columns: Sequence[str] = (),
    decimal: Literal["auto", "point", "comma"] = "auto",
) -> Dataset:
    """Reads a named data set, an npz or CSV file, a folder of images or idx files, or "tfds:NAME".

    The names are "mnist", "fashion_mnist" and "cifar100", split by image; "omniglot", "cifar_fs",
    "mini_imagenet" and "vgg_flowers", split by class, at 28x28x3; and "digits", "glyphs",
    "textures", "palettes" and "sinusoid", which are generated. For a file or folder with such a
    name, write "./mnist". `split_by`, `split_seed`, `ways` and `regression` are `dataset`'s.

    Args:
        data_dir: Where named sets are kept, and downloaded to. By default it is `CLJAX_DATA`, or
            else the user's cache.
        image_size: The side to scale and crop images to; 0 decides from the images.
        class_depth: How many levels of folders name a class; 0 if there is only one.
        label_column: A table's label, by name, or by number from 1 if it has no header.
        ignore_columns: A table's columns to leave out.
        decimal: A table's decimal mark.
    """
    text, path, columns = os.fspath(source), Path(source).expanduser(), None
    name = Path(os.path.abspath(path)).name
    parts: dict[str, Any]
    if isinstance(source, str) and source in named.NAMES:
        found = named.load(source, data_dir)
        parts = {"x": found.x, "y": found.y, "class_names": found.class_names}
        parts["split"] = np.array(splits.SPLITS)[found.split]
        if found.targets is not None:
            parts, regression = parts | {"y": found.targets, "groups": found.y}, True
    elif text.startswith("tfds:"):
        name, parts = text[5:], _read_arrays(tfds.converted(text[5:], image_size))
    elif not path.exists():
        raise InputError(f"{text} does not exist, and is not one of {', '.join(named.NAMES)}")
    elif path.is_dir():
        if directories.idx_files(path):
            parts = directories.read_idx_folder(path)
        else:
            parts = directories.read_image_folder(path, image_size, class_depth)
    elif path.suffix.lower() == ".npz":
        name, parts = path.stem, _read_arrays(path)
    elif path.suffix.lower() in _TABLES:
        name = path.stem
        parts, columns = read_table(
            path,
            label_column=label_column,
            ignore_columns=ignore_columns,
            decimal=decimal,
            regression=regression,
        )
    else:
        raise InputError(f"cannot read {text}: give an .npz or .csv file, or a folder of images")
    options: dict[str, Any] = {"split_by": split_by, "split_seed": split_seed, "ways": ways}
    data = dataset(**parts, name=text, regression=regression, **options)
    if image_size:
        data = replace(
            data, x=images.reshaped(text, data.x, (image_size, image_size, data.x.shape[-1]))
        )
    return replace(data, name=name, columns=columns)


def aligned(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Data sets that can share a stream. Classes and columns are matched by name.

    Images take the first set's size, and the most channels. If any set has floats, all do.
    """
    first = datasets[0]
    names = arrays.in_order(name for data in datasets for name in data.class_names)
    if all(data.class_names == first.class_names for data in datasets):
        names = first.class_names
    shape = first.x.shape[1:]
    if all(data.x.ndim == 4 for data in datasets):
        shape = (*shape[:2], max(data.x.shape[3] for data in datasets))
    dtype = np.result_type(*(data.x.dtype for data in datasets))
    done = {
        data: conformed(data, shape, dtype, first.columns, names)
        for data in dict.fromkeys(datasets)
    }
    return [done[data] for data in datasets]


def conformed(
    data: Dataset,
    shape: Sequence[int],
    dtype: Any,
    columns: Sequence[str] | None,
    class_names: Sequence[str],
) -> Dataset:
    """A data set with given inputs and numbering of classes."""
    x = data.x
    if columns and data.columns and data.columns != tuple(columns):
        if odd := set(columns) ^ set(data.columns):
            raise InputError(f"{data.name} differs from the other data in column {min(odd)!r}")
        x = x[:, [data.columns.index(name) for name in columns]]
    numbers = {name: number for number, name in enumerate(class_names)}
    y = np.array([numbers[name] for name in data.class_names], np.int32)[data.y]
    x = conformed_inputs(data.name, x, shape, dtype)
    return replace(
        data, x=x, y=y, class_names=tuple(class_names), columns=tuple(columns or ()) or None
    )


def conformed_inputs(name: str, x: np.ndarray, shape: Sequence[int], dtype: Any) -> np.ndarray:
    x = images.reshaped(name, x, shape)
    if x.dtype == dtype:
        return x
    if x.dtype == np.uint8:
        return arrays.mapped(name, x, lambda part: part * np.float32(1 / 255))
    if x.min() < 0 or x.max() > 1:
        raise InputError(f"{name} must be bytes, or floats from 0 to 1, as the other data were")
    return arrays.mapped(name, x, lambda part: np.rint(part * 255).astype(np.uint8))


def _read_arrays(path: Path) -> dict[str, Any]:
    keys = {key.lower(): key for key in npz_keys(path)}

    def read(*names: str) -> list[np.ndarray]:
        return read_npz(path, [keys[name] for name in names])

    for x, y in _PAIRS:
        if {x, y} <= set(keys):
            parts = dict(zip(("x", "y"), read(x, y), strict=True))
            break
        by_split = {
            split: read(form.format(x, word), form.format(y, word))
            for word, split in splits.SPELLINGS.items()
            for form in ("{0}_{1}", "{1}_{0}")
            if {form.format(x, word), form.format(y, word)} <= set(keys)
        }
        if by_split:
            parts = directories.joined(path, {split: (a, b) for split, (a, b) in by_split.items()})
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
    return parts
