"""The command lines of `cljax.predict` and `cljax.export`. They answer before JAX has loaded."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cljax.checks import InputError, blaming
from cljax.io import stored_models
from cljax.terminal import Parser, exit_status

if TYPE_CHECKING:
    from cljax.model.trained import Trained


_HEADER = r"input,prediction(,prediction_\d+)*,confidence,novelty(,novel,error)?"
_READING = {
    "header": ("auto", "yes", "no"),
    "quotes": ("auto", "yes", "no"),
    "decimal": ("auto", "point", "comma"),
    "date_order": ("day", "month"),
    "encoding": None,
}
"""The options in which a table may differ from those that the model learnt, and their values."""


def predict(arguments: Sequence[str] | None = None) -> int:
    """Runs `python -m cljax.predict` with these arguments, and returns the exit status."""
    parser = parser_of("predict", "Labels files, folders and tables with a model.")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, folders or tables")
    parser.add_argument("--out", metavar="FILE.csv", required=True, help="a row for each input")
    parser.add_argument(
        "--transductive", action="store_true", help="with --support: let inputs inform one another"
    )
    for name, values in _READING.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, choices=values, help="as in training (default: the model's)")

    def command() -> None:
        options = parser.parse_args(arguments)
        out, inputs = Path(options.out).expanduser(), [Path(p).expanduser() for p in options.inputs]
        if out.suffix.lower() != ".csv" or out.is_dir():
            raise InputError(f"--out names a file that ends in .csv, and {out} does not")
        if out.resolve() in [Path(p).resolve() for p in (*inputs, options.support or "")]:
            raise InputError(f"{out} is an input, and would be lost: change --out")
        if out.exists() and not _holds_predictions(out):
            raise InputError(f"{out} holds other data, which would be lost: change --out")
        if options.transductive and not options.support:
            raise InputError("--transductive is for an episodic run, with --support")
        run = opened(options, transductive=options.transductive)
        run.predictor()  # An episodic run with no support set is refused before anything is read.
        if given := {name: value for name in _READING if (value := getattr(options, name))}:
            run = replace(run, schema=run.schema.with_options(**given))
        from cljax.model.predictions import write

        count, failed = write(
            run, inputs, out, lambda text: print("warning:", text, file=sys.stderr)
        )
        unread = f"; {failed:,} could not be read, and hold only an error" if failed else ""
        print(f"wrote {count + failed:,} rows in {out}{unread}")
        if (threshold := run.novelty_threshold()) is not None:
            print(
                f"a row is novel if its novelty is above {threshold:.4g}, as 5% of known ones are"
            )

    return exit_status(command)


def export(arguments: Sequence[str] | None = None) -> int:
    """Runs `python -m cljax.export` with these arguments, and returns the exit status."""
    parser = parser_of("export", "Writes a model's predictor, to run without cljax.")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--format", choices=("jax", "onnx"), default="jax", help="what runs it (default: jax)"
    )

    def command() -> None:
        options = parser.parse_args(arguments)
        out = Path(options.out).expanduser().resolve()
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise InputError(f"{out} already holds something: change --out")
        run = opened(options)
        run.predictor()
        from cljax.model.exporting import write

        print(f"wrote {', '.join(write(run, out, options.format))} in {out}")

    return exit_status(command)


def _holds_predictions(path: Path) -> bool:
    """Whether a file is empty, or is one that this command wrote."""
    with blaming(path, "change --out"), path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(10_000).strip()
        is_empty = not (header or file.read(1))
    return is_empty or bool(re.fullmatch(_HEADER, header))


def parser_of(name: str, description: str) -> Parser:
    """With the arguments that say which model to open."""
    parser = Parser(prog=f"python -m cljax.{name}", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("run", metavar="MODEL", help="a finished run's folder, or a saved file")
    add("--support", metavar="PATH", help="for an episodic run: a few labelled examples")
    add("--seed", metavar="N", type=int, help="which of the run's seeds (default: the first)")
    add("--encoder", metavar="DIR", help="where the run's encoder is now, if it has moved")
    add("--allow-import", action="store_true", help="run your own code that the run names")
    return parser


def opened(options: argparse.Namespace, transductive: bool = False) -> "Trained":
    if (path := Path(options.run).expanduser()).is_dir():  # A bad path is refused at once.
        stored_models.read_results(path)
    else:
        stored_models.read_file(path, arrays=False)
    from cljax.engine.compiler import cache_compilations
    from cljax.model.loading import load

    cache_compilations()
    run, _ = load(
        path, seed=options.seed, allow_import=options.allow_import, encoder=options.encoder
    )
    if options.support:
        run = run.adapt(Path(options.support).expanduser(), transductive=transductive)
    return run
