"""Runs a study's jobs in turn, for `cljax.grid` and `cljax.reproduce`.

No job's failure ends the others. A grid's jobs are commands of `cljax.train`, which alone decides
whether a folder holds their finished run. This module does not import JAX, since a process that
holds an accelerator would keep it from its children.
"""

import contextlib
import functools
import io
import json
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from cljax.checks import InputError, RunFailed, Stopped
from cljax.experiment import cli

Command = Sequence[str]
"""The arguments of `cljax.train`."""


@dataclass(frozen=True)
class Job:
    """A piece of work that stores its own results.

    Attributes:
        work: Does what is left of it. None, if it has been found finished.
        cost: A guess at its time, in any unit that the other jobs share.
    """

    name: str
    work: Callable[[], None] | None
    cost: float = 1.0


def run_all(jobs: Sequence[Job]) -> list[str]:
    """Says how each job went, and returns the names of those that failed."""
    failed, start = [], time.perf_counter()
    done, total = 0.0, sum(job.cost for job in jobs if job.work)
    for number, job in enumerate(jobs, 1):
        title = f"[{number}/{len(jobs)}] {job.name}"
        if job.work is None:
            print(f"{title}: done earlier", file=sys.stderr)
            continue
        minutes = (total - done) * (time.perf_counter() - start) / done / 60 if done else 0
        left = f", about {minutes:.0f} min left" if minutes >= 1 else ""
        print(f"{title}: running{left}", file=sys.stderr)
        try:
            job.work()
        except (InputError, RunFailed) as error:
            failed.append(job.name)
            print(f"{title}: failed: {error}", file=sys.stderr)
        done += job.cost
    return failed


def train(command: Command, log: Path, in_process: bool) -> None:
    """Runs a command with its output added to `log`, and passes on its warnings and its error."""
    with log.open("a+", encoding="utf-8", errors="replace") as file:
        start = file.tell()
        status = _here(command, file) if in_process else _apart(command, file)
        file.seek(start)
        output = file.read()
    for warning in re.findall(r"^warning: .*", output, re.MULTILINE):
        print(warning, file=sys.stderr)
    if status < 0:
        raise RunFailed(f"it was killed by signal {-status} (see {log})")
    if status:
        raise RunFailed(f"{_errors(output, status)[-1]} (see {log})")


def check_finished(commands: Sequence[Command], in_process: bool) -> None:
    """Refuses any of some runs with results that had other settings, data or code.

    Their data must be read again, so they share one process, which takes its time to start.
    """
    if in_process:
        with io.StringIO() as said, _redirected(said):
            status, output = _check_here(commands), said.getvalue()
    else:
        child = [sys.executable, "-m", __name__]
        done = subprocess.run(child, input=json.dumps(commands).encode(), capture_output=True)
        status, output = done.returncode, done.stderr.decode(errors="replace")
    if status:
        raise InputError(". ".join(_errors(output, status)))


def _check_here(commands: Sequence[Command]) -> int:
    return max(cli.exit_status(functools.partial(_train, c, needs_states=False)) for c in commands)


def _train(command: Command, needs_states: bool = True) -> None:
    from cljax.experiment import run

    if request := cli.parse(command):
        run.train(*request, needs_states=needs_states)


def _errors(output: str, status: int) -> list[str]:
    """The lines that say why a process failed."""
    lines = re.findall(r"^(?:error: |[\w.]+(?:Error|Exception)\b).*", output, re.MULTILINE)
    return [line.removeprefix("error: ") for line in lines] or [f"its status was {status}"]


@contextlib.contextmanager
def _redirected(file: TextIO) -> Iterator[None]:
    with contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        yield


def _here(command: Command, log: TextIO) -> int:
    with _redirected(log):
        try:
            _train(command)
        except Stopped:
            raise KeyboardInterrupt from None
        except Exception as error:  # A user's method may raise anything.
            traceback.print_exc()
            print(f"error: {type(error).__name__}: {error}")
            return 1
    return 0


def _apart(command: Command, log: TextIO) -> int:
    """In a process, which may crash. Ctrl-C or SIGTERM reaches it once, so that it saves first."""
    child = [sys.executable, "-m", "cljax.train", *command]
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        process = subprocess.Popen(child, stdout=log, stderr=log, start_new_session=True)
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise


if __name__ == "__main__":
    sys.exit(_check_here(json.load(sys.stdin)))
