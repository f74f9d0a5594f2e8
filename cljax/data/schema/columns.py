"""Turns a table's feature columns into numbers, or into the inputs of an encoder."""

import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from cljax.checks import InputError
from cljax.data import arrays, limits
from cljax.data.readers import cells, frames
from cljax.data.readers.frames import Frame, folded
from cljax.data.readers.images import Picture
from cljax.data.schema import units
from cljax.data.schema.form import CYCLES, DAY, Column, Form

F = TypeVar("F", bound=Form)

_LONE_DATES_DAYS = 512

MOST_FIRST_CATEGORIES = 1000
"""A first table's column with more is likelier a text or an id. Later tables may add any number."""


def extended(form: F, tables: Sequence[Frame], trains: Sequence[np.ndarray]) -> F:
    """The form with all that some tables show of its columns: details, categories and gaps.

    Args:
        trains: Marks each table's training rows, which alone decide what fills a gap.
    """
    columns = []
    for column in form.columns:
        having = [index for index, table in enumerate(tables) if table.find(column.name)]
        own = [tables[index] for index in having]
        if own and column.kind == "category":
            column = _with_categories(column, own, is_first=not form.shape)
        elif own and column.is_quantity:
            if not column.places:
                train = np.concatenate([trains[index] for index in having])
                column = _first_details(column, own, train, form)
            column = _with_gaps_and_clock(column, own)
        columns.append(column)
    return form if tuple(columns) == form.columns else form.with_columns(columns)


def features(form: Form, table: Frame) -> np.ndarray:
    """A table's features [N, table_width], with NaN for a number or a date that is a gap."""
    x = limits.allocate(table.name, (len(table), form.table_width), np.float32)
    x[:] = 0
    for column in form.columns:
        if column.is_quantity:
            x[:, column.places] = _quantities(column, table)
        elif column.kind == "category" and table.find(column.name):
            found, codes = cells.distinct(table, column.name)
            numbers = _numbers_of(column.categories)
            chosen = np.array([numbers.get(t, numbers.get(_key(t), -1)) for t in found])[codes]
            rows = np.flatnonzero(chosen >= 0)
            x[rows, np.array(column.places, int)[chosen[rows]]] = 1
    return x


