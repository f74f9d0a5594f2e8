"""`drift` beside River's learners on tables that drift, by test-then-train.

python -m benchmarks.drift accuracy --data-dir DIR [--only NAME...]
python -m benchmarks.drift time --data-dir DIR

The first takes some minutes, nearly all of them River's. With `--only`, it measures those learners
again and keeps the others' stored figures. The second takes a minute, and wants an idle machine.
"""

import argparse
import itertools
import json
import subprocess
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import numpy as np
from river import ensemble, forest, linear_model, multiclass, neighbors, preprocessing, tree
from river.datasets import synth

import cljax
from benchmarks import common

ROWS = 10_000
SEED = 1
"""`drift` was designed on the streams of other seeds."""
Table = tuple[np.ndarray, np.ndarray]


def generated(seed: int, rows: int = ROWS) -> dict[str, Table]:
    """Streams from River's own generators. One of several concepts gives each an equal stretch."""
    seeds = range(100 * seed, 100 * seed + 4)
    clusters = {"seed_model": seed, "seed_sample": seed}
    concepts: dict[str, list[Any]] = {
        "Abrupt drift: SEA": [synth.SEA(n, noise=0.1, seed=seeds[n]) for n in range(4)],
        "Abrupt drift of rules: Agrawal": [
            synth.Agrawal(n, seed=seeds[n], perturbation=0.05) for n in range(4)
        ],
        "Gradual drift: a turning hyperplane": [
            synth.Hyperplane(seed, n_drift_features=10, mag_change=0.001)
        ],
        "No drift: 50 clusters": [synth.RandomRBF(**clusters)],
        "A curved boundary that changes: sine": [synth.Sine(n, seed=seeds[n]) for n in range(4)],
        "10 classes: LED digits": [
            synth.LEDDrift(seeds[n], 0.1, irrelevant_features=True, n_drift_features=3 * n)
            for n in range(2)
        ],
        "10 classes: moving clusters": [
            synth.RandomRBFDrift(**clusters, n_classes=10, change_speed=0.001)
        ],
    }
    return {name: _table(each, rows) for name, each in concepts.items()}


def _table(concepts: list[Iterable[Any]], rows: int) -> Table:
    pairs = [pair for each in concepts for pair in itertools.islice(each, rows // len(concepts))]
    x = [[record[key] for key in pairs[0][0]] for record, _ in pairs]
    return np.array(x, np.float32), np.array([label for _, label in pairs], int)


def electricity(data_dir: str | None) -> Table:
    table = cljax.data.load("electricity", data_dir, ordered=True)
    return table.x, table.y


def _alma(classes: int) -> Any:
    alma = linear_model.ALMAClassifier()
    return preprocessing.StandardScaler() | (
        alma if classes == 2 else multiclass.OneVsRestClassifier(alma)
    )


def _neighbours(engine: Any) -> Any:
    return preprocessing.StandardScaler() | neighbors.KNNClassifier(engine=engine)


RIVER: dict[str, Callable[[int], Any]] = {
    "alma": _alma,
    "forest": lambda classes: forest.ARFClassifier(seed=0),
    "bagging": lambda classes: ensemble.LeveragingBaggingClassifier(
        tree.HoeffdingTreeClassifier(), seed=0
    ),
    "neighbours_50": lambda classes: _neighbours(neighbors.LazySearch(window_size=50)),
    "neighbours_1000": lambda classes: _neighbours(neighbors.LazySearch(window_size=1000)),
}


def by_river(name: str, x: np.ndarray, y: np.ndarray) -> float:
    """The accuracy of one of River's learners."""
    model, right = RIVER[name](y.max() + 1), 0
    for row, label in zip(x.tolist(), y.tolist(), strict=True):
        record = dict(enumerate(row))
        right += model.predict_one(record) == label
        model.learn_one(record, label)
    return right / len(y)
