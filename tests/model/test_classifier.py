"""`cljax.Classifier`."""

import contextlib
import datetime
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from cljax import Classifier, InputError, NonFiniteLoss
from cljax.methods.registry import METHODS
from tests.encoders import tiny
from tests.helpers import DISTINCT
from tests.methods.test_contract import SIZES
from tests.model.weeks import photographs, rows

TABLE = rows([0, 1, 2], 300)
X, Y = TABLE.drop(columns="label").to_numpy(), TABLE["label"].to_numpy(str)


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def small(**settings):
    return Classifier("sgd", width=8, learning_rate=0.03, **settings)


@contextlib.contextmanager
def compilations():
    seen, listening = [], True

    def note(event, seconds, **_):
        if listening and event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    listening = False  # JAX 0.7 cannot remove one listener.


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"random_features": 50}, {"method": "er", "width": 16}])
def test_scikit_learns_own_checks(settings):
    outcomes = check_estimator(Classifier(**settings), on_fail=None, on_skip=None)
    failed = {o["check_name"]: o["exception"] for o in outcomes if o["status"] == "failed"}
    assert len(outcomes) > 50 and not failed


def test_it_is_tuned_inside_a_pipeline():
    pipeline = make_pipeline(PCA(8), Classifier("slda"))
    search = GridSearchCV(pipeline, {"classifier__ridge": [1e-3, 1e4]}, cv=2).fit(
        *load_wine(return_X_y=True)
    )
    assert search.best_params_ == {"classifier__ridge": 1e-3} and search.best_score_ > 0.9


def test_batches_of_any_size_compile_nothing_and_new_classes_may_come():
    classifier = small()
    with compilations() as first:
        classifier.partial_fit(X[:3], Y[:3]).partial_fit(X[3:4], Y[3:4])
    with compilations() as later:
        for size in (1, 2, 31, 33, 200, 299, 300):
            classifier.partial_fit(X[:size], Y[:size])
    assert first and not later and classifier.score(X, Y) > 0.95
    new = rows([0, 1, 2, 3, 4], 600)
    x, y = new.drop(columns="label").to_numpy(), new["label"]
    classifier.set_params(epochs=2).partial_fit(x, y)  # In one, eight units may fail from scratch.
    assert classifier.classes_.tolist() == ["ant", "bee", "cat", "elk", "owl"]
    assert all(classifier.score(x[y == name], y[y == name]) > 0.95 for name in set(y))


def test_a_new_class_never_inherits_what_a_spare_output_has_learnt():
    classifier = small().partial_fit(X, Y).set_params(learning_rate=1e-12)
    before = classifier.model_.state.params["head"]["bias"].tolist()
    after = classifier.partial_fit(X[:1], ["bee"]).model_.state.params["head"]["bias"]
    assert before[3] < -0.01
    np.testing.assert_allclose(after, [*before[:3], 0], atol=1e-6)


@pytest.mark.parametrize("method", ["ewc", *(slow(name) for name in ("gem", "icarl"))])
def test_a_stages_hooks_compile_once_whatever_its_size(method):
    classifier = Classifier(method, width=8).partial_fit(X[:40], Y[:40])
    with compilations() as later:
        for size in (5, 70, 300):
            classifier.partial_fit(X[:size], Y[:size])
    assert not later


def test_an_update_that_diverges_changes_nothing():
    classifier = Classifier("sgd", width=8, optimizer="sgd", learning_rate=0.1).partial_fit(X, Y)
    before = classifier.predict_proba(X)
    with pytest.raises(NonFiniteLoss):
        classifier.set_params(learning_rate=1e30).partial_fit(X * 1e25, np.resize(["new"], 300))
    np.testing.assert_array_equal(classifier.predict_proba(X), before)


def test_threads_may_predict_learn_and_save_at_once(tmp_path):
    alone, shared = (Classifier("slda", ridge=0.1).fit(X[:100], Y[:100]) for _ in range(2))

    def work(start):
        shared.partial_fit(X[start : start + 25], Y[start : start + 25]).save(tmp_path / "model")
        return shared.score(X, Y)

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(work, range(100, 300, 25))) > 0.95
    expected = alone.partial_fit(X[100:], Y[100:]).predict_proba(X / 1.01)
    np.testing.assert_allclose(shared.predict_proba(X / 1.01), expected, atol=1e-3)
    assert Classifier.load(tmp_path / "model").score(X, Y) > 0.95


