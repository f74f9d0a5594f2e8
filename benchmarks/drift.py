"""`drift` beside River's learners on tables that drift, by test-then-train.

python -m benchmarks.drift accuracy --data-dir DIR
python -m benchmarks.drift time --data-dir DIR

The first takes some minutes, nearly all of them River's. The second takes a minute or two, and
wants an idle machine.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from river import ensemble, forest, linear_model, multiclass, neighbors, preprocessing, tree
from river.datasets import synth

import cljax
from benchmarks import common
from cljax.uncertainty import calibration_bins, calibration_error

ROWS = 10_000
SEEDS = (11, 12)
"""`drift`'s constants were chosen on the streams of other seeds."""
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


def _bagging(grace_period: int) -> Any:
    member = tree.HoeffdingTreeClassifier(grace_period=grace_period)
    return ensemble.LeveragingBaggingClassifier(member, seed=0)


def _neighbours(window: int) -> Any:
    exact = neighbors.LazySearch(window_size=window)
    return preprocessing.StandardScaler() | neighbors.KNNClassifier(engine=exact)


def rivals(classes: int) -> dict[str, list[Any]]:
    """Each of River's learners at its usual settings, and then at ones that adapt sooner."""
    return {
        "ALMA": [_alma(classes)],
        "forest": [forest.ARFClassifier(grace_period=period, seed=0) for period in (50, 10)],
        "bagging": [_bagging(200), _bagging(50)],
        "neighbours": [_neighbours(1000), _neighbours(50)],
    }


