"""What a model's inputs look like, and the choices by which they are read."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

from cljax.data.readers.contents import Options
from cljax.data.readers.images import FULL_WHITE

DAY = 86_400
CYCLES = {"year": 365.2425, "week": 7, "day": 1}
"""The periods, in days, whose phases are among a date's features."""
ENCODED = ("text", "image")
"""The kinds of column that go to an encoder."""


class Encode(Protocol):
    """Maps texts or images to an array with a row for each. `modality` is "text" or "image"."""

    @property
    def modality(self) -> str: ...

    def __call__(self, inputs: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Column:
    """A table's column, and how its cells become features.

    Attributes:
        places: Where each of its `features` stands among the table's. A feature that arrives
            later goes at the end, so that no other moves.
        categories: One feature each. A gap, or a category that is not here, sets none of them.
        origin: What is taken from a number, or a date's seconds, before it becomes a float32.
        fill: What stands in for a gap, less the origin. With None, a gap is an error.
        gaps: Whether a further feature says that the cell was a gap.
        late: Whether rows were learnt before it arrived. They count as gaps that no feature
            marks, so it never gets such a feature.
        unit: A sign, such as % or $, that the numbers carry.
        order: Whether the "day" or the "month" comes first in its dates.
        clock: Whether its dates have a time of day.
    """

    name: str
    kind: Literal["number", "category", "date", "text", "image"] = "number"
    places: tuple[int, ...] = ()
    categories: tuple[str, ...] = ()
    origin: float = 0.0
    fill: float | None = None
    gaps: bool = False
    late: bool = False
    unit: str = ""
    order: str = ""
    clock: bool = False

    @property
    def is_quantity(self) -> bool:
        """Whether its first feature is a number on a scale of its own."""
        return self.kind in ("number", "date")

    @property
    def per_unit(self) -> int:
        """What its values are divided by to give that feature: a date counts in days."""
        return DAY if self.kind == "date" else 1

    @property
    def cycles(self) -> tuple[str, ...]:
        if self.kind != "date":
            return ()
        return ("year", "week", "day") if self.clock else ("year", "week")

    @property
    def features(self) -> list[str]:
        """Its features' names. An encoder's are not listed."""
        if not self.is_quantity:
            return [f"{self.name}={category}" for category in self.categories]
        names = [f"{self.name} - {self.origin:.17g}" if self.origin else self.name]
        for cycle in self.cycles:
            names += [f"{self.name} (sin of {cycle})", f"{self.name} (cos of {cycle})"]
        if self.gaps:
            names.append(f"{self.name} is missing")
        return names


@dataclass(frozen=True, kw_only=True)
class Form:
    """The part of a `Schema` that reading an input needs.

    Attributes:
        shape, dtype: Of one input, as a model gets it. Until inputs have been read, `shape` is ().
        columns: A table's. An encoder's features come before all of theirs.
        table_width: How many features those columns have.
        passed_over: The columns that were left out, and stay so.
        modality: "text" or "image", if the inputs need an encoder of that kind.
        encoder: That encoder's `record`, if it has one.
        options: The user's choices, which later files are read with too.
        label, numbered: A table's label column, and whether its classes are whole numbers.
        header: All the first table's columns, which name those of a table with no header.
        decimals: The decimal mark that goes with each separator.
        origins: What is taken from each feature of an array before it becomes a float32.
        byte_factor: 255 or 1, if the first pixels were not bytes, but became so times that.
        counted: Whether the values are counts, so that bytes among them are not divided by 255.
        white: The value that means white in 16-bit image files.
        stretched: Whether each image is stretched over the range of a byte.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    columns: tuple[Column, ...] = ()
    table_width: int = 0
    passed_over: tuple[str, ...] = ()
    modality: str = ""
    encoder: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    options: Options = field(default_factory=Options)
    label: str = ""
    numbered: bool = True
    header: tuple[str, ...] = ()
    decimals: tuple[tuple[str, str], ...] = ()
    origins: tuple[float, ...] = ()
    byte_factor: int = 0
    counted: bool = False
    white: int = FULL_WHITE
    stretched: bool = False

    @property
    def regression(self) -> bool:
        return self.options.regression

    @property
    def several(self) -> bool:
        """Whether an example may have several labels, or none."""
        return self.options.several_labels

    @property
    def images(self) -> bool:
        """Whether a model gets images [H, W, C]."""
        return len(self.shape) == 3 and self.options.inputs in ("auto", "images")

    @property
    def has_learnt_a_table(self) -> bool:
        """Whether further columns would add to its inputs, rather than name an array's."""
        return bool(self.shape and (self.table_width or self.modality))

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def encoded_width(self) -> int:
        """How many of an input's features are a frozen encoder's."""
        is_frozen = self.modality and self.dtype == "float32" and len(self.shape) == 1
        return self.shape[0] - self.table_width if is_frozen else 0

    @property
    def table_features(self) -> tuple[str, ...]:
        """The names of a table's own features, in their order."""
        names = ["unused"] * self.table_width
        for column in self.columns:
            for place, name in zip(column.places, column.features, strict=True):
                names[place] = name
        return tuple(names)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """Those of a table with no encoder, as `Dataset.columns` has them."""
        return None if self.modality else self.table_features or None

    @property
    def shifts(self) -> np.ndarray:
        """What was taken from each of a table's own features."""
        return self._of_quantities(lambda column: column.origin / column.per_unit)

    @property
    def absent(self) -> np.ndarray:
        """A table's own features for a row that was learnt before they arrived."""
        fills = self._of_quantities(lambda column: (column.fill or 0) / column.per_unit)
        return fills.astype(np.float32)

    @functools.cached_property
    def quantities(self) -> np.ndarray:
        """Which entries of an input's last axis are numbers on a scale of their own.

        Bytes, ids, indicators, phases and a pretrained encoder's features are not.
        """
        marks = np.full(self.shape[-1], self.dtype == "float32")
        if self.modality:
            marks[:] = self.encoded_width and not (self.encoder or {}).get("normalize", False)
            marks &= self.encoder is not None
        if self.table_width:
            marks[-self.table_width :] = self._of_quantities(lambda column: 1)
        return marks

    def with_options(self, **given: Any) -> Any:
        """This form with other reading options. A given order of dates holds for every column."""
        options = self.options.changed(**given)
        columns = self.columns
        if options.date_order != "auto":
            order = options.date_order
            columns = tuple(replace(c, order=order) if c.kind == "date" else c for c in columns)
        return replace(self, options=options, columns=columns)

    def with_columns(self, columns: list[Column]) -> Any:
        """This form with other columns, whose new features get places at the end."""
        known = {
            column.name: dict(zip(column.features, column.places, strict=False))
            for column in self.columns
        }
        placed, width = [], self.table_width
        for column in columns:
            places = known.get(column.name, {})
            for name in column.features:
                if name not in places:
                    places[name], width = width, width + 1
            placed.append(replace(column, places=tuple(places[name] for name in column.features)))
        shape = self.shape
        if self.has_learnt_a_table:
            shape = (*shape[:-1], shape[-1] + width - self.table_width)
        return replace(self, columns=tuple(placed), table_width=width, shape=shape)

    def _of_quantities(self, value_of: Any) -> np.ndarray:
        """A value for each of a table's numbers and dates, and 0 for its other features."""
        values = np.zeros(self.table_width)
        for column in self.columns:
            if column.is_quantity:
                values[column.places[0]] = value_of(column)
        return values
