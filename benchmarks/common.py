"""Timing, and storing what was measured."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cljax import Batch, Episode
from cljax.engine import devices
from cljax.engine.devices import Layout
from cljax.engine.loop import Group
from cljax.experiment import build_data, results
from cljax.experiment.config import Config
from cljax.model import building

ROOT = Path(__file__).parent.parent
_RESULTS = ROOT / "results" / "benchmarks"
_TRAINING = """
import sys
from cljax import train
assert train.main(sys.argv[1:]) == 0
# Linux only. getrusage would report the parent's peak, which a child inherits.
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""
KEY = np.zeros(2, np.uint32)
"""`jax.random.PRNGKey(0)`, made without starting JAX."""


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def interleaved(works: dict[Any, Callable[[], Any]], rounds: int = 9) -> dict[Any, float]:
    """Median seconds, taken in turns after a warm-up, so that a noisy spell hits all alike."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in works}


class Repeated:
    """`step(key, carry, data) -> carry`, in a scan with a donated carry, as in training."""

    def __init__(self, step: Callable[..., Any], carry: Any, data: Any, count: int) -> None:
        def scanned(carry: Any, keys: jax.Array, data: Any) -> Any:
            def body(carry: Any, key: jax.Array) -> tuple[Any, None]:
                return step(key, carry, jax.tree.map(lambda x: _tied(x, key), data)), None

            return jax.lax.scan(body, carry, keys)[0]

        self.count, self.carry = count, jax.tree.map(jnp.copy, carry)
        self.rest = jax.random.split(KEY, count), data
        start = time.perf_counter()
        self.program = jax.jit(scanned, donate_argnums=0).lower(self.carry, *self.rest).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> Any:
        self.carry = self.program(self.carry, *self.rest)
        return self.carry


def _tied(x: jax.Array, key: jax.Array) -> jax.Array:
    """`x`, in a form that keeps the compiler from moving work on it out of the loop."""
    return jnp.where(jax.random.key_data(key)[0] == 0, jnp.zeros_like(x), x)


def peak_bytes(program: Any) -> int:
    """The compiler's account of the memory that a program needs."""
    return devices.peak_bytes(program.memory_analysis())


def images(size: int, *, classes: int, channels: int, lead: tuple[int, ...] = ()) -> Batch:
    rng = np.random.default_rng(size)
    x = rng.integers(0, 256, (*lead, size, 28, 28, channels), np.uint8)
    y = rng.integers(0, classes, (*lead, size), np.int32)
    return jax.device_put(Batch(x=x, y=y, mask=np.ones(y.shape, bool)))


def episodes(count: int = 4, queries: int = 5) -> Episode:
    both = images(25 + 5 * queries, classes=5, channels=3, lead=(count,))
    support = jax.tree.map(lambda leaf: leaf[:, :25], both)
    return Episode(support=support, query=jax.tree.map(lambda leaf: leaf[:, 25:], both))


def trainer(config: Config, data_dir: str | None, layout: Layout) -> Callable[[], Group]:
    """A function that trains a preset's runs through the real loop, and stops before testing."""
    datasets = build_data.datasets_of(config, data_dir)
    streams = [build_data.stream_of(config, datasets, seed) for seed in config.seeds]
    runs = [
        building.run_of(config, *pair, every_stage=False)
        for pair in zip(streams, config.seeds, strict=True)
    ]
    inputs, stages = layout.share(streams[0].inputs()), streams[0].stages

    def train() -> Group:
        group = Group(runs, layout, inputs)
        for _ in group.advance():
            at = group.records[0]
            if (at.stage, at.step) == (len(stages) - 1, stages[-1].steps):
                break
        return group

    return train


def process(*arguments: Any, python: str = sys.executable, **env: str) -> tuple[float, str]:
    """A whole process's seconds, and the last line that it printed."""
    start = time.perf_counter()
    command = [python, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, cwd=ROOT)
    if done.returncode not in (0, 2):
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start, (done.stdout.splitlines() or [""])[-1]


def training(*flags: Any, **env: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of a process that runs `cljax.train`."""
    seconds, peak = process("-c", _TRAINING, *flags, **env)
    return seconds, float(peak)


def checkout(commit: str, folder: Path) -> Path:
    """A copy of cljax at an earlier commit. Both get their bytecode, as when installed."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
    process("-m", "compileall", "-q", ROOT / "cljax", folder / "cljax")
    return folder


def save(name: str, rows: list[dict[str, Any]], **notes: Any) -> None:
    """Stores a benchmark's rows, from which the documentation's table is made."""
    cpu = Path("/proc/cpuinfo")
    lines = cpu.read_text().splitlines() if cpu.exists() else []
    models = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    machine = {
        "processor": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
    }
    content = {"machine": machine, "versions": results.versions(), **notes, "rows": rows}
    path = _RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")


def stored(name: str) -> list[dict[str, Any]]:
    return json.loads((_RESULTS / f"{name}.json").read_text("utf-8"))["rows"]


def shown(**row: Any) -> dict[str, Any]:
    print(row, flush=True)
    return row
