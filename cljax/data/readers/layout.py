"""Finds the table among the rows of a text or a sheet: its header, and what is not an example."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from cljax.checks import InputError, listed
from cljax.data.readers.cells import MISSING, NO_VALUE, is_date, is_number, number_of
from cljax.data.readers.frames import Cells, Frame, check_distinct, folded

Rows = list[list[str]]


@dataclass(kw_only=True)
class Grid:
    """Rows of text, cut or padded to one width. `sizes` counts their cells: 0 on a blank line."""

    name: str
    columns: list[Cells]
    lines: np.ndarray
    sizes: np.ndarray
    separator: str
    notes: list[str] = field(default_factory=list)

    def matching(self, among: np.ndarray, cells: list[str], start: int = 0) -> np.ndarray:
        """Which of some rows have these cells, from a column on."""
        for column, cell in zip(self.columns[start:], cells, strict=False):
            among = among & np.asarray(pc.equal(column, cell)) if among.any() else among
        return among


def frame_of(grid: Grid, header: str, names: Collection[str], labelled: bool) -> Frame:
    """The table in a grid. A note gives the lines of all that is passed over.

    Args:
        header: Whether it has one: "yes", "no" or "auto".
        names: Those that a header is likely to hold, folded.
        labelled: Whether every example has a label, so that a row with one cell is a remark.
    """
    name, width, notes = grid.name, len(grid.columns), grid.notes
    written, blanks = grid.sizes > 0, [""] * width
    lone = grid.matching(written, blanks, start=1)
    empty = grid.matching(lone, blanks)
    hashed = np.asarray(pc.starts_with(grid.columns[0], "#"))
    comments = hashed & ((grid.sizes != width) | (lone & labelled))
    places = np.flatnonzero(written & ~empty & ~comments)
    if not places.size:
        raise InputError(f"{name} has no rows")
    sample = places[: max(30, min(300, 100_000 // width))]
    rows = list(map(list, zip(*(c.take(sample).to_pylist() for c in grid.columns), strict=True)))
    first, top = _first_row(rows, grid.sizes[sample], names)
    start, body, numbers = sample[first], rows[first + 1 :], np.arange(len(written))
    line = f"line {grid.lines[start]} of {name}"
    headed = header == "yes" or (header == "auto" and _is_header(top, body, names))
    if not headed:
        notes.append(f"{name} has no header, so its columns are numbered (--header overrules)")
    elif top != rows[first]:
        notes.append(f"{line} is one name short, so the first column names the rows")
    elif header == "auto" and (any(map(is_number, top)) or not _is_surely_header(top, body, names)):
        notes.append(f"{line} is taken for a header (--header overrules)")

    filled = [i for i, c in enumerate(grid.columns) if top[i] or pc.max(c[start:]).as_py()]
    needed = 1 + max(i for i in filled if top[i] or not headed)
    too_long = ~grid.matching(grid.sizes <= width, blanks, start=needed)
    titles = (numbers < start) & (headed | (grid.sizes < needed) | too_long | (lone & labelled))
    units = np.isin(numbers, sample[first + 1 : first + 2]) & (headed and _starts_with_units(body))
    asides = {
        "a title or a comment": (titles | comments) & written & ~empty,
        "the header again": grid.matching((numbers > start) & headed & (width > 1), top),
        "a row of units": units & labelled,
        "empty rows": empty & (labelled | (numbers > places[-1]) & (width > 1)),
    }
    kept = written & ~titles & ~((numbers == start) & headed)
    for what, marks in asides.items():
        kept &= ~marks
        if lines := list(map(str, grid.lines[marks])):
            notes.append(f"passed over {what} in {name}: line {listed(lines, 4)}")
    if not kept.any():
        raise InputError(f"{name} has no rows below its header")
    faults = dict.fromkeys(grid.lines[units], "is taken for a row of units, not an example")
    for row in np.flatnonzero(kept & ~empty & ((grid.sizes < needed) | too_long)):
        faults[grid.lines[row]] = f"has {grid.sizes[row]} cells, not {needed}: correct it"

    # With no header, an empty column stays so that it shifts no other.
    used = [i for i in range(needed) if i in filled or not headed]
    keys = [str(i + 1) for i in used]
    if headed:  # A first column with no name holds the rows' own names.
        keys = [top[i] or ("" if i == used[0] else f"column {i + 1}") for i in used]
    check_distinct(name, keys)
    rest = kept.argmax()  # A slice copies nothing.
    parts = (c[rest:] if kept[rest:].all() else c.filter(kept) for c in grid.columns)
    columns = dict(zip(keys, (part for i, part in enumerate(parts) if i in used), strict=True))
    found = Frame(name=name, columns=columns, lines=grid.lines[kept], faults=faults, notes=notes)
    found.separator, found.headed = grid.separator, headed
    return found


def _first_row(rows: Rows, sizes: np.ndarray, names: Collection[str]) -> tuple[int, list[str]]:
    """The row after any title, and its cells: it names a known column, or is as full as most."""
    width, fills = len(rows[0]), [sum(map(bool, row)) for row in rows]
    usual = max(statistics.median_low(fills[len(rows) // 2 :]), min(max(fills), 2))
    full = [i for i, row in enumerate(rows) if fills[i] + (not row[0]) >= usual]
    first = next((i for i in full if sizes[i] <= width), full[0])
    for index in full[:10]:
        if _names_a_column(rows[index], rows[index + 1 :], names):
            first = index
            break
        if any(map(is_number, rows[index])):
            break
    for index in range(max(first - 1, 0), first + 1):  # R gives its column of row names no name.
        top, body = ["", *rows[index][:-1]], rows[index + 1 :]
        is_short = sizes[index] == fills[index] == width - 1 and any(row[-1] for row in body)
        has_names = _names_a_column(top, body, names) or (width > 2 and all(map(_is_word, top[1:])))
        has_row_names = len({row[0] for row in body}) == len(body)
        if is_short and has_names and has_row_names and not _is_header(body[0], body[1:], names):
            return index, top
    return first, rows[first]


def _is_word(cell: str) -> bool:
    return not (cell.lower() in MISSING or is_number(cell) or is_date(cell))


def _comes_again(top: list[str], index: int, body: Rows) -> bool:
    return any(row[index] == top[index] for row in body if row != top)


def _names_a_column(top: list[str], body: Rows, names: Collection[str]) -> bool:
    return any(folded(c) in names and not _comes_again(top, i, body) for i, c in enumerate(top))


def _numbers_below(index: int, body: Rows) -> np.ndarray:
    """A column's numbers, if most of its cells are numbers."""
    values = np.array([number_of(r[index]) for r in body[:30] if r[index].lower() not in MISSING])
    numbers = values[~np.isnan(values)]
    return numbers if 2 * len(numbers) > len(values) else numbers[:0]


