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

from cljax import plugins
from cljax.checks import InputError, RunFailed
from cljax.data import Dataset, Domain, Schema, Stream
from cljax.data.limits import cache_folder
from cljax.engine.devices import layout_of
from cljax.engine.history import Record, Run
from cljax.experiment import build_data, build_learner, continuation, hosts, results
from cljax.experiment.config import Config, Options
from cljax.experiment.console import Console
from cljax.experiment.executor import Executor
from cljax.experiment.problem import stored_schema
from cljax.experiment.reopening import Reopened, reopened
from cljax.experiment.store import checkpoints, folder, kept_tests
from cljax.experiment.store.logs import Callback, Logs
from cljax.io import atomic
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
    parent, starts = None, None
    earlier: list[Domain] = []
    if config.parent:
        parent = reopened(
            config.parent["run"], allow_import=True, encoder=config.general("encoder")
        )
        config = replace(config, parent=config.parent | parent.as_parent)
    config, datasets = _read(config, options, path, console, parent)
    config = build_data.fitted(config, datasets)
    if parent:
        starts, earlier = _inherited(config, parent, options, console)
    streams = streams_of(config, datasets, continuation.beside(earlier, datasets))
    if parent and earlier:
        learnt = tuple(name for stage in parent.results["stage_domains"] for name in stage)
        streams = {seed: replace(stream, learnt=learnt) for seed, stream in streams.items()}
    callback = plugins.imported_function(options.callback) if options.callback else callback
    stream = streams[config.seeds[0]]
    data, schema = results.data_of(stream), stored_schema(build_data.schema_of(datasets[0]))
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
            starts=starts,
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
        if parent and earlier:
            found = results.with_history(found, parent.results, records, stream)
        found["seconds"] = executor.seconds | {"total": total}
        keeps = config.settings.get("keep_tests") and not build_data.varies_by_seed(config)
        tests = kept_tests.of_stream(stream) if keeps else None
        hosts.on_first(lambda: _write(path, found, tests))
        console.closing(found, [test["count"] for test in records[0].tests[-1]])
        if count := sum(len(domain.dataset.y) for domain in tests or ()):
            console.say(
                f"kept {count:,} held-out examples in {folder.TESTS}, for --from to test again; "
                "--no-keep-tests keeps none"
            )
        console.say(
            f"wrote results.json, with every setting and metric, and accuracy.png in {path}"
        )


def _read(
    config: Config, options: Options, path: Path, console: Console, parent: Reopened | None
) -> tuple[Config, list[Dataset]]:
    """The data sets. A resumed run's are read as its folder says, and not guessed again."""

    def earlier() -> dict[str, Any] | None:
        if not (options.resume and folder.has_progress(path)):
            return None
        stored = folder.read_request(path)
        folder.check_request(path, stored, config)
        return stored.get("schema", Schema().to_json())

    if parent and (path == parent.path or parent.path in path.parents):
        raise InputError(f"--from leaves {parent.path} as it is: give another folder to --out")
    stored = hosts.on_first(earlier)
    if parent:
        continuation.check_unchanged(parent.config, config)
        reading = {"announce": console.schema, "examples": config.settings.get("examples", 0)}
        schema, sources = parent.problem.schema, config.sources
        return config, continuation.read_later(config, schema, sources, options.data_dir, **reading)
    resuming = Schema.from_json(stored) if stored else None
    datasets = build_data.datasets_of(
        config, options.data_dir, announce=console.schema, resuming=resuming
    )
    if build_learner.wants_ids(config, datasets[0]):
        console.say("the model takes integers, so the inputs are read as ids")
        config = config.with_settings({"inputs": "ids"})
        datasets = build_data.datasets_of(config, options.data_dir, resuming=resuming)
    return config, datasets


def _inherited(
    config: Config, parent: Reopened, options: Options, console: Console
) -> tuple[dict[int, State], list[Domain]]:
    """Each seed's state, and the earlier tests, less any examples that are to be subtracted."""
    states = [parent.state(seed, config) for seed in config.seeds]
    tests = parent.tests(options.data_dir, console.warn)
    known, names = parent.problem.class_names, config.parent.get("subtract")
    console.say(
        f"going on from {parent.path}" + f", which knows {len(known):,} classes" * bool(known)
    )
    if names:
        states, tests = continuation.subtracted(
            config, parent.problem, states, tests, names, console.say
        )
    return dict(zip(config.seeds, states, strict=True)), tests


def streams_of(
    config: Config, datasets: Sequence[Dataset], earlier: Sequence[Domain] = ()
) -> dict[int, Stream]:
    datasets = build_data.validating(config, datasets)
    streams = {seed: build_data.stream_of(config, datasets, seed, earlier) for seed in config.seeds}
    build_learner.run_of(config, streams[config.seeds[0]], 0).learner(0)  # Bad settings show here.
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
    score is test-then-train over the first tenth.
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


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has set up JAX's cache.

    Several hosts use none by default. Only the first would write it, and if they do not share a
    home, it would then skip autotuning that the others wait for.
    """
    unset = jax.config.jax_compilation_cache_dir is None  # type: ignore[attr-defined]
    if unset and jax.process_count() == 1:
        home = cache_folder() / "jax"
        with contextlib.suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(home))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.01)


def _finish(
    jobs: Mapping[str, tuple[Config, Stream, int]],
    executor: Executor,
    options: Options,
    every_stage: bool,
    may_diverge: bool,
) -> list[tuple[Run, Record]]:
    episodic = next(iter(jobs.values()))[1].episodic
    sizes = len(jobs), options.devices, options.runs_per_device
    layout = layout_of(episodic, *sizes, bundled=not any(job[0].code for job in jobs.values()))
    runs = {
        name: build_learner.run_of(*job, layout.episode_devices, every_stage=every_stage)
        for name, job in jobs.items()
    }
    records = executor.finish(runs, layout, may_diverge=may_diverge)
    return [(runs[name], records[name]) for name in jobs]


def _is_finished(path: Path, needs_states: bool) -> bool:
    """If the results or a last checkpoint are damaged, what is left can make them again."""
    try:
        found = folder.read_results(path)
        for seed in found["seeds"] if needs_states else ():
            checkpoints.final(path / "checkpoints" / f"seed-{seed}", folder.own_stages(found))
    except InputError:
        return False
    return True


@functools.cache
def _import_plots() -> None:
    """Matplotlib is slow to import, so that is done while the device works."""
    threading.Thread(target=importlib.import_module, args=["cljax.experiment.plots"]).start()


def _write(path: Path, found: dict[str, Any], tests: Sequence[Domain] | None) -> None:
    from cljax.experiment import plots

    if tests is None:
        (path / folder.TESTS).unlink(missing_ok=True)
    else:
        kept_tests.write(path / folder.TESTS, tests)
    atomic.write_bytes(path / "accuracy.png", plots.png(plots.accuracy_by_domain(found)))
    atomic.write_json(path / "results.json", found)  # Last, since it marks the run as finished.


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
