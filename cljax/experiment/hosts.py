"""Keeping several hosts in step. With one process, everything here is trivial."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from cljax.checks import InputError, RunFailed
from cljax.experiment.config import Options
from cljax.types import Tree


def join(options: Options) -> None:
    """Connects to the other hosts, if the options ask for any."""
    if not (options.distributed or options.coordinator) or jax.distributed.is_initialized():
        return
    address = options.coordinator
    try:
        if address is None:
            jax.distributed.initialize()
        else:
            # A name may stand for loopback on its own host alone, so only an address is bound to.
            bound = address if address.startswith(("127.", "[::1]")) else None
            jax.distributed.initialize(
                address, options.processes, options.process_id, coordinator_bind_address=bound
            )
    except ValueError as error:
        raise InputError(
            f"cannot join the other hosts ({error}): outside Slurm or a TPU pod, give "
            "--coordinator, --processes and --process-id"
        ) from error


def is_first() -> bool:
    """Whether this is the host that prints, and reads and writes the run folder."""
    return jax.process_index() == 0


def largest(*values: float) -> list[float]:
    """The largest of each value over the hosts."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def from_first(tree: Tree) -> Tree:
    """The first host's arrays. The others pass arrays of the same shapes."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def on_first(action: Callable[[], Any]) -> Any:
    """Runs `action` on the first host. Every host gets its JSON result, or its error."""
    if jax.process_count() == 1:
        return action()
    text = ""
    if is_first():
        try:
            text = json.dumps({"result": action()})
        except (InputError, RunFailed) as error:
            text = json.dumps({"error": str(error), "bad_input": isinstance(error, InputError)})
    size = int(from_first(np.int32(len(text))))
    reply = json.loads(from_first(np.frombuffer(text.ljust(size).encode(), np.uint8)).tobytes())
    if "error" in reply:
        raise (InputError if reply["bad_input"] else RunFailed)(reply["error"])
    return reply["result"]
