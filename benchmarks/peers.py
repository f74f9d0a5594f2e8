"""cljax beside Avalanche and tight PyTorch loops, on equal work, in turns.

python -m benchmarks.peers --data-dir DIR

A time is reported only if both sides reach the same accuracy or gradient.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import cljax
from benchmarks import common
from benchmarks.common import KEY
from cljax.engine.devices import Layout
from cljax.engine.history import Run
from cljax.engine.loop import Group

Ask = Callable[..., dict[str, Any]]
HERE = Path(__file__).parent


@contextlib.contextmanager
def torch_worker(python: str, device: str = "cpu") -> Iterator[Ask]:
    """PyTorch runs in its own process, so that neither side's threads disturb the other's."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, str(HERE / "torch_loops.py"), device], **pipes) as worker:

        def ask(**request: Any) -> dict[str, Any]:
            print(json.dumps(request), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline() or sys.exit("the PyTorch process failed"))

        yield ask


def row(work: str, ours: float, theirs: float, unit: str, agreement: str) -> dict[str, Any]:
    scale = {"s": 1, "ms": 1e3}[unit]
    times = {"cljax": f"{scale * ours:.3g} {unit}", "peer": f"{scale * theirs:.3g} {unit}"}
    return common.shown(work=work, **times, times_faster=round(theirs / ours, 2), check=agreement)


def accuracies(ours: float, theirs: float) -> str:
    if abs(ours - theirs) > 0.02:
        raise SystemExit(f"the two sides disagree: accuracy {ours:.4f} against {theirs:.4f}")
    return f"accuracy {ours:.1%} and {theirs:.1%}"


def er_step(ask: Ask, folder: Path, mnist: Any, batch_size: int, **sizes: int) -> dict[str, Any]:
    rate, train, path = 0.02 if batch_size < 100 else 0.1, mnist.split == 0, str(folder / "er.npz")
    np.savez(
        path, x=mnist.x[train], y=mnist.y[train], test_x=mnist.x[~train], test_y=mnist.y[~train]
    )
    learner = cljax.er(cljax.networks.mlp(10), optax.sgd(rate), **sizes)
    stream = cljax.data.batch_stream([cljax.data.whole(mnist)], batch_size=batch_size)
    run, layout = (
        Run(
            recipes=[jax.tree_util.Partial(lambda stage: learner)],
            stream=stream,
            seed=0,
            every_stage=False,
        ),
        Layout(),
    )
    inputs, times = layout.share(mnist.x), []
    for _ in range(6):
        group = Group([run], layout, inputs)
        work = group.advance()
        jax.block_until_ready(group.state)

        def one_pass(work: Any = work, at: Any = group.records[0]) -> None:
            while not at.ended:
                next(work)

        ours = common.seconds(one_pass)
        list(work)
        theirs = ask(work="er", path=path, batch_size=batch_size, rate=rate, **sizes)
        times.append((ours, theirs["seconds"]))
    medians = np.median(times[1:], axis=0) / stream.stages[0].steps
    check = accuracies(group.records[0].latest()[0], theirs["accuracy"])
    name = f"ER step, batch {batch_size} and replay {sizes['replay_size']}, against PyTorch"
    return row(name, *medians, "ms", check)


def maml_episode(ask: Ask, folder: Path, width: int) -> dict[str, Any]:
    learner, data = (
        cljax.maml(cljax.networks.conv4(5, width=width), optax.sgd(1.0)),
        common.episodes(),
    )
    state = jax.jit(learner.init)(KEY, data)
    head = {"kernel": 0.1 * jax.random.normal(KEY, (width, 5)), "bias": np.zeros(5, np.float32)}
    state = replace(state, params=state.params | {"head": head})

    def ordered(params: Any) -> list[np.ndarray]:
        blocks = [
            params[f"block{i}"][name] for i in range(4) for name in ("kernel", "scale", "bias")
        ]
        return [np.asarray(a) for a in (*blocks, params["head"]["kernel"], params["head"]["bias"])]

    path, both = (
        str(folder / "maml.npz"),
        jax.tree.map(lambda *p: np.stack(p, 1), data.support, data.query),
    )
    np.savez(
        path, x=both.x, y=both.y, **{f"param{i}": a for i, a in enumerate(ordered(state.params))}
    )
    step, times = jax.jit(learner.step), []
    for _ in range(12):
        ours = common.seconds(lambda: step(KEY, state, data))
        theirs = [ask(work="maml", path=path, channels_last=last) for last in (False, True)]
        times.append((ours, *(answer["seconds"] for answer in theirs)))
    moved = optax.tree.sub(state.params, step(KEY, state, data)[0].params)
    gradient = np.concatenate([a.ravel() for a in ordered(moved)])
    error = np.linalg.norm(gradient - theirs[0]["gradient"]) / np.linalg.norm(gradient)
    if error > 0.02:  # Rounding can flip a max-pool or a ReLU, so the match is not exact.
        raise SystemExit(f"the two sides disagree: the gradients differ by {error:.1%}")
    ours, *layouts = (statistics.median(column) / 4 for column in zip(*times[1:], strict=True))
    name = f"Second-order MAML episode, width {width}, against PyTorch's faster memory layout"
    return row(name, ours, min(layouts), "ms", f"gradients within {error:.1g}")


def rotations(python: str, folder: Path, mnist: Any, stages: int) -> tuple[dict[str, Any], str]:
    raw = folder / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, rows in (("train", mnist.split == 0), ("t10k", mnist.split == 2)):
        for name, array in (("images-idx3", mnist.x[rows, ..., 0]), ("labels-idx1", mnist.y[rows])):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (raw / f"{part}-{name}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())
    angles = np.random.default_rng(0).permutation(180)[:stages]
    ours, our_line = common.process("-m", "benchmarks.rotations_cljax", folder, *angles)
    theirs, line = common.process(HERE / "rotations_avalanche.py", folder, *angles, python=python)
    check = accuracies(json.loads(our_line)["accuracy"], json.loads(line)["accuracy"])
    name = f"ER on {stages} rotated-MNIST stages with evaluation, whole process, against Avalanche"
    return row(name, ours, theirs, "s", check), json.loads(line)["avalanche"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers")
    parser.add_argument("--stages", type=int, default=20, help="for Avalanche; 0 leaves it out")
    options = parser.parse_args()
    mnist = cljax.data.load("mnist", options.data_dir)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with torch_worker(options.peer_python) as ask:
            rows = [
                er_step(ask, folder, mnist, 10, replay_size=10, memory_size=500),
                er_step(ask, folder, mnist, 512, replay_size=64, memory_size=10_000),
                maml_episode(ask, folder, 32),
                maml_episode(ask, folder, 64),
            ]
            torch = ask(work="maml", path=str(folder / "maml.npz"), channels_last=False)["torch"]
        if options.stages:
            whole, avalanche = rotations(options.peer_python, folder, mnist, options.stages)
            common.save("peers", [whole, *rows], torch=torch, avalanche=avalanche)


if __name__ == "__main__":
    main()
