"""The command line of `cljax.reproduce`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from cljax.checks import InputError, require
from cljax.experiment.cli import Parser, exit_status
from cljax.experiment.config import Options
from cljax.experiment.presets import BUDGETS
from cljax.io import atomic
from cljax.reproduction import entries
from cljax.reproduction.jobs import Job
from cljax.reproduction.targets import TARGETS


def main(arguments: Sequence[str] | None = None) -> int:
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
        folder = Path(parsed.out or f"runs/reproduce-{parsed.budget}").expanduser()
        for name in parsed.targets:
            require("target", name, TARGETS)
        if parsed.list or not parsed.targets:
            for name, target in TARGETS.items():
                seconds = sum(_waiting(name, folder, parsed.budget).values())
                print(f"{name:24}{seconds / 60:3.0f} min  {target.summary}")
            print("Times are rough: what is left to run, at the cpu budget, on a small CPU.")
            return
        for name in parsed.targets:
            _run(name, folder, parsed.budget, Options(data_dir=parsed.data_dir))
            _show(name, folder, parsed.budget)

    return exit_status(command)


def _waiting(name: str, folder: Path, budget: str) -> dict[Job, float]:
    """A target's unfinished jobs, and a guess at the seconds that each needs."""
    jobs = TARGETS[name].jobs.values()
    left = {job: entries.seconds_left(job, entries.read(folder, job, budget)) for job in jobs}
    return {job: seconds for job, seconds in left.items() if seconds}


def _run(name: str, folder: Path, budget: str, options: Options) -> None:
    waiting = _waiting(name, folder, budget)
    if not waiting:
        return
    from cljax.engine.devices import forget_programs
    from cljax.experiment import build_data, run
    from cljax.reproduction import runner

    run.cache_compilations()
    build_data.datasets_of(next(iter(waiting)).config(budget), options.data_dir)
    start, done, total = time.perf_counter(), 0.0, sum(waiting.values())
    for number, (job, guess) in enumerate(waiting.items(), 1):
        left = (total - done) * ((time.perf_counter() - start) / done if done else 1) / 60
        print(f"[{number}/{len(waiting)}] {job.name}: about {left:.0f} min left", file=sys.stderr)
        runner.complete(folder, job, budget, options)
        done += guess
        if job.config(budget).family == "episodic":
            forget_programs()


def _show(name: str, folder: Path, budget: str) -> None:
    from cljax.experiment import plots
    from cljax.reproduction.views import FIGURES, TABLES

    stored = {key: entries.read(folder, job, budget) for key, job in TARGETS[name].jobs.items()}
    text = TABLES[name](stored)
    if budget == "smoke" and stored:
        text += "\n\nThe smoke budget uses a small part of the data: expect lower figures."
    for key, job in TARGETS[name].jobs.items():
        if changes := entries.outdated(job, stored[key], budget):
            text += (
                f"\n\n`{job.name}` keeps the settings of an earlier release "
                f"({'; '.join(changes)}): delete its file to run it again."
            )
    print(f"{name}: {TARGETS[name].summary}\n\n{text}\n")
    if "†" in text:
        print("† far from the published figure; docs/results.md gives the tolerances.\n")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): change --out") from error
    atomic.write_bytes(folder / f"{name}.md", f"{text}\n".encode())
    if name in FIGURES:
        atomic.write_bytes(folder / f"{name}.png", plots.png(FIGURES[name](stored)))
    print(f"The results are in {folder}")
