"""Reads inputs that come with no labels, by a model's form, in batches of bounded size."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cljax.checks import InputError
from cljax.data import arrays
from cljax.data.labelling import Labelling
from cljax.data.readers import directories, files, images, objects, paths
from cljax.data.readers.contents import Contents
from cljax.data.schema import inputs
from cljax.data.schema.form import Encode, Form

if TYPE_CHECKING:
    from cljax.data.readers.frames import Frame

_GIVEN = "X"
"""What errors call inputs that were given in Python."""


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """One batch of inputs.

    Attributes:
        names: Of each row of `x`: its file, "FILE:LINE" in a table, or its index in an object.
        x: As a model takes them [N, ...]. N may be 0.
        errors: The name of each input or file that could not be read, and why.
        places: For each of those, how many rows of `x` come before it.
        notes: What was guessed or passed over, or read as gaps since the model never learnt it.
    """

    names: tuple[str, ...]
    x: np.ndarray
    errors: tuple[tuple[str, str], ...] = ()
    places: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    def whole(self) -> np.ndarray:
        """`x`, if every input could be read."""
        for _, message in self.errors:
            raise InputError(message)
        return self.x


@dataclass(frozen=True)
class _Unreadable:
    name: str
    cause: InputError


def batches(form: Form, given: Any, encode: Encode | None, size: int) -> Iterator[Inputs]:
    """See `Schema.batches`."""
    inputs.check_encoder(form, encode, "the model's data")
    if size < 1:
        raise InputError(f"batch_size must be at least 1, not {size}")
    nothing = np.empty((0, *form.shape), form.dtype)
    for source in _sources(form, given):
        if isinstance(source, _Unreadable):
            errors = ((source.name, str(source.cause)),)
            yield Inputs(names=(), x=nothing, errors=errors, places=(0,))
            continue
        notes = inputs.unknown_in(form, source)
        notes += tuple(note for frame in source.frames for note in frame.notes)
        for start in range(0, len(source), size):
            rows = range(start, min(start + size, len(source)))
            yield replace(joined(_attempts(form, source, rows, encode)), notes=notes)
            notes = ()


def joined(parts: Iterable[Inputs]) -> Inputs:
    """Several batches as one."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate((len(part.names) for part in parts), initial=0)
    return Inputs(
        names=tuple(name for part in parts for name in part.names),
        x=np.concatenate([part.x for part in parts]),
        errors=tuple(error for part in parts for error in part.errors),
        places=tuple(
            s + place for part, s in zip(parts, starts, strict=False) for place in part.places
        ),
        notes=tuple(note for part in parts for note in part.notes),
    )


def contents_of(form: Form, given: Any) -> list[Contents]:
    """What `batches` would read, whole. The first file that cannot be opened is an error."""
    found = []
    for source in _sources(form, given):
        if isinstance(source, _Unreadable):
            raise source.cause
        for frame in source.frames:
            frame.refuse_faults()
        found.append(source)
    return found


