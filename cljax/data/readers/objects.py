"""Data that are already in Python: pairs, DataFrames, and data sets with a length and items."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cljax.checks import InputError
from cljax.data import arrays
from cljax.data.arrays import as_array
from cljax.data.readers import images, label_forms
from cljax.data.readers.contents import LABEL_NAMES, Contents, Options
from cljax.data.readers.files import ID_KEYS, INPUT_KEYS
from cljax.data.splits import SPELLINGS

if TYPE_CHECKING:
    from cljax.data.readers.frames import Frame


def is_table(value: Any) -> bool:
    """Whether it is a DataFrame, an Arrow table or a mapping of columns."""
    return isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "shape"))


def is_picture(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).lower().endswith(images.SUFFIXES + images.UNREADABLE)
    return isinstance(value, Image.Image | bytes) or callable(value)


def picture(name: object, value: Any) -> images.Picture:
    return (
        (Path(value).expanduser(),) * 2 if isinstance(value, str | os.PathLike) else (name, value)
    )


def table_of(table: Any, name: str) -> "Frame":
    """What `is_table` accepts, a list of records, or an array of cells [N, columns]."""
    from cljax.data.readers import frames  # Arrow is slow to import.

    if is_table(table):
        return frames.of_object(name, table)
    if isinstance(table, np.ndarray) and table.ndim == 2:
        return frames.of_rows(name, table)
    return frames.of_records(name, list(table))


def of_inputs(x: Any, name: str, modality: str = "") -> Contents:
    """Inputs whose kind must be told from themselves, and from the encoder's `modality`."""
    found = Contents(name=name, where=name)
    if is_table(x):
        return replace(found, frames=[table_of(x, name)])
    if not hasattr(x, "__len__") or isinstance(x, str | bytes) or not len(x):
        raise InputError(f"{name} needs some inputs: give a list, an array or a DataFrame")
    first: Any = next(iter(x))
    if isinstance(first, Mapping):
        return replace(found, frames=[table_of(x, name)])
    if isinstance(first, str) and (modality == "text" or not (modality or is_picture(first))):
        frame = table_of({"text": list(x)}, name)
        return replace(found, frames=[replace(frame, of_texts=True)])
    of_sizes = isinstance(x, Sequence) and np.ndim(first) in (2, 3)
    of_sizes = of_sizes and len({np.shape(each) for each in x}) > 1
    is_path = isinstance(first, str | os.PathLike)
    if is_path or is_picture(first) or (of_sizes and np.asarray(first).dtype == np.uint8):
        pictures = [picture(f"image {row} of {name}", value) for row, value in enumerate(x)]
        return replace(found, pictures=pictures)
    array = as_array(name, x)
    if array.ndim == 2 and array.dtype.kind in "OU":
        return replace(found, frames=[table_of(np.asarray(x, object), name)])
    return replace(found, x=array)


def of_object(source: Any, name: str, options: Options) -> Contents:
    if isinstance(source, Mapping) and source and all(str(k).lower() in SPELLINGS for k in source):
        return _of_splits(source, name, options)
    if is_table(source):
        if options.time_column and options.time_column in getattr(
            getattr(source, "index", None), "names", ()
        ):
            source = source.reset_index()
        return Contents(name=name, where=name, frames=[table_of(source, name)])
    if isinstance(source, tuple) and len(source) == 2:
        return _of_pair(*source, name, options.regression)
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise InputError(
            f"cannot read a {type(source).__name__}: give a path, a DataFrame, a pair (x, y), or "
            "a data set with __len__ and __getitem__"
        )
    return _of_items(source, name, options)


