"""`Classifier` at its defaults on MiniLM's features, beside scikit-learn's logistic regression.

python -m benchmarks.instant [speed] [few] [abstaining] [labels] --data-dir DIR

DIR holds `banking77`, and for `labels` also `nlupp_banking/train.jsonl` and `test.jsonl`. Both
sides are given the features unscaled, as `Classifier(encoder=...)` gives them to its head.
"""

import argparse
import functools
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import cljax
from benchmarks import common
from cljax import data, encoders
from cljax.data.schema.inputs import TEXT_ENCODER

DRAWS, VALIDATION, KNOWN_INTENTS = 5, 1000, 60
STRENGTHS = (10, 30, 100, 300, 1000, 3000)
"""The values of C that a logistic regression is tuned over."""

Rows = Iterator[dict[str, Any]]


class Texts(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def take(self, rows: Any) -> "Texts":
        return Texts(self.x[rows], self.y[rows])

    def draw(self, each: int, seed: int) -> "Texts":
        """So many examples of each class."""
        rng = np.random.default_rng(seed)
        rows = [rng.permutation(np.flatnonzero(self.y == c))[:each] for c in np.unique(self.y)]
        return self.take(rng.permutation(np.concatenate(rows)))


@functools.cache
def encoder() -> encoders.Encoder:
    return encoders.cached(encoders.load(TEXT_ENCODER))


@functools.cache
def banking(folder: Path) -> tuple[Texts, Texts]:
    """The training texts, shuffled, and the test texts."""
    [bank] = data.read("banking77", folder, encode=encoder())[1]
    texts, is_training = Texts(np.asarray(bank.x), np.asarray(bank.y)), bank.split == 0
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(is_training))
    return texts.take(shuffled), texts.take(~is_training)


def classifier() -> cljax.Classifier:
    return cljax.Classifier(standardize=False)


def speed(folder: Path) -> Rows:
    """The rows that follow the first ones are enough to include a full solve.

    The peer is refitted at scikit-learn's default C of 1, and at 100, which is more accurate.
    """
    warnings.filterwarnings("ignore", "The number of unique classes")
    train, test = banking(folder)
    five_intents = train.take(train.y < 5)
    yield _timed("50 of 5 intents", five_intents.take(slice(64)), test.x[:1], first=50, refits=14)
    yield _timed("50 of any intent", train.take(slice(64)), test.x[:1], first=50, refits=14)
    yield _timed("1,000", train.take(slice(1126)), test.x[:1], first=1000, refits=3)
    yield _timed("All 10,003", train, test.x[:1], first=len(train.y) - 1025, refits=3)


