"""How a run of `plasticity-mnist` grows with its stages, and its time beside a PyTorch loop's.

python -m benchmarks.many_tasks --data-dir DIR
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.peers import accuracies, torch_worker
from cljax import data
from cljax.data.datasets import subsampled


def command(stages: int, folder: Path, data_dir: str | None) -> dict[str, Any]:
    """A whole process with empty caches."""
    out, flags = folder / f"run-{stages}", ["--data-dir", data_dir] if data_dir else []
    flags += ["--method", "sgd", "--benchmark", "plasticity-mnist", "--stages", stages]
    seconds, peak = common.training(*flags, "--out", out, XDG_CACHE_HOME=f"{out}-cache")
    results = json.loads((out / "results.json").read_bytes())
    return {
        "seconds": seconds,
        "working": results["seconds"]["train"] + results["seconds"]["evaluate"],
        "disk": sum(path.stat().st_size for path in out.rglob("*")) / 1e6,
        "peak": peak,
        "accuracy": results["metrics"]["online_accuracy"]["mean"],
    }


def in_pytorch(stages: int, folder: Path, data_dir: str | None) -> dict[str, Any]:
    """With the number of threads that is faster in a short trial."""
    mnist, path = subsampled(data.load("mnist", data_dir), examples=10_000), folder / "mnist.npz"
    train = mnist.split == 0
    arrays = {"x": mnist.x[train], "y": mnist.y[train]}
    np.savez(path, **arrays, test_x=mnist.x[~train], test_y=mnist.y[~train])
    with torch_worker(sys.executable) as ask:

        def run(stages: int, threads: int) -> dict[str, Any]:
            return ask(work="plasticity", path=str(path), stages=stages, threads=threads)

        run(1, 1)
        best = min({1, os.cpu_count() or 1}, key=lambda threads: run(5, threads)["seconds"])
        return run(stages, best) | {"threads": best}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    data_dir = parser.parse_args().data_dir
    with tempfile.TemporaryDirectory() as name:
        ours = {stages: command(stages, Path(name), data_dir) for stages in (40, 400, 500)}
        theirs = in_pytorch(500, Path(name), data_dir)
    rows = [
        common.shown(
            run=f"cljax, {stages} stages",
            whole_process=f"{found['seconds']:.0f} s",
            training_and_tests=f"{found['working']:.0f} s",
            disk=f"{found['disk']:.1f} MB",
            peak_memory=f"{found['peak']:.0f} MB",
        )
        for stages, found in ours.items()
    ]
    peer = {"run": "PyTorch, 500 stages", "training_and_tests": f"{theirs['seconds']:.0f} s"}
    rows.append(common.shown(**dict.fromkeys(rows[0], "") | peer))
    check = accuracies(ours[500]["accuracy"], theirs["accuracy"])
    common.save("many_tasks", rows, check=check, torch=theirs["torch"], threads=theirs["threads"])


if __name__ == "__main__":
    main()
