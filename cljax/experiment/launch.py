"""What `python -m cljax.train` does to its own process. A program that calls `main` gets none."""

import gc
import os
import sys
import time

from cljax.experiment import cli
from cljax.experiment.config import Config, Options
from cljax.model.settings import DENSE
from cljax.terminal import exit_status

_STARTED = time.time()
_MOST_CPU_DEVICES = 8
_TIMEOUTS = ("warn_stuck", "terminate")


def launch() -> int:
    def command() -> None:
        if (request := cli.parse(sys.argv[1:])) is None:
            return
        gc.disable()  # Imports make many objects and little garbage.
        _divide_cpu(*request, let_devices_wait())
        from cljax.experiment.run import train

        _keep_traces()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        gc.enable()
        train(*request)
        gc.freeze()

    return exit_status(command)


def cpu_devices(config: Config, cores: int, *, may_wait: bool = True) -> int:
    """Small steps use a second core far better as a second device than as a second thread.

    Args:
        may_wait: Whether devices can safely wait for each other, as they must to share one run's
            episodes. Only a convolutional network's episodes are worth that wait.
    """
    most, runs = min(cores, _MOST_CPU_DEVICES), len(config.seeds) * len(config.candidates())
    heavy = config.family == "episodic" and config.general("network") not in DENSE
    if runs == 1 and heavy and may_wait and not config.code:
        return max(n for n in range(1, most + 1) if config.general("meta_batch") % n == 0)
    return min(most, runs)


def let_devices_wait(seconds: int = 10**8) -> bool:
    """Otherwise XLA aborts when a CPU device waits a minute, as in a suspended process."""
    import jaxlib.version

    # It also aborts on a flag that it lacks, so only releases known to have these get them.
    if not (0, 10, 2) <= jaxlib.version.__version_info__ < (0, 13):
        return False
    flags = [f"--xla_cpu_collective_call_{n}_timeout_seconds={seconds}" for n in _TIMEOUTS]
    given = os.getenv("XLA_FLAGS", "")
    if given.lstrip()[:1] not in ("", "-"):  # It names a file of flags.
        return False
    os.environ["XLA_FLAGS"] = " ".join([*flags, given])
    return True


def _divide_cpu(config: Config, options: Options, may_wait: bool) -> None:
    placed = options.devices or options.runs_per_device or options.distributed
    counted = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.getenv("XLA_FLAGS", "")
    if placed or counted or options.coordinator:
        return
    if config.family == "episodic" and config.needs.optimizer:
        # A mixture's solves are tiny, and OpenBLAS's idle threads would spin on the devices' cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import jax

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices(config, cores, may_wait=may_wait))
    except RuntimeError:  # The user's own code has started JAX already.
        return


def _keep_traces() -> None:
    import jax

    from cljax.data.limits import cache_folder
    from cljax.engine import compiler
    from cljax.engine.program_cache import ProgramCache

    if jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        compiler.keep_traces_in(ProgramCache(cache_folder() / "traces", _STARTED))
