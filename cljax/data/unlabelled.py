"""Reads inputs for prediction, by a stored schema, in batches of bounded size."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cljax.checks import InputError
from cljax.data import inputs
from cljax.data.datasets import Dataset, as_array
from cljax.data.readers import directories, files, images, objects, paths
from cljax.data.readers.contents import Contents
from cljax.data.schema import Encode, Schema
from cljax.data.sources import unshifted

if TYPE_CHECKING:
    from cljax.data.readers.frames import Frame


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """One batch of inputs.

    Attributes:
        names: Of each row of `x`: its file, "FILE:LINE" in a table, or its index in an object.
        x: As the run's model takes them [N, ...]. N may be 0.
        errors: The name of each input or file that could not be read, and why.
    """

    names: tuple[str, ...]
    x: np.ndarray
    errors: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class _Run:
    """Inputs of one kind: each one's name, and what reads a slice of them."""

    size: int
    name: Callable[[int], str]
    read: Callable[[slice], np.ndarray]


def batches(schema: Schema, given: Any, encode: Encode | None, size: int) -> Iterator[Inputs]:
    """See `Schema.batches`."""
    inputs.check_encoder(schema, encode, "the run's data")
    if size < 1:
        raise InputError(f"batch_size must be at least 1, not {size}")
    reader, nothing = _Reader(schema, encode), np.empty((0, *schema.shape), schema.dtype)
    for run in reader.runs(given):
        for start in range(0, run.size, size):
            names: list[str] = []
            parts, errors = [nothing], []
            for rows, found in _attempts(run, start, min(start + size, run.size)):
                if isinstance(found, str):
                    errors.append((run.name(rows[0]), found))
                else:
                    names += map(run.name, rows)
                    parts.append(found)
            yield Inputs(names=tuple(names), x=np.concatenate(parts), errors=tuple(errors))


