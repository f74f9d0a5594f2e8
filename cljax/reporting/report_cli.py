"""The command line of `cljax.report`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from cljax.checks import InputError
from cljax.experiment.cli import Parser, exit_status
from cljax.experiment.store import atomic

_MARK = ".cljax-report"


def main(arguments: Sequence[str] | None = None) -> int:
    """Does what `python -m cljax.report` does with these arguments, and returns the exit status."""
    parser = Parser(
        prog="python -m cljax.report",
        description="Compares finished runs: a table, figures and one HTML page. Differences are "
        "from the first run, over the seeds that both have.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="folders of cljax.train")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="what to call each run")
    parser.add_argument("--out", metavar="DIR", default="runs/report", help="default: runs/report")

    def command() -> None:
        parsed = parser.parse_args(arguments)
        _report(parsed.runs, parsed.names, Path(parsed.out).expanduser())

    return exit_status(command)


def _report(paths: Sequence[str], names: Sequence[str] | None, out: Path) -> None:
    from cljax.experiment import plots
    from cljax.reporting import comparison, figures, finished, page, writers

    loaded = finished.load(paths, names)
    warnings, table = comparison.warnings(loaded), comparison.table(loaded)
    files = {
        "table.md": writers.markdown(*table.cells()).encode() + b"\n",
        "table.tex": writers.latex(*table.cells()).encode(),
        "table.csv": writers.spreadsheet(table.records()).encode("utf-8-sig"),
    }
    pictures = {}
    for name, draw in figures.FIGURES.items():
        if (figure := draw(loaded)) is not None:
            files |= {f"{name}.png": plots.png(figure), f"{name}.pdf": plots.pdf(figure)}
            pictures[name] = draw.__doc__ or "", files[f"{name}.png"]
    files["report.html"] = page.page(loaded, table, warnings, pictures).encode()
    _write(out, files, [f"{name}.{form}" for name in figures.FIGURES for form in ("png", "pdf")])
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(writers.terminal(*table.cells()), table.caption, sep="\n\n")
    print(f"wrote report.html, table.md, .tex and .csv, and {len(pictures)} figures in {out}")


def _write(out: Path, files: dict[str, bytes], figures: Sequence[str]) -> None:
    """Replaces an earlier report, with its figures, but never a file of the user's."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if (out / _MARK).exists():
            for name in figures:
                (out / name).unlink(missing_ok=True)
        elif taken := [name for name in (*files, *figures) if (out / name).exists()]:
            raise InputError(f"{out / taken[0]} is not from a report: move it, or change --out")
        (out / _MARK).touch()
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}): change --out") from error
    for name, content in files.items():
        atomic.write_bytes(out / name, content)
