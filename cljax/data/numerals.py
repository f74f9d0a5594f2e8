"""Numbers as tables spell them: with a decimal point or comma, and perhaps grouped in thousands."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cljax.checks import InputError


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group} \u00a0\u202f'’]\d{{3}})+)"
    return re.compile(rf"[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?")


_STYLES = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_PLAIN = {
    "point": str.maketrans("−", "-", ", \u00a0\u202f'’"),
    "comma": str.maketrans("−,", "-.", ". \u00a0\u202f'’"),
}
_SWITCHES = {"true": "1", "false": "0"}


def is_number(cell: str) -> bool:
    return cell.lower() in _SWITCHES or any(style.fullmatch(cell) for style in _STYLES.values())


class Numbers:
    """Reads the columns of one table, all in one style.

    Args:
        decimal: "point", "comma", or "auto" to tell from the `columns`.
    """

    def __init__(
        self, path: Path, lines: Sequence[int], decimal: str, columns: Iterable[Sequence[str]]
    ) -> None:
        self._path, self._lines = path, lines
        self._style = self._style_of(columns) if decimal == "auto" else decimal

    def read(self, name: str, cells: Sequence[str]) -> np.ndarray:
        values = dict.fromkeys(cells, 0.0)
        for cell in values:
            text = _SWITCHES.get(cell.lower(), cell)
            plain = text.translate(_PLAIN[self._style])
            if not (_STYLES[self._style].fullmatch(text) and abs(float(plain)) < 3e38):
                raise InputError(
                    f"line {self._lines[cells.index(cell)]} of {self._path} has {cell!r} in column "
                    f"{name!r}, which is not a finite number with a decimal {self._style}: "
                    "correct it, or see --ignore-columns and --decimal"
                )
            values[cell] = float(plain)
        return np.array([values[cell] for cell in cells])

    def _style_of(self, columns: Iterable[Sequence[str]]) -> str:
        doubt = None
        for cells in columns:
            for line, cell in zip(self._lines, cells, strict=True):
                if "," in cell or "." in cell:
                    fitting = [name for name, style in _STYLES.items() if style.fullmatch(cell)]
                    if len(fitting) == 1:
                        return fitting[0]
                    if fitting and "," in cell:
                        doubt = doubt or f"line {line} of {self._path} has {cell}"
        if doubt:
            raise InputError(f"{doubt}, which reads two ways: give --decimal point or comma")
        return "point"
