"""The values in a table's cells: numbers and dates, as people spell them, and gaps."""

import datetime
import re
import warnings
from collections.abc import Mapping, Sequence

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cljax.checks import InputError
from cljax.data.readers.frames import Cells, Frame

NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "<na>", "?")
MISSING = (*NO_VALUE, "none", "nat", "-", "–", "—", "--", ".", "\\n")
"""The gaps among numbers and dates. As a category or a label, "none" or "-" is a value."""
UNITS = "%$€£¥₹"

_GROUPING = " \u00a0\u202f'’"
_SWITCHES = {"true": "1", "false": "0"}
_EPOCH = datetime.datetime(1970, 1, 1)
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2(?:\d{4}|\d\d)(?!\d)")
_DATE = re.compile(
    r"(\d{4}([-/.]\d{1,2}[-/.]\d{1,2}|[-/]\d\d$)|\d{1,2}[-/]\d{1,2}[-/](\d\d){1,2}"
    r"|\d{1,2}\.\d{1,2}\.\d{4}|\d\d\.\d\d\.\d\d|\d{1,2}:\d\d"
    rf"|(\w+,? )?(\d{{1,2}}\w*\.?[- /])?({_MONTHS})[a-z]*\.?,?[- /](\d{{1,2}}\w*,? )?\d{{2,4}})"
    r"(,?[ T:].{0,30})?",
    re.IGNORECASE,
)


def _spelling(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GROUPING}]\d{{3}})+)"
    return rf"^[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


_STYLES = {"point": _spelling(".", ","), "comma": _spelling(",", ".")}
_NUMBER = re.compile("|".join(_STYLES.values()))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.match(_bare(cell))) or cell.lower() in _SWITCHES


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def number_of(cell: str) -> float:
    """One cell's value, with a decimal point if it can have one."""
    text = _SWITCHES.get(cell.lower(), _bare(cell))
    marks = (",", "") if re.match(_STYLES["point"], text) else (".", ",")
    text = re.sub(f"[{marks[0]}{_GROUPING}]", "", text)
    return float(text.replace(marks[1] or ".", ".").replace("−", "-"))


def _bare(cell: str) -> str:
    return re.sub(rf"\s*[{UNITS}]\s*", "", cell, count=1)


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


def settle_decimals(
    frames: Sequence[Frame], names: Sequence[str], given: str, stored: Mapping[str, str]
) -> dict[str, str]:
    """Gives each table its decimal mark, and returns those in use by separator.

    A table with only numbers such as 1.200 follows the others that have its separator.
    """
    found = dict(stored)
    clues = [
        _clue(f, names) if given == "auto" and f.separator not in found else "" for f in frames
    ]
    for frame, clue in zip(frames, clues, strict=True):
        others = {
            other
            for each, other in zip(frames, clues, strict=True)
            if each.separator == frame.separator and other in _STYLES
        }
        if given != "auto" or frame.separator in stored:
            frame.decimal = stored[frame.separator] if given == "auto" else given
        elif clue in _STYLES or len(others) == 1:
            frame.decimal = clue if clue in _STYLES else others.pop()
        elif clue and ("," in clue.rpartition(" has ")[2] or others):
            raise InputError(f"{clue}, which reads two ways: give --decimal point or comma")
        elif clue and frame.separator == ";":
            frame.notes.append(f"{clue}, read with a decimal point (--decimal overrules)")
        if clue or given != "auto":
            found.setdefault(frame.separator, frame.decimal)
        if clue and frame.decimal == "comma":
            frame.notes.append(f"{frame.name} has decimal commas (--decimal overrules)")
    return found


def _clue(frame: Frame, names: Sequence[str]) -> str:
    """The style that only one can fit, or else where a number reads two ways, or nothing."""
    doubts: dict[str, str] = {}
    for part in (frame[:200], frame):
        for name in filter(frame.find, names):
            if not is_text(cells := part.cells(name)):
                continue
            marked = pc.or_(pc.match_substring(cells, ","), pc.match_substring(cells, "."))
            if not (rows := np.flatnonzero(pc.fill_null(marked, False))).size:
                continue
            cells = pc.utf8_trim(cells.take(rows), UNITS + _GROUPING[:3])
            point, comma = (
                np.asarray(pc.match_substring_regex(cells, s)) for s in _STYLES.values()
            )
            if (point != comma).any():
                return "point" if point[np.argmax(point != comma)] else "comma"
            for mark in ",.":
                for row in np.flatnonzero(point & np.asarray(pc.match_substring(cells, mark)))[:1]:
                    line = f"{frame.unit} {part.lines[rows[row]]} of {frame.name}"
                    doubts.setdefault(mark, f"{line} has {cells[int(row)]}")
    return doubts.get(",", doubts.get(".", ""))


def numbers(frame: Frame, name: str, unit: str = "") -> np.ndarray:
    """A column as float64, with NaN for a gap."""
    cells = frame.cells(name)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    if any(is_kind(cells.type) for is_kind in kinds):
        values = cells.cast(pa.float64(), safe=False).to_numpy()
    else:
        cells = as_text(frame, name)
        if unit:
            cells = pc.utf8_trim_whitespace(pc.replace_substring(cells, unit, ""))
        values = _parsed(frame, name, cells)
    frame.refuse(name, np.abs(values) > 3e38, "which is not a finite float32: correct it")
    return values