def _of_pair(x: Any, y: Any, name: str, regression: bool) -> Contents:
    found = of_inputs(x, name)
    several = None if regression else label_forms.sets_in(y)
    if several and not (several.is_matrix and {*map(len, several.rows)} == {1}):
        names = arrays.in_order(map(arrays.label_name, several.labels))
        numbers = {label: names.index(arrays.label_name(label)) for label in several.labels}
        rows = [[numbers[label] for label in row] for row in several.rows]
        return replace(found, y=arrays.indicators(rows, len(names)), class_names=names)
    y = as_array(name, y)
    if not (y.ndim and len(y)):
        raise InputError(f"{name} needs some inputs, and a label for each")
    if not found.frames:
        return replace(found, y=y)
    [frame] = found.frames
    if y.shape not in ((len(frame),), (len(frame), 1)):
        raise InputError(f"{name} has {len(frame)} inputs, but labels of shape {y.shape}")
    frame.label = "label" + "_" * sum(key.lower().startswith("label") for key in frame.columns)
    frame.columns |= table_of({frame.label: y.ravel()}, name).columns
    return found


def _of_items(source: Any, name: str, options: Options) -> Contents:
    """Items are (input, label) pairs, as PyTorch's are, or records, as Hugging Face's are."""
    if not len(source):
        raise InputError(f"{name} has no examples")
    first = source[0]
    x_key: Any = 0
    y_key: Any = 1
    if isinstance(first, Mapping):
        wanted = (options.label_column,) if options.label_column else LABEL_NAMES
        y_key = next(
            (key for word in wanted for key in first if str(key).lower() == word.lower()), None
        )
        large = [
            key
            for key, value in first.items()
            if key != y_key and key not in options.ignore_columns
            if isinstance(value, Image.Image) or np.ndim(value) > 0
        ]
        large = [key for key in large if key in INPUT_KEYS] or large
        x_key = large[0] if len(large) == 1 else None
        if x_key is not None and y_key is None:
            raise InputError(
                f"which of {', '.join(first)} is the label of {name}? Give label_column"
            )
    elif not isinstance(first, tuple | list) or len(first) < 2:
        raise InputError(f"each item of {name} must be a pair (input, label), or a record")
    names: Any = getattr((getattr(source, "features", None) or {}).get(y_key), "names", None)
    names = names or getattr(source, "classes", None)

    def label(item: Any) -> Any:
        value = np.asarray(item[y_key])
        indexed = names is not None and not value.ndim and value.dtype.kind in "iu"
        return names[int(value)] if indexed and 0 <= value < len(names) else value.tolist()

    items = (source[row] for row in range(len(source)))
    if x_key is None:
        records = [{**item, y_key: label(item)} if y_key else item for item in items]
        return Contents(name=name, where=name, frames=[table_of(records, name)])
    if isinstance(first[x_key], Image.Image):  # They are fetched again when they are needed.
        x = [functools.partial(lambda row: source[row][x_key], row) for row in range(len(source))]
        return _of_pair(x, [label(item) for item in items], name, options.regression)
    inputs, y = zip(*((item[x_key], label(item)) for item in items), strict=True)
    return replace(_of_pair(inputs, y, name, options.regression), ids=x_key in ID_KEYS)


def _of_splits(source: Mapping[str, Any], name: str, options: Options) -> Contents:
    words = sorted(source, key=lambda word: SPELLINGS[word.lower()] != "train")
    parts = [of_object(source[word], f"{word} of {name}", options) for word in words]
    found = Contents(name=name, where=name, ids=parts[0].ids)
    if len({(bool(p.frames), None if p.x is None else p.x.shape[1:]) for p in parts}) > 1:
        raise InputError(f"the splits of {name} differ in the kind or shape of their inputs")
    if parts[0].frames and parts[0].y is None:
        frames = [
            replace(part.frames[0], split=word) for word, part in zip(words, parts, strict=True)
        ]
        return replace(found, frames=frames)
    if any(part.class_names for part in parts):
        raise InputError(f"give the splits of {name} as tables, since they have several labels")
    xs = [part.x for part in parts if part.x is not None]
    return replace(
        found,
        x=np.concatenate(xs) if xs else None,
        pictures=[each for part in parts for each in part.pictures],
        y=np.concatenate([part.y for part in parts]),
        split=np.repeat(words, [len(part.y) for part in parts]),
    )
