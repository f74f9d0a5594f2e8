"""Text tables. The first rows show the separator and the header, and Arrow parses the rest."""

import collections
import csv
import io
import json
import re
import statistics
from collections.abc import Collection, Iterator, Sequence

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cljax.checks import InputError
from cljax.data.readers.cells import MISSING, is_number, number_of
from cljax.data.readers.contents import LABEL_NAMES
from cljax.data.readers.frames import Frame, check_distinct, folded

Row = tuple[int, list[str]]
"""The number of the line that a row starts on, and its cells."""

_OTHER_SCRIPTS = ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949"]
_ATTRIBUTE = re.compile(r"""(?im)^\s*@attribute\s+(?:'(.*?)'|"(.*?)"|([^\s{]+))\s*(.)""")
_SAMPLE_BYTES = 100_000
_SAMPLE_ROWS = 30
_BLOCK_BYTES = 2**24


def in_utf8(name: str, content: bytes, encoding: str) -> tuple[bytes, list[str]]:
    """A text's bytes as UTF-8 with plain line ends, and a note if its encoding is a guess."""
    notes = []
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown: try utf-8 or cp1251") from error
    except UnicodeError as error:
        # Whole words outside ASCII are another script. A few accents are too little to go by.
        other = re.search(rb"[\x80-\xff]{3}", content)
        known, mess = (_OTHER_SCRIPTS, 0.2) if other else (["cp1252"], np.inf)
        best = charset_normalizer.from_bytes(content, cp_isolation=known, threshold=mess).best()
        if encoding or best is None:
            raise InputError(
                f"{name} is not text in {encoding or 'a known encoding'}: give its --encoding, or "
                "save it in UTF-8"
            ) from error
        text, notes = str(best), [f"{name} is read as {best.encoding} (--encoding overrules)"]
    if "\0" in text:
        raise InputError(f"{name} is not a text table: save it as CSV in UTF-8")
    text = text.rstrip("\x1a").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(), notes


def of_csv(name: str, content: bytes, header: str, known: Collection[str]) -> Frame:
    """A table less any title, comments, blank rows, repeated headers and empty columns.

    Args:
        header: Whether it has one: "yes", "no" or "auto".
        known: Names that the user or an earlier table gave to columns.
    """
    separator = _separator(name, content)
    rows = [row for row in _sample(name, content, separator) if not _is_comment(row[1])]
    if not rows:
        raise InputError(f"{name} has no rows")
    names = {folded(word) for word in (*known, *LABEL_NAMES[:-1]) if not is_number(word)}
    first = _first(rows, names)
    (line, top), body = rows[first], [cells for _, cells in rows[first + 1 :]]
    headed = header == "yes" or (header == "auto" and _is_header(top, body, names))
    width = max(
        i + 1 for cells in ([top] if headed else [top, *body]) for i, c in enumerate(cells) if c
    )
    notes = []
    if headed:
        if not body:
            raise InputError(f"{name} has no rows below its header")
        top, start = top[:width], rows[first + 1][0]
    else:
        width = min(width, len(top))
        while first and len(rows[first - 1][1]) > 1 and any(map(is_number, rows[first - 1][1])):
            if _fill(rows[first - 1][1]) < 2 and len(rows[first - 1][1]) < width:
                break
            first -= 1
        top, start = [], rows[first][0]
        notes.append(f"{name} has no header, so its columns are numbered (--header overrules)")
    if first:
        notes.append(f"passed over a title in {name}, above line {rows[first][0]}")
    if headed and header == "auto" and any(map(is_number, top)):
        notes.append(f"line {line} of {name} is taken for a header (--header overrules)")
    most = statistics.mode(len(cells) for cells in body or [rows[first][1]])
    table, lines = _body(name, content, start, separator, width, max(most, width), top)
    used = [i for i in range(width) if (headed and top[i]) or _any(pc.not_equal(table[i], ""))]
    keys = [(top[i] or f"column {i + 1}" * (i != used[0])) if headed else str(i + 1) for i in used]
    check_distinct(name, keys)
    columns = {key: table[i] for key, i in zip(keys, used, strict=True)}
    return Frame(
        name=name, columns=columns, lines=lines, separator=separator, headed=headed, notes=notes
    )