def _parsed(frame: Frame, name: str, cells: Cells) -> np.ndarray:
    """Plain numbers take one cast. Only other spellings pay for being checked and rewritten."""
    if frame.decimal == "point" and (values := _cast(cells, pa.float64())) is not None:
        return values.to_numpy()
    cells = _less_gaps(pc.utf8_lower(cells))
    if frame.decimal == "point" and (values := _cast(cells, pa.float64())) is not None:
        return values.to_numpy()
    for word, digit in _SWITCHES.items():
        cells = pc.if_else(pc.equal(cells, word), pa.scalar(digit, cells.type), cells)
    fits = pc.match_substring_regex(cells, _STYLES[frame.decimal].replace(r"\d", r"\p{Nd}"))
    frame.refuse(
        name,
        ~np.asarray(pc.fill_null(fits, True)),
        f"which is not a number with a decimal {frame.decimal}: correct it, or see --decimal, "
        "--category-columns and --ignore-columns",
    )
    group = "," if frame.decimal == "point" else "."
    cells = pc.replace_substring_regex(cells, f"[{group}{_GROUPING}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
    if (values := _cast(cells, pa.float64())) is not None:
        return values.to_numpy()
    return np.array([float(cell or "nan") for cell in cells.to_pylist()])  # Other scripts' digits.


def _less_gaps(cells: Cells) -> Cells:
    gaps = pc.is_in(pc.utf8_lower(cells), pa.array(MISSING, cells.type))
    return pc.if_else(gaps, pa.scalar(None, cells.type), cells)


def _cast(cells: Cells, kind: pa.DataType) -> Cells | None:
    try:
        cells[:100].cast(kind)  # A cast is slow to fail on many cells.
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def date_order(frames: Sequence[Frame], name: str) -> str:
    """Whether the "day" or the "month" comes first in a column's dates, if any needs to know."""
    doubt = None
    for frame in frames:
        if is_text(frame.cells(name)):
            cells = pc.unique(frame.cells(name))
            cells = cells.filter(pc.match_substring_regex(cells, r"^\d\d?[-/.]\d\d?[-/.]"))
            for found in filter(None, map(_DAY_AND_MONTH.match, cells.to_pylist())):
                if int(found[1]) > 12 or int(found[3]) > 12 or found[2] == ".":
                    return "month" if int(found[3]) > 12 else "day"
                if int(found[1]) != int(found[3]):
                    doubt = doubt or f"{frame.name} has {found[0]} in column {name!r}"
    if doubt:
        raise InputError(f"{doubt}, which reads two ways: give --date-order day or month")
    return ""


def seconds(frame: Frame, name: str, order: str) -> np.ndarray:
    """A column's dates as seconds since 1970, in UTC where they have a zone. NaN is a gap."""
    cells = frame.cells(name)
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        cells = _less_gaps(as_text(frame, name))
    for zone in (None, "UTC"):  # ISO 8601 needs no guess.
        kind = pa.timestamp("us", zone)
        if (found := _cast(cells, kind) if is_text(cells) else cells.cast(kind, False)) is not None:
            return found.cast(pa.int64()).cast(pa.float64(), False).to_numpy() / 1e6
    order = order or date_order([frame], name)
    texts, codes = distinct(frame, name)
    with warnings.catch_warnings(action="error", category=dateutil.parser.UnknownTimezoneWarning):
        values = np.array([_second(text, order) for text in texts])[codes]
    first = f" with the {order} first" if order else ""
    frame.refuse(
        name, np.isinf(values), f"which is not a date{first}: correct it, or see --date-order"
    )
    return values


def _second(text: str, order: str) -> float:
    """NaN for a gap, and infinity for what is not a date."""
    if text.lower() in MISSING:
        return np.nan
    found = _DAY_AND_MONTH.match(text)
    if not is_date(text) or (found and int(found[3 if order == "day" else 1]) > 12):
        return np.inf
    try:
        date = dateutil.parser.parse(text, default=_EPOCH, dayfirst=bool(found) and order == "day")
        return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
    except (ValueError, OverflowError, dateutil.parser.UnknownTimezoneWarning):
        return np.inf


def sample(frame: Frame, name: str, size: int) -> list[str]:
    """Cells from all over a column, less its gaps."""
    column = frame.cells(name)
    for step in (max(len(frame) // size, 1), 1):
        part = Frame(name=frame.name, columns={name: column[::step]}, lines=frame.lines[::step])
        if len(found := _less_gaps(as_text(part, name)).drop_null()):
            break
    return found[:: max(len(found) // size, 1)].to_pylist()


def unit_of(frames: Sequence[Frame], name: str) -> str:
    """The sign of a currency, or of per cent, that a column's numbers carry."""
    texts = (cell for frame in frames for cell in sample(frame, name, 20))
    found = re.search(f"[{UNITS}]", "".join(texts))
    return found[0] if found else ""
