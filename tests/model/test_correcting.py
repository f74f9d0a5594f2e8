"""A closed-form model is corrected, edited and erased exactly, abstains, and compiles nothing."""

import json
import pickle
import sqlite3

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import cljax
from cljax import Classifier, InputError, predict
from cljax.encoders import cached, from_function
from tests.encoders import tiny
from tests.helpers import results, train
from tests.model.test_one_model import RANDOM, chances, saved, table
from tests.model.weeks import read

METHODS = {"ncm": {}, "slda": {}, "fecam": {}, "ranpac": RANDOM, "klda": RANDOM}
SECRET = {"a": 87_654.321, "b": 50.0, "c": 50.0, "d": 50.0, "city": "Zzyzx", "ward": 4321.5}


def staff(classes=(0, 1, 2), count=120, seed=0):
    x, y = table(classes, count, seed, apart=2)
    return x.assign(city=np.resize(["Bern", "Cork"], count), c=x["c"].mask(x.index % 7 == 0)), y


def fitted(method, x, y):
    return Classifier(method, **METHODS[method]).fit(x, y)


def contents(path):
    """Every text and every number in a model's file, or in a run's folder."""
    texts, numbers = [], []
    for file in [path] if path.is_file() else path.rglob("*.*"):
        if file.suffix == ".npz":
            arrays = dict(np.load(file)).values()
            texts += [str(each) for each in arrays if each.dtype.kind == "U"]
            numbers += [each.ravel() for each in arrays if each.dtype.kind == "f"]
        elif file.suffix in (".json", ".jsonl"):
            texts.append(file.read_text("utf-8"))
    return "\n".join(texts), np.concatenate(numbers)


def assert_no_secret_in(path):
    text, numbers = contents(path)
    assert not [word for word in ("Zzyzx", "ward", "spy", "87654", "4321.5") if word in text]
    assert not np.isclose(numbers[:, None], [87_654.321, 4321.5], rtol=1e-4).any()


def test_learning_correcting_and_predicting_compile_nothing(caplog):
    x, y = staff()
    with jax.log_compiles():
        model = Classifier("ranpac").fit(x, y)
        model.partial_fit([SECRET], ["spy"]).predict([SECRET])
        model.subtract([SECRET], ["spy"]).merge_classes(["ant", "bee"], into="bug").is_novel(x)
        assert not caplog.records
        jax.jit(lambda value: value + 1)(0)
    assert caplog.records


