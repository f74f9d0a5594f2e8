"""Takes out of a schema the classes and features that a model is to forget."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cljax.data.schema import classes
from cljax.data.schema.form import Column
from cljax.data.schema.schema import Schema


def without_classes(schema: Schema, numbers: Sequence[int]) -> Schema:
    """The classes after them move down."""
    stay = [number for number in range(len(schema.class_names)) if number not in numbers]
    labels = [*schema.labels, *[None] * len(schema.class_names)]
    names = tuple(schema.class_names[number] for number in stay)
    return replace(schema, class_names=names, labels=tuple(labels[n] for n in stay), counts=())


def renamed(schema: Schema, number: int, label: Any) -> Schema:
    """With another label for one class, which must be unlike all the others."""
    typed = replace(schema, labels=tuple(schema.class_labels), numbered=False)
    others = without_classes(typed, [number])
    classes.check(label, 0, declared=True)
    names, labels = classes.with_new(others.class_names, others.labels, [label])
    order = np.insert(np.arange(len(names) - 1), number, len(names) - 1)
    numbered = schema.numbered and names[-1].removeprefix("-").isdecimal()
    return replace(
        schema,
        class_names=tuple(names[place] for place in order),
        labels=tuple(labels[place] for place in order),
        numbered=numbered,
    )


def without_features(schema: Schema, unused: np.ndarray) -> Schema:
    """Without the categories and columns of some of a table's features. No other feature moves.

    Args:
        unused: Marks those that no example has any more [table_width].
    """
    columns = [each for column in schema.columns if (each := _rest_of(column, unused))]
    if not columns:
        return schema
    gone = {*schema.column_names} - {column.name for column in columns}
    header = tuple(name for name in schema.header if name not in gone)
    freed = {place for column in schema.columns for place in column.places}
    freed -= {place for column in columns for place in column.places}
    places = [schema.encoded_width + place for place in freed]
    units = schema.units.with_values(places, centre=0, scale=1, low=0, high=0)
    return replace(schema, columns=tuple(columns), header=header, units=units)


def without_values(schema: Schema, x: np.ndarray) -> Schema:
    """Rounds any centre that is exactly a value of the inputs `x`.

    That is so if a column began with one value among gaps, and so had no scale to round it to.
    """
    columns, units = list(schema.columns), schema.units
    for index, column in enumerate(columns):
        if column.is_quantity and (column.late or column.gaps):
            place = schema.encoded_width + column.places[0]
            centre, step = units.centre[place], units.scale[place] / 8
            if units.low[place] < units.high[place] and centre in x[:, place]:
                units = units.with_values([place], centre=step * np.round(centre / step))
                columns[index] = replace(column, fill=float(units.centre[place]) * column.per_unit)
    return replace(schema, columns=tuple(columns), units=units)


def _rest_of(column: Column, unused: np.ndarray) -> Column | None:
    stays = ~unused[list(column.places)]
    if column.kind == "category":
        categories = tuple(np.array(column.categories, object)[stays])
        places = tuple(np.array(column.places, int)[stays].tolist())
        return replace(column, categories=categories, places=places) if stays.any() else None
    if not column.is_quantity:
        return column
    if column.gaps and stays[-1]:
        return column if stays[0] else replace(column, origin=0.0, fill=0.0)
    if column.gaps:
        column = replace(column, gaps=False, places=column.places[:-1])
    return column if stays[0] else None
