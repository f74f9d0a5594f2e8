"""The command lines of `cljax.predict` and `cljax.export`. They answer before JAX has loaded."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cljax.checks import InputError
from cljax.experiment.cli import Parser, exit_status
from cljax.experiment.store import folder

if TYPE_CHECKING:
    from cljax.serving.trained import Trained


def predict(arguments: Sequence[str] | None = None) -> int:
    """Runs `python -m cljax.predict` with these arguments, and returns the exit status."""
    parser = _parser("predict", "Labels files, folders and tables with a finished run.")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, folders or tables")
    parser.add_argument("--out", metavar="FILE.csv", required=True, help="a row for each input")
    parser.add_argument(
        "--transductive", action="store_true", help="with --support: let inputs inform one another"
    )

    def command() -> None:
        options = parser.parse_args(arguments)
        out, inputs = Path(options.out).expanduser(), [Path(p).expanduser() for p in options.inputs]
        if out.suffix.lower() != ".csv" or out.is_dir():
            raise InputError(f"--out names a file that ends in .csv, and {out} does not")
        if out.resolve() in [Path(p).resolve() for p in (*inputs, options.support or "")]:
            raise InputError(f"{out} is an input, and would be lost: change --out")
        if options.transductive and not options.support:
            raise InputError("--transductive is for an episodic run, with --support")
        run = _opened(options, transductive=options.transductive)
        from cljax.serving.labelling import label

        count, failed = label(
            run, inputs, out, lambda text: print("warning:", text, file=sys.stderr)
        )
        print(f"wrote {count:,} rows in {out}" + f"; {failed:,} could not be read" * bool(failed))
        if (threshold := run.novelty_threshold()) is not None:
            print(f"95% of the run's held-out examples have a novelty below {threshold:.4g}")

    return exit_status(command)


def export(arguments: Sequence[str] | None = None) -> int:
    """Runs `python -m cljax.export` with these arguments, and returns the exit status."""
    parser = _parser("export", "Writes a finished run's predictor, for JAX to run without cljax.")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")

    def command() -> None:
        options = parser.parse_args(arguments)
        out = Path(options.out).expanduser().resolve()
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise InputError(f"{out} already holds something: change --out")
        run = _opened(options)
        from cljax.serving.exporting import write

        print(f"wrote {', '.join(write(run, out))} in {out}")

    return exit_status(command)


def _parser(name: str, description: str) -> Parser:
    parser = Parser(prog=f"python -m cljax.{name}", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("run", metavar="RUN_DIR", help="a finished run of cljax.train")
    add("--support", metavar="PATH", help="for an episodic run: a few labelled examples")
    add("--seed", metavar="N", type=int, help="which of the run's seeds (default: the first)")
    add("--encoder", metavar="DIR", help="where the run's encoder is now, if it has moved")
    add("--allow-import", action="store_true", help="run your own code that the run names")
    return parser


def _opened(options: argparse.Namespace, transductive: bool = False) -> "Trained":
    folder.read_results(Path(options.run).expanduser())
    from cljax.experiment.run import cache_compilations
    from cljax.serving.trained import load_run

    cache_compilations()
    run = load_run(
        options.run, seed=options.seed, allow_import=options.allow_import, encoder=options.encoder
    )
    if options.support:
        run = run.adapt(Path(options.support).expanduser(), transductive=transductive)
    run.predictor()  # An episodic run with no support set is refused before anything is read.
    return run
