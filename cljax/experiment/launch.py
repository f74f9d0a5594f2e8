"""What `python -m cljax.train` does to its own process. A program that calls `main` gets none."""

import gc
import os
import sys
import time

from cljax.experiment import cli
from cljax.experiment.config import Config, Options

_STARTED = time.time()
_MOST_CPU_DEVICES = 8


def launch() -> int:
    def command() -> None:
        if (request := cli.parse(sys.argv[1:])) is None:
            return
        gc.disable()  # Imports make many objects and little garbage.
        _divide_cpu(*request)
        from cljax.experiment.run import train

        _keep_traces()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        gc.enable()
        train(*request)
        gc.freeze()

    return cli.exit_status(command)


def cpu_devices(config: Config, cores: int) -> int:
    """Small steps use a second core far better as a second device than as a second thread.

    One run's episodes are not divided by default. Those devices must wait for each other, and XLA
    aborts after a wait of a minute, as when the process is suspended.
    """
    runs = len(config.seeds) * len(config.candidates())
    return min(cores, runs, _MOST_CPU_DEVICES)


def _divide_cpu(config: Config, options: Options) -> None:
    chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if (
        chosen
        or options.devices
        or options.runs_per_device
        or options.distributed
        or options.coordinator
    ):
        return
    import jax

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices(config, cores))
    except RuntimeError:  # The user's own code has started JAX already.
        return


def _keep_traces() -> None:
    import jax

    from cljax.data.limits import cache_folder
    from cljax.engine import compiler
    from cljax.engine.program_cache import ProgramCache

    if jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        compiler.keep_traces_in(ProgramCache(cache_folder() / "traces", _STARTED))
