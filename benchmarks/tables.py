"""Reading a CSV file, beside `numpy.loadtxt`, each in a process of its own.

python -m benchmarks.tables

Time is the processor's, over all threads, and memory is the growth of the process's peak. Both are
counted from after a first reading of a few rows, which makes any late imports.
"""

import json
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import common

COLUMNS = 20
READERS = {
    "cljax": ("from cljax import data", "data.load(path).x"),
    "numpy": ("import numpy", "numpy.loadtxt(path, delimiter=',', skiprows=1)[:, :-1]"),
}
MEASURE = """
import json, sys, time
{0}
def peak():
    return next(1024 * int(row.split()[1]) for row in open("/proc/self/status") if "VmHWM" in row)
for path in sys.argv[1:]:
    before, start = peak(), time.process_time()
    x = {1}
print(json.dumps([time.process_time() - start, peak() - before, float(x.sum(dtype="f8"))]))
"""


def written(path: Path, table: np.ndarray) -> Path:
    header = ",".join([*(f"x{n}" for n in range(COLUMNS)), "label"])
    np.savetxt(path, table, ["%.6f"] * COLUMNS + ["%d"], ",", header=header, comments="")
    return path


def main() -> None:
    rows, rng = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for count in (52_000, 520_000):
            table = np.c_[rng.normal(size=(count, COLUMNS)), rng.integers(0, 10, count)]
            few = written(Path(folder, "few.csv"), table[:50])
            path = written(Path(folder, "table.csv"), table)
            turns = [
                [
                    json.loads(common.process("-c", MEASURE.format(*code), few, path)[1])
                    for code in READERS.values()
                ]
                for _ in range(3)
            ]
            ours, theirs = (
                [statistics.median(v) for v in zip(*side, strict=True)]
                for side in zip(*turns, strict=True)
            )
            if abs(ours[2] - theirs[2]) > 0.01:
                raise SystemExit(f"the two sides disagree: sums of {ours[2]} and {theirs[2]}")
            size = path.stat().st_size
            row = common.shown(
                file=f"{size / 1e6:.0f} MB",
                cljax=f"{ours[0]:.2f} s",
                numpy=f"{theirs[0]:.2f} s",
                time_ratio=round(ours[0] / theirs[0], 2),
                memory_over_file_size=round(ours[1] / size, 1),
            )
            rows.append(row)
    common.save("tables", rows)


if __name__ == "__main__":
    main()