def _timed(name: str, texts: Texts, asked: np.ndarray, first: int, refits: int) -> dict[str, Any]:
    def learn(model: cljax.Classifier, row: int) -> float:
        return common.seconds(lambda: model.partial_fit(*texts.take([row])).predict(asked))

    def refit(strength: float, row: int) -> float:
        peer = LogisticRegression(C=strength, max_iter=1000)
        return common.seconds(lambda: peer.fit(*texts.take(slice(row + 1))).predict(asked))

    model, later = classifier().fit(*texts.take(slice(first))), range(first, len(texts.y))
    model.predict(asked)
    ours, theirs = [], []
    for row in later:
        ours.append(learn(model, row))
        if row in later[-refits:]:
            theirs.append([refit(1, row), refit(100, row)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.cljax")
        model.save(path)
        size, loaded = path.stat().st_size, cljax.Classifier.load(path)
    median, mean, (plain, tuned) = np.median(ours), np.mean(ours), np.median(theirs, 0)
    return {
        "rows": name,
        "median": f"{1e3 * median:.1f} ms",
        "mean": f"{1e3 * mean:.1f} ms",
        "refitting": f"{1e3 * plain:,.0f} and {1e3 * tuned:,.0f} ms",
        "times_faster": f"{plain / median:.1f} and {tuned / median:.1f}",
        "first_after_loading": f"{1e3 * learn(loaded, 0):,.0f} ms",
        "subtracting": f"{1e3 * common.seconds(lambda: model.subtract(*texts.take([1]))):,.0f} ms",
        "file": f"{size / 1e6:.1f} MB",
    }


def few(folder: Path) -> Rows:
    """The peer is tuned twice on further training texts, which `Classifier` never sees."""
    train, test = banking(folder)
    held, pool = train.take(slice(VALIDATION)), train.take(slice(VALIDATION, None))
    for each in (2, 5, 10):
        found: dict[str, list[Any]] = {}
        for seed in range(DRAWS):
            drawn = pool.draw(each, seed)
            peers = [LogisticRegression(C=c, max_iter=1000).fit(*drawn) for c in STRENGTHS]
            models = {
                "`Classifier`": classifier().fit(*drawn),
                "Logistic, tuned for accuracy": max(peers, key=lambda peer: peer.score(*held)),
                "Logistic, tuned for log loss": min(peers, key=lambda peer: _loss(peer, held)),
            }
            for name, model in models.items():
                found.setdefault(name, []).append(_quality(model.predict_proba(test.x), test.y))
        for name, draws in found.items():
            accuracies, errors = zip(*draws, strict=True)
            yield {
                "examples_a_class": each,
                "model": name,
                "accuracy": _over_draws(accuracies),
                "calibration_error": _over_draws(errors),
            }


def _loss(model: LogisticRegression, texts: Texts) -> float:
    return log_loss(texts.y, model.predict_proba(texts.x), labels=model.classes_)


def _quality(probabilities: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The accuracy, and the calibration error in 15 bins."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == y
    bins = np.minimum(15 * confidence, 14).astype(int)
    return right.mean(), abs(np.bincount(bins, right - confidence)).sum() / len(y)


def _over_draws(shares: Any) -> str:
    spread = f" ± {100 * np.std(shares, ddof=1):.1f}" if len(shares) > 1 else ""
    return f"{100 * np.mean(shares):.1f}{spread}"


def abstaining(folder: Path) -> Rows:
    """Each draw also chooses which intents are known."""
    train, test = banking(folder)
    for each, draws in ((5, DRAWS), (10, DRAWS), (len(train.y), 1)):
        found = []
        for seed in range(draws):
            intents = np.random.default_rng(seed).permutation(np.unique(train.y))[:KNOWN_INTENTS]
            model = classifier().fit(*train.take(np.isin(train.y, intents)).draw(each, seed))
            is_known, is_novel = np.isin(test.y, intents), model.is_novel(test.x)
            sets = model.predict_set(test.x[is_known])
            covered = [label in own for label, own in zip(test.y[is_known], sets, strict=True)]
            figures = is_novel[is_known], is_novel[~is_known], covered, list(map(len, sets))
            found.append([np.mean(figure) for figure in figures])
        known, unseen, coverage, sizes = np.transpose(found)
        yield {
            "examples_a_class": each if draws > 1 else "All",
            "known_texts_flagged": _over_draws(known),
            "unseen_intents_flagged": _over_draws(unseen),
            "sets_that_hold_the_label": _over_draws(coverage),
            "labels_in_a_set": f"{sizes.mean():.1f}",
        }


def labels(folder: Path) -> Rows:
    """The peer is tuned on the last fifth of the training texts, and then fitted to them all."""
    x, lists = _nlupp(folder, "train")
    asked, truth = _nlupp(folder, "test")
    matrix_of = MultiLabelBinarizer().fit(lists).transform
    model = classifier()
    for part in np.array_split(np.arange(len(x)), 3):
        model.partial_fit(x[part], [lists[row] for row in part])

    def peer(strength: float, rows: int) -> OneVsRestClassifier:
        each = LogisticRegression(C=strength, max_iter=1000)
        return OneVsRestClassifier(each).fit(x[:rows], matrix_of(lists[:rows]))

    def merit(strength: float) -> float:
        cut = len(x) * 4 // 5
        found = peer(strength, cut).predict(x[cut:])
        return f1_score(matrix_of(lists[cut:]), found, average="micro")

    answers = {
        "`Classifier`, in 3 parts": matrix_of(model.predict(asked)),
        "Logistic for each label, tuned": peer(max(STRENGTHS, key=merit), len(x)).predict(asked),
    }
    for name, found in answers.items():
        row = {"model": name}
        for average in ("micro", "macro"):
            score = f1_score(matrix_of(truth), found, average=average, zero_division=np.nan)
            row[f"{average}_average"] = f"{100 * score:.1f}"
        yield row


def _nlupp(folder: Path, split: str) -> tuple[np.ndarray, list[list[str]]]:
    lines = (folder / "nlupp_banking" / f"{split}.jsonl").read_text("utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    features = encoder()([record["text"] for record in records])
    return np.asarray(features), [record["label"] for record in records]


def main() -> None:
    parts = {part.__name__: part for part in (speed, few, abstaining, labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default, all")
    parser.add_argument("--data-dir", type=Path, required=True)
    given = parser.parse_args()
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    for name in given.parts or parts:
        rows = [common.shown(**row) for row in parts[name](given.data_dir)]
        common.save(f"instant-{name}", rows)


if __name__ == "__main__":
    main()
