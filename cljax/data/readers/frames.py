"""One table in memory, from a DataFrame, records or columns of Python values."""

import collections
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cljax.checks import InputError, listed
from cljax.data import limits

Cells: TypeAlias = pa.ChunkedArray


@dataclass(kw_only=True, eq=False)
class Frame:
    """Named columns, with no choice yet made of their roles or, if they are text, their types.

    Attributes:
        lines: Each row's line in its file, or its row where `unit` says so.
        separator: Between the cells of a text table, or "sheet".
        decimal: The decimal mark of its numbers, once that is settled.
        date_orders: Whether the "day" or the "month" comes first in a column, if that is settled.
        faults: What is wrong with any row that could not be cut into cells, by its line.
        is_sparse: Whether a column that it lacks is all zeros, rather than gaps.
        folder: What the paths of its images start from.
        split: The split that its file's name gives it.
        label: The column that its format or its caller makes the label.
        of_records: Whether its rows came as records, in which any field may be absent.
        of_texts: Whether it came as a list of strings, which are then texts.
        parsed: The numbers that its columns have been parsed into, so that none is parsed twice.
    """

    name: str
    columns: dict[str, Cells]
    lines: np.ndarray
    unit: str = "line"
    separator: str = ""
    decimal: str = ""
    date_orders: dict[str, str] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    is_sparse: bool = False
    headed: bool = True
    folder: Path = Path()
    split: str | None = None
    label: str = ""
    of_records: bool = False
    of_texts: bool = False
    notes: list[str] = field(default_factory=list)
    parsed: dict[Any, np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | np.ndarray) -> "Frame":
        columns = {
            name: cells[rows] if isinstance(rows, slice) else cells.take(rows)
            for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, lines=self.lines[rows])

    def find(self, wanted: str) -> str | None:
        """A column's own name, from one that may differ in case."""
        if wanted in self.columns:
            return wanted
        return next((name for name in self.columns if folded(name) == folded(wanted)), None)

    def cells(self, wanted: str) -> Cells:
        if (name := self.find(wanted)) is None:
            names = listed(list(self.columns), 20)
            raise InputError(f"{self.name} has no column {wanted!r}; it has {names}")
        return self.columns[name]

    def place(self, column: str, row: int) -> str:
        """Where a cell is and what it holds, as the start of a message."""
        cell = self.cells(column)[int(row)].as_py()
        text = "" if cell is None else str(cell)[:60]
        return f"{self.unit} {self.lines[row]} of {self.name} has {text!r} in column {column!r}"

    def refuse(self, column: str, bad: Any, fault: str) -> None:
        """Stops at the first row that is `bad`."""
        if (rows := np.flatnonzero(bad)).size:
            raise InputError(f"{self.place(column, rows[0])}, {fault}")

    def refuse_faults(self) -> None:
        for line in self.lines if self.faults else ():
            if line in self.faults:
                raise InputError(f"{self.unit} {line} of {self.name} {self.faults[line]}")


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def check_distinct(name: str, columns: Iterable[str]) -> None:
    for column, count in collections.Counter(columns).items():
        if count > 1:
            raise InputError(f"{name} has two columns named {column!r}: rename one")


def of_columns(name: str, columns: Iterable[tuple[Any, Any]]) -> Frame:
    """Columns of any values. A record or a list of numbers in each cell gives several columns."""
    found = [pair for key, values in columns for pair in _spread(name, _text(key).strip(), values)]
    check_distinct(name, (key for key, _ in found))
    lengths = {len(cells) for _, cells in found}
    if len(lengths) > 1:
        sizes = listed([f"{key} has {len(cells)}" for key, cells in found])
        raise InputError(f"the columns of {name} differ in length: {sizes}")
    if not any(lengths):
        raise InputError(f"{name} has no rows")
    return Frame(name=name, columns=dict(found), lines=np.arange(lengths.pop()), unit="row")


def of_records(name: str, records: Sequence[Any]) -> Frame:
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"row {row} of {name} is not a record: give each value a name")
    keys = dict.fromkeys(key for record in records for key in record)
    limits.check_table(name, 8 * len(keys) * len(records))
    if records and not keys:
        return Frame(name=name, columns={}, lines=np.arange(len(records)), of_records=True)
    columns = ((key, [record.get(key) for record in records]) for key in keys)
    return replace(of_columns(name, columns), of_records=True)


def of_rows(name: str, rows: np.ndarray) -> Frame:
    """An array of cells [N, columns], as a table with no header."""
    return replace(of_columns(name, enumerate(rows.T, 1)), headed=False)


def of_object(name: str, table: Any) -> Frame:
    """A mapping of columns, a DataFrame of pandas or Polars, or an Arrow table."""
    if not hasattr(table, "items"):
        table = pa.table(table)
        return of_columns(name, zip(table.column_names, table.columns, strict=True))
    return of_columns(name, table.items())


def _spread(name: str, key: str, values: Any) -> list[tuple[str, Cells]]:
    cells = values if isinstance(values, pa.ChunkedArray) else _cells(values)
    kind = cells.type
    if pa.types.is_struct(kind):
        parts = dict(zip((each.name for each in kind), cells.flatten(), strict=True))
        if "bytes" in parts:  # How Hugging Face stores an image.
            return [(key, parts["bytes"])]
        return [pair for part in parts for pair in _spread(name, f"{key}.{part}", parts[part])]
    if hasattr(kind, "value_field"):
        sizes = pc.unique(pc.list_value_length(cells).drop_null()).to_pylist()
        if len(sizes) == 1:
            items = (pc.list_element(cells, index) for index in range(sizes[0]))
            return [p for i, item in enumerate(items) for p in _spread(name, f"{key}[{i}]", item)]
    elif kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return [(key, cells)]


def _cells(values: Any) -> Cells:
    if isinstance(values, np.ndarray) and values.ndim > 1:
        values = values.tolist()
    try:
        found = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):  # Mixed types are read as text.
        found = pa.array([None if value is None else _text(value) for value in values], pa.string())
    return found if isinstance(found, pa.ChunkedArray) else pa.chunked_array([found])


def _text(value: Any) -> str:
    """Half of a character, as a text that was cut short may have, stays as JSON spells it."""
    return str(value).encode(errors="backslashreplace").decode()
