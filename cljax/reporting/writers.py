"""A table of text in each format. Whatever a user typed stays text."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

Rows = Sequence[Sequence[str]]

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # After \\, these would be its arguments.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def terminal(header: Sequence[str], rows: Rows) -> str:
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        return "  ".join([cells[0] + gaps[0], *map(str.__add__, gaps[1:], cells[1:])])

    return "\n".join(map(line, (header, ["-" * width for width in widths], *rows)))


def markdown(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", c) for c in cells) + " |"

    return "\n".join(map(line, (header, ["---", *["---:"] * (len(header) - 1)], *rows)))


def latex(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"^-(?=\d)", "$-$", cell.translate(_LATEX)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    top = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"]
    body = [r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule"]
    return "\n".join([*top, *body, r"\end{tabular}", ""])


def spreadsheet(records: Sequence[dict[str, Any]]) -> str:
    """CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if value.lstrip().startswith(tuple("=+-@")) else value
        return "" if math.isnan(value) else value

    text = io.StringIO()
    csv.writer(text).writerows([*map(list, records[:1]), *(map(cell, r.values()) for r in records)])
    return text.getvalue()
