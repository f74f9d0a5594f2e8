"""The values in a table's cells: numbers, dates and gaps, with one format for a whole column."""

import collections
import contextlib
import datetime
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import UnknownTimezoneWarning

from cljax.checks import InputError
from cljax.data.readers.frames import Cells, Frame

NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "<na>", "?")
MISSING = (*NO_VALUE, "none", "nat", "-", "–", "—", "--", ".", "\\n")
"""The gaps among numbers and dates. As a category or a label, "none" or "-" is a value."""

_UNIT = re.compile(r"\s*([%$€£¥₹])\s*")
_GROUPING = " \u00a0\u202f'’"
_NUMBER = re.compile(
    rf"[-+−]?(?=[.,]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[,{_GROUPING}]\d{{3}})+)(\.\d*)?([eE][-+]?\d+)?"
)
_SWAPPED = str.maketrans(",.", ".,")
_DECIMALS = {
    ",": r"^\W*[1-9]\d?\d?,\d{3}\W*$",
    ".": r"^\W*[1-9]\d?\d?\.\d{3}\W*$",
    "point": rf"^\W*[\d,{_GROUPING}]*(\.\d+([eE].?\d+)?|,\d{{3}},\d{{3}})\W*$",
    "comma": rf"^\W*[\d.{_GROUPING}]*(,\d+([eE].?\d+)?|\.\d{{3}}\.\d{{3}})\W*$",
}
"""Numbers whose mark reads two ways, and then those that need a decimal point or comma."""
_ORDERS = {
    "day": r"^(1[3-9]|[23]\d)[-/.]\d\d?[-/.]\d",
    "month": r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]\d",
    "same": "|".join(rf"^0?{month}[-/.]0?{month}[-/.]" for month in range(1, 13)),
    "dotted": r"^\d\d?\.\d\d?\.\d",
    "unknown": r"^\d\d?[-/]\d\d?[-/]\d",
}
_EPOCH = datetime.datetime(1970, 1, 1)
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(
    r"(\d{4}([-/.]\d{1,2}[-/.]\d{1,2}|[-/]\d\d$)|\d{1,2}[-/]\d{1,2}[-/](\d\d){1,2}"
    r"|\d{1,2}\.\d{1,2}\.\d{4}|\d\d\.\d\d\.\d\d|\d{1,2}:\d\d"
    rf"|(\w+,? )?(\d{{1,2}}\w*\.?[- /])?({_MONTHS})[a-z]*\.?,?[- /](\d{{1,2}}\w*,? )?\d{{2,4}})"
    r"(,?[ T:].{0,60})?",
    re.IGNORECASE,
)


def number_of(cell: str, decimal: str = "") -> float:
    """A cell's value, or NaN. With no mark given, a point is tried and then a comma."""
    text = {"true": "1", "false": "0"}.get(cell.lower()) or _UNIT.sub("", cell, count=1)
    for mark in [decimal] if decimal else ["point", "comma"]:
        if found := _NUMBER.fullmatch(text.translate(_SWAPPED) if mark == "comma" else text):
            return float(re.sub(f"[,{_GROUPING}]", "", found[0]).replace("−", "-"))
    return math.nan


def is_number(cell: str) -> bool:
    return not math.isnan(number_of(cell))


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def is_text(cells: Cells) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def as_text(frame: Frame, name: str) -> Cells:
    """A column as text, with "" for a gap."""
    cells = frame.cells(name)
    try:
        return pc.fill_null(cells if is_text(cells) else cells.cast(pa.large_string()), "")
    except pa.ArrowException as error:
        raise InputError(
            f"column {name!r} of {frame.name} holds {cells.type}, not one value in each row: give "
            "its lists one length, or name it in --ignore-columns"
        ) from error


def distinct(frame: Frame, name: str) -> tuple[list[str], np.ndarray]:
    """A column's different texts as they first come, and each row's index into them."""
    cells = as_text(frame, name)
    values = pc.unique(cells)
    return values.to_pylist(), pc.index_in(cells, values).to_numpy()