def _is_surely_header(top: list[str], body: Rows, names: Collection[str]) -> bool:
    """Whether a row names a known column, or has a word above numbers and is unlike the rest."""
    words = [index for index, cell in enumerate(top) if _is_word(cell)]
    is_example = any(map(is_number, top)) and any(_comes_again(top, i, body) for i in words)
    is_above_numbers = any(_numbers_below(index, body).size for index in words)
    return _names_a_column(top, body, names) or (is_above_numbers and not is_example)


def _is_header(top: list[str], body: Rows, names: Collection[str]) -> bool:
    words = [index for index, cell in enumerate(top) if _is_word(cell)]
    if _is_surely_header(top, body, names):
        return True
    if not body or any(_comes_again(top, index, body) for index in words):
        return False
    numbers = {index: number_of(cell) for index, cell in enumerate(top) if is_number(cell)}
    if not numbers:
        is_sentence = len(top) == 1 and len(top[0].split()) > 2
        return bool(words) and not (is_sentence or any(map(is_date, top)))
    if not words:  # pandas numbers its columns from 0.
        return [*filter(None, top)] == list(map(str, range(max(len(numbers), 3))))
    # Names such as years and wavelengths run in order, and are unlike the values below them.
    steps, below = np.diff([*numbers.values()]), {i: _numbers_below(i, body) for i in numbers}
    if set(np.sign(steps)) not in ({1}, {-1}) or not all(map(len, below.values())):
        return False
    far = all(abs(numbers[i] - each.mean()) > 10 * np.ptp(each) > 0 for i, each in below.items())
    whole = all((each % 1).any() and not numbers[i] % 1 for i, each in below.items())
    counting = len(set(steps)) == 1 and (len(numbers) > 3 or min(numbers.values()) == 0)
    return (far and len(body) > 2) or (counting and (whole or len(numbers) > 5))


def _starts_with_units(body: Rows) -> bool:
    """Whether the first row holds only dashes, words in brackets, and words above numbers."""
    held = {i: c for row in body[:1] for i, c in enumerate(row) if c.lower() not in NO_VALUE}
    above = [i for i, c in held.items() if not is_number(c) and _numbers_below(i, body[1:]).size]
    return bool(above) and all(i in above or c in MISSING or c[0] in "([" for i, c in held.items())