def of_arff(name: str, content: bytes) -> Frame:
    """Weka's format, whose last attribute is the label unless another is named so."""
    if not (found := re.search(rb"(?im)^[ \t]*@data\b.*\n", content)):
        raise InputError(f"{name} has no @data line: save it again as ARFF")
    head = content[: found.end()].decode()
    attributes = [("".join(each[:3]), each[3] == "{") for each in _ATTRIBUTE.findall(head)]
    if not attributes or re.search(rb"(?m)^\{", content):
        raise InputError(f"{name} is sparse, or has no attributes: save it as dense ARFF or CSV")
    check_distinct(name, (key for key, _ in attributes))
    quote = '"' if re.search(rb'(?m)(^|,) *"', content) else "'"
    content, width = re.sub(rb"(?m)^%.*", b"", content), len(attributes)
    table, lines = _body(name, content, head.count("\n") + 1, ",", width, width, [], quote, "\\")
    columns = {
        key: pc.dictionary_encode(table[i]) if nominal else table[i]
        for i, (key, nominal) in enumerate(attributes)
    }
    named = any(key.lower() in LABEL_NAMES[:4] for key in columns)
    return Frame(name=name, columns=columns, lines=lines, label="" if named else attributes[-1][0])


def _sample(name: str, content: bytes, separator: str, strict: bool = False) -> Iterator[Row]:
    """The first rows that hold anything. With `strict`, all rows, with their quotes checked."""
    file, line = io.BytesIO(content), 1
    reader = csv.reader(
        map(bytes.decode, file), delimiter=separator, skipinitialspace=True, strict=strict
    )
    try:
        for count, cells in enumerate(reader):
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
            if not strict and count > _SAMPLE_ROWS and file.tell() > _SAMPLE_BYTES:
                return
    except csv.Error as error:
        raise InputError(
            f"line {line} of {name} is malformed ({error}): check its quotes"
        ) from error


def _separator(name: str, content: bytes) -> str:
    """The one that gives most rows one width. One that also gives numbers is preferred."""
    scores = {}
    for separator in "\t;,| ":
        rows = [cells for _, cells in _sample(name, content, separator)]
        widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        numeric = any(is_number(cell) for cells in rows[-2:] for cell in cells)
        if share > 0.5 and numeric and separator != " ":
            return separator
        if share and len(rows[-1]) > 1 and (numeric or separator != " "):
            scores[separator] = (share > 0.5, separator != " ", share)
        if separator == " " and len(rows) > 1 and len(rows[0]) == 1 and share <= 0.9:
            scores.pop(" ", None)  # One column of sentences, under its name.
    return max(scores, key=scores.__getitem__, default=",")


def _fill(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])


def _first(rows: Sequence[Row], names: Collection[str]) -> int:
    """The row after any title: the first that names a known column, or is as full as most."""
    full = [cells for _, cells in rows if _fill(cells) > 1]
    numeric = [cells for cells in full if any(map(is_number, cells))]
    fills = list(map(_fill, numeric if numeric and numeric[-1] is full[-1] else full))
    usual = max(statistics.multimode(fills)) if len(rows[-1][1]) > 1 and fills else 1
    # A column of row numbers may have no name.
    fit = [i for i, (_, cells) in enumerate(rows) if _fill(cells) + (not cells[0]) >= usual]
    for index in fit[:10]:
        if _names_a_column(rows[index][1], [cells for _, cells in rows[index + 1 :]], names):
            return index
        if any(map(is_number, rows[index][1])):
            break
    return fit[0]


def _names_a_column(top: list[str], body: list[list[str]], names: Collection[str]) -> bool:
    return any(
        folded(cell) in names and not _comes_again(top, i, body) for i, cell in enumerate(top)
    )


def _comes_again(top: list[str], index: int, body: list[list[str]]) -> bool:
    return any(cells[index : index + 1] == [top[index]] for cells in body if cells != top)


def _is_header(top: list[str], body: list[list[str]], names: Collection[str]) -> bool:
    """Whether a row is unlike those below it."""
    if _names_a_column(top, body, names):
        return True
    filled = [i for i, cell in enumerate(top) if cell]
    words = [i for i in filled if not is_number(top[i]) and top[i].lower() not in MISSING]
    numbers = {i: number_of(top[i]) for i in filled if is_number(top[i])}
    below = {}
    for i in filled:
        cells = [row[i] for row in body[:200] if len(row) > i and row[i].lower() not in MISSING]
        values = [number_of(cell) for cell in cells if is_number(cell)]
        if 2 * len(values) > len(cells):
            below[i] = np.array(values)
    if not body or not words:
        return bool(body) and [top[i] for i in filled] == list(map(str, range(max(len(filled), 3))))
    above_numbers = any(i in below for i in words)
    if above_numbers and not numbers:
        return True
    if any(_comes_again(top, i, body) for i in words):
        return False
    if above_numbers or not numbers:
        return above_numbers or not any(re.search(r"\d[-/:.]\d", top[i]) for i in words)
    # Names such as years and wavelengths rise in order, and are far from the values below them.
    steps = np.diff(list(numbers.values()))
    if not (len(steps) and ((steps > 0).all() or (steps < 0).all()) and set(numbers) <= set(below)):
        return False
    far = [abs(numbers[i] - below[i].mean()) > 10 * np.ptp(below[i]) > 0 for i in numbers]
    fractions = all((below[i] % 1).any() and not numbers[i] % 1 for i in numbers)
    counting = len(set(steps)) == 1 and (len(numbers) > 3 or min(numbers.values()) == 0)
    return (len(body) > 2 and all(far)) or (counting and (fractions or len(numbers) > 5))


