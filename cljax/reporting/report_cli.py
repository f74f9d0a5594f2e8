"""The command line of `cljax.report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from cljax.checks import InputError
from cljax.experiment.cli import Parser, exit_status
from cljax.io import atomic

_MARK = ".cljax-report"
"""Lists the files that a report wrote. An empty one stands for these:"""
_FIRST_FILES = [
    *("report.html", "table.md", "table.tex", "table.csv"),
    *(
        f"{name}.{form}"
        for name in (
            "accuracy-matrix",
            "learning-curves",
            "forgetting",
            "risks",
            "responsibilities",
            "calibration",
        )
        for form in ("png", "pdf")
    ),
]


def main(arguments: Sequence[str] | None = None) -> int:
    """Does what `python -m cljax.report` does with these arguments, and returns the exit status."""
    parser = Parser(
        prog="python -m cljax.report",
        description="Compares finished runs: a paper's table, paired differences, figures and one "
        "HTML page. Differences are from the first run on the same data, over the seeds that both "
        "have.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN_DIR", help="folders of cljax.train or cljax.grid")
    add("--names", nargs="+", metavar="NAME", help="what to call each run; equal names are pooled")
    add("--out", metavar="DIR", default="runs/report", help="default: runs/report")
    add_table_flags(parser)

    def command() -> None:
        parsed = parser.parse_args(arguments)
        out = Path(parsed.out).expanduser()
        report(parsed.runs, parsed.names, out, parsed.metrics, parsed.spread)

    return exit_status(command)


def add_table_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--metrics", nargs="+", metavar="NAME", help="those of results.json for the paper's table")
    add(
        "--spread",
        choices=("std", "interval"),
        default="std",
        help="what follows ±: the standard deviation (default), or a 95%% t interval",
    )


def report(
    paths: Sequence[str],
    names: Sequence[str] | None,
    out: Path,
    metrics: Sequence[str] | None,
    spread: Literal["std", "interval"],
) -> None:
    from cljax.experiment import plots
    from cljax.reporting import comparison, figures, finished, page, writers
    from cljax.reporting.paper_table import paper_table

    warnings: list[str] = []
    loaded = finished.load(paths, names, warnings.append)
    paper, tables = paper_table(loaded, metrics, spread), comparison.tables(loaded, spread)
    titles = [f"{table.title}: " * (len(tables) > 1) for table in tables]
    for title, table in zip(titles, tables, strict=True):
        warnings += [title + warning for warning in comparison.warnings(table.runs)]

    def markdown(table: Any, title: str = "") -> str:
        return (
            f"{writers.markdown(*table.cells())}\n\n{writers.as_markdown(title + table.caption)}\n"
        )

    texts = {
        "paper-table.md": markdown(paper),
        "paper-table.tex": paper.latex(),
        "paper-table.csv": "\ufeff" + writers.spreadsheet(paper.records()),
        "table.md": "\n".join(map(markdown, tables, titles)),
        "table.tex": "\n".join(
            writers.latex(*t.cells(), f"{t.title}. {t.caption}") for t in tables
        ),
        "table.csv": "\ufeff" + writers.spreadsheet([r for t in tables for r in t.records()]),
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    pictures: list[page.Pictures] = [{} for _ in tables]
    for index, table in enumerate(tables):
        for name, draw in figures.FIGURES.items():
            if (figure := draw(table.runs)) is not None:
                if len(tables) > 1:
                    figure.suptitle(plots.as_text(table.title))
                stem = name + f"-{index + 1}" * bool(index)
                files |= {f"{stem}.png": plots.png(figure), f"{stem}.pdf": plots.pdf(figure)}
                pictures[index][name] = draw.__doc__ or "", files[f"{stem}.png"]
    files["report.html"] = page.page(paper, tables, warnings, pictures).encode(errors="replace")
    _write(out, files)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    shown = tables[0] if len(tables) == 1 and not metrics else paper
    print(writers.terminal(*shown.cells()), shown.caption, sep="\n\n")
    print(
        f"wrote report.html, paper-table and table (.md, .tex, .csv), and "
        f"{sum(map(len, pictures))} figures in {out}"
    )


def _write(out: Path, files: dict[str, bytes]) -> None:
    """Replaces an earlier report, with its figures, but never a file of the user's."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        mark, present = out / _MARK, {path.name for path in out.iterdir()}
        ours = (mark.read_text("utf-8").split() or _FIRST_FILES) if mark.exists() else []
        if taken := sorted((present & files.keys()).difference(ours)):
            raise InputError(f"{out / taken[0]} is not from a report: move it, or change --out")
        for name in present.intersection(ours):
            (out / name).unlink()
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}): change --out") from error
    for name, content in {_MARK: "\n".join(files).encode(), **files}.items():
        atomic.write_bytes(out / name, content)
