"""`ranpac` with its search for the ridge, beside NumPy solving once for each candidate.

python -m benchmarks.ridge --data-dir DIR

Both start from Banking77's features, use 5,000 random features in float32, choose on a fifth of
the training examples, and end with predictions for the test set.
"""

import argparse

import jax
import numpy as np

import cljax
from benchmarks import common
from cljax import data, encoders
from cljax.data.schema.inputs import TEXT_ENCODER
from cljax.methods.closed_form.held_out import DECADES
from cljax.methods.closed_form.random_features import FIRST_RIDGE

WIDTH, BATCH = 5000, 1000
CANDIDATES = FIRST_RIDGE * 10.0 ** np.arange(-DECADES, DECADES + 1, dtype=np.float32)


def in_numpy(x: np.ndarray, y: np.ndarray, asked: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((x.shape[1], WIDTH), np.float32)
    h, targets = np.maximum(x @ directions, 0), np.eye(y.max() + 1, dtype=np.float32)[y]
    held, scale = rng.random(len(y)) < 0.2, h.var(0).sum()
    fitted, judged, eye = h[~held], h[held], np.eye(WIDTH, dtype=np.float32)
    gram, cross = fitted.T @ fitted, fitted.T @ targets[~held]
    errors = [
        np.square(
            judged @ np.linalg.solve(gram + ridge * scale * eye, cross) - targets[held]
        ).mean()
        for ridge in CANDIDATES
    ]
    gram += judged.T @ judged + CANDIDATES[np.argmin(errors)] * scale * eye
    weights = np.linalg.solve(gram, cross + judged.T @ targets[held])
    return (np.maximum(asked @ directions, 0) @ weights).argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    encode = encoders.cached(encoders.load(TEXT_ENCODER))
    [bank] = data.read("banking77", parser.parse_args().data_dir, encode=encode)[1]
    train = bank.split == 0
    x, y, asked, truth = bank.x[train], bank.y[train], bank.x[~train], bank.y[~train]
    learner = cljax.ranpac(len(bank.class_names), random_features=WIDTH)
    rows = np.arange(-(-len(y) // BATCH) * BATCH).reshape(-1, BATCH)
    batches = cljax.Batch(x=x[rows % len(y)], y=y[rows % len(y)], mask=rows < len(y))

    @jax.jit
    def in_cljax(key: jax.Array, batches: cljax.Batch, asked: jax.Array) -> jax.Array:
        state = learner.init(key, jax.tree.map(lambda leaf: leaf[0], batches))
        state = jax.lax.scan(lambda state, batch: learner.step(key, state, batch), state, batches)[
            0
        ]
        return learner.predict(key, state, asked).outputs[0].argmax(1)

    found = {}
    times = common.interleaved(
        {
            "ours": lambda: found.update(ours=np.asarray(in_cljax(common.KEY, batches, asked))),
            "theirs": lambda: found.update(theirs=in_numpy(x, y, asked)),
        },
        rounds=1,
    )
    row = common.shown(
        cljax=f"{times['ours']:.3g} s",
        numpy=f"{times['theirs']:.3g} s",
        times_faster=round(times["theirs"] / times["ours"], 2),
        accuracies=" and ".join(f"{np.mean(each == truth):.1%}" for each in found.values()),
    )
    common.save("ridge", [row])


if __name__ == "__main__":
    main()
