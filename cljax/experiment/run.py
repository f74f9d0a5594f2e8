"""An experiment from start to end: its folder, the sweep if there is one, the seeds, the files."""

import contextlib
import functools
import importlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cljax import frozen, plugins
from cljax.checks import InputError, RunFailed, TooLarge
from cljax.data import Dataset, Schema, Stream
from cljax.engine.compiler import cache_compilations
from cljax.engine.devices import layout_of
from cljax.engine.history import Record, Run
from cljax.experiment import build_data, continuation, erasure, hosts, results
from cljax.experiment.config import Config, Options
from cljax.experiment.console import Console
from cljax.experiment.executor import Executor
from cljax.experiment.store import folder, serving
from cljax.experiment.store.logs import Callback, Logs
from cljax.io import atomic, checkpoints, stored_models
from cljax.model import building, growth, staging
from cljax.model.kept_tests import KeptTests
from cljax.model.ledger import Ledger
from cljax.model.trained import Trained
from cljax.types import State


def train(
    config: Config, options: Options, callback: Callback | None = None, *, needs_states: bool = True
) -> None:
    """Runs what is left of an experiment.

    Args:
        needs_states: Whether a run that has its results is unfinished if its checkpoints are gone.
    """
    started = time.perf_counter()
    hosts.join(options)
    # Only the first host has the folder, from which a resumed run takes its settings.
    config = Config(**hosts.on_first(lambda: asdict(config)))
    cache_compilations()
    console = Console(quiet=not hosts.is_first())
    path = folder.choose(config, options)
    if config.parent:
        config = continuation.with_parent(config, path)
    if config.parent.get("only_subtracts"):
        hosts.on_first(lambda: erasure.erase(config, options, console, path))
        return
    resuming = _resuming(config, options, path)
    models: dict[int, Trained] = {}
    earlier = KeptTests()
    if config.parent:
        config, datasets, models, earlier = continuation.going_on(
            config, options, console, resuming
        )
    else:
        config, datasets = _read(config, options, console, resuming)
    streams = streams_of(config, datasets, earlier)
    callback = plugins.imported_function(options.callback) if options.callback else callback
    stream = streams[config.seeds[0]]
    data, schema = results.data_of(stream), results.stored_schema(staging.schema_of(datasets[0]))
    logs = Logs(path, options.tensorboard, callback)
    with contextlib.ExitStack() as stack:

        def open_folder() -> bool:
            stack.enter_context(folder.locked(path))
            folder.claim(path, config, data, options.resume, console.warn, schema)
            folder.note_splits(path, datasets)
            stack.callback(logs.close)
            return _is_finished(path, needs_states)

        if hosts.on_first(open_folder):
            console.say(f"{path} holds the finished run, so there is nothing to do")
            return
        console.settings(config, data, jax.devices()[: options.devices or None])
        executor = Executor(
            console,
            checkpoints.Checkpoints(path / "checkpoints", console.warn),
            logs=logs,
            checkpoint_seconds=options.checkpoint_seconds,
            should_stop=stack.enter_context(_stop_requests()),
            starts=_starts(config, stream, models),
            meanwhile=_import_plots,
        )
        extra = {}
        if config.sweep:
            extra["sweep"] = sweep(config, datasets, executor, options)
            config = config.with_settings(extra["sweep"]["winner"])
            console.sweep(extra["sweep"])
        records = run_seeds(config, streams, executor, options)
        total = executor.earlier_seconds + time.perf_counter() - started
        found = results.results_of(config, stream, records) | extra
        if earlier.domains:
            before = stored_models.read_results(Path(config.parent["run"]))
            found = results.with_history(found, before, records, stream)
        found["seconds"] = executor.seconds | {"total": total}
        keeps = config.settings.get("keep_tests") and not build_data.varies_by_seed(config)
        tests = KeptTests.of_stream(stream) if keeps else KeptTests()
        ledger = models[config.seeds[0]].ledger if models else Ledger()
        hosts.on_first(lambda: _write(path, config, found, streams, tests, ledger))
        console.closing(found, [test["count"] for test in records[0].last_totals(stream)])
        if count := len(tests):
            console.say(
                f"kept {count:,} held-out examples in {stored_models.TESTS}, for --from to test "
                "again; --no-keep-tests keeps none"
            )
        console.say(
            f"wrote results.json, with every setting and metric, and accuracy.png in {path}"
        )


def _resuming(config: Config, options: Options, path: Path) -> Schema | None:
    """The schema of a run that is resumed, so that its data are read as they were."""

    def stored_schema() -> dict[str, Any] | None:
        if not (options.resume and folder.has_progress(path)):
            return None
        stored = folder.read_request(path)
        folder.check_request(path, stored, config)
        return stored.get("schema", Schema().to_json())

    stored = hosts.on_first(stored_schema)
    return Schema.from_json(stored) if stored else None


def _read(
    config: Config, options: Options, console: Console, resuming: Schema | None
) -> tuple[Config, list[Dataset]]:
    """A first run's data sets, and its settings with those that are chosen from them."""
    datasets = build_data.datasets_of(
        config, options.data_dir, announce=console.schema, resuming=resuming
    )
    if building.wants_ids(config, datasets[0]):
        console.say("the model takes integers, so the inputs are read as ids")
        config = config.with_settings({"inputs": "ids"})
        datasets = build_data.datasets_of(config, options.data_dir, resuming=resuming)
    return staging.fitted(config, datasets), datasets