def filled_from_the_past(
    form: Form, tables: Sequence[Frame], train: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Fills each gap in a stream's inputs `x` with the mean of the training values before it."""
    for column in (column for column in form.columns if column.gaps):
        values = np.concatenate([_values(column, table) for table in tables]) - column.origin
        gaps = np.isnan(values)
        known = train & ~gaps
        means = np.cumsum(np.where(known, values, 0)) / np.maximum(np.cumsum(known), 1)
        x[gaps, form.encoded_width + column.places[0]] = means[gaps] / column.per_unit
    return x


def as_table(name: str, form: Form, x: np.ndarray) -> Frame:
    """Undoes `features`, so that a data set that was read apart can be read by another form."""
    found: dict[str, Any] = {}
    for column in form.columns:
        own = x[:, column.places].astype(np.float64)
        if column.kind == "category":
            chosen = np.c_[own, np.full(len(x), 0.5)].argmax(1)
            found[column.name] = pa.array(np.array([*column.categories, None])[chosen], pa.string())
            found[column.name] = found[column.name].dictionary_encode()
            continue
        values = own[:, 0] * column.per_unit + column.origin
        gaps = own[:, -1] > 0 if column.gaps else None
        if column.kind == "date":
            values = np.round(values).astype("datetime64[s]")
        found[column.name] = pa.array(values, mask=gaps)
    return frames.of_columns(name, found.items())


def unknown_in(form: Form, table: Frame) -> list[str]:
    """One note for each column that a table lacks, or in which it has categories never learnt."""
    notes = []
    for column in form.columns:
        if not table.find(column.name):
            if not table.of_records:
                notes.append(f"{table.name} has no column {column.name!r}, so it is read as gaps")
        elif column.kind == "category" and (new := _new_categories(column, [table])):
            notes.append(
                f"column {column.name!r} of {table.name} has categories that were never learnt, "
                f"such as {new[0]!r}, which are read as gaps"
            )
    return notes


def texts(table: Frame, name: str) -> list[str]:
    if table.find(name) is None:
        return [""] * len(table)
    return cells.as_text(table, name).to_pylist()


def pictures(table: Frame, name: str) -> list[Picture]:
    """A column's images: their bytes, or paths from the table's folder or from one beside it."""
    column = table.cells(name)
    if column.type in (pa.binary(), pa.large_binary()):
        table.refuse(name, column.is_null(), "so no image: fill or remove it")
        names = (f"{table.unit} {line} of {table.name}" for line in table.lines)
        return list(zip(names, column.to_pylist(), strict=True))
    stem = table.name.replace("\\", "/").rpartition("/")[2].partition(".")[0]
    folders, found = [table.folder / inner for inner in ("", stem, "images")], []
    for cell in texts(table, name):
        paths = (folder / cell.replace("\\", "/") for folder in folders)
        found.append(next((path for path in paths if os.path.isfile(path)), None))
    missing = [path is None for path in found]
    table.refuse(name, missing, f"which is no file in {table.folder}: correct or remove it")
    return [(path, path) for path in found]


def _key(category: str) -> str:
    """What two spellings of one category share. One letter's case may mean something."""
    key = folded(unicodedata.normalize("NFKC", category)) if len(category) > 1 else category
    return re.sub(r"^(-?\d+)\.0$|(?<=\w\w)\.$", r"\1", key)  # pandas writes 1.0 beside gaps.


@functools.lru_cache(maxsize=256)
def _numbers_of(categories: tuple[str, ...]) -> dict[str, int]:
    """By key and by name, since a stored model may have two categories with one key."""
    return {key: n for spell in (_key, str) for n, key in enumerate(map(spell, categories))}


def _new_categories(column: Column, tables: Sequence[Frame]) -> list[str]:
    known = _numbers_of(column.categories)
    found = {text for table in tables for text in cells.distinct(table, column.name)[0]}
    new = {
        _key(text): text
        for text in sorted(found, reverse=True)
        if text.lower() not in cells.NO_VALUE and _key(text) not in known
    }
    return [new[key] for key in arrays.in_order(new)]


def _with_categories(column: Column, tables: Sequence[Frame], is_first: bool) -> Column:
    new = _new_categories(column, tables)
    if is_first and len(new) > MOST_FIRST_CATEGORIES:
        raise InputError(
            f"column {column.name!r} of {tables[0].name} has {len(new):,} categories, past the "
            f"limit of {MOST_FIRST_CATEGORIES:,}: name it in --text-column or --ignore-columns"
        )
    return replace(column, categories=(*column.categories, *new)) if new else column


def _first_details(
    column: Column, tables: Sequence[Frame], train: np.ndarray, form: Form
) -> Column:
    """A new column of numbers or dates, with how it is spelt, its origin and its fill."""
    if column.kind == "number":
        column = replace(column, unit=cells.unit_of(tables, column.name))
    elif form.options.date_order == "auto":
        column = replace(column, order=cells.date_order(tables, column.name))
    else:
        column = replace(column, order=form.options.date_order)
    values = np.concatenate([_values(column, table) for table in tables])
    present = ~np.isnan(values)
    if column.kind == "date":
        origin = values[present][0] if form.options.ordered else _round_day(values[present])
    else:
        origin = arrays.origins([values[present, None]])[0]
    known = (values[train & present] - origin) / column.per_unit
    return replace(column, origin=float(origin), fill=units.typical(known) * column.per_unit)


def _round_day(seconds: np.ndarray) -> float:
    """A day before some dates that gives none of them away, since any example may be erased."""
    days = np.ptp(seconds) / DAY or _LONE_DATES_DAYS
    step = DAY * 2 ** np.ceil(np.log2(max(days, 1)))
    return seconds.min() // step * step


def _with_gaps_and_clock(column: Column, tables: Sequence[Frame]) -> Column:
    values = np.concatenate([_values(column, table) for table in tables])
    gaps = np.isnan(values)
    if gaps.any() and not (column.gaps or column.late):
        column = replace(column, gaps=True)
    if column.kind == "date" and not column.clock and (values[~gaps] % DAY).any():
        column = replace(column, clock=True)
    return column


def _values(column: Column, table: Frame) -> np.ndarray:
    """A column's numbers, or its dates as seconds. NaN is a gap, as is all of an absent column."""
    if table.find(column.name) is None:
        return np.full(len(table), np.nan)
    key = column.name, column.order, column.unit
    if key not in table.parsed:
        if column.kind == "date":
            table.parsed[key] = cells.seconds(table, column.name, column.order)
        else:
            table.parsed[key] = cells.numbers(table, column.name, column.unit)
    return table.parsed[key]


def _quantities(column: Column, table: Frame) -> np.ndarray:
    """A number, or a date's days and the phases of its cycles; then whether it was a gap."""
    values = _values(column, table)
    gaps = np.isnan(values)
    if column.fill is None:
        table.refuse(column.name, gaps, "a gap that this model cannot fill")
    parts = [(values - column.origin) / column.per_unit]
    for cycle in column.cycles:
        phase = 2 * np.pi * (values / DAY / CYCLES[cycle] % 1)
        parts += [np.where(gaps, 0, np.sin(phase)), np.where(gaps, 0, np.cos(phase))]
    if column.gaps:
        parts.append(gaps)
    return np.stack(parts, axis=1, dtype=np.float32)