def test_it_takes_what_scikit_learns_users_give(tmp_path):
    first, second = (small(random_state=np.random.RandomState(0)).partial_fit(X, Y) for _ in "ab")
    first.save(tmp_path / "model")
    for other in (second, pickle.loads(pickle.dumps(first)), Classifier.load(tmp_path / "model")):
        np.testing.assert_array_equal(other.predict_proba(X), first.predict_proba(X))

    def letters(texts):
        return [[text.count(letter) for letter in "owc"] for text in texts]

    texts = pd.Series([f"{name}.csv" for name in Y])
    reader = Classifier("ncm", letters).partial_fit(texts, Y).partial_fit(texts.to_frame("t"), Y)
    assert reader.score(texts.to_frame("t"), Y) == reader.score(texts.tolist(), Y) == 1


def test_row_by_row_equals_one_fit_and_subtracting_undoes_it():
    once, single = (
        Classifier("slda", ridge=0.1).fit(X[:256], Y[:256]),
        Classifier("slda", ridge=0.1),
    )
    for row in range(256):
        single.partial_fit(X[row : row + 1], Y[row : row + 1])
        if row == 5:
            assert single.score(X[:6], Y[:6]) == 1
    expected = once.predict_proba(X[256:] / 2)
    np.testing.assert_allclose(single.predict_proba(X[256:] / 2), expected, atol=1e-3)
    single.partial_fit(X[256:], np.roll(Y[256:], 1))
    assert abs(single.predict_proba(X[256:] / 2) - expected).max() > 0.01
    single.subtract(X[256:], np.roll(Y[256:], 1))
    np.testing.assert_allclose(single.predict_proba(X[256:] / 2), expected, atol=1e-3)
    strange = rows([5], 20).drop(columns="label").to_numpy()
    assert np.median(once.novelty(strange)) > np.quantile(once.novelty(X), 0.9)


@pytest.mark.parametrize(
    "labels",
    [
        [7, -2, 2**40],
        [True, False, True],
        [("a", 1), "b", 3],
        [datetime.date(2026, 1, day) for day in (3, 1, 2)],
    ],
)
def test_labels_keep_their_types_through_a_file_with_no_pickle(labels, tmp_path):
    y = labels * 100
    classifier = small().partial_fit(X, y)
    classifier.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    assert all(a.dtype != object for a in np.load(tmp_path / "model", allow_pickle=False).values())
    for each in (classifier, loaded):
        each.set_params(learning_rate=0.01).partial_fit(X, y)
    np.testing.assert_array_equal(loaded.predict_proba(X), classifier.predict_proba(X))
    assert [(type(v), v) for v in loaded.predict(X[:3]).tolist()] == [(type(v), v) for v in labels]
    assert loaded.get_params() == classifier.get_params()


def test_a_frame_with_categories_dates_and_gaps_may_show_more_later(tmp_path):
    frame = pd.DataFrame(
        {"nest": Y, "day": pd.date_range("2026-01-01", periods=300), "mass": np.nan}
    )
    frame.loc[10::2, "mass"] = X[10::2, 7]
    classifier = small().partial_fit(frame[:1], Y[:1])
    classifier.save(tmp_path / "model")
    classifier = Classifier.load(tmp_path / "model").set_params(epochs=5).partial_fit(frame, Y)
    assert classifier.score(frame[["mass", "day", "nest"]], Y) == 1
    assert classifier.predict([{"nest": "cat", "day": "2026-03-01", "mass": None}]) == ["cat"]
    with pytest.warns(UserWarning, match="no column 'nest'"):
        assert len(classifier.predict(frame[["day", "mass"]])) == len(frame)


