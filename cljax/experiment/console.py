"""What the program prints."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import rich.console
import rich.progress
import rich.table
from rich import box

from cljax.data import Schema, Stream
from cljax.engine.history import Record, overall
from cljax.experiment.config import Config, flag, settings_of, weakness
from cljax.experiment.presets import BUILT_IN

_ACTIVITY = {"train": "training", "test": "testing"}
_RARE = (
    "stages", "first_classes", "class_order", "image_size", "pooling", "max_tokens", "lora_rank",
    "lora_alpha", "inputs", "domain_folders", "header", "date_order", "test_share", "keep_tests",
    "encoder_dtype", "init", "normalize", "last_batch", "later_shots", "blur", "memory_per_class",
)  # fmt: skip
"""Settings that are shown only when they are set."""
_NATS = "negative_log_likelihood"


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
        seeds = " ".join(map(str, config.seeds))
        recut = not config.sources and any(map(config.settings.get, ("stages", "first_classes")))
        self.say(
            f"{config.method} on {config.benchmark}" + f" ({config.preset.summary})" * (not recut)
        )
        self.say(
            f"budget {config.budget}, seeds {seeds}, on {len(devices)} x {devices[0].device_kind}"
        )
        for name, each in {} if self._described else data.items():
            sizes = ", ".join(
                f"{count:,} {split}" for split, count in each["examples"].items() if count
            )
            made = f"; split {each['split_made']}" if "split_made" in each else ""
            self.say(f"{name}: {sizes} examples of shape {'x'.join(map(str, each['shape']))}{made}")
        values, table = (
            config.settings | config.sweep,
            settings_of(config.method, bool(config.sources)),
        )
        values = {n: v for n, v in values.items() if n not in _RARE or v != table[n].default}
        words = (
            f"{n.replace('_', '-')}={str(v).replace(' ', '')}" for n, v in values.items() if v != ""
        )
        self._out.print("settings: " + " ".join(words))
        if config.benchmark in BUILT_IN.values():
            real = "rotated-mnist" if config.family == "stream" else "four-domains"
            self.say(f"These data are generated. Try --benchmark {real}, or --data PATH")
        if config.needs.boundaries and config.settings["task_free"]:
            self.warn(
                f"{config.method} acts where stages begin and end, and a task-free run tells it of "
                "neither: that part of the method is off"
            )
        if cause := weakness(config.settings):
            self.warn(f"{config.method} {cause}")
        if (
            config.budget in config.preset.budgets.keys() - {"smoke", "long"}
            and devices[0].platform == "cpu"
        ):
            self.warn(
                f"--budget {config.budget} is meant for an accelerator, and JAX finds only a CPU: "
                "install cljax's cuda or tpu extra"
            )

    def sweep(self, sweep: dict[str, Any]) -> None:
        regression = "validation_score" in sweep
        table = sweep["validation_score" if regression else "validation_accuracy"]
        for values, scores in zip(sweep["candidates"], table, strict=True):
            flags = " ".join(f"{flag(name)} {value:g}" for name, value in values.items())
            score = (plain if regression else percent)(scores).replace("n/a", "diverged")
            self.say(f"validation: {flags}: {score}{' (chosen)' * (values == sweep['winner'])}")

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
        at, task = records[0], self._bar.tasks[-1]
        if any(record.stages[-1].get("mixture_full") for record in records):
            self.warn(f"stage {at.stage} wanted a component, but all are open: raise --components")
        if at.tests and not self._err.is_terminal:  # A log gets lines in place of a bar.
            name, met = at.measures[0], stream.met(at.stage)
            mean = np.mean([overall([*itertools.compress(r.tests[-1], met)]) for r in records])
            shown = f"{mean:.1%}" if name == "accuracy" else f"{mean:.4g}"
            left = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            self._err.print(
                f"{_title(names)}: stage {at.stage} of {len(stream.stages)} done, {name} so far "
                f"{shown} ({task.percentage:.0f}% of the work{left})"
            )

    def closing(self, results: dict[str, Any]) -> None:
        regression, stages = "score" in results, results["stage_domains"]
        accuracy = np.array(results["score" if regression else "accuracy"], float)
        best = np.nanmin if results.get("score_direction") == "lower" else np.nanmax
        shown = plain if regression else percent
        start, first = (
            results.get("earlier_stages", 0),
            "before" if "parent" in results else "untrained",
        )
        domains = _table("domain", first, "best", "final")
        for index, name in enumerate(results["domains"]):
            label = name if any(name in stage for stage in stages) else f"{name} (held out)"
            rows = accuracy[:, :, index]
            cells = rows[:, start], best(rows[:, 1:], axis=1), rows[:, -1]
            domains.add_row(label, *map(shown, cells))
        measure = "score" if regression else "accuracy"
        ordered = f"last_label_{measure}" in results["metrics"]
        metrics = _table("metric", results.get("score_name", "%"))
        for name, metric in results["metrics"].items():
            if name != _NATS and not (
                ordered and name.startswith(("online", "last_label", "majority"))
            ):
                metrics.add_row(name.replace("_", " "), shown(metric["per_seed"]))
        if results.get("tested_on") == "train":
            self.say("Data with no test split are tested on rows already trained on.")
        self._out.print(domains, metrics)
        if ordered:
            table = _table("test-then-train", results.get("score_name", "%"))
            majority = "the mean so far" if regression else "the commonest class so far"
            labels = {
                "online": results["method"],
                "last_label": "repeating the last label",
                "majority": majority,
            }
            for name, label in labels.items():
                table.add_row(label, shown(results["metrics"][f"{name}_{measure}"]["per_seed"]))
            self._out.print(table)
        if (count := len(results["seeds"])) > 1:
            self.say(f"± is the standard deviation over {count} seeds.")
        if "intervals" in results and not regression:
            self._out.print(_with_intervals(results))
        if not regression:
            self.say(f"negative log-likelihood: {results['metrics'][_NATS]['mean']:.3f} nats")
        if "components" in results:
            self.say("components open: " + " ".join(map(str, results["components"])))
        self.say("seconds: " + ", ".join(f"{n} {s:.1f}" for n, s in results["seconds"].items()))


def percent(per_seed: Any) -> str:
    return plain(100 * np.array(per_seed, float), ".2f")


def plain(per_seed: Any, form: str = ".4g") -> str:
    """A mean, with the standard deviation if there are several seeds."""
    values = np.array(per_seed, float)
    if math.isnan(values.mean()):
        return "n/a"
    spread = f" ± {values.std(ddof=1):{form}}" if len(values) > 1 else ""
    return f"{values.mean():{form}}{spread}"


def _with_intervals(results: dict[str, Any]) -> rich.table.Table:
    table = _table("final, ± 95% over episodes", "accuracy %", "NLL, nats", "calibration error %")
    for index, domain in enumerate(results["domains"]):
        cells = []
        for name, scale in (("accuracy", 100), (_NATS, 1), ("calibration_error", 100)):
            by_seed = results[name], [seed[name] for seed in results["intervals"]]
            value, half = scale * np.array(by_seed, float)[:, :, -1, index].mean(1)
            cells.append(f"{value:.2f}" + ("" if math.isnan(half) else f" ± {half:.2f}"))
        table.add_row(domain, *cells)
    return table


def _table(first: str, *others: str) -> rich.table.Table:
    columns = (rich.table.Column(name, justify="right") for name in others)
    return rich.table.Table(first, *columns, box=box.SIMPLE_HEAD)


def _title(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
