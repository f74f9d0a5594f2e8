"""CSV files of features with a label column."""

import collections
import csv
import io
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data.numerals import Numbers, is_number

MOST_BYTES = 2**29
_SEPARATORS = "\t;,| "
_LABELS = ("label", "labels", "class", "target", "y", "category")
_COUNTERS = ("", "id", "index", "unnamed: 0")
_NO_LABEL = ("", "nan", "na", "n/a", "#n/a", "null", "?")

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def read_table(
    path: Path,
    *,
    label_column: str = "",
    ignore_columns: Sequence[str] = (),
    decimal: str = "auto",
    regression: bool = False,
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The arguments of `dataset`, and the names of the features."""
    names, rows = _headed(path, _rows(path))
    lines = [line for line, _ in rows]
    columns = dict(zip(names, zip(*(cells for _, cells in rows), strict=True), strict=True))
    for wanted in ignore_columns:
        columns.pop(_column(path, names, wanted), None)
    label = _column(path, names, label_column) if label_column else _label_of(path, columns)
    if label not in columns:
        raise InputError(f"column {label!r} of {path} is both the label and ignored")
    labels, parts = columns.pop(label), {}
    for name in list(columns):
        role = {"split": "split", "group": "groups" if regression else None}.get(name.lower())
        if role:
            parts[role] = np.array(columns.pop(name))
        elif name.lower() in _COUNTERS:  # In rows sorted by class, it would give the answer away.
            del columns[name]
    if not columns:
        raise InputError(f"{path} has no feature column beside its label, {label!r}")
    numbers = Numbers(path, lines, decimal, [*columns.values(), *[labels] * regression])
    parts["x"] = np.stack([numbers.read(name, cells) for name, cells in columns.items()], axis=1)
    parts["y"] = numbers.read(label, labels) if regression else _labels(path, lines, labels)
    return parts, tuple(columns)


def _rows(path: Path) -> list[Row]:
    """The rows that hold anything, cut at the first separator that gives most of them one width."""
    if (size := path.stat().st_size) > MOST_BYTES:
        raise InputError(
            f"{path} has {size:,} bytes, past a table's limit of {MOST_BYTES:,}: save it as .npz"
        )
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:  # Not Unicode, so from a spreadsheet on Windows.
        text = content.decode("cp1252", "backslashreplace")
    if "\0" in (text := text.rstrip("\x1a")):
        raise InputError(f"{path} is not a text table: save it as CSV in UTF-8")

    def cut(text: str, separator: str) -> list[Row]:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"line {reader.line_num} of {path} is malformed ({error})") from error
        return [(line, cells) for line, cells in rows if any(cells)]

    def is_regular(separator: str) -> bool:
        sample = cut(text[:100_000], separator)
        widths = collections.Counter(len(cells) for _, cells in sample if len(cells) > 1)
        numeric = any(is_number(cell) for _, cells in sample[-2:] for cell in cells)
        return numeric and max(widths.values(), default=0) > len(sample) / 2

    return cut(text, next(filter(is_regular, _SEPARATORS), ","))


def _headed(path: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The columns' names and the rows of data, less any title, comments and empty columns."""
    rows = [(line, cells) for line, cells in rows if cells[0][:1] != "#" or any(cells[1:])]
    fills = [_fill(cells) for _, cells in rows[:1000] if not _is_text(cells) and _fill(cells) > 1]
    if not fills:
        raise InputError(f"{path} has no rows of numbers with a label")
    # A title is what comes before the first row that is as full as most. A counter has no name.
    usual = statistics.mode(fills)
    first = next(i for i, (_, cells) in enumerate(rows) if _fill(cells) + (not cells[0]) >= usual)
    header, body = rows[first][1], rows[first + 1 :]
    if _is_header(header, body):
        body = [(line, cells) for line, cells in body if cells != header]
    else:
        header = [str(number) for number in range(1, _width(header) + 1)]
        body = [row for row in rows[:first] if _fill(row[1]) > 1 and not _is_text(row[1])] + rows[
            first:
        ]
    width = _width(header)
    for line, cells in body:
        if len(cells) < width or _width(cells) > width:
            raise InputError(f"line {line} of {path} has {len(cells)} cells, not {width}")
    used = [i for i in range(width) if header[i] or any(cells[i] for _, cells in body)]
    names = [header[i] or f"column {i + 1}" if i != used[0] else header[i] for i in used]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(f"{path} has two columns named {name!r}: rename one")
    if any(re.fullmatch(r"(grand )?totals?:?|sum:?", cell.lower()) for cell in body[-1][1]):
        raise InputError(f"line {body[-1][0]} of {path} is a total, not an example: remove it")
    return names, [(line, [cells[i] for i in used]) for line, cells in body]


def _fill(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _width(cells: list[str]) -> int:
    return next(size for size in range(len(cells), 0, -1) if cells[size - 1])


def _is_text(cells: Sequence[str]) -> bool:
    return not any(map(is_number, cells))


def _is_header(cells: list[str], body: list[Row]) -> bool:
    """Whether a row has words that never come again in their columns, or pandas' 0, 1, 2."""
    words = [(i, cell) for i, cell in enumerate(cells) if cell and not is_number(cell)]
    again = any(row[i : i + 1] == [word] for i, word in words for _, row in body if row != cells)
    counting = [cell for cell in cells if cell] == list(map(str, range(max(_fill(cells), 3))))
    return bool(body) and (counting or _is_text(cells) or (bool(words) and not again))


def _column(path: Path, names: list[str], wanted: str) -> str:
    for name in sorted(names, key=lambda name: name != wanted):
        if name.lower() == wanted.strip().lower():
            return name
    raise InputError(f"{path} has no column {wanted!r}; it has {', '.join(names[:20])}")


def _label_of(path: Path, columns: Mapping[str, Sequence[str]]) -> str:
    named = [name for name in columns if name.lower() in _LABELS]
    named = [name for name in named if name.lower() != "y"] or named  # Beside x, it is a place.
    texts = [
        n
        for n, cells in columns.items()
        if _is_text(cells) and n.lower() not in ("split", *_COUNTERS)
    ]
    if [name.lower() for name in named] == ["y"] and texts:
        named = []
    if len(found := named or texts) != 1:
        listed = ", ".join((found or list(columns))[:20])
        raise InputError(
            f"which column of {path} is the label? Give --label-column one of {listed}"
        )
    return found[0]


def _labels(path: Path, lines: list[int], cells: Sequence[str]) -> np.ndarray:
    spellings: dict[str, str] = {}
    for line, cell in zip(lines, cells, strict=True):
        if cell.lower() in _NO_LABEL:
            raise InputError(f"line {line} of {path} has {cell!r}, no label: fill or remove it")
        if len(cell) > 1 and (other := spellings.setdefault(cell.lower(), cell)) != cell:
            raise InputError(
                f"line {line} of {path} has the label {cell!r}, and an earlier one {other!r}: "
                "spell them alike, or further apart"
            )
    if not all(map(is_number, set(cells))):
        return np.array(cells)
    values = Numbers(path, lines, "auto", [cells]).read("the label", cells)
    if (fractions := np.flatnonzero(values % 1)).size:
        line, cell = lines[fractions[0]], cells[fractions[0]]
        raise InputError(f"line {line} of {path} has the label {cell}: ask for --regression")
    return values