def sample(frame: Frame, name: str, size: int) -> list[str]:
    """Cells from all over a column, less its gaps."""
    column = frame.cells(name)
    for step in (max(len(frame) // size, 1), 1):
        part = pa.chunked_array([chunk[::step] for chunk in column.chunks], column.type)
        if len(
            found := _less_gaps(as_text(replace(frame, columns={name: part}), name)).drop_null()
        ):
            break
    return found[:: max(len(found) // size, 1)].to_pylist()


def unit_of(frames: Sequence[Frame], name: str) -> str:
    """The sign of a currency, or of per cent, that a column's numbers carry."""
    found = _UNIT.search("".join(cell for frame in frames for cell in sample(frame, name, 20)))
    return found[1] if found else ""


def settle_decimals(
    frames: Sequence[Frame], names: Sequence[str], given: str, stored: Mapping[str, str]
) -> dict[str, str]:
    """Gives each table its decimal mark, and returns those in use by separator.

    A table with only numbers such as 1.200 follows the others here that have its separator. The
    `stored` mark of earlier tables is too little reason to make that a thousand times larger.
    """
    shown = {f: _shown(f, names, _DECIMALS, ("point", "comma")) for f in frames if not f.decimal}
    for frame, places in shown.items():
        frame.decimal = next((mark for mark in places if mark in ("point", "comma")), "")
        if given not in ("auto", *places) and frame.decimal:
            raise InputError(f"{places[frame.decimal]}, with no decimal {given}: see --decimal")
        frame.decimal = frame.decimal if given == "auto" else given
    clear = {(frame.separator, frame.decimal) for frame in frames if frame.decimal}
    for frame, places in shown.items():
        if not frame.decimal and (place := places.get(",") or places.get(".")):
            marks = {mark for separator, mark in clear if separator == frame.separator}
            earlier = stored.get(frame.separator)
            if "," in places:  # Between commas, or in Python, 1,200 is likely to be thousands.
                may_follow = earlier == "comma" or (earlier and frame.separator in ("", ","))
            else:
                may_follow = earlier != "comma"
            marks = marks or ({earlier or "point"} if may_follow else set())
            if len(marks) != 1:
                raise InputError(f"{place}, which reads two ways: give --decimal point or comma")
            frame.decimal = marks.pop()
        is_guess = "point" not in places and ("," in places or frame.separator == ";")
        if frame.decimal == "comma" or (frame.decimal and is_guess and given == "auto"):
            frame.notes.append(f"{frame.name} has decimal {frame.decimal}s (--decimal overrules)")
    return {f.separator: f.decimal for f in reversed(frames) if f.decimal} | dict(stored)


def date_order(frames: Sequence[Frame], name: str, earlier: str = "") -> str:
    """Whether the "day" or the "month" comes first in a column's dates, if any needs to know."""
    places: dict[str, str] = {}
    for frame in frames:
        if declared := frame.date_orders.get(frame.find(name) or ""):
            return declared
        places |= _shown(frame, [name], _ORDERS, ("day", "month"))
    own = next((order for order in places if order in ("day", "month")), "")
    if own and earlier and earlier not in places:
        raise InputError(f"{places[own]}, with the {own} first, unlike before: see --date-order")
    order = earlier or own or ("day" if "dotted" in places else "")
    if not order and "unknown" in places:
        place = places["unknown"]
        raise InputError(f"{place}, which reads two ways: give --date-order day or month")
    return order


def _shown(
    frame: Frame, names: Sequence[str], formats: Mapping[str, str], clear: Sequence[str]
) -> dict[str, str]:
    """The formats that some columns hold, commonest first, and the place of a cell of each.

    A cell has the first format that it fits. The first rows suffice if they hold a `clear` one.
    """
    counts, places = collections.Counter[str](), {}
    for rows in (200, None):
        for name in (n for n in names if frame.find(n) and is_text(frame.cells(n))):
            texts = pc.unique(frame.cells(name)[:rows]).drop_null()
            for key, pattern in formats.items():
                fits = pc.match_substring_regex(texts, pattern)
                counts[key] += fits.true_count
                if fits.true_count and key not in places:
                    row = pc.index(frame.cells(name), texts.filter(fits)[0]).as_py()
                    places[key] = frame.place(name, row)
                texts = texts.filter(pc.invert(fits))
        if len(frame) <= 200 or places.keys() & clear:
            break
    return {key: places[key] for key, count in counts.most_common() if count}


def numbers(frame: Frame, name: str, unit: str = "") -> np.ndarray:
    """A column as float64, with NaN for a gap. The numbers replace any text, to free its memory."""
    cells, decimal = frame.cells(name), frame.decimal or "point"
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)

    def parse(text: str) -> float:
        sign = _UNIT.search(text)
        return math.nan if sign and sign[1] != unit else number_of(text, decimal)

    if is_typed := any(is_kind(cells.type) for is_kind in kinds):
        values = cells.cast(pa.float64(), safe=False).to_numpy()
    else:
        cells = as_text(frame, name)
        if decimal == "comma":  # A point then parts thousands, and must not be cast.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
        if (values := _cast(cells, pa.float64())) is None:
            remedy = "correct it, or see --decimal, --category-columns and --ignore-columns"
            values = _each(frame, name, parse, f"a number with a decimal {decimal}: {remedy}")
    frame.refuse(name, np.abs(values) > 3e38, "which is not a finite float32: correct it")
    if not is_typed:
        frame.columns[frame.find(name) or name] = pa.chunked_array([values])
    return values


def seconds(frame: Frame, name: str, order: str) -> np.ndarray:
    """A column's dates as seconds since 1970, in UTC where they have a zone. NaN is a gap."""
    cells = frame.cells(name)
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        cells = as_text(frame, name)
    for zone in (None, "UTC"):  # ISO 8601 needs no guess.
        if (values := _cast(cells, pa.timestamp("us", zone))) is not None:
            return np.where(np.isnat(values), np.nan, values.view(np.int64) / 1e6)
    order = date_order([frame], name, order)

    def parse(text: str) -> float:
        text = re.sub(r"(?i)(GMT|UTC) ?(?=[+-]\d)", "", text)  # dateutil would turn the sign round.
        dayfirst = order == "day" and not text[:4].isdecimal()
        if is_date(text) and not re.match(_ORDERS["month" if order == "day" else "day"], text):
            with contextlib.suppress(ValueError, OverflowError, UnknownTimezoneWarning):
                date = dateutil.parser.parse(text, dayfirst=dayfirst, default=_EPOCH)
                return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
        return math.nan

    first = f" with the {order} first" if order else ""
    with warnings.catch_warnings(action="error", category=UnknownTimezoneWarning):
        return _each(frame, name, parse, f"a date{first}: correct it, or see --date-order")


def _less_gaps(cells: Cells) -> Cells:
    """With nulls for gaps. Arrow 18's `if_else` would garble a slice of a column."""
    gaps = np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING, cells.type)), bool)
    return cells.take(pa.array(np.arange(len(cells)), mask=gaps))


def _cast(cells: Cells, kind: pa.DataType) -> np.ndarray | None:
    """Arrow's reading of a column, if every cell is plainly spelt or a gap."""
    for prepared in (lambda column: column, _less_gaps):
        with contextlib.suppress(pa.ArrowInvalid):
            prepared(cells[:100]).cast(kind, safe=False)  # A cast is slow to fail on many cells.
            return prepared(cells).cast(kind, safe=False).to_numpy()
    return None


def _each(frame: Frame, name: str, parse: Callable[[str], float], wanted: str) -> np.ndarray:
    """A column that Arrow cannot cast. Each spelling is parsed once."""
    texts, codes = distinct(frame, name)
    values = np.array(list(map(parse, texts)))
    gaps = np.array([text.lower() in MISSING for text in texts])
    frame.refuse(name, (np.isnan(values) & ~gaps)[codes], f"which is not {wanted}")
    return values[codes]
