"""Turns a table's feature columns into numbers, or into the inputs of an encoder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from cljax.checks import InputError
from cljax.data import arrays, limits
from cljax.data.readers import cells
from cljax.data.readers.frames import Frame, folded
from cljax.data.readers.images import Picture
from cljax.data.schema import CYCLES, DAY, Column, Schema

MOST_CATEGORIES = 1000


def fitted(
    frames: Sequence[Frame], schema: Schema, train: np.ndarray
) -> tuple[tuple[Column, ...], np.ndarray]:
    """Columns with all their details decided, and the features of all the tables' rows.

    A gap takes the mean of the training rows, or, in an ordered stream, of those before it.
    """
    columns, blocks, options = [], [], schema.options
    for column in schema.columns:
        if column.kind == "category":
            column = replace(column, categories=_categories(frames, column.name))
            blocks.append(np.concatenate([_one_hot(frame, column) for frame in frames]))
        elif column.kind in ("number", "date"):
            if column.kind == "number":
                column = replace(column, unit=cells.unit_of(frames, column.name))
            elif options.date_order == "auto":
                column = replace(column, order=cells.date_order(frames, column.name))
            else:
                column = replace(column, order=options.date_order)
            values = np.concatenate([_values(frame, column) for frame in frames])
            gaps = np.isnan(values)
            seen = values[~gaps]
            origin = seen[0] if column.kind == "date" else arrays.origins([seen[:, None]])[0]
            values, known = values - origin, train & ~gaps
            column = replace(
                column,
                origin=float(origin),
                fill=float(values[known].mean()) if known.any() else 0.0,
                gaps=bool(gaps.any()),
                clock=column.kind == "date" and bool((seen % DAY).any()),
            )
            fill: Any = column.fill
            if options.ordered and column.gaps:
                fill = np.cumsum(np.where(known, values, 0)) / np.maximum(np.cumsum(known), 1)
            blocks.append(_quantities(column, values, fill))
        columns.append(column)
    return tuple(columns), _side_by_side(frames[0].name, len(train), blocks)


def features(frame: Frame, schema: Schema) -> np.ndarray:
    """A later table's features, less an encoder's. Each row's depend on that row alone."""
    blocks = []
    for column in schema.columns:
        if column.kind == "category":
            blocks.append(_one_hot(frame, column))
        elif column.kind in ("number", "date"):
            values = _values(frame, column) - column.origin
            if column.fill is None:
                frame.refuse(column.name, np.isnan(values), "a gap that this run cannot fill")
            blocks.append(_quantities(column, values, column.fill or 0.0))
    return _side_by_side(frame.name, len(frame), blocks)


def note_unseen(frame: Frame, schema: Schema) -> None:
    for column in schema.columns:
        if column.kind == "category":
            known = {*map(_key, column.categories)}
            texts = cells.distinct(frame, column.name)[0]
            if new := [
                t for t in texts if _key(t) not in known and t.lower() not in cells.NO_VALUE
            ]:
                frame.notes.append(
                    f"column {column.name!r} of {frame.name} has {len(new)} new categories, such "
                    f"as {new[0]!r}, which are read as gaps"
                )


def texts(frame: Frame, name: str) -> list[str]:
    return cells.as_text(frame, name).to_pylist()


def pictures(frame: Frame, name: str) -> list[Picture]:
    """A column's images: their bytes, or paths from the table's folder or from one beside it."""
    column = frame.cells(name)
    if column.type in (pa.binary(), pa.large_binary()):
        frame.refuse(name, column.is_null(), "so no image: fill or remove it")
        names = (f"{frame.unit} {line} of {frame.name}" for line in frame.lines)
        return list(zip(names, column.to_pylist(), strict=True))
    stem = frame.name.replace("\\", "/").rpartition("/")[2].partition(".")[0]
    folders, found = [frame.folder / inner for inner in ("", stem, "images")], []
    for cell in texts(frame, name):
        paths = (folder / cell.replace("\\", "/") for folder in folders)
        found.append(next((path for path in paths if os.path.isfile(path)), None))
    missing = [path is None for path in found]
    frame.refuse(name, missing, f"which is no file in {frame.folder}: correct or remove it")
    return [(path, path) for path in found]


def _key(category: str) -> str:
    """What two spellings of one category share. One letter's case may mean something."""
    return folded(category) if len(category) > 1 else category


def _categories(frames: Sequence[Frame], name: str) -> tuple[str, ...]:
    found = {text for frame in frames for text in cells.distinct(frame, name)[0]}
    kept = {_key(t): t for t in sorted(found, reverse=True) if t.lower() not in cells.NO_VALUE}
    if len(kept) > MOST_CATEGORIES:
        raise InputError(
            f"column {name!r} of {frames[0].name} has {len(kept):,} categories, past the limit of "
            f"{MOST_CATEGORIES:,}: name it in --text-column or --ignore-columns"
        )
    return tuple(kept[key] for key in arrays.in_order(kept))


def _one_hot(frame: Frame, column: Column) -> np.ndarray:
    numbers = {_key(category): number for number, category in enumerate(column.categories)}
    found, codes = cells.distinct(frame, column.name)
    chosen = np.array([numbers.get(_key(text), -1) for text in found])[codes]
    return chosen[:, None] == np.arange(len(numbers))


def _values(frame: Frame, column: Column) -> np.ndarray:
    if column.kind == "date":
        return cells.seconds(frame, column.name, column.order)
    return cells.numbers(frame, column.name, column.unit)


def _quantities(column: Column, values: np.ndarray, fill: Any) -> np.ndarray:
    """A number, or a date's days and the phases of its cycles; then whether it was a gap."""
    gaps = np.isnan(values)
    parts = [np.where(gaps, fill, values) / (DAY if column.kind == "date" else 1)]
    for cycle in column.cycles:
        phase = 2 * np.pi * ((values + column.origin) / DAY / CYCLES[cycle] % 1)
        parts += [np.where(gaps, 0, np.sin(phase)), np.where(gaps, 0, np.cos(phase))]
    return np.stack(parts + [gaps] * column.gaps, axis=1, dtype=np.float32)


def _side_by_side(name: str, rows: int, blocks: Sequence[np.ndarray]) -> np.ndarray:
    x = limits.allocate(name, (rows, sum(block.shape[1] for block in blocks)), np.float32)
    return np.concatenate(blocks, axis=1, out=x) if blocks else x