def _any(mask: pa.ChunkedArray) -> bool:
    return bool(pc.any(mask).as_py())


def _body(
    name: str,
    content: bytes,
    start: int,
    separator: str,
    width: int,
    most: int,
    header: list[str],
    quote: str = '"',
    escape: str | None = None,
) -> tuple[pa.Table, np.ndarray]:
    """The rows of data from line `start` on, as `width` columns of text, and their lines.

    Args:
        most: How many cells most rows have, with the empty ones at their end.
    """
    file = io.BytesIO(content)
    for _ in range(start - 1):
        file.readline()
    if separator == " " or f"{separator} {quote}".encode() in content:  # Arrow keeps such spaces.
        quoted = f"{quote}(?:[^{quote}]|{quote}{quote})*+{quote}"
        spaces = rf"(?m)(?:^|(?<=[{separator}]))(?: *({quoted})| +)"
        file = io.BytesIO(re.sub(spaces.encode(), rb"\1", file.read()))
    text, keys, odd = pa.py_buffer(file.getvalue())[file.tell() :], list(map(str, range(most))), {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=quote,
                escape_char=escape or False,
                newlines_in_values=quote.encode() in content,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"cannot read {name} ({error}): check its rows and quotes") from error
    rows = np.delete(np.arange(len(table) + len(odd)), list(odd))
    breaks = np.zeros(len(table) + len(odd), int)
    if quote.encode() in content:
        breaks[rows] = sum(pc.count_substring(cells, "\n").to_numpy() for cells in table.columns)
        breaks[list(odd)] = [row.count("\n") for row in odd.values()]
        if breaks.any() and not escape:  # A stray quote would swallow the rows that follow it.
            collections.deque(_sample(name, content, separator, strict=True), 0)
    lines, uneven = start + np.arange(len(breaks)) + np.cumsum(breaks) - breaks, {}
    for row, line in odd.items():
        reader = csv.reader([line], delimiter=separator, quotechar=quote, escapechar=escape)
        cells = [cell.strip() for cell in next(reader)]
        if any(cells) and not cells[0].startswith("#"):
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"line {lines[row]} of {name} has {len(cells)} cells, not {width}: correct it"
                )
            uneven[row] = dict(zip(keys, cells + [""] * most, strict=False))
    if uneven:
        rows = np.concatenate([rows, list(uneven)])
        table = pa.concat_tables([table, pa.Table.from_pylist([*uneven.values()], table.schema)])
        table, rows = table.take(np.argsort(rows)), np.sort(rows)
    for index, key in enumerate(keys):
        table = table.set_column(index, key, pc.utf8_trim_whitespace(table[index]))
    for cells in table.columns[width:]:
        for row in np.flatnonzero(pc.not_equal(cells, ""))[:1]:
            raise InputError(
                f"line {lines[rows[row]]} of {name} has {most} cells, not {width}: correct it"
            )
    kept = ~_not_data(table, header)
    if not kept.any():
        raise InputError(f"{name} has no rows")
    return (table if kept.all() else table.filter(kept)), lines[rows[kept]]


def _not_data(table: pa.Table, header: list[str]) -> np.ndarray:
    """Which rows are blank, comments or the header again."""
    blank = np.asarray(pc.equal(table[0], ""))
    if table.num_columns > 1:
        blank = blank | np.asarray(pc.starts_with(table[0], "#"))
    again = np.full(len(table), bool(header))
    for index, cells in enumerate(table.columns):
        if index and blank.any():
            blank = blank & np.asarray(pc.equal(cells, ""))
        if index < len(header) and again.any():
            again = again & np.asarray(pc.equal(cells, header[index]))
    return blank | again
