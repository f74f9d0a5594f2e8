"""A report's folder: the tables in each format, the figures, and one page that holds them all."""

import base64
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from cljax.checks import InputError
from cljax.experiment import plots
from cljax.io import atomic
from cljax.studies import comparison, figures, finished, writers
from cljax.studies.estimates import Spread
from cljax.studies.report_tables import paired_table, paper_table, settings_table

_MARK = ".cljax-report"
"""Lists the files that a report wrote."""


def write_report(
    paths: Sequence[str],
    names: Sequence[str] | None,
    out: Path,
    metrics: Sequence[str] | None,
    spread: Spread,
) -> None:
    """Writes the report, and prints its warnings and its main table."""
    warnings: list[str] = []
    runs = finished.load(paths, names, warnings.append)
    paper, groups = paper_table(runs, metrics, spread), comparison.comparable(runs)
    texts = {
        "paper-table.md": writers.markdown(paper),
        "paper-table.tex": writers.latex(paper),
        "paper-table.csv": writers.spreadsheet(paper.records),
    }
    files: dict[str, bytes] = {}
    tables, sections, markdown, latex = [], [], [], []
    for number, (title, members) in enumerate(groups.items(), 1):
        prefix = f"{title}: " if len(groups) > 1 else ""
        warnings += [prefix + warning for warning in comparison.warnings(members)]
        table = paired_table(title, members, spread)
        tables.append(table)
        markdown.append(writers.markdown(replace(table, caption=prefix + table.caption)))
        latex.append(writers.latex(replace(table, caption=f"{title}. {table.caption}")))
        pictures = {}
        for name, draw in figures.FIGURES.items():
            if (figure := draw(members)) is not None:
                if prefix:
                    figure.suptitle(plots.as_text(title))
                stem = name if number == 1 else f"{name}-{number}"
                files |= {f"{stem}.png": plots.png(figure), f"{stem}.pdf": plots.pdf(figure)}
                pictures[name] = draw.__doc__, files[f"{stem}.png"]
        sections.append((title, table, pictures, settings_table(members)))
    figure_count = len(files) // 2
    texts["table.md"] = "\n".join(markdown)
    texts["table.tex"] = "\n".join(latex)
    texts["table.csv"] = writers.spreadsheet([each for t in tables for each in t.records])
    texts["report.html"] = _page(paper=paper, sections=sections, warnings=warnings)
    _replace_report(out, files | {n: text.encode(errors="replace") for n, text in texts.items()})

    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print((tables[0] if len(tables) == 1 and not metrics else paper).for_terminal())
    print(
        f"wrote report.html, paper-table and table (.md, .tex, .csv), and {figure_count} figures "
        f"in {out}"
    )


def _page(**contents: Any) -> str:
    """One HTML file, which loads nothing and runs no script."""
    source = resources.files("cljax.studies").joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, keep_trailing_newline=True)
    return template.render(
        contents, base64=base64.b64encode, is_bold=lambda cell: isinstance(cell, writers.Bold)
    )


def _replace_report(out: Path, files: dict[str, bytes]) -> None:
    """Replaces an earlier report, with its figures, but never a file of the user's."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in out.iterdir()}
        ours = (out / _MARK).read_text("utf-8").split() if _MARK in present else []
        if taken := sorted((present & files.keys()).difference(ours)):
            raise InputError(f"{out / taken[0]} is not from a report: move it, or change --out")
        for name in present.intersection(ours):
            (out / name).unlink()
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}): change --out") from error
    for name, content in {_MARK: "\n".join(files).encode(), **files}.items():
        atomic.write_bytes(out / name, content)
