"""The one command to run on a GPU or TPU. It downloads nothing.

python -m benchmarks.accelerator [--small]

For each family of methods, it checks the device against the CPU twice: a few steps at the highest
precision, which shows a wrong kernel, and a whole run as a user makes it, with the device's own
precision, any solve and the final test. It also times training through the real loop on generated
data, beside PyTorch's tight loops if that is installed. Each row is stored as it finishes.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import common, peers
from cljax import data
from cljax.engine.devices import Layout, layout_of
from cljax.engine.loop import Group
from cljax.experiment import build_data
from cljax.experiment.config import Config, resolve
from cljax.model import building
from cljax.model.settings import DENSE

STEPS, TOLERANCE = 3, 0.02
"""Rounding can flip a ReLU or a max-pool, so the match is not exact."""
POINTS = 3.0
"""How far two whole runs' accuracies may lie apart. Rounding alone moves them by a point or two."""
EPISODIC = {"domains": "textures", "width": 64, "meta_batch": 8, "episodes": 400}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "replay": ("derpp", {"epochs": 5}),
    "risk": ("quantile", {"epochs": 5}),
    "penalty": ("si", {"epochs": 5}),
    "ResNet-18 in bfloat16": ("er", {"network": "resnet18", "width": 64, "dtype": "bfloat16"}),
    "closed form": ("ranpac", {}),
    "gradient-based episodes": ("maml", EPISODIC),
    "variational mixture": ("vcbml", EPISODIC | {"components": 2}),
    "prototypes": ("routed", EPISODIC),
}
SMALL = {"width": 4, "episodes": 8, "meta_batch": 2, "examples": 200, "epochs": 1}
SMALL |= {"random_features": 100}


def first_steps(config: Config, device: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weights before and after a few steps of plain SGD; or a closed-form learner's sums."""
    plain = {"optimizer": "sgd", "learning_rate": 0.01, "dtype": "float32"}
    config = config.with_settings({n: v for n, v in plain.items() if n in config.settings})
    stream = build_data.stream_of(config, build_data.datasets_of(config, None), 0)
    run, layout = building.run_of(config, stream, 0, every_stage=False), Layout([device])

    def numbers() -> np.ndarray:
        [state] = group.to_host(group.state)
        leaves = jax.tree.leaves(state.params or state.extras.sums.scatter)
        return np.concatenate([leaf.ravel() for leaf in leaves])

    with jax.default_matmul_precision("highest"):
        group = Group([replace(run, hooks=False)], layout, layout.share(stream.inputs()))
        before, work = numbers(), group.advance(lambda kind: STEPS)
        next(kind for kind, _ in work if kind == "train")
        return before, numbers()


def difference(config: Config) -> float:
    """Between the two devices' updates, relative to the CPU's."""
    cpu, own = (first_steps(config, each) for each in (jax.devices("cpu")[-1], jax.devices()[0]))
    moves = cpu[1] - cpu[0], own[1] - own[0]
    return float(np.linalg.norm(moves[1] - moves[0]) / np.linalg.norm(moves[0]))


def accuracy(config: Config, device: Any) -> float:
    """A whole run's final mean, in percent. A ResNet and Conv4 are narrowed for the CPU's sake."""
    if config.general("network") not in DENSE:
        config = config.with_settings({"width": min(config.settings["width"], 16)})
    stream = build_data.stream_of(config, build_data.datasets_of(config, None), 0)
    run, layout = building.run_of(config, stream, 0, every_stage=False), Layout([device])
    group = Group([run], layout, layout.share(stream.inputs()))
    for _ in group.advance():
        pass
    return round(100 * float(group.records[0].latest().mean()), 1)


def timed(config: Config) -> dict[str, Any]:
    layout = layout_of(config.family == "episodic", len(config.seeds), 1, len(config.seeds))
    before, train = layout.compile_seconds, common.trainer(config, None, layout)
    steps = train().runs[0].stream.starts[-1]
    seconds = common.seconds(lambda: train().state)
    compiling = round(layout.compile_seconds - before)
    return {
        "milliseconds_a_step": float(f"{1e3 * seconds / steps:.3g}"),
        "compile_seconds": compiling,
    }


def beside_pytorch(small: bool) -> list[dict[str, Any]]:
    device = {"gpu": "cuda", "cpu": "cpu"}.get(jax.default_backend())
    if not (device and importlib.util.find_spec("torch")):
        return []
    with tempfile.TemporaryDirectory() as name, peers.torch_worker(sys.executable, device) as ask:
        digits, sizes = data.load("digits"), {"replay_size": 10, "memory_size": 500}
        return [
            peers.er_step(ask, Path(name), digits, 10, **sizes),
            peers.maml_episode(ask, Path(name), 4 if small else 64),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to rehearse on a CPU")
    small, rows = parser.parse_args().small, []
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    jax.config.update("jax_num_cpu_devices", 2)  # A rehearsal then compares two of them.
    name = f"accelerator-{jax.default_backend()}{'-small' * small}"
    for family, (method, given) in FAMILIES.items():
        config = resolve(method, given=given)
        config = config.with_settings(
            {n: v for n, v in SMALL.items() if small and n in config.settings}
        )
        error = difference(config)
        cpu, own = (accuracy(config, each) for each in (jax.devices("cpu")[-1], jax.devices()[0]))
        check = {"difference": float(f"{error:.1g}"), "accuracy": own, "on_the_cpu": cpu}
        check["agrees"] = error < TOLERANCE and abs(own - cpu) < POINTS
        rows.append(common.shown(family=family, method=method, **check, **timed(config)))
        common.save(name, rows)
    if failed := [row["family"] for row in rows if not row["agrees"]]:
        raise SystemExit(f"the device and the CPU disagree on: {', '.join(failed)}")
    common.save(name, rows, pytorch=beside_pytorch(small))


if __name__ == "__main__":
    main()
