"""A results table as Markdown, LaTeX and CSV. Whatever a user typed stays text."""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from pylatexenc.latexencode import unicode_to_latex

from cljax.experiment.results_table import Table
from cljax.spreadsheets import inert

# What LaTeX can set with no package and its default fonts. A test compiles them all.
_TYPESET = re.compile(r"(?![¸«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų])[ -~\xa0-\u017eΑ-ΡΣ-Ωα-ω–—‘’“”†‡•…←↑→↓−√∞≈≠≤≥]")
# After a row's closing backslashes, LaTeX would take a bare bracket or star for their argument.
_SIGNS = {"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}


class Bold(str):
    """A cell that Markdown and LaTeX set in bold."""


def markdown(table: Table) -> str:
    """The table, and its caption below it."""

    def escaped(text: str) -> str:
        plain = re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)
        return f"**{plain}**" if isinstance(text, Bold) else plain

    safe = Table([*map(escaped, table.header)], [[*map(escaped, row)] for row in table.rows])
    return f"{safe.laid_out('pipe')}\n\n{escaped(table.caption)}\n"


def spreadsheet(records: Sequence[dict[str, Any]]) -> str:
    """CSV, with the mark by which Excel knows UTF-8. Text that looks like a formula is inert."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return inert(value)
        return "" if math.isnan(value) else value

    text = io.StringIO()
    rows = [*records[:1], *(record.values() for record in records)]
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return "\ufeff" + text.getvalue()


def latex(table: Table) -> str:
    """A tabular for booktabs, with the caption as a comment."""
    corner, *headings = table.header
    levels = table.levels or [headings]
    lines = [r"% Needs \usepackage{booktabs}.", f"% {_as_latex(table.caption)}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * len(headings)}}}", r"\toprule"]
    for depth in range(1, len(levels)):
        lines += _joined_headings(levels[:depth])
    header, *body = (
        " & ".join(map(_as_latex, row)) + r" \\" for row in ([corner, *levels[-1]], *table.rows)
    )
    return "\n".join([*lines, header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _joined_headings(levels: Sequence[Sequence[str]]) -> list[str]:
    """The lines of the last level, in which neighbours that agree on every level are joined."""
    spans, rules, column = [""], [], 2
    for labels, members in itertools.groupby(zip(*levels, strict=True)):
        width = len(list(members))
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{_as_latex(labels[-1])}}}")
        if labels[-1]:
            rules.append(rf"\cmidrule(lr){{{column}-{column + width - 1}}}")
        column += width
    return [" & ".join(spans) + r" \\", *rules]


def _as_latex(cell: str) -> str:
    """A character that LaTeX would stop at is shown by its number, as in (U+4E2D)."""

    def sign(character: str) -> str:
        if not _TYPESET.fullmatch(character):
            return f"(U+{ord(character):04X})"
        return _SIGNS.get(character) or unicode_to_latex(character)

    text = "".join(map(sign, unicodedata.normalize("NFC", cell)))
    text = re.sub(r"(^|\{\[\}|, )-(?=\d)", r"\1$-$", text)
    text = re.sub(r"-(?=-)", "-{}", text)  # Or a flag's two hyphens would become a dash.
    return rf"\textbf{{{text}}}" if isinstance(cell, Bold) else text
