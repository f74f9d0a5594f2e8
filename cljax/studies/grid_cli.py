"""The command line of `cljax.grid`."""

import functools
from collections.abc import Sequence
from pathlib import Path

from cljax.checks import InputError, RunFailed
from cljax.experiment import cli
from cljax.experiment.store import folder
from cljax.io.stored_models import read_results
from cljax.model.settings import flag
from cljax.plugins import is_reference
from cljax.studies import grid_plan, report_cli, runner
from cljax.studies.grid_plan import Cell

_AXES = ("benchmark", "memory_size", "memory_per_class", "class_order")


def main(arguments: Sequence[str] | None = None) -> int:
    """Does what `python -m cljax.grid` does with these arguments, and returns the exit status."""
    parser = cli.Parser(
        prog="python -m cljax.grid",
        description="Runs every combination of methods, benchmarks, memories and class orders, and "
        "writes a report with a paper's table. The same command resumes.",
        epilog="Any other flag, such as --seeds, --sweep or --data, goes to cljax.train. A setting "
        "goes to the methods that have it. A sweep runs on the first class order, and the others "
        "take its choice.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--methods", "--method", nargs="+", required=True, metavar="NAME",
        help='each may have flags of its own, in quotes: "derpp --label-weight 1"')  # fmt: skip
    add("--names", nargs="+", metavar="NAME", help="what the table calls each method")
    add("--benchmarks", "--benchmark", nargs="+", dest="benchmark", metavar="NAME")
    memory = parser.add_mutually_exclusive_group().add_argument
    memory("--memory-sizes", "--memory-size", nargs="+", dest="memory_size", metavar="N")
    memory("--memory-per-class", nargs="+", metavar="N")
    add("--class-orders", "--class-order", nargs="+", dest="class_order", metavar="ORDER")
    add("--out", metavar="DIR", default="runs/grid", help="default: runs/grid")
    add("--resume", action="store_true", help="allowed, and never needed")
    add("--in-process", action="store_true",
        help="share this process, as a notebook that holds the accelerator must")  # fmt: skip
    report_cli.add_table_flags(parser)

    def command() -> None:
        parsed, shared = parser.parse_known_args(arguments)
        if arguments is None and not parsed.in_process and is_reference(" ".join(parsed.methods)):
            import jax

            # The user's code is imported here too, and must leave the device to the runs.
            jax.config.update("jax_platforms", "cpu")
        axes = {flag(name): values for name in _AXES if (values := getattr(parsed, name))}
        cells = grid_plan.cells(parsed.methods, parsed.names, axes, shared)
        for cell in cells:  # A bad flag shows now, and not hours in.
            try:
                if cli.parse(cell.arguments) is None:
                    return
            except InputError as error:
                raise InputError(f"{cell.name}: {error}") from error
        out = Path(parsed.out).expanduser()
        if folder.has_progress(out):
            raise InputError(f"{out} holds a run of cljax.train: change --out")
        with folder.locked(out):
            grid_plan.record(out, cells)
            failed = runner.run_all(_jobs(cells, out, parsed.in_process))
            reported = [name for name in grid_plan.read(out) if _has_results(out / name)]
            # Results that a failed run still has are of other settings, data or code.
            if reported and not set(reported).intersection(failed):
                from cljax.studies.report_files import write_report

                write_report([str(out)], None, out / "report", parsed.metrics, parsed.spread)
        if failed:
            raise RunFailed(
                f"{len(failed)} of {len(cells)} runs failed: the same command tries them again"
            )

    return cli.exit_status(command)


def _jobs(cells: Sequence[Cell], out: Path, in_process: bool) -> list[runner.Job]:
    """A job for each run. One that finished with other settings, data or code is refused first."""

    def train(cell: Cell) -> None:
        runner.train(_command(cell, out), out / f"{cell.folder}.log", in_process)

    ended = [
        cell
        for cell in cells
        if _has_results(out / cell.folder) and _has_results(out / (cell.tuned_by or cell.folder))
    ]
    if ended:
        runner.check_finished([_command(cell, out) for cell in ended], in_process)
    return [
        runner.Job(cell.folder, None if cell in ended else functools.partial(train, cell))
        for cell in cells
    ]


def _command(cell: Cell, out: Path) -> runner.Command:
    if cell.tuned_by:
        if not _has_results(out / cell.tuned_by):
            raise RunFailed(f"it takes its settings from {cell.tuned_by}, which has not finished")
        cell = cell.with_winner(read_results(out / cell.tuned_by)["sweep"]["winner"])
    return [*cell.arguments, "--out", str(out / cell.folder), "--resume"]


def _has_results(path: Path) -> bool:
    try:
        return bool(folder.read_results(path))
    except InputError:  # They are missing or damaged, and running the command writes them.
        return False
