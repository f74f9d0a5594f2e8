"""The columns of a table whose first rows may not show all that it holds."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from cljax.checks import InputError
from cljax.data import inputs, tabular
from cljax.data.readers import columns, roles
from cljax.data.readers.contents import Contents, Options
from cljax.data.readers.frames import Frame
from cljax.data.schema import Column, Encode, Schema

_FREE = "\0"
"""Starts the name of a place that no category has taken yet. Its feature is always 0."""
_FEW_ROWS = 20


def schema_of(frame: Frame, options: Options, modality: str, spare: int) -> Schema:
    """A schema with `spare` free places for each column's later categories, and room for gaps.

    `modality` is the encoder's, "any" for a function, or empty if there is no encoder.
    """
    for name in options.names:
        frame.cells(name)
    kinds = _kinds(frame, options, modality)
    encoded = {kind for kind in kinds.values() if kind in ("text", "image")}
    schema = Schema(
        columns=tuple(Column(name=name, kind=kind) for name, kind in kinds.items()),
        modality=min(encoded, default=""),
        options=options,
    )
    schema = replace(schema, decimals=tabular.settle_decimals([frame], schema, set()))

    def opened(column: Column) -> Column:
        if roles.kind_of([frame], column.name, Options()) != "empty":
            column = _fitted(frame, schema, column)
        if column.kind == "category":
            cells = frame.cells(column.name)
            declared = cells.chunk(0).dictionary if pa.types.is_dictionary(cells.type) else ()
            places = range(
                len(column.categories), max(len(declared), len(column.categories)) + spare
            )
            return replace(
                column, categories=(*column.categories, *(f"{_FREE}{n}" for n in places))
            )
        if column.kind == "number":  # Float32 then tells large, close values apart.
            column = replace(column, origin=column.origin + (column.fill or 0))
        if column.kind in ("number", "date"):
            return replace(column, fill=math.nan, gaps=True, clock=column.kind == "date")
        return column

    return replace(schema, columns=tuple(map(opened, schema.columns)))


def with_categories(frame: Frame, schema: Schema) -> Schema:
    """The schema with a table's new categories in free places, as far as those go."""

    def extended(column: Column) -> Column:
        if column.kind != "category":
            return column
        known = columns.features(frame, replace(schema, columns=(column,))).any(1)
        if known.all() or not (
            new := _fitted(frame[np.flatnonzero(~known)], schema, column).categories
        ):
            return column
        taken = tuple(name for name in column.categories if not name.startswith(_FREE))
        named = column.name in map(frame.find, schema.options.category_columns)
        if not taken and not named and _is_numeric(frame.cells(column.name).type):
            raise InputError(
                f"column {column.name!r} began empty and was taken for categories, but has "
                "numbers: start again, with a numeric dtype for it"
            )
        if len(taken) + len(new) > len(column.categories):
            warnings.warn(
                f"column {column.name!r} has no room for more than {len(column.categories)} "
                "categories, so further ones are read as gaps: raise spare_categories",
                stacklevel=2,
            )
        names = taken + new + column.categories[len(taken) + len(new) :]
        return replace(column, categories=names[: len(column.categories)])

    return replace(schema, columns=tuple(map(extended, schema.columns)))


def features_of(frame: Frame, schema: Schema, encode: Encode | None) -> np.ndarray:
    """A table's features [N, D], an encoder's first, with NaN for each missing number or date."""
    for column in schema.columns:
        frame.cells(column.name)
    tabular.settle_decimals([frame], schema, set())
    x = columns.features(frame, schema)
    if encode is None:
        return x
    return inputs.encoded(Contents(name="X", where="X", frames=[frame], x=x), schema, encode)


def _fitted(frame: Frame, schema: Schema, column: Column) -> Column:
    return columns.fitted([frame], replace(schema, columns=(column,)), np.ones(len(frame), bool))[
        0
    ][0]


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _kinds(frame: Frame, options: Options, modality: str) -> dict[str, Any]:
    """What each column holds. The encoder settles what a few rows leave in doubt."""
    ignored, kinds = set(map(frame.find, options.ignore_columns)), {}
    for name, cells in frame.columns.items():
        if name in ignored:
            continue
        kind = roles.kind_of([frame], name, options)
        if kind == "empty" and pa.types.is_temporal(cells.type):
            kind = "date"
        elif kind == "empty":
            kind = "number" if _is_numeric(cells.type) else "category"
        elif kind == "text" and len(frame) < _FEW_ROWS and name != frame.find(options.text_column):
            kind = "category" if options.text_column or modality in ("", "image") else kind
        kinds[name] = kind
    strings = [name for name, kind in kinds.items() if kind in ("category", "all different")]
    if (
        modality in ("text", "any")
        and len(strings) == 1
        and not {"text", "image"} & {*kinds.values()}
    ):
        kinds[strings[0]] = "text"
    for name in [name for name, kind in kinds.items() if kind == "all different"]:
        warnings.warn(
            f"column {name!r} differs in nearly every row, so it is left out: name it in "
            "ignore_columns, category_columns or text_column",
            stacklevel=2,
        )
        del kinds[name]
    encoded = {kind: name for name, kind in kinds.items() if kind in ("text", "image")}
    for kind, name in encoded.items():
        if modality not in (kind, "any") or len(encoded) > 1:
            raise InputError(
                f"column {name!r} holds {kind}s: give an encoder for them, or name the column in "
                "category_columns or ignore_columns"
            )
    if modality and not encoded:
        raise InputError("X has no column for the encoder: give text_column, or no encoder")
    if not kinds:
        raise InputError("X has no column to learn from: give at least one")
    return kinds
