"""How a command asks for an experiment to be run, and how it hears of failure."""

from dataclasses import dataclass

from cljax.checks import Count, Natural, Positive


class RunFailed(Exception):
    """A run that began did not finish. The message says why, and what to do."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Where and how an experiment runs. None of it changes the results beyond rounding."""

    data_dir: str | None = None
    out: str | None = None
    resume: bool = False
    checkpoint_seconds: Positive = 60.0
    tensorboard: bool = False
    callback: str | None = None
    devices: Natural = 0
    runs_per_device: Natural = 0
    distributed: bool = False
    coordinator: str | None = None
    processes: Count = 1
    process_id: Natural = 0
