"""Kills a run at random moments, resumes it, and compares it with an unbroken one.

python -m benchmarks.kills [--kills 20] [flags of cljax.train]

With no flags, the run is `derpp` going on from an earlier one, with five new classes of digits.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import common
from cljax import data
from cljax.io.checkpoints import Checkpoints


def continuing(folder: Path) -> list[str]:
    digits = data.load("digits")
    for name, rows in (("old", digits.y < 5), ("new", digits.y >= 5)):
        np.savez(folder / f"{name}.npz", x=digits.x[rows], y=digits.y[rows])
    flags = ("--method", "derpp", "--network", "mlp", "--data", folder / "old.npz")
    common.process("-m", "cljax.train", *flags, "--out", folder / "earlier")
    return ["--from", f"{folder}/earlier", "--data", f"{folder}/new.npz", "--epochs", "200"]


def stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def outcome(folder: Path) -> tuple[dict, ...]:
    found = json.loads((folder / "results.json").read_text("utf-8"))
    del found["seconds"]
    kept = dict(np.load(folder / "tests.npz")) if (folder / "tests.npz").exists() else {}
    return found, kept, Checkpoints(folder / "checkpoints", print).newest("seed-0")[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    options, flags = parser.parse_known_args()
    given, rng, rows = flags, random.Random(0), []
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as name:
        flags = given or continuing(Path(name))
        untouched = stamps(Path(name, "earlier"))
        whole, broken = Path(name, "whole"), Path(name, "broken")
        common.process("-m", "cljax.train", *flags, "--out", whole)
        command = [sys.executable, "-m", "cljax.train", *flags, "--out", str(broken), "--resume"]
        run = broken / "checkpoints" / "seed-0"
        for index in range(options.kills):
            number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            before = set(run.glob("0*"))
            child = subprocess.Popen([*command, "--checkpoint-seconds", "0.01"], **quiet)
            # Every fourth kill falls in the start-up; the others among the steps and saves.
            while index % 4 and set(run.glob("0*")) == before and child.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.3 if index % 4 else 2))
            if child.poll() is not None:
                raise SystemExit("the run ended before its last kill: make it longer")
            saving = (run / "partial").exists()
            child.send_signal(number)
            child.wait()
            rows.append(common.shown(signal=number.name, during_a_save=saving))
        common.process(*command[1:])
        np.testing.assert_equal(outcome(broken), outcome(whole))
        np.testing.assert_equal(stamps(Path(name, "earlier")), untouched)
    print("identical to the unbroken run")
    common.save("kills", rows, flags=given, identical=True)


if __name__ == "__main__":
    main()
