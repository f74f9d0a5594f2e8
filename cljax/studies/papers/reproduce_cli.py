"""The command line of `cljax.reproduce`."""

import functools
from collections.abc import Sequence
from pathlib import Path

from cljax.checks import InputError, RunFailed, require
from cljax.experiment.config import Options
from cljax.experiment.presets import BUDGETS
from cljax.io import atomic
from cljax.studies import runner
from cljax.studies.papers import entries
from cljax.studies.papers.targets import TARGETS
from cljax.terminal import Parser, exit_status


def main(arguments: Sequence[str] | None = None) -> int:
    """Does what `python -m cljax.reproduce` does with these arguments, and returns its status."""
    parser = Parser(
        prog="python -m cljax.reproduce",
        description="Makes the papers' tables and figures. Each seed is stored as it finishes, "
        "so the same command resumes.",
        allow_abbrev=False,
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="with none, lists them")
    parser.add_argument("--list", action="store_true", help="list the targets and their times")
    parser.add_argument("--budget", choices=BUDGETS, default="cpu", help="default: cpu")
    parser.add_argument("--data-dir", metavar="DIR", help="the data sets (or set CLJAX_DATA)")
    parser.add_argument("--out", metavar="DIR", help="default: runs/reproduce-BUDGET")

    def command() -> None:
        parsed = parser.parse_args(arguments)
        out = Path(parsed.out or f"runs/reproduce-{parsed.budget}").expanduser()
        for name in parsed.targets:
            require("target", name, TARGETS)
        if parsed.list or not parsed.targets:
            _list(out, parsed.budget)
            return
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {out} ({error.strerror}): change --out") from error
        for name in parsed.targets:
            jobs = _jobs(name, out, parsed.budget, Options(data_dir=parsed.data_dir))
            if failed := runner.run_all(jobs):
                raise RunFailed(f"{len(failed)} of {name}'s runs failed: the same command resumes")
            _show(name, out, parsed.budget)

    return exit_status(command)


def _list(out: Path, budget: str) -> None:
    for name, target in TARGETS.items():
        recipes = target.recipes.values()
        seconds = sum(entries.seconds_left(r, entries.read(out, r, budget)) for r in recipes)
        print(f"{name:24}{seconds / 60:3.0f} min  {target.summary}")
    print("Times are rough: what is left to run, at the cpu budget, on a small CPU.")


def _jobs(name: str, out: Path, budget: str, options: Options) -> list[runner.Job]:
    """What a target has left to run. An entry of other settings or data is refused first."""
    jobs: list[runner.Job] = []
    for recipe in TARGETS[name].recipes.values():
        entry = entries.read(out, recipe, budget)
        entries.check(out, recipe, budget, entry)
        seconds = entries.seconds_left(recipe, entry)
        if not (seconds or entries.ran_here(out, recipe)):
            continue
        from cljax.studies.papers import completion  # It imports JAX, which a copy does not need.

        if entry["seeds"] or not jobs:  # The first job's data are read so that a lack shows once.
            entries.check(out, recipe, budget, entry, completion.data_of(recipe, budget, options))
        if seconds:
            work = functools.partial(completion.complete, out, recipe, budget, options)
            jobs.append(runner.Job(recipe.name, work, seconds))
    return jobs


def _show(name: str, out: Path, budget: str) -> None:
    from cljax.experiment import plots
    from cljax.studies.papers.paper_figures import FIGURES

    target = TARGETS[name]
    stored = target.stored(out, budget)
    text = target.table(stored)
    if budget == "smoke" and stored:
        text += "\n\nThe smoke budget uses a small part of the data: expect lower figures."
    print(f"{name}: {target.summary}\n\n{text}\n")
    if "†" in text:
        print("† far from the published figure; docs/results.md gives the tolerances.\n")
    atomic.write_bytes(out / f"{name}.md", f"{text}\n".encode())
    if name in FIGURES:
        atomic.write_bytes(out / f"{name}.png", plots.png(FIGURES[name](stored)))
    print(f"The results are in {out}")
