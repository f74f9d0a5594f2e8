"""`drift` against a naive loop, and as a model."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import cljax
from cljax import Batch, Classifier, train
from cljax.experiment import cli
from cljax.model import exporting
from cljax.studies import figures, finished
from tests.helpers import KEY

LEARNER = cljax.drift(4)
STEP = jax.jit(LEARNER.step)
ROWS = 1200


def stream(seed=0, noise=0.0):
    """Three classes, of which one comes late. Their meanings change at row 600."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, 3))
    y = np.where((x[:, 1] > 1) & (np.arange(ROWS) > 40), 2, x[:, 0] > 0)
    y = np.where(np.arange(ROWS) < 600, y, (y + 1) % 3)
    y = np.where(rng.random(ROWS) < noise, rng.integers(3, size=ROWS), y)
    return np.float32(x * [1, 50, 0.01] + [0, 300, 0]), np.int32(y)


def batch_of(x, y):
    return Batch(x=x, y=y, mask=np.ones(len(y), bool))


FRESH = jax.jit(LEARNER.init)(KEY, batch_of(*stream()))


def online(x, y):
    return np.exp(STEP(KEY, FRESH, batch_of(x, y))[1]["online_outputs"])


def naive(x, y, hidden):
    """Each row's probabilities before it is learnt, in float64, and the last weights."""
    linear, heads, losses = np.zeros((5, 4, 4)), np.zeros((2, 32, 4)), np.zeros(9)
    mean, variance, calibration, past, found = np.zeros(3), np.zeros(3), np.array([0, -3.0]), [], []

    def among_seen(logits):
        seen = np.isin(range(4), y[: len(past)])
        return softmax(np.where(seen, logits, -np.inf)) if past else np.zeros(4)

    def calibrated(values, mixture):
        sharpened, noise = softmax(np.exp(values[0]) * np.log(mixture + 1e-30)), expit(values[1])
        return (1 - noise) * sharpened + noise * np.maximum(among_seen(0), 1e-9)

    for row, target in zip(x.astype(float), np.eye(4)[y], strict=True):
        share = 1 / min(len(past) + 1, 1000)
        variance = (1 - share) * (variance + share * (row - mean) ** 2)
        mean += share * (row - mean)
        z = np.r_[2, np.clip((row - mean) / np.sqrt(variance + 1e-36), -4, 4)]
        z /= np.linalg.norm(z)

        logits = [z @ each for each in linear]
        logits += [np.maximum(z @ u, 0) @ v for u, v in zip(hidden, heads, strict=True)]
        inputs, labels = np.reshape(past[:512], (-1, 2, 4)).swapaxes(0, 1)
        for memory in (10, 1000):
            votes = (np.exp(-np.arange(len(inputs)) / memory) / (1.001 - inputs @ z) ** 4) @ labels
            logits.append(np.log1p(100 * votes / (votes.sum() + 1e-30)))
        opinions = np.array([among_seen(each) for each in logits])
        mixture = softmax(-losses / 2) @ opinions
        found.append(calibrated(calibration, mixture))

        ends = [
            calibrated(calibration + nudge, mixture)
            for nudge in np.kron(np.eye(2), [[1e-5], [-1e-5]])
        ]
        slopes = np.diff(-np.log(np.dot(ends, target)))[::2] / 2e-5
        calibration = np.clip(calibration + [0.05, 0.2] * slopes, [-1, -7], [2, 0])
        losses = 0.99 * losses + np.square(opinions - target).sum(1)
        for weights, rate, opinion in zip(linear, (0.1, 0.3, 1, 3, 9), opinions, strict=False):
            weights += rate * np.outer(z, target - opinion)
        past.insert(0, np.array([z, target]))
        for u, v, memory, rate in zip(hidden, heads, (128, 512), (0.3, 0.15), strict=True):
            spread = [(8 * len(past) + turn) * 2654435769 % 2**32 // 2**16 for turn in range(1, 8)]
            ages = [0, *(each * min(memory, len(past)) // 2**16 for each in spread)]
            inputs, labels = np.array([past[age] for age in ages]).swapaxes(0, 1)
            units = np.maximum(inputs @ u, 0)
            errors = (labels - [among_seen(each) for each in units @ v]) / 8
            u += 4 * rate * inputs.T @ (errors @ v.T * (units > 0))
            v += rate * units.T @ errors
    return np.array(found), softmax(-losses / 2)


def test_it_equals_a_naive_loop():
    x, y = stream(noise=0.1)
    expected, weights = naive(x, y, np.array(FRESH.params["hidden"], float))
    info = STEP(KEY, FRESH, batch_of(x, y))[1]
    np.testing.assert_allclose(np.exp(info["online_outputs"]), expected, atol=5e-3)
    assert info["experts/linear, rate 3"] == pytest.approx(weights[3], rel=0.02)
    assert info["experts/network, 512 rows"] == pytest.approx(weights[6], rel=0.02)
    assert info["experts/neighbours, 10 rows"] == pytest.approx(weights[7], rel=0.02)


def test_a_rows_own_label_and_later_rows_have_no_part_in_its_prediction():
    (x, y), (other, labels) = stream(), stream(1)
    changed = online(np.r_[x[:701], other[701:]], np.r_[y[:700], [3], labels[701:]].astype("i4"))
    np.testing.assert_array_equal(changed[:701], online(x, y)[:701])


def test_it_is_calibrated_whether_or_not_labels_are_noisy():
    for noise in (0, 0.3):
        streams = [stream(seed, noise) for seed in range(4)]
        chances = np.concatenate([online(*each)[1:] for each in streams])
        y = np.concatenate([labels[1:] for _, labels in streams])
        assert chances.max(1).mean() == pytest.approx(np.mean(chances.argmax(1) == y), abs=0.03)
        assert chances[:, 3].max() < 1e-6


@pytest.mark.parametrize("row", [0, 5, 300])
def test_a_wild_cell_spoils_no_other_column(row):
    x, y = stream()
    x[row, 2] = 3e38
    assert np.mean(online(x, y).argmax(1)[900:] == y[900:]) > 0.9


def test_the_average_of_its_weights_is_scored_by_its_own_predictions():
    rows, learner = batch_of(*stream()), cljax.averaged(LEARNER)
    info = jax.eval_shape(lambda: learner.step(KEY, learner.init(KEY, rows), rows)[1])
    assert "loss" in info and "online_outputs" not in info


@pytest.mark.parametrize(
    "flags, method",
    [
        ("--data a.csv --order given", "drift"),
        ("--data a.csv --time-column day", "drift"),
        ("--benchmark electricity", "drift"),
        ("--data a.csv --order given --regression", "sgd"),
        ("--data a.csv --order given --method er", "er"),
    ],
)
def test_it_is_the_default_for_classes_in_order_of_time(flags, method):
    assert cli.parse(flags.split())[0].method == method


def test_a_command_and_a_classifier_agree_and_the_report_shows_the_change(tmp_path):
    x, y = (each[400:800] for each in stream())
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    flags = ["--data", tmp_path / "rows.npz", "--order", "given", "--out", tmp_path / "run"]
    assert train.main(list(map(str, flags))) == 0
    model = Classifier("drift").partial_fit(x[:1], y[:1], classes=[0, 1, 2])
    right = y[0] == 0
    for row in range(1, len(y)):
        right += int(model.predict(x[row : row + 1])[0] == y[row])
        model.partial_fit(x[row : row + 1], y[row : row + 1])
    found = json.loads((tmp_path / "run/results.json").read_text())
    assert found["metrics"]["online_accuracy"]["mean"] == right / len(y) > 0.8
    for other in (Classifier.load(tmp_path / "run"), Classifier("drift").fit(x, y)):
        np.testing.assert_allclose(
            other.predict_proba(x[:1]), model.predict_proba(x[:1]), atol=1e-4
        )

    [axes] = figures.experts(finished.load([str(tmp_path / "run")], None)).axes
    rows, accuracy = axes.lines[0].get_data()
    assert len(axes.collections) == 9 and 200 < rows[accuracy.argmin()] < 260


@pytest.mark.slow
def test_it_grows_with_the_schema_and_is_saved_and_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(0)
    first = pd.DataFrame({"a": rng.normal(size=300)})
    later = first.assign(b=1000 + rng.normal(size=300), kind=rng.choice(["u", "v"], 300))
    labels = np.where(later.kind == "u", "new", np.where(later.b > 1000, "up", "down"))
    model = Classifier("drift").fit(first, np.where(first.a > 0, "up", "down"))
    before = model.predict_proba(first)
    grown = model.model_.schema.extend(later, labels)
    grown = model.model_.grown(model.model_.spec, grown, spare_classes=True)
    np.testing.assert_allclose(
        grown.probabilities(first.to_dict("records"))[:, :2], before, atol=1e-3
    )

    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model").partial_fit(later, labels)
    assert model.partial_fit(later, labels).score(later, labels) > 0.9
    np.testing.assert_array_equal(loaded.predict_proba(later), model.predict_proba(later))
    assert model.novelty(later.assign(a=1e3)).min() > model.novelty(later).max()

    exporting.write(model.model_, tmp_path / "export", "onnx")
    session = runtime.InferenceSession(tmp_path / "export/model.onnx")
    [found] = session.run(["probabilities"], {"features": model.model_.schema.inputs(later)})
    np.testing.assert_allclose(found, model.model_.probabilities(later), atol=1e-3)