def by_river(model: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The probabilities that it gave each row before learning it [N, classes]."""
    found = np.zeros((len(y), y.max() + 1))
    for row, label, chances in zip(x.tolist(), y.tolist(), found, strict=True):
        record = dict(enumerate(row))
        for guess, chance in model.predict_proba_one(record).items():
            chances[int(guess)] = chance
        model.learn_one(record, label)
    return found


def by_drift(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    learner, key = cljax.drift(int(y.max()) + 1), jax.random.key(0)
    rows = cljax.Batch(x=x, y=y.astype(np.int32), mask=np.ones(len(y), bool))
    return np.exp(jax.jit(learner.step)(key, learner.init(key, rows), rows)[1]["online_outputs"])


def scores(x: np.ndarray, y: np.ndarray) -> dict[str, list[list[float]]]:
    """The accuracy and the calibration error of each learner at each of its settings."""

    def judged(chances: Any) -> list[float]:
        right: Any = chances.argmax(1) == y
        bins = calibration_bins(chances.max(1), right, np.ones(len(y), bool))  # type: ignore[arg-type]
        return [round(100 * float(each), 2) for each in (right.mean(), calibration_error(bins))]

    found = {"drift": [judged(by_drift(x, y))]}
    for name, models in rivals(y.max() + 1).items():
        found[name] = [judged(by_river(model, x, y)) for model in models]
    return found | {"last_label": [[round(100 * np.sum(y[1:] == y[:-1]) / len(y), 2), 0]]}


def accuracy(data_dir: str | None) -> None:
    streams = {"Electricity": [electricity(data_dir)]}
    for seed in SEEDS:
        for name, table in generated(seed).items():
            streams.setdefault(name, []).append(table)
    rows, every = [], {}
    for name, tables in streams.items():
        every[name] = each = [scores(*table) for table in tables]
        best = {n: max(np.mean([one[n] for one in each], axis=0).tolist()) for n in each[0]}
        leader = max(rivals(2), key=best.__getitem__)
        rows.append(
            common.shown(
                stream=name,
                **{learner: f"{found[0]:.1f}" for learner, found in best.items()},
                calibration_error=f"{best['drift'][1]:.1f} ({best[leader][1]:.1f})",
            )
        )
    common.save("drift", rows, river=version("river"), seeds=SEEDS, by_seed_and_setting=every)


def row_by_row(x: np.ndarray, y: np.ndarray) -> dict[str, tuple[float, float]]:
    """Seconds and accuracies. The sides take turns, a thousand rows at a time."""
    classifier, trees = cljax.Classifier("drift"), forest.ARFClassifier(seed=0)
    learner, key, real = cljax.drift(2), jax.random.key(0), np.ones(1, bool)
    predict = jax.jit(lambda state, x: learner.predict(key, state, x).outputs)
    step = jax.jit(lambda state, batch: learner.step(key, state, batch)[0])
    state = learner.init(key, cljax.Batch(x=x, y=y, mask=None))

    def theirs(row: np.ndarray, label: int) -> bool:
        record = dict(enumerate(row[0].tolist()))
        right = trees.predict_one(record) == label
        trees.learn_one(record, label)
        return right

    def ours(row: np.ndarray, label: int) -> bool:
        right = hasattr(classifier, "classes_") and classifier.predict(row)[0] == label
        classifier.partial_fit(row, [label])
        return right

    def bare(row: np.ndarray, label: int) -> bool:
        nonlocal state
        right = np.asarray(predict(state, row)).argmax() == label
        state = step(state, cljax.Batch(x=row, y=np.array([label], np.int32), mask=real))
        return right

    found = {side: np.zeros(2) for side in (theirs, ours, bare)}
    for first in range(0, len(y), 1000):
        for side, totals in found.items():
            start, rows = time.perf_counter(), slice(first, first + 1000)
            right = sum(map(side, x[rows, None], y[rows].tolist()))
            totals += time.perf_counter() - start, right / len(y)
    return {side.__name__: tuple(totals) for side, totals in found.items()}


def as_a_table(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float, float]:
    """A second command's seconds in training and in all, its accuracy, and its peak megabytes."""
    with tempfile.TemporaryDirectory() as name:
        folder, header = Path(name), ",".join([*(f"x{n}" for n in range(x.shape[1])), "label"])
        np.savetxt(folder / "rows.csv", np.c_[x, y], "%.8g", ",", header=header, comments="")
        caches = {"XDG_CACHE_HOME": name, "JAX_COMPILATION_CACHE_DIR": name}
        caches["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        flags = "--data", folder / "rows.csv", "--order", "given"
        for out in (folder / "first", folder / "second"):
            seconds, peak = common.training(*flags, "--out", out, **caches)
        results = json.loads((out / "results.json").read_text("utf-8"))
    right = results["metrics"]["online_accuracy"]["mean"]
    return results["seconds"]["train"], seconds, right, peak


def timing(data_dir: str | None) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    x, y = electricity(data_dir)
    single, (training, whole, right, peak) = row_by_row(x, y), as_a_table(x, y)
    longer = as_a_table(np.tile(x, (10, 1)), np.tile(y, 10))

    def row(work: str, seconds: float, right: float = 0, peak: float = 0, times: int = 1) -> Any:
        return common.shown(
            work=work,
            seconds=f"{seconds:.2f}",
            against_the_forest=f"{seconds / times / single['theirs'][0]:.2f}",
            accuracy=f"{100 * right:.2f}" if right else "",
            peak_memory=f"{peak:.0f} MB" if peak else "",
        )

    rows = [
        row("River's adaptive forest, row by row", *single["theirs"]),
        row('`Classifier("drift")`, row by row, with compiling', *single["ours"]),
        row("`cljax.drift` under `jit`, row by row, with compiling and no checks", *single["bare"]),
        row("One table, once compiled: predicting, learning and logging", training, right),
        row("One table, once compiled: the whole command", whole, peak=peak),
        row("Ten copies of it: predicting, learning and logging", longer[0], times=10),
        row("Ten copies of it: the whole command", longer[1], peak=longer[3], times=10),
    ]
    common.save("drift-time", rows, river=version("river"))


def main() -> None:
    parts: dict[str, Callable[[str | None], None]] = {"accuracy": accuracy, "time": timing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data-dir")
    given = parser.parse_args()
    parts[given.part](given.data_dir)


if __name__ == "__main__":
    main()
