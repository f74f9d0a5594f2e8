"""Text tables, whose rows Arrow parses. It must be told the separator, and whether quotes count."""

import contextlib
import csv
import io
import itertools
import json
import re
import statistics
from collections.abc import Collection

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cljax.checks import InputError
from cljax.data.readers.cells import is_number
from cljax.data.readers.frames import folded
from cljax.data.readers.layout import Grid

_OTHER_SCRIPTS = ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949"]
_QUOTED = '"(?:[^"]++|"")*+"'


def in_utf8(name: str, content: bytes, encoding: str) -> tuple[bytes, list[str]]:
    """A text's bytes as UTF-8 with plain line ends, and a note if its encoding is a guess."""
    if content.isascii() and not (encoding or any(byte in content for byte in b"\0\r\x1a")):
        return content, []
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
    return text.encode(errors="backslashreplace"), notes


def grid_of(name: str, content: bytes, quotes: str, names: Collection[str]) -> Grid:
    """Every row of a text. Between tabs, quotes are text if they would not keep the rows whole."""
    if not content or content.isspace():
        raise InputError(f"{name} has no rows")
    separator, width = _separator(content, names)
    tidy = content
    if separator == " " or (b'"' in content and f'{separator} "'.encode() in content):
        padded = rf"(?<![^{separator}\n])(?: *({_QUOTED})| +)"  # Arrow would keep these spaces.
        tidy = re.sub(padded.encode(), rb"\1", content)
    if quotes == "no" or b'"' not in content:
        return _parsed(name, tidy if separator == " " else content, separator, width, "")
    may_be_text = quotes == "auto" and separator == "\t"
    line, doubt = _stray_quote(tidy, separator), "has a quote that does not wrap its cell"
    if line and not may_be_text:
        raise InputError(f"line {line} of {name} {doubt}: correct it, or give --quotes no")
    if not line:
        grid = _parsed(name, tidy, separator, width, '"')
        line, doubt = _joined_rows(grid, tidy), "has a quote that joins it to the next rows"
        may_be_text = may_be_text and width > 1
    if line and may_be_text:
        grid, doubt = _parsed(name, content, separator, width, ""), f"{doubt}, so quotes are text"
    if line and quotes == "auto":
        grid.notes.append(f"line {line} of {name} {doubt} (--quotes overrules)")
    return grid


def _separator(content: bytes, names: Collection[str]) -> tuple[str, int]:
    """The one that gives most rows one width, and that width. Names and numbers break ties."""
    file = io.BytesIO(content)
    head = [*file.readlines(100_000), *itertools.islice(file, 30)]
    lines = [line.decode() for line in head if line.strip()] or [""]
    lines = [line for line in lines if not line.startswith("#")] or lines
    is_one_column = folded(lines[0]).strip('"') in names
    ranks: dict[tuple[str, int], tuple[float, ...]] = {("\t", 1): (is_one_column, is_one_column)}
    for separator in "\t;,| ":
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # A very long cell ends the sample.
            rows.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        width = max(statistics.multimode(len(row) for row in rows if len(row) > 1), default=2)
        share = sum(len(row) == width for row in rows) / max(len(rows), 1)
        numeric = any(is_number(c.strip()) for row in rows[-2:] if len(row) > 1 for c in row)
        named = any(folded(c) in names for row in rows[:10] if len(row) > 1 for c in row)
        if separator == " ":  # Sentences have spaces too.
            is_clear = numeric and (named or len(rows[0]) > 1)
            if (numeric or named) and share > (0.5 if is_clear else 0.9):
                ranks[separator, width] = (named and share > 0.9, False, 0.5)
        elif share > 0.5 or named or (numeric and len(rows[-1]) == width):
            ranks[separator, width] = (named and share > 0.5, share > 0.5, numeric, share)
    return max(ranks, key=ranks.__getitem__)


def _stray_quote(content: bytes, separator: str) -> int:
    """The first line on which a cell opens with a quote and does not end with it, or else 0."""
    inside = rf"[^{separator}\n]"
    sound = re.match(rf'(?:[^"]++|(?<={inside})"|{_QUOTED} *?(?!{inside}))*+'.encode(), content)
    return content.count(b"\n", 0, sound.end()) + 1 if sound and sound.end() < len(content) else 0


def _joined_rows(grid: Grid, content: bytes) -> int:
    """The first row of several lines, if each line of each such row would make a whole row."""
    ends = np.append(grid.lines[1:], content.count(b"\n") + 2 - content.endswith(b"\n"))
    rows = np.flatnonzero(ends - grid.lines > 1)
    texts = content.split(b"\n") if rows.size else []
    joined = (text for row in rows for text in texts[grid.lines[row] - 1 : ends[row] - 1])
    widths = {text.count(grid.separator.encode()) + 1 for text in joined if text}
    return grid.lines[rows[0]] if widths == {len(grid.columns)} else 0


def _parsed(name: str, content: bytes, separator: str, width: int, quote: str) -> Grid:
    """Arrow sets aside the rows of another width. They are put back, cut or padded."""
    keys, uneven = list(map(str, range(width))), {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1] = row.text
        return "skip"

    try:
        columns = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=quote or False,
                newlines_in_values=bool(quote),
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        ).columns
        odd = list(csv.reader(uneven.values(), delimiter=separator, quotechar=quote or None))
    except (pa.ArrowInvalid, csv.Error) as error:
        raise InputError(f"cannot read {name} ({error}): check its rows and quotes") from error
    places, count = list(uneven), len(columns[0]) + len(odd)
    order = np.argsort(np.append(np.delete(np.arange(count), places), places))
    sizes, breaks = np.full(count, width), np.zeros(count, int)
    may_be_padded = not content.isascii() or any(s in content for s in b" \t" + quote.encode())
    for index, cells in enumerate(columns):
        if odd:
            added = pa.array([row[index] if index < len(row) else "" for row in odd], pa.string())
            cells = pa.chunked_array([*cells.chunks, added]).take(order)
        if quote:
            breaks += pc.count_substring(cells, "\n").to_numpy()
        columns[index] = pc.utf8_trim_whitespace(cells) if may_be_padded else cells
    for place, row in zip(places, odd, strict=True):
        sizes[place] = len(row) if "".join(row[width:]).strip() else min(len(row), width)
        breaks[place] = uneven[place].count("\n")
    lines = 1 + np.arange(count) + np.cumsum(breaks) - breaks
    if pc.any(pc.equal(columns[0], "")).as_py():  # Arrow gives a blank line a row of empty cells.
        sizes[np.array([not text.strip(b" ") for text in content.split(b"\n")])[lines - 1]] = 0
    return Grid(name=name, columns=columns, lines=lines, sizes=sizes, separator=separator)