def _starts(config: Config, stream: Stream, models: Mapping[int, Trained]) -> dict[int, State]:
    """Each seed's first state, unless that is left to the device."""
    run = building.run_of(config, stream, 0)
    if run.in_numpy and not models:
        schema = staging.schema_of(stream.numbering.datasets[0])
        return {seed: growth.initial(config, schema, seed) for seed in config.seeds}
    states = {seed: model.start_of(run) for seed, model in models.items()}
    return states if run.in_numpy else jax.device_get(frozen.stripped(states))


def streams_of(
    config: Config, datasets: Sequence[Dataset], earlier: KeptTests | None = None
) -> dict[int, Stream]:
    datasets = build_data.validating(config, datasets)
    streams = {seed: build_data.stream_of(config, datasets, seed, earlier) for seed in config.seeds}
    building.run_of(config, streams[config.seeds[0]], 0).learner(0)  # Bad settings show here.
    return streams


def run_seeds(
    config: Config,
    streams: Mapping[int, Stream],
    executor: Executor,
    options: Options,
    *,
    every_stage: bool = True,
    may_diverge: bool = False,
) -> list[Record]:
    jobs = {f"seed-{seed}": (config, stream, seed) for seed, stream in streams.items()}
    return [record for _, record in _finish(jobs, executor, options, every_stage, may_diverge)]


def sweep(
    config: Config, datasets: Sequence[Dataset], executor: Executor, options: Options
) -> dict[str, Any]:
    """Scores each candidate by its final validation score on the domains it trained on.

    With a first stage of its own size, domains count by their examples. On an ordered stream, the
    score is test-then-train over the first tenth. Under `--test-on current` it is the mean of each
    stage's own test.
    """
    config, candidates = config.with_settings({"test_split": "val"}), config.candidates()
    streams = streams_of(config, datasets)
    jobs = {
        f"sweep-{index}-seed-{seed}": (config.with_settings(values), stream, seed)
        for index, values in enumerate(candidates)
        for seed, stream in streams.items()
    }
    done = _finish(jobs, executor, options, every_stage=False, may_diverge=True)

    def scored(run: Run, record: Record) -> Any:
        if config.ordered:
            return record.online
        if run.stream.test_on == "current":
            return np.mean(record.matrix(run.stream)[1:], where=run.stream.trained)
        weights: Any = run.stream.trained.any(0)
        if config.family == "stream" and config.general("first_classes"):
            weights = weights * [test["count"] for test in record.tests[-1]]
        return np.average(record.latest(), weights=weights)

    scores = [np.nan if record.failure else scored(run, record) for run, record in done]
    table, score = np.reshape(scores, (len(candidates), len(streams))), done[0][0].score
    if np.isnan(table.mean(1)).all():
        raise RunFailed("every swept setting diverged: sweep lower rates")
    sign = -1 if score and not score.higher_is_better else 1
    winner = candidates[np.nanargmax(sign * table.mean(1))]
    name = "validation_score" if score else "validation_accuracy"
    return {"candidates": candidates, name: table.tolist(), "winner": winner}


def _finish(
    jobs: Mapping[str, tuple[Config, Stream, int]],
    executor: Executor,
    options: Options,
    every_stage: bool,
    may_diverge: bool,
) -> list[tuple[Run, Record]]:
    """Runs that do not fit on a device together go in smaller groups."""
    config, stream, _ = next(iter(jobs.values()))
    bundled = not any(job[0].code for job in jobs.values())
    sizes = len(jobs), options.devices, options.runs_per_device
    layout = layout_of(stream.episodic, *sizes, bundled=bundled)
    before = config.parent.get("stages", 0), config.parent.get("steps", 0)
    runs = {
        name: building.run_of(*job, layout.episode_devices, every_stage=every_stage, before=before)
        for name, job in jobs.items()
    }
    try:
        records = executor.finish(runs, layout, may_diverge=may_diverge)
    except TooLarge:
        if layout.runs_per_device == 1:
            raise
        fewer = replace(options, runs_per_device=layout.runs_per_device // 2)
        executor.console.say(
            f"{layout.runs_per_device} runs do not fit on one device, so {fewer.runs_per_device} "
            "will train at once"
        )
    else:
        return [(runs[name], records[name]) for name in jobs]
    return _finish(jobs, executor, fewer, every_stage, may_diverge)


def _is_finished(path: Path, needs_states: bool) -> bool:
    """If the results or a last checkpoint are damaged, what is left can make them again."""
    try:
        found = stored_models.read_results(path)
        for seed in found["seeds"] if needs_states else ():
            checkpoints.final(
                path / "checkpoints" / f"seed-{seed}", stored_models.own_stages(found)
            )
    except InputError:
        return False
    return True


@functools.cache
def _import_plots() -> None:
    """Matplotlib is slow to import, so that is done while the device works."""
    threading.Thread(target=importlib.import_module, args=["cljax.experiment.plots"]).start()


def _write(
    path: Path,
    config: Config,
    found: dict[str, Any],
    streams: Mapping[int, Stream],
    tests: KeptTests,
    ledger: Ledger,
) -> None:
    from cljax.experiment import plots

    serving.write_tests(path, tests)
    if config.sources:
        withheld = {s: KeptTests.of_stream(stream) for s, stream in streams.items() if config.sums}
        serving.write(path, found, withheld, ledger.with_stream(config, streams[config.seeds[0]]))
    atomic.write_bytes(path / "accuracy.png", plots.png(plots.of_run(found)))
    stored_models.write_results(path, found)  # Last, since it marks the run as finished.


@contextlib.contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """Turns a first Ctrl-C or SIGTERM into a request to save and stop. A second stops at once."""
    asked = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked.is_set
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
