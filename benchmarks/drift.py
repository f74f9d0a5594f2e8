"""Electricity by test-then-train, one row at a time: `cljax.Classifier` beside River's forest.

python -m benchmarks.drift --data-dir DIR

Each side's settings are chosen on the stream's first tenth, and it then starts afresh on the whole
stream. The two take turns, a thousand rows at a time. cljax's time includes compiling.
"""

import argparse
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from river.forest import ARFClassifier

import cljax
from benchmarks import common

Step = Callable[[np.ndarray, int], bool]
"""Predicts a row, learns it, and says whether the prediction was right."""


def ours(**settings: Any) -> Step:
    classifier = cljax.Classifier("sgd", batch_size=1, **settings)

    def step(x: np.ndarray, y: int) -> bool:
        right = hasattr(classifier, "classes_") and classifier.predict(x[None])[0] == y
        classifier.partial_fit(x[None], [y])
        return bool(right)

    return step


def theirs(**settings: Any) -> Step:
    forest = ARFClassifier(seed=0, **settings)

    def step(x: np.ndarray, y: int) -> bool:
        record = dict(enumerate(x.tolist()))
        right = forest.predict_one(record) == y
        forest.learn_one(record, y)
        return bool(right)

    return step


CANDIDATES = {
    ours: [  # Without clipping, plain SGD on single rows can diverge.
        {"optimizer": optimizer, "learning_rate": rate, "clip": 1.0}
        for optimizer, rate in (("adam", 1e-3), ("adam", 1e-2), ("sgd", 0.03), ("sgd", 0.1))
    ],
    theirs: [
        {"leaf_prediction": leaves, "grace_period": period}
        for leaves in ("nba", "mc")
        for period in (50, 10)
    ],
}
NAMES = {ours: '`Classifier("sgd")`', theirs: "River's adaptive random forest"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    table = cljax.data.load("electricity", parser.parse_args().data_dir, ordered=True)
    x, y, tenth = table.x, table.y.tolist(), len(table.y) // 10
    chosen = {
        side: max(grid, key=lambda settings: sum(map(side(**settings), x[:tenth], y)))
        for side, grid in CANDIDATES.items()
    }
    jax.clear_caches()
    steps = {side: side(**settings) for side, settings in chosen.items()}
    right, seconds = dict.fromkeys(steps, 0), dict.fromkeys(steps, 0.0)
    for first in range(0, len(y), 1000):
        for side, step in steps.items():
            start, rows = time.perf_counter(), slice(first, first + 1000)
            right[side] += sum(map(step, x[rows], y[rows]))
            seconds[side] += time.perf_counter() - start
    rows = [
        common.shown(
            learner=NAMES[side],
            chosen=", ".join(f"`{name}={value!r}`" for name, value in chosen[side].items()),
            accuracy=f"{100 * right[side] / len(y):.2f}",
            time=f"{seconds[side]:.0f} s",
        )
        for side in steps
    ]
    repeated = f"{100 * np.sum(table.y[1:] == table.y[:-1]) / len(y):.2f}"
    rows.append(
        {"learner": "Repeating the last label", "chosen": "", "accuracy": repeated, "time": ""}
    )
    common.save("drift", rows, river=version("river"))


if __name__ == "__main__":
    main()