def _attempts(run: _Run, start: int, stop: int) -> Iterator[tuple[range, np.ndarray | str]]:
    """Some rows' inputs. Where reading fails it is halved, until each bad row stands alone."""
    try:
        found: np.ndarray | str = run.read(slice(start, stop))
    except InputError as error:
        found = str(error)
    if isinstance(found, str) and stop - start > 1:
        yield from _attempts(run, start, (start + stop) // 2)
        yield from _attempts(run, (start + stop) // 2, stop)
    else:
        yield range(start, stop), found


def _failed(name: object, error: InputError) -> _Run:
    def read(_: slice) -> np.ndarray:
        raise error

    return _Run(1, lambda _: str(name), read)


@dataclass(frozen=True)
class _Reader:
    schema: Schema
    encode: Encode | None

    @property
    def takes_images(self) -> bool:
        schema = self.schema
        pictured = schema.modality == "image" or (schema.images and not schema.modality)
        return pictured and len(schema.columns) <= 1

    @property
    def takes_texts(self) -> bool:
        return [column.kind for column in self.schema.columns] == ["text"]

    def runs(self, given: Any) -> Iterable[_Run]:
        if isinstance(given, Dataset):
            return [self.of_array(unshifted(given, self.schema).x, "")]
        if isinstance(given, Mapping) and not any(np.ndim(value) for value in given.values()):
            given = [given]
        if objects.is_table(given):
            from cljax.data.readers import frames

            return [self.of_frame(frames.of_object("the inputs", given), "")]
        if isinstance(given, str | bytes | os.PathLike | Image.Image):
            given = [given]
        if not isinstance(given, Sequence):
            given = _as_sequence(given)
        return self.of_sequence(given)

    def of_sequence(self, given: Any) -> Iterable[_Run]:
        if not len(given):
            raise InputError("there are no inputs: give at least one")
        first = given[0]
        if isinstance(first, Mapping):
            from cljax.data.readers import frames

            return [self.of_frame(frames.of_records("the inputs", given), "")]
        if self.takes_texts and isinstance(first, str) and not _is_data_file(first):
            return [self.of_texts(list(given), "")]
        if isinstance(first, str | os.PathLike) and not (
            self.schema.columns and _is_row(given, self.schema)
        ):
            return self.of_paths(given)
        loose = self.takes_images and not isinstance(given, np.ndarray)
        if loose and (objects.is_picture(first) or len({np.shape(each) for each in given}) > 1):
            return [self.of_pictures([objects.picture(i, p) for i, p in enumerate(given)])]
        if self.schema.columns and not self.takes_images and not self.are_features(given):
            return [self.of_rows(np.array(given, getattr(given, "dtype", object)))]
        return [self.of_array(as_array("the inputs", given), "")]

    def are_features(self, given: Any) -> bool:
        """Whether rows are a table's features already, rather than its cells."""
        x, schema = as_array("the inputs", given), self.schema
        if x.dtype.kind not in "biuf" or x.shape[-1:] != schema.shape or schema.modality:
            return False
        names = tuple(column.name for column in schema.columns)
        return len(names) != x.shape[-1] or (names == schema.feature_names and np.isfinite(x).all())

    def of_paths(self, given: Iterable[Any]) -> Iterator[_Run]:
        for loose, group in itertools.groupby(
            given, lambda p: self.takes_images and objects.is_picture(p)
        ):
            if loose:
                yield self.of_pictures([objects.picture(i, p) for i, p in enumerate(group)])
                continue
            for path in map(Path, group):
                try:
                    yield from self.of_path(path.expanduser())
                except InputError as error:
                    yield _failed(path, error)

    def of_path(self, path: Path) -> Iterator[_Run]:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist")
        if not (path.is_dir() or paths.suffix_of(path) == ".zip"):
            yield self.of_file(path, path)
            return
        tree = directories.tree_of(path)
        if self.takes_images and (tree.images() or tree.unreadable()):
            odd = set(tree.unreadable())
            found = [
                (p, c) for _, p, c in tree.walk() if p in odd or p.suffix.lower() in images.SUFFIXES
            ]
            yield self.of_pictures(found)
            return
        wanted = paths.TABLES if self.schema.columns else (".npz", ".npy")
        found = [(p, content) for _, p, content in tree.walk() if paths.suffix_of(p) in wanted]
        if not found:
            raise InputError(f"{path} holds no inputs of the kind that the run was trained on")
        for name, content in found:
            try:
                yield self.of_file(name, content)
            except InputError as error:
                yield _failed(name, error)

    def of_file(self, path: Path, content: Any) -> _Run:
        schema, suffix = self.schema, paths.suffix_of(path)
        if suffix in (".npz", ".npy") and not callable(content):
            return self.of_array(files.read_inputs(path), f"{path}:")
        if suffix == ".txt" and self.takes_texts:
            return self.of_frame(
                paths.lines_of(path, content, schema.columns[0].name, schema.options), f"{path}:"
            )
        if suffix not in paths.TABLES:
            raise InputError(f"cannot read {path}: it is not the kind of input that the run takes")
        known = [*schema.header, *(column.name for column in schema.columns)]
        return self.of_frame(paths.table_of(path, content, schema.options, known), f"{path}:")

    def of_texts(self, texts: list[Any], prefix: str) -> _Run:
        from cljax.data.readers import frames

        return self.of_frame(
            frames.of_columns("the inputs", [(self.schema.columns[0].name, texts)]), prefix
        )

    def of_rows(self, rows: np.ndarray) -> _Run:
        """Rows of a table's cells, in the order of its feature columns."""
        from cljax.data.readers import frames

        names = [column.name for column in self.schema.columns]
        rows = rows[None] if rows.shape == (len(names),) else rows.reshape(len(rows), -1)
        if rows.shape[1] != len(names):
            raise InputError(f"the inputs have shape {rows.shape[1:]}, not {(len(names),)}")
        return self.of_frame(frames.of_columns("the inputs", zip(names, rows.T, strict=True)), "")

    def of_frame(self, frame: "Frame", prefix: str) -> _Run:
        from cljax.data import tabular
        from cljax.data.readers import columns, roles

        schema = self.schema
        roles.name_columns(frame, schema)
        if self.takes_texts and len(frame.columns) == 1:
            frame.columns = {schema.columns[0].name: next(iter(frame.columns.values()))}
        if not schema.columns:
            schema = tabular.by_position(frame, schema, self.takes_images)
        for column in schema.columns:
            frame.cells(column.name)
        tabular.settle_decimals([frame], schema, set())

        def read(rows: slice) -> np.ndarray:
            part = frame[rows]
            x = columns.features(part, schema)
            if self.encode:
                source = Contents(name=frame.name, where=frame.name, frames=[part], x=x)
                return inputs.encoded(source, schema, self.encode)
            if self.takes_images:
                return inputs.of_pictures(
                    frame.name, columns.pictures(part, schema.columns[0].name), schema
                )
            return inputs.of_array(frame.name, x, schema, shifted=True)

        return _Run(len(frame), lambda row: f"{prefix}{frame.lines[row]}", read)

    def of_pictures(self, pictures: Sequence[images.Picture]) -> _Run:
        def read(rows: slice) -> np.ndarray:
            if self.encode:
                source = Contents(name="", where="the images", pictures=pictures[rows])
                return inputs.encoded(source, self.schema, self.encode)
            return inputs.of_pictures("the inputs", pictures[rows], self.schema)

        return _Run(len(pictures), lambda row: str(pictures[row][0]), read)

    def of_array(self, x: np.ndarray, prefix: str) -> _Run:
        name = prefix[:-1] or "the call"
        if not x.ndim or self.is_one_example(x):
            x = x[None]
        if not x.size:
            raise InputError(f"inputs need the shape [N, ...] with N above 0, not {x.shape}")

        def read(rows: slice) -> np.ndarray:
            if self.encode:
                return inputs.encoded(
                    Contents(name="", where=name, x=x[rows]), self.schema, self.encode
                )
            return inputs.of_array(name, x[rows], self.schema)

        return _Run(len(x), lambda row: f"{prefix}{row}", read)

    def is_one_example(self, x: np.ndarray) -> bool:
        shape = self.schema.shape
        if not self.takes_images:
            return x.shape == shape
        if x.ndim != 3:
            return x.ndim == 2
        if x.shape[0] == 3 and shape[-1:] != (1,):  # Channels come first.
            return True
        return x.shape == shape or (x.shape[2] in (1, 3, 4) and x.shape[1:] != shape[:2])


def _as_sequence(given: Any) -> Any:
    """An array, or the inputs of any other collection, less the labels that come with them."""
    if hasattr(given, "__array__") or np.isscalar(given):
        return np.atleast_1d(np.asarray(given))
    if not hasattr(given, "__len__"):
        if not isinstance(given, Iterable):
            raise InputError(f"cannot read inputs from a {type(given).__name__}")
        return list(given)
    items = (given[row] for row in range(len(given))) if hasattr(given, "__getitem__") else given
    return [item[0] if isinstance(item, tuple) else item for item in items]


def _is_data_file(text: str) -> bool:
    """Whether a string names a table or a folder. A word that is a folder's name is a text."""
    if paths.suffix_of(text) in (*paths.TABLES, ".zip"):
        return os.path.exists(text) or not any(map(str.isspace, text))
    return ("/" in text or os.sep in text) and os.path.isdir(text)


def _is_row(given: Sequence[Any], schema: Schema) -> bool:
    return len(given) == len(schema.columns) > 1 and not all(
        isinstance(v, str | os.PathLike) for v in given
    )
