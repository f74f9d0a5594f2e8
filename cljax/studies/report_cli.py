"""The command line of `cljax.report`."""

from collections.abc import Sequence
from pathlib import Path

from cljax.terminal import Parser, exit_status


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
        from cljax.studies.report_files import write_report  # Matplotlib is slow to import.

        write_report(parsed.runs, parsed.names, out, parsed.metrics, parsed.spread)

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
