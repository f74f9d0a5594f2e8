"""The class-incremental baselines beside Avalanche's, on the same streams and settings.

python -m benchmarks.incremental --data-dir DIR --peer-python PYTHON --out DIR

Finished runs are kept in --out, so the same command resumes.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import cljax
from benchmarks import common
from cljax.experiment.results_table import over_seeds

SEEDS = (0, 1, 2)
STREAMS = {
    "split": ["--benchmark", "split-mnist"],
    "permuted": ["--benchmark", "permuted-mnist", "--stages", "5"],
}
ROWS = [  # The stream, our flags, the rate, and Avalanche's method.
    ("split", "lwf", 0.03, "lwf"),
    ("permuted", "lwf", 0.1, "lwf"),
    ("permuted", "mas", 0.1, "mas"),
    ("split", "gem", 0.03, "gem"),
    ("split", "gdumb", 0.05, "gdumb"),
    ("split", "wa --mixing union", 0.03, "wa"),
    ("split", "icarl --mixing union", 0.1, "icarl"),
    ("split", "icarl --mixing union", 0.1, "icarl-so-far"),
    ("split", "bic --mixing union", 0.03, "bic"),
    ("split", "bic", 0.03, "bic"),
    ("split", "mir", 0.05, "mir"),
    ("split", "mir", 0.05, "mended-mir"),
]
PEERS = {
    "wa": "Our own WA, in Avalanche's loop",
    "icarl-so-far": "Avalanche, with its loss over the classes so far",
    "mended-mir": "Avalanche, replaying the last stage too",
}


def ours(out: Path, data_dir: str | None, stream: str, flags: str, rate: float) -> list[float]:
    folder = out / f"cljax-{stream}-{flags.replace(' ', '')}"
    if not (folder / "results.json").exists():
        seeds = range(10) if flags == "mir" else SEEDS  # Its seeds differ widely.
        request = ["--method", *flags.split(), *STREAMS[stream], "--learning-rate", rate]
        places = ["--out", folder, "--resume", *(["--data-dir", data_dir] if data_dir else [])]
        common.process("-m", "cljax.train", *request, "--seeds", *seeds, *places)
    results = json.loads((folder / "results.json").read_bytes())
    return results["metrics"]["average_accuracy"]["per_seed"]


def theirs(out: Path, python: str, stream: str, method: str, rate: float) -> dict:
    file = out / f"{stream}-{method}-{rate}.out"
    if not file.exists():
        script, arrays = Path(__file__).with_name("incremental_avalanche.py"), out / "mnist.npz"
        _, line = common.process(script, arrays, stream, method, rate, *SEEDS, python=python)
        file.write_text(line)
    return json.loads(file.read_text().splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers")
    parser.add_argument("--out", type=Path, default=Path("runs/incremental"))
    options = parser.parse_args()
    mnist, out = cljax.data.load("mnist", options.data_dir), options.out.resolve()
    train = mnist.split == 0
    out.mkdir(parents=True, exist_ok=True)
    arrays = {"x": mnist.x[train], "y": mnist.y[train]}
    np.savez(out / "mnist.npz", **arrays, test_x=mnist.x[~train], test_y=mnist.y[~train])
    rows, seeds = [], []
    for stream, flags, rate, method in ROWS:
        own = ours(out, options.data_dir, stream, flags, rate)
        peer = theirs(out, options.peer_python, stream, method, rate)
        seeds.append({"cljax": own, "peer": peer["accuracies"]})
        figures = {"cljax": over_seeds(own), "peer": over_seeds(peer["accuracies"])}
        about = {"method": f"`{flags}`", "stream": stream, "rate": rate}
        rows.append(common.shown(**about, **figures, the_peer=PEERS.get(method, "Avalanche")))
    common.save("incremental", rows, avalanche=peer["avalanche"], seeds=seeds)


if __name__ == "__main__":
    main()
