"""One table in memory, from Parquet, JSON, a DataFrame or columns of Python values."""

import collections
import io
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cljax.checks import InputError, blaming, listed

Cells: TypeAlias = pa.ChunkedArray


@dataclass(kw_only=True, eq=False)
class Frame:
    """Named columns, with no choice yet made of their roles or, if they are text, their types.

    Attributes:
        lines: Each row's line in its file, or its row where `unit` says so.
        separator: Between the cells of a text table.
        decimal: The decimal mark of its numbers, once that is settled.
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
    decimal: str = "point"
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

    def refuse(self, column: str, bad: Any, fault: str) -> None:
        """Stops at the first row that is `bad`, and names its line and its cell."""
        if (rows := np.flatnonzero(bad)).size:
            cell = self.cells(column)[int(rows[0])].as_py()
            raise InputError(
                f"{self.unit} {self.lines[rows[0]]} of {self.name} has "
                f"{'' if cell is None else str(cell)[:60]!r} in column {column!r}, {fault}"
            )


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def check_distinct(name: str, columns: Iterable[str]) -> None:
    for column, count in collections.Counter(columns).items():
        if count > 1:
            raise InputError(f"{name} has two columns named {column!r}: rename one")


def of_columns(name: str, columns: Iterable[tuple[Any, Any]]) -> Frame:
    """Columns of any values. A record or a list of numbers in each cell gives several columns."""
    found = [pair for key, values in columns for pair in _spread(name, str(key).strip(), values)]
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


def of_parquet(name: str, content: Path | bytes) -> Frame:
    import pyarrow.parquet

    with (
        blaming(name, "save it again as Parquet"),
        io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file,
    ):
        table = pyarrow.parquet.ParquetFile(file).read()
    kept = [key for key in table.column_names if not key.startswith("__index_level_")]
    return of_object(name, table.select(kept))


def of_json(name: str, content: bytes) -> Frame:
    """A record on each line, or one list of records."""
    content = content.strip(b"\x1a")
    whole = content.lstrip().startswith(b"[")
    texts = {1: content} if whole else dict(enumerate(content.splitlines(), 1))
    records = {}
    for line, text in texts.items():
        try:
            if text.strip():
                records[line] = json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"line {line + getattr(error, 'lineno', 1) - 1} of {name} is not JSON "
                f"({getattr(error, 'msg', error)}): give one record a line, or one list of records"
            ) from error
    if whole:
        return replace(of_records(name, records[1]), of_records=False)
    frame = of_records(name, list(records.values()))
    return replace(frame, lines=np.array([*records]), unit="line", of_records=False)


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
    except (pa.ArrowException, OverflowError):  # Mixed types are read as a text table's would be.
        found = pa.array([None if value is None else str(value) for value in values], pa.string())
    return found if isinstance(found, pa.ChunkedArray) else pa.chunked_array([found])
