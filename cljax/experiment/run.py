"""`cljax.train` once its request is parsed: the folder, the signals, the study and the files."""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from cljax import plugins
from cljax.data.limits import cache_folder
from cljax.experiment import build_data, hosts, results, study
from cljax.experiment.config import Config
from cljax.experiment.console import Console
from cljax.experiment.executor import Executor
from cljax.experiment.request import Options
from cljax.experiment.store import disk, folder
from cljax.experiment.store.checkpoints import Checkpoints
from cljax.experiment.store.logs import Callback, Logs


def train(config: Config, options: Options, callback: Callback | None = None) -> None:
    started = time.perf_counter()
    hosts.join(options)
    cache_compilations()
    console = Console(quiet=not hosts.is_first())
    datasets = build_data.datasets_of(config, options.data_dir)
    config = build_data.fitted(config, datasets)
    streams = study.streams_of(config, datasets)
    callback = plugins.imported_function(options.callback) if options.callback else callback
    stream = streams[config.seeds[0]]
    data, path = results.data_of(stream), folder.choose(config, options)
    logs = Logs(path, options.tensorboard, callback)
    with contextlib.ExitStack() as stack:

        def open_folder() -> bool:
            stack.enter_context(folder.locked(path))
            folder.claim(path, config, data, options.resume)
            folder.note_splits(path, datasets)
            stack.callback(logs.close)
            return _is_finished(path)

        if hosts.on_first(open_folder):
            console.say(f"{path} holds the finished run, so there is nothing to do")
            return
        devices = jax.devices()[: options.devices or None]
        console.settings(config, data, f"{len(devices)} x {devices[0].device_kind}")
        executor = Executor(
            console,
            Checkpoints(path / "checkpoints", console.warn),
            logs=logs,
            checkpoint_seconds=options.checkpoint_seconds,
            should_stop=stack.enter_context(_stop_requests()),
        )
        extra = {}
        if config.sweep:
            extra["sweep"] = study.sweep(config, datasets, executor, options)
            config = config.with_settings(extra["sweep"]["winner"])
            console.sweep(extra["sweep"])
        records = study.run_seeds(config, streams, executor, options)
        total = executor.earlier_seconds + time.perf_counter() - started
        found = results.results_of(config, stream, records) | extra
        found["seconds"] = executor.seconds | {"total": total}
        hosts.on_first(lambda: _write(path, found))
        console.closing(found)
        console.say(f"wrote results.json and accuracy.png in {path}")


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has set up JAX's cache."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = cache_folder() / "jax"
        with contextlib.suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(home))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _is_finished(path: Path) -> bool:
    try:
        return "metrics" in json.loads((path / "results.json").read_text("utf-8-sig"))
    except (OSError, ValueError, TypeError):  # The checkpoints can make it again.
        return False


def _write(path: Path, found: dict[str, Any]) -> None:
    from cljax.experiment import plots  # Matplotlib is slow to import, and only needed here.

    disk.write_bytes(path / "accuracy.png", plots.png(plots.accuracy_by_domain(found)))
    disk.write_json(path / "results.json", found)  # Last, since it marks the run as finished.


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