def _attempts(form: Form, source: Contents, rows: range, encode: Encode | None) -> Iterator[Inputs]:
    """Some rows' inputs. Where reading fails it is halved, until each bad row stands alone."""
    part = source if len(rows) == len(source) else source.inputs_of(np.array(rows))
    try:
        for frame in part.frames:
            frame.refuse_faults()
        x = inputs.of_source(form, part, encode)
    except InputError as error:
        if len(rows) > 1:
            yield from _attempts(form, source, rows[: len(rows) // 2], encode)
            yield from _attempts(form, source, rows[len(rows) // 2 :], encode)
        else:
            nothing = np.empty((0, *form.shape), form.dtype)
            errors = ((_name_of(source, rows[0]), str(error)),)
            yield Inputs(names=(), x=nothing, errors=errors, places=(0,))
    else:
        yield Inputs(names=tuple(_name_of(source, row) for row in rows), x=x)


def _name_of(source: Contents, row: int) -> str:
    if source.pictures:
        return str(source.pictures[row][0])
    place = source.frames[0].lines[row] if source.frames else row
    return str(place) if source.where == _GIVEN else f"{source.where}:{place}"


def _takes_images(form: Form) -> bool:
    pictured = form.modality == "image" or (form.images and not form.modality)
    return pictured and len(form.columns) <= 1


def _takes_texts(form: Form) -> bool:
    return [column.kind for column in form.columns] == ["text"]


def _sources(form: Form, given: Any) -> Iterable[Contents | _Unreadable]:
    """Each file, or each run of images, among whatever was given."""
    if isinstance(given, Labelling):  # A data set.
        source = inputs.of_dataset(given, _GIVEN)
        return [_of_table(form, source.frames[0]) if source.frames else source]
    if isinstance(given, Mapping) and not any(np.ndim(value) for value in given.values()):
        given = [given]
    if objects.is_table(given):
        return [_of_table(form, objects.table_of(given, _GIVEN))]
    if isinstance(given, str | bytes | os.PathLike | Image.Image):
        given = [given]
    if not isinstance(given, Sequence | np.ndarray):
        given = _as_sequence(given)
    if isinstance(given, np.ndarray):
        given = np.atleast_1d(given)
    if not len(given):
        raise InputError("there are no inputs: give at least one")

    first = given[0]
    if isinstance(first, Mapping):
        return [_of_table(form, objects.table_of(given, _GIVEN))]
    if _takes_texts(form) and isinstance(first, str) and not all(map(_is_data_file, given)):
        return [_of_table(form, objects.table_of({form.columns[0].name: list(given)}, _GIVEN))]
    if isinstance(first, str | os.PathLike) and not _is_row(form, given):
        return _of_paths(form, given)
    are_apart = _takes_images(form) and not (isinstance(given, np.ndarray) and given.dtype != "O")
    if are_apart and (objects.is_picture(first) or len({np.shape(each) for each in given}) > 1):
        return [_of_pictures([objects.picture(row, each) for row, each in enumerate(given)])]
    if form.columns and not _takes_images(form) and not _are_features(form, given):
        rows = np.array(given, getattr(given, "dtype", object))
        is_one_row = rows.ndim == 1 and len(rows) == len(form.columns)
        table = objects.table_of(rows[None] if is_one_row else rows.reshape(len(rows), -1), _GIVEN)
        return [_of_table(form, table)]
    return [_of_array(form, arrays.as_array(_GIVEN, given), _GIVEN)]


def _are_features(form: Form, given: Any) -> bool:
    """Whether rows are a table's features already, rather than its cells."""
    x = arrays.as_array(_GIVEN, given)
    if x.dtype.kind not in "biuf" or x.shape[-1:] != form.shape or form.modality:
        return False
    if x.shape[-1] not in (len(form.columns), len({*form.header} - {form.label})):
        return True
    return tuple(form.column_names) == form.feature_names and bool(np.isfinite(x).all())


def _of_paths(form: Form, given: Iterable[Any]) -> Iterator[Contents | _Unreadable]:
    def is_image(path: Any) -> bool:
        return _takes_images(form) and objects.is_picture(path)

    for are_images, group in itertools.groupby(given, is_image):
        if are_images:
            yield _of_pictures([objects.picture(row, path) for row, path in enumerate(group)])
            continue
        for path in map(Path, group):
            try:
                yield from _of_path(form, path.expanduser())
            except InputError as error:
                yield _Unreadable(str(path), error)


def _of_path(form: Form, path: Path) -> Iterator[Contents | _Unreadable]:
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist")
    if not (path.is_dir() or paths.suffix_of(path) == ".zip"):
        yield _of_file(form, path, path)
        return
    tree = directories.tree_of(path)
    every = [(name, content) for _, name, content in tree.walk()]
    if _takes_images(form) and (tree.images() or tree.unreadable()):
        odd = set(tree.unreadable())
        yield _of_pictures(
            [f for f in every if f[0] in odd or f[0].suffix.lower() in images.SUFFIXES]
        )
        return
    wanted = paths.TABLES if form.columns else (".npz", ".npy")
    found = [(name, content) for name, content in every if paths.suffix_of(name) in wanted]
    if not found:
        raise InputError(f"{path} holds no inputs of the kind that the model was trained on")
    for name, content in found:
        try:
            yield _of_file(form, name, content)
        except InputError as error:
            yield _Unreadable(str(name), error)


def _of_file(form: Form, path: Path, content: Any) -> Contents:
    suffix = paths.suffix_of(path)
    if suffix in (".npz", ".npy") and not callable(content):
        return _of_array(form, files.read_inputs(path), str(path))
    if suffix == ".txt" and _takes_texts(form):
        return _of_table(form, paths.lines_of(path, content, form.columns[0].name, form.options))
    if suffix in paths.NOT_TABLES or not (form.columns or suffix in paths.TABLES):
        raise InputError(f"cannot read {path}: it is not the kind of input that the model takes")
    known = [*form.header, *form.column_names]
    table = paths.table_of(path, content, form.options, known, labelled=False)
    if not form.columns:  # Its rows become an array, which has no place for a fault.
        table.refuse_faults()
    return _of_table(form, table)


def _of_table(form: Form, table: "Frame") -> Contents:
    from cljax.data.readers import cells  # Arrow is slow to import.
    from cljax.data.schema import tabular

    if _takes_texts(form) and len(table.columns) == 1 and not table.columns.keys() & {*form.header}:
        table.columns = {form.columns[0].name: next(iter(table.columns.values()))}
    found = tabular.without_labels(form, table, _takes_images(form))
    for column in form.columns:  # One order holds for the file, which is then read in batches.
        if column.kind == "date" and (name := table.find(column.name)):
            table.date_orders[name] = cells.date_order([table], name, column.order)
    return found


def _of_pictures(pictures: Sequence[images.Picture]) -> Contents:
    return Contents(name="", where="the images", pictures=pictures)


def _of_array(form: Form, x: np.ndarray, where: str) -> Contents:
    if not x.ndim or _is_one_example(form, x):
        x = x[None]
    if not x.size:
        raise InputError(f"inputs need the shape [N, ...] with N above 0, not {x.shape}")
    return Contents(name="", where=where, x=x)


def _is_one_example(form: Form, x: np.ndarray) -> bool:
    shape = form.shape
    if not _takes_images(form):
        return x.shape == shape
    if x.ndim != 3:
        return x.ndim == 2
    if x.shape[0] == 3 and shape[-1:] != (1,):  # Channels come first.
        return True
    return x.shape == shape or (x.shape[2] in (1, 3, 4) and x.shape[1:] != shape[:2])


def _as_sequence(given: Any) -> Any:
    """An array, or the inputs of any other collection, less the labels that come with them."""
    if hasattr(given, "__array__") or np.isscalar(given):
        return np.asarray(given)
    if not hasattr(given, "__len__"):
        if not isinstance(given, Iterable):
            raise InputError(f"cannot read inputs from a {type(given).__name__}")
        return list(given)
    items = (given[row] for row in range(len(given))) if hasattr(given, "__getitem__") else given
    return [item[0] if isinstance(item, tuple) else item for item in items]


def _is_data_file(text: Any) -> bool:
    """Whether a string names a table or a folder. A word that is a folder's name is a text."""
    if not isinstance(text, str):
        return isinstance(text, os.PathLike)
    if paths.suffix_of(text) in (*paths.TABLES, ".zip"):
        return os.path.exists(text) or not any(map(str.isspace, text))
    return ("/" in text or os.sep in text) and os.path.isdir(text)


def _is_row(form: Form, given: Sequence[Any]) -> bool:
    are_paths = all(isinstance(each, str | os.PathLike) for each in given)
    return len(given) == len(form.columns) > 1 and not are_paths