def test_texts_images_and_a_function(tmp_path):
    texts = [f"where is my {name}" for name in Y[:30]]
    reader = Classifier("ncm", tiny.write_bert(tmp_path / "bert")).fit(texts, Y[:30])
    reader.save(tmp_path / "texts")
    assert Classifier.load(tmp_path / "texts").predict(texts[:3]).tolist() == Y[:3].tolist()

    paths = sorted(photographs(tmp_path / "photos", [1, 2]).glob("*/*.png"))
    names = [path.parent.name for path in paths]
    for encoder in (None, tiny.write_vit(tmp_path / "vit")):
        viewer = Classifier("ncm", encoder, image_size=16).fit(paths, names)
        assert viewer.score([Image.open(path) for path in paths], names) == 1

    def letters(texts):
        return [[text.count(letter) for letter in "owc"] for text in texts]

    Classifier("ncm", letters).partial_fit(texts, Y[:30]).save(tmp_path / "own")
    assert Classifier.load(tmp_path / "own", encoder=letters).score(texts, Y[:30]) == 1
    with pytest.raises(InputError, match="the function letters"):
        Classifier.load(tmp_path / "own")


@pytest.mark.slow
@pytest.mark.parametrize("method", [n for n in DISTINCT if METHODS[n].family == "stream"])
def test_every_stream_method_learns_in_two_calls(method):
    sizes = SIZES | {"memory_size": 60, "replay_size": 16, "random_features": 40}
    settings = {name: sizes[name] for name in METHODS[method].settings if name in sizes}
    if METHODS[method].needs.optimizer:
        settings["epochs"] = 20
    classifier = Classifier(method, **settings).partial_fit(X[Y != "cat"], Y[Y != "cat"])
    assert classifier.partial_fit(X, Y).score(X, Y) > 0.8


def test_bad_calls_name_their_cause_and_change_nothing(tmp_path):
    classifier = small().partial_fit(X, Y)
    before = classifier.predict_proba(X)
    for call, message in [
        (lambda: classifier.partial_fit(X[:, :3], Y), "expecting 8 features"),
        (lambda: classifier.partial_fit(X, ["new"]), "y has 1 labels"),
        (lambda: classifier.partial_fit(X[:2], ["new", None]), "row 1 of y"),
        (lambda: classifier.partial_fit(X * np.inf, Y), "not finite"),
        (lambda: classifier.fit(X, X[:, 0]), "looks continuous"),
        (lambda: classifier.partial_fit(X[:1], ["Owl "]), "spell them alike"),
        (lambda: classifier.partial_fit(X[:2], [1, "1"]), "is written like it"),
        (lambda: classifier.subtract(X, Y), "cannot subtract"),
        (lambda: classifier.set_params(width=9).partial_fit(X, Y), "another width than 8"),
        (lambda: Classifier(ridg=1).fit(X, Y), "did you mean ridge"),
        (lambda: Classifier("ewc", task_free=True).fit(X, Y), "would not be ewc: drop task_free"),
        (lambda: Classifier().fit(scipy.sparse.eye(20_000, 2**20), [0, 1] * 10_000), "dense array"),
        (lambda: Classifier("maml").fit(X, Y), "learns from episodes"),
        (lambda: Classifier().fit(["a text", "another"], [0, 1]), "give an encoder"),
        (lambda: Classifier.load(__file__), "Classifier.save"),
    ]:
        with pytest.raises(InputError, match=message) as raised:
            call()
        assert "--" not in str(raised.value)
    np.testing.assert_array_equal(classifier.predict_proba(X), before)


@pytest.mark.parametrize("part", ["parameters", "spec"])
def test_a_file_never_imports_code_unasked(part, tmp_path):
    small().partial_fit(X, Y).save(tmp_path / "model.npz")
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    arrays = dict(np.load(tmp_path / "model.npz"))
    header = json.loads(arrays["header"].item())
    header[part].get("settings", header[part])["optimizer"] = f"{tmp_path}/trap.py:f"
    np.savez(tmp_path / "model.npz", **arrays | {"header": json.dumps(header)})
    with pytest.raises(InputError, match="allow_import"):
        Classifier.load(tmp_path / "model.npz")
    assert not (tmp_path / "sprung").exists()
