"""Whole commands, beside an earlier commit of cljax, in turns.

python -m benchmarks.commands --data-dir DIR [--against COMMIT] [--rounds N]

A cold command starts with an empty compile cache, and a warm one repeats it. A time is reported
only if both sides reach the same accuracy, unless its budget is too small to learn. The commit
needs its own dependencies installed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks import common

DERPP = "--method derpp --benchmark split-mnist"
COMMANDS = {
    DERPP: ("cold", "warm"),
    f"{DERPP} --seeds 0 1 2 3 4 5 6 7": ("cold", "warm"),
    "--method vcbml --budget smoke": ("cold", "warm"),
    "--method vcbml": ("cold",),
}
EPISODES = "--method maml --domains glyphs --episodes 200 --test-episodes 8"
TWICE = """
import time, numpy as np, optax, cljax
from cljax import data
points = data.dataset(np.random.default_rng(0).normal(size=(400, 8)), np.arange(400) % 4)
learner, times = cljax.er(cljax.networks.mlp(4), optax.sgd(0.1)), []
for seed in (0, 1):
    start = time.perf_counter()
    cljax.run(learner, data.batch_stream(data.split(points, count=2), batch_size=16), seed=seed)
    times.append(time.perf_counter() - start)
print(times)
"""


def trained(
    checkout: Path, flags: str, cache: Path, *before: str, out: Path | None = None, **env: str
) -> dict[str, Any]:
    """A command's results, with the whole process's seconds as "wall"."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        command = [*before, sys.executable, "-m", "cljax.train", *flags.split(), "--out", out]
        env = {**os.environ, "XDG_CACHE_HOME": str(cache), **env}
        start = time.perf_counter()
        subprocess.run(command, cwd=checkout, env=env, check=True, capture_output=True)
        wall = time.perf_counter() - start
        return json.loads((out / "results.json").read_bytes()) | {"wall": wall}


def compared(sides: list[Path], flags: str, rounds: int) -> list[dict[str, Any]]:
    runs: dict[tuple[str, Path], list[dict[str, Any]]] = {}
    for turn in range(rounds):
        with tempfile.TemporaryDirectory() as caches:
            for cache in COMMANDS[flags]:
                for index, side in list(enumerate(sides))[:: (-1) ** turn]:
                    found = trained(side, flags, Path(caches, str(index)))
                    runs.setdefault((cache, side), []).append(found)
    rows = []
    for cache in COMMANDS[flags]:
        new, old = (statistics.median(run["wall"] for run in runs[cache, side]) for side in sides)
        accuracies = [runs[cache, s][0]["metrics"]["average_accuracy"]["mean"] for s in sides]
        if "smoke" not in flags and abs(accuracies[0] - accuracies[1]) > 0.02:
            raise SystemExit(f"the two sides disagree on {flags}: {accuracies}")
        parts = runs[cache, sides[0]][0]["seconds"]
        row = common.shown(
            command=f"`{flags}`, {cache}",
            seconds=round(new, 1),
            earlier=round(old, 1),
            times_faster=round(old / new, 2),
            compiling=round(parts["compile"], 1),
            training_and_tests=round(parts["train"] + parts["evaluate"], 1),
            accuracies=" and ".join(f"{each:.1%}" for each in accuracies),
        )
        rows.append(row)
    return rows


def by_cores(cache: Path) -> list[dict[str, Any]]:
    ways = {
        "One core": (("taskset", "-c", "0"), {}),
        "Two cores as one device": (("taskset", "-c", "0,1"), {"JAX_NUM_CPU_DEVICES": "1"}),
        "Two cores as two devices, the default": (("taskset", "-c", "0,1"), {}),
    }
    rounds = [
        {
            name: trained(common.ROOT, EPISODES, cache, *before, **env)["seconds"]["train"]
            for name, (before, env) in ways.items()
        }
        for _ in range(4)
    ]
    # The first round fills the cache, and compiles while it trains.
    times = {name: statistics.median(each[name] for each in rounds[1:]) for name in ways}
    return [
        common.shown(
            cores=name, seconds=round(each, 1), times_faster=round(times["One core"] / each, 2)
        )
        for name, each in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--against", default="HEAD", help="a commit with the same methods")
    parser.add_argument("--rounds", type=int, default=3, help="for the commands that take seconds")
    parser.add_argument("--commands-only", action="store_true", help="leave out the other tables")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {
            "CLJAX_DATA": str(options.data_dir.resolve()),
            "MPLCONFIGDIR": f"{name}/fonts",
        }
        sides = [common.ROOT, common.checkout(options.against, Path(name, "earlier"))]
        common.process("-c", "import matplotlib.figure")  # It lists the fonts only once.
        if not Path(jax.__cached__).exists():
            raise SystemExit("the dependencies have no bytecode: install them with pip")
        rows = [
            row
            for flags in COMMANDS
            for row in compared(sides, flags, options.rounds if flags == DERPP else 1)
        ]
        common.save("commands", rows, against=options.against)
        if options.commands_only:
            return
        common.save("cores", by_cores(Path(name, "cache")), flags=EPISODES)
    first, second = json.loads(common.process("-c", TWICE)[1])
    row = common.shown(
        first_run=f"{first:.2g} s", second_run=f"{second:.2g} s", share=f"{second / first:.1%}"
    )
    common.save("second_run", [row])


if __name__ == "__main__":
    main()
