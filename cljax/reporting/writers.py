"""A table of text in each format. Whatever a user typed stays text."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from cljax.spreadsheets import inert

Rows = Sequence[Sequence[Any]]


def terminal(header: Sequence[str], rows: Rows) -> str:
    return _table(header, rows, "simple")


def markdown(header: Sequence[Any], rows: Rows, *, escape: bool = True) -> str:
    """With `escape` false, the cells are Markdown already."""

    def cell(value: Any) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", value) if escape else str(value)

    return _table([*map(cell, header)], [[*map(cell, row)] for row in rows], "pipe", escape)


def latex(header: Sequence[str], rows: Rows) -> str:
    text = _table(header, rows, "latex_booktabs").replace("±", r"$\pm$").replace("|", r"\textbar{}")
    text = re.sub(r"[\[\]*]", r"{\g<0>}", text)  # After \\, these would be its arguments.
    text = re.sub(r"(?m)(^ +|& +)-(?=\d)", r"\1$-$", text)
    return f"% Needs \\usepackage{{booktabs}}.\n{text}\n"


def _table(header: Sequence[str], rows: Rows, form: str, figures: bool = True) -> str:
    aligned = ["left", *["right" if figures else "left"] * (len(header) - 1)]
    return tabulate(rows, header, form, disable_numparse=True, colalign=aligned)


def spreadsheet(records: Sequence[dict[str, Any]]) -> str:
    """CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return inert(value)
        return "" if math.isnan(value) else value

    text = io.StringIO()
    csv.writer(text).writerows([*map(list, records[:1]), *(map(cell, r.values()) for r in records)])
    return text.getvalue()