def test_fifty_examples_make_a_small_file_and_a_pickle_with_no_row(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 384)).astype("f4")
    model = Classifier(standardize=False).fit(x[:45], np.arange(45) % 5)
    model.predict(x)
    model.partial_fit(x[45:], np.arange(5)).save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_size < 2e6
    stored = pickle.dumps(model)
    assert len(stored) < 2e6 and not any(row[:4].tobytes() in stored for row in x)
    np.testing.assert_allclose(pickle.loads(stored).predict_proba(x), model.predict_proba(x), 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_answers_as_if_it_had_never_learnt_what_is_subtracted(method):
    """The rows have gaps and a wild cell, and the schema grows after they are learnt."""
    (x, y), (more, labels), probe = staff(), staff(count=30, seed=1), staff(seed=2)[0].assign(e=9)
    more.loc[3, "d"] = 1e7
    later = staff(count=40, seed=3)[0].assign(city="Graz", e=np.arange(40.0), b=lambda t: 3 * t.b)
    later = later, np.resize(["ant", "bee", "cat"], 40)
    model = fitted(method, x, y).partial_fit(more, labels).partial_fit(*later)
    expected = fitted(method, x, y).partial_fit(*later).predict_proba(probe)
    assert abs(model.predict_proba(probe) - expected).max() > 0.03
    found = model.subtract(more[::-1], labels[::-1]).predict_proba(probe)
    np.testing.assert_allclose(found, expected, atol=0.01)
    model = fitted(method, x, y).partial_fit(more, labels).subtract(more, labels)
    assert model.model_.schema.units == fitted(method, x, y).model_.schema.units


def test_only_what_was_learnt_can_be_subtracted_and_only_once(tmp_path):
    x, y = staff()
    fitted("slda", x, y).partial_fit(x[:1], y[:1]).save(tmp_path / "model.npz")
    model = Classifier.load(tmp_path / "model.npz").subtract(x[:2], y[:2]).subtract(x[:1], y[:1])
    before = model.model_
    for rows, labels, fault in [
        (x[:1], y[:1], "row 0 was never learnt, or has been subtracted"),
        (x.iloc[[5, 5]], y[[5, 5]], "row 1 was never learnt"),
        (x[5:6].assign(a=x["a"][5] + 1e-3), y[5:6], "never learnt"),
        (x[5:6], ["ant"], "was learnt as 'cat'"),
        (x[5:6], ["yak"], "was learnt as 'cat'"),
    ]:
        with pytest.raises(InputError, match=fault):
            model.subtract(rows, labels)
    assert model.model_ is before
    with pytest.raises(NotFittedError):
        model.subtract(x[2:], y[2:]).predict(x)


@pytest.mark.parametrize("method", ["slda", "ranpac"])
@pytest.mark.parametrize("count", [9, 120])
def test_nothing_in_a_file_gives_an_erased_row_back(method, count, tmp_path):
    (x, y), path = staff(count=count), tmp_path / "model.npz"
    model = Classifier(method, **METHODS[method]).partial_fit([SECRET], ["spy"]).partial_fit(x, y)
    model.save(path)
    with pytest.raises(AssertionError):
        assert_no_secret_in(path)
    model.subtract([SECRET], ["spy"]).save(path)
    assert_no_secret_in(path)
    assert Classifier.load(path).classes_.tolist() == ["ant", "bee", "cat"]
    assert np.mean(Classifier.load(path).partial_fit(*staff(seed=1)).predict(x) == y) > 0.7


def test_a_column_that_began_with_an_erased_value_does_not_keep_it():
    x, y = staff()
    model = fitted("slda", x, y).partial_fit([SECRET], ["spy"])
    model.partial_fit(x.assign(ward=1000.0 + 50 * x.index), y).subtract([SECRET], ["spy"])
    assert "4321.5" not in json.dumps(model.model_.schema.to_json())
    assert 4321.5 not in model.model_.ledger.bounds


@pytest.mark.parametrize("share", [0, 0.2])
def test_the_command_erases_with_no_new_data_and_the_model_goes_on(share, tmp_path, capsys):
    (x, y), probe = staff(), staff(seed=2)[0]
    spies = pd.DataFrame([SECRET] * 5).assign(b=np.arange(5.0)), ["spy"] * 5
    first, wrong = saved(tmp_path / "first.csv", x, y), saved(tmp_path / "wrong.csv", *spies)
    flags = ("--test-share", share)
    assert train(tmp_path / "1", "--method", "slda", "--data", first, *flags) == 0
    assert train(tmp_path / "2", "--from", tmp_path / "1", "--data", wrong, *flags) == 0
    assert train(tmp_path / "3", "--from", tmp_path / "2", "--subtract", wrong) == 0
    assert_no_secret_in(tmp_path / "3")
    expected = chances(tmp_path / "1", probe)
    pd.testing.assert_frame_equal(chances(tmp_path / "3", probe), expected, atol=0.01)

    assert train(tmp_path / "4", "--from", tmp_path / "3", "--subtract", wrong) == 2
    assert "row 1 was never learnt" in capsys.readouterr().err and not (tmp_path / "4").exists()
    later = saved(tmp_path / "later.csv", *staff((0, 3), seed=1))
    assert train(tmp_path / "4", "--from", tmp_path / "3", "--data", later) == 0
    assert results(tmp_path / "4")["domains"] == ["first", "later"][not share :]
    assert min(results(tmp_path / "4")["accuracy"][0][-1]) > 0.6


def test_a_text_is_known_by_itself_and_leaves_the_feature_cache(tmp_path):
    def noisy(texts):  # As an encoder's rounding follows the batch.
        counts = [[text.count(letter) for letter in "abcdef"] for text in texts]
        return np.float32(counts) + 1e-6 * len(texts)

    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdef"), 12)) for _ in range(60)]
    y = np.array([text.count("a") > text.count("b") for text in texts])
    encoder = cached(from_function(noisy, modality="text", name="letters"), tmp_path)
    model = Classifier(encoder=encoder, **RANDOM).fit(texts[:40], y[:40])
    expected = model.predict_proba(texts[:40])
    model.partial_fit(texts[40:], y[40:]).subtract(texts[40:], y[40:])
    np.testing.assert_allclose(model.predict_proba(texts[:40]), expected, atol=0.01)
    with sqlite3.connect(next(tmp_path.glob("*.sqlite"))) as database:
        assert database.execute("SELECT count(*) FROM features").fetchone() == (40,)
    with pytest.raises(InputError, match="never learnt"):  # It has the same features.
        model.subtract([texts[0][::-1]], y[:1])


@pytest.mark.parametrize("method", ["slda", "er"])
def test_a_class_is_renamed_with_any_method_and_stays_so(method, tmp_path):
    x, y = table((0, 1, 2), 60)
    model = Classifier(method).partial_fit(x, y)
    before = model.predict_proba(x)
    model.rename_class("ant", "yak").save(tmp_path / "model.npz")
    model = Classifier.load(tmp_path / "model.npz")
    assert model.classes_.tolist() == ["bee", "cat", "yak"]
    np.testing.assert_allclose(model.predict_proba(x), before[:, [1, 2, 0]], atol=1e-5)
    for old, new, fault in [
        ("ant", "elk", "no example"),
        ("yak", "bee", "bee"),
        ("yak", "Cat", "Cat"),
    ]:
        with pytest.raises(InputError, match=fault):
            model.rename_class(old, new)
    if method == "er":
        with pytest.raises(InputError, match="cannot merge classes exactly"):
            model.merge_classes(["bee", "cat"], into="bee")
        with pytest.raises(InputError, match="cannot drop classes exactly"):
            model.drop_class("bee")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("into", ["bug", "dog"])
def test_merged_classes_are_as_if_they_had_always_been_one(method, into, tmp_path):
    x, y = staff((0, 1, 2, 3, 4), 150)
    relabelled = np.where(np.isin(y, ["bee", "cat"]), into, y)
    fitted(method, x, y).merge_classes(["cat", "bee"], into=into).save(tmp_path / "model.npz")
    model, expected = Classifier.load(tmp_path / "model.npz"), fitted(method, x, relabelled)
    assert model.classes_.tolist() == expected.classes_.tolist()
    np.testing.assert_allclose(model.predict_proba(x), expected.predict_proba(x), atol=2e-3)
    for each in (model, expected):
        each.subtract(x[:20], relabelled[:20])
    np.testing.assert_allclose(model.predict_proba(x), expected.predict_proba(x), atol=0.01)


def test_a_dropped_class_is_never_predicted_and_its_rows_can_still_be_erased(tmp_path):
    x, y = table((0, 1, 2, 3), 160, apart=2)
    model, others = fitted("slda", x, y), y != "bee"
    before = model.predict_proba(x)[:, [0, 2, 3]]
    model.drop_class("bee").save(tmp_path / "model.npz")
    model = Classifier.load(tmp_path / "model.npz")
    assert model.classes_.tolist() == ["ant", "cat", "dog"]
    np.testing.assert_allclose(model.predict_proba(x), before / before.sum(1)[:, None], atol=1e-4)
    expected = fitted("slda", x[others], y[others]).predict_proba(x[others])
    model.subtract(x[~others], y[~others])
    np.testing.assert_allclose(model.predict_proba(x[others]), expected, atol=0.01)
    assert "bee" in model.partial_fit(x[~others], y[~others]).predict(x)


def test_a_weight_counts_as_so_many_copies_and_makes_a_correction_stick():
    x, y = table((0, 1, 2), 150)
    weights = np.arange(150) % 4
    weighted = Classifier(**RANDOM).fit(x[:50], y[:50]).partial_fit(x, y, sample_weight=weights)
    copies = np.arange(150).repeat(weights)
    copied = Classifier(**RANDOM).fit(x[:50], y[:50]).partial_fit(x.iloc[copies], y[copies])
    np.testing.assert_allclose(weighted.predict_proba(x), copied.predict_proba(x), atol=2e-3)

    model = Classifier().fit(x, y)
    before, row = model.predict_proba(x), x[:1] + 0.01
    assert model.partial_fit(row, ["cat"]).predict(row) == ["ant"]
    assert model.subtract(row, ["cat"]).partial_fit(row, ["cat"], sample_weight=[50]).predict(
        row
    ) == ["cat"]
    np.testing.assert_allclose(model.subtract(row, ["cat"]).predict_proba(x), before, atol=0.01)
    for bad in ([-1], [np.nan], [1, 1], ["much"], [0]):
        with pytest.raises(InputError, match="weight"):
            model.partial_fit(row, ["cat"], sample_weight=bad)
    with pytest.raises(InputError, match="whole numbers"):
        Classifier("sgd").fit(x, y, sample_weight=0.5)


@pytest.mark.parametrize("method", ["slda", "ranpac"])
def test_a_model_abstains_as_often_as_it_says(method, tmp_path):
    (x, y), (fresh, labels) = table((0, 1, 2), 300, apart=2), table((0, 1, 2), 1500, 1, apart=2)
    model, strangers = fitted(method, x, y), table((4,), 100, apart=6)[0]
    assert 0.02 < model.is_novel(fresh).mean() < 0.09 < 0.8 < model.is_novel(strangers).mean()
    assert model.is_novel(fresh[:50].assign(a=1e30)).all()
    assert abs(model.predict_proba(fresh).max(1).mean() - model.score(fresh, labels)) < 0.05
    for coverage in (0.95, 0.99):
        sets = model.predict_set(fresh, coverage)
        covered = np.mean([label in each for label, each in zip(labels, sets, strict=True)])
        assert coverage - 0.02 < covered < coverage + 0.04
        assert [each[0] for each in sets] == model.predict(fresh).tolist()
    assert 1 < np.mean([*map(len, model.predict_set(fresh))]) < 2

    model.save(tmp_path / "model.npz")
    inbox = pd.concat([fresh[:20], strangers[:20]])
    inbox.to_csv(tmp_path / "inbox.csv", index=False)
    paths = [tmp_path / name for name in ("model.npz", "inbox.csv", "out.csv")]
    assert predict.main([*map(str, paths[:2]), "--out", str(paths[2])]) == 0
    assert [row["novel"] == "true" for row in read(paths[2])] == model.is_novel(inbox).tolist()


def test_a_gradient_method_says_that_it_cannot_abstain():
    x, y = table((0, 1, 2), 60)
    model = Classifier("er").partial_fit(x, y)
    for function in (model.is_novel, model.predict_set):
        with pytest.raises(InputError, match="closed-form"):
            function(x)


def test_a_run_in_numpy_tests_as_the_compiled_loop_does(tmp_path):
    path = saved(tmp_path / "all.csv", *staff((0, 1, 2, 3), 400))
    flags = ("--method", "slda", "--data", path, "--scenario", "splits", "--stages", 2)
    assert train(tmp_path / "host", *flags) == 0 == train(tmp_path / "device", *flags, "--online")
    host, device = results(tmp_path / "host"), results(tmp_path / "device")
    for name in ("accuracy", "negative_log_likelihood", "calibration_error"):
        np.testing.assert_allclose(
            np.array(host[name])[0, -1], np.array(device[name])[0, -1], atol=2e-3
        )
    probe = staff(seed=1)[0]
    expected = cljax.load_run(tmp_path / "host").predict(probe).probabilities
    found = cljax.load_run(tmp_path / "device").predict(probe).probabilities
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.slow
def test_the_feature_cache_holds_only_what_may_be_kept(tmp_path, monkeypatch):
    def cached_texts():
        files = (tmp_path / "cache").rglob("*.sqlite")
        query = "SELECT count(*) FROM features"
        return sum(sqlite3.connect(file).execute(query).fetchone()[0] for file in files)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    labels = np.resize(["card", "money"], 20)
    rows = pd.DataFrame({"text": [f"where is my {name} {n}" for n, name in enumerate(labels)]})
    every, some = (saved(tmp_path / f"{n}.csv", rows[:n], labels[:n]) for n in (20, 6))
    flags = ("--method", "slda", "--encoder", tiny.write_bert(tmp_path / "bert"), "--data", every)
    assert train(tmp_path / "none", *flags, "--no-keep-tests") == 0
    assert cached_texts() == 0 and not (tmp_path / "none/tests.npz").exists()
    assert train(tmp_path / "kept", *flags) == 0 and cached_texts() == 20
    assert train(tmp_path / "less", "--from", tmp_path / "kept", "--subtract", some) == 0
    assert cached_texts() == 14 == len(cljax.load_run(tmp_path / "less").ledger)
