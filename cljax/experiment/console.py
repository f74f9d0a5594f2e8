"""What `cljax.train` prints: its data, a few settings, its progress, and its results."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import rich.console
import rich.progress

from cljax.checks import InputError, Kind
from cljax.data import Schema, Stream
from cljax.engine.history import Record, overall
from cljax.experiment.closing_table import closing_table
from cljax.experiment.config import Config, resolve
from cljax.experiment.presets import BUILT_IN
from cljax.experiment.results_table import over_seeds
from cljax.model.defaults import Values
from cljax.model.settings import flag, named, settings_of

_ACTIVITY = {"train": "training", "test": "testing"}


class Console:
    """Results go to standard output, and progress and warnings to standard error."""

    def __init__(self, *, quiet: bool = False) -> None:
        options: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        self._out = rich.console.Console(quiet=quiet, **options)
        self._err = rich.console.Console(quiet=quiet, stderr=True, soft_wrap=True, **options)
        self._described = False
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("left"),
            console=self._err,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            disable=not self._err.is_terminal,
        )

    def say(self, text: str) -> None:
        self._out.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        self._err.print(f"warning: {text}", style="yellow")

    def schema(self, schema: Schema) -> None:
        self._described = True
        self.say(schema.describe())

    def settings(self, config: Config, data: dict[str, Any], devices: Sequence[Any]) -> None:
        """Says what is about to run. `data` has each data set's summary."""
        if not self._described:
            for name, summary in data.items():
                self.say(f"data:   {name} {_described(summary)}")
        if config.benchmark in BUILT_IN.values():
            real = "rotated-mnist" if config.family == "stream" else "four-domains"
            self.say(f"note:   these data are generated. Try --benchmark {real}, or --data PATH")
        seeds = "seed" if len(config.seeds) == 1 else "seeds"
        self.say(
            f"run:    {config.method} on {config.benchmark}, budget {config.budget}, {seeds} "
            f"{' '.join(map(str, config.seeds))}, on {len(devices)} x {devices[0].device_kind}"
        )
        self.say(f"with:   {_as_flags(_worth_showing(config))}")
        is_bundled_stream = config.family == "stream" and config.method not in config.code
        if config.needs.boundaries and config.settings["task_free"] and not is_bundled_stream:
            self.warn(
                f"{config.method} acts where stages begin and end, and a task-free run tells it of "
                "neither: that part of the method is off"
            )
        accelerator_budgets = config.preset.budgets.keys() - {"smoke", "long"}
        if config.budget in accelerator_budgets and devices[0].platform == "cpu":
            self.warn(
                f"--budget {config.budget} is meant for an accelerator, and JAX finds only a CPU: "
                "install cljax's cuda or tpu extra"
            )

    def sweep(self, sweep: dict[str, Any]) -> None:
        in_percent = "validation_accuracy" in sweep
        scores = sweep["validation_accuracy" if in_percent else "validation_score"]
        for values, per_seed in zip(sweep["candidates"], scores, strict=True):
            score = over_seeds(per_seed, in_percent=in_percent) or "diverged"
            mark = " (chosen)" if values == sweep["winner"] else ""
            self.say(f"validation: {_as_flags(values)}: {score}{mark}")

    @contextlib.contextmanager
    def progress(self, steps: int) -> Iterator[None]:
        self._task = self._bar.add_task("compiling", total=steps)
        with self._bar if self._err.is_terminal else contextlib.nullcontext():
            yield
        self._bar.remove_task(self._task)

    def advance(self, names: Sequence[str], kind: str, steps: int, stage: int, stages: int) -> None:
        if steps:
            text = f"{_title(names)}: {_ACTIVITY[kind]}, stage {stage + 1} of {stages}"
            self._bar.update(self._task, advance=steps, description=text)

    def stage_done(self, names: Sequence[str], records: Sequence[Record], stream: Stream) -> None:
        stage, task = records[0].stage, self._bar.tasks[-1]
        if any(record.stages[-1].get("mixture_full") for record in records):
            self.warn(f"stage {stage} wanted a component, but all are open: raise --components")
        if not records[0].tests or self._err.is_terminal:  # Only a log gets lines, for a bar.
            return
        line = f"{_title(names)}: stage {stage} of {len(stream.stages)} done"
        if all(data.split.any() for data in stream.numbering.datasets):  # All hold some out.
            line += f", {_so_far(records, stream, stage)}"
        left = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
        self._err.print(f"{line} ({task.percentage:.0f}% of the work{left})")

    def closing(self, results: dict[str, Any], counts: Sequence[int]) -> None:
        """Prints the results. `counts` has the number of examples in each domain's last test."""
        table = closing_table(results, counts)
        self.say(f"\n{table.for_terminal()}" if table.rows else table.caption)


def _described(summary: dict[str, Any]) -> str:
    sizes = ", ".join(f"{count:,} {split}" for split, count in summary["examples"].items() if count)
    text = f"({sizes}), of {'x'.join(map(str, summary['shape']))}"
    return f"{text}; split {summary['split_made']}" if "split_made" in summary else text


def _worth_showing(config: Config) -> Values:
    """The few settings that always matter, and any that differ from a run's with no flags."""
    usual = {name: each.default for name, each in settings_of(config.method, True).items()}
    with contextlib.suppress(InputError):  # A method may not run on these data without a flag.
        request: dict[str, Any] = {"sources": config.sources, "budget": config.budget}
        usual |= resolve(config.method, config.benchmark, **request).settings
    always = (*named(Kind.SHOWN, config.family), "memory_size")
    shown = {name: config.settings[name] for name in always if config.settings.get(name)}
    for name, value in config.settings.items():
        if value != usual[name] and name not in config.fitted:
            shown[name] = value
    if shown.get("model") or shown.get("lora_rank"):  # Either takes the network's place.
        shown.pop("network", None)
    return {name: value for name, value in shown.items() if name not in config.sweep}


def _as_flags(settings: Values) -> str:
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), ",".join(map(str, value))]
        else:
            words += [flag(name), shlex.quote(str(value))]
    return " ".join(words)


def _so_far(records: Sequence[Record], stream: Stream, stages: int) -> str:
    """The last test's figure on the domains that have been met, as a mean over the runs."""
    met = stream.met(stages)[stream.tested(stages)]
    mean = np.mean([overall([*itertools.compress(each.tests[-1], met)]) for each in records])
    where = "on it" if stream.test_on == "current" else "so far"
    if records[0].measures[0] == "accuracy":
        return f"accuracy {where} {mean:.1%}"
    return f"score {where} {mean:.4g}"


def _title(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
