"""The command line, `Trained` and `Classifier` hold one model, which grows with its data."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import cljax
from cljax import Classifier, InputError, export, predict
from tests.helpers import results, train
from tests.model.weeks import read

CITIES = np.array(["Bern", "Cork", "Graz", "Lyon", "Metz"])
KINDS = np.array(["ant", "bee", "cat", "dog", "eel"])
RANDOM = {"random_features": 200}
NETWORK = {"width": 16, "learning_rate": 0.01}


def table(classes, count=300, seed=0, apart=3.0):
    """Four numbers, in which the classes overlap a little. The last says nothing of the first 3."""
    rng, y = np.random.default_rng([seed, *classes]), np.resize(classes, count)
    x = rng.normal(size=(count, 4)) + apart * np.vstack([np.eye(4), -np.ones(4)])[y]
    return pd.DataFrame(x * [1, 10, 100, 0.1] + 50, columns=list("abcd")), KINDS[y]


def week(number, count=90):
    """Each brings a class and a city."""
    x, y = table(range(number + 2), count, number, apart=2)
    cities = np.random.default_rng(number).choice(CITIES[: number + 2], count)
    return x.assign(city=cities, c=x["c"].mask(x.index % 9 == number)), y


def saved(path, x, y):
    x.assign(label=y).to_csv(path, index=False)
    return path


def chances(model, x):
    run = cljax.load_run(model)
    return pd.DataFrame(run.predict(x).probabilities, columns=run.class_names).sort_index(axis=1)


def test_three_weeks_give_one_model_whichever_way_they_are_learnt(tmp_path):
    weeks, probe = [week(number) for number in range(3)], week(2, 50)[0]
    files = [saved(tmp_path / f"{n}.csv", *each) for n, each in enumerate(weeks)]
    classifier = Classifier("slda")
    for number, (x, y) in enumerate(weeks):
        start = ("--from", tmp_path / f"run{number - 1}") if number else ("--method", "slda")
        flags = (*start, "--data", files[number], "--test-share", 0)
        assert train(tmp_path / f"run{number}", *flags) == 0
        classifier.partial_fit(x, y)
    expected = classifier.predict_proba(probe)
    assert np.mean(expected.max(1) < 0.9) > 0.2  # Agreement is not a matter of all being sure.
    np.testing.assert_allclose(chances(tmp_path / "run2", probe), expected, atol=0.01)

    Classifier.load(tmp_path / "run0").partial_fit(*weeks[1]).save(tmp_path / "second.npz")
    flags = ("--from", tmp_path / "second.npz", "--data", files[2], "--test-share", 0)
    assert train(tmp_path / "turns", *flags) == 0
    np.testing.assert_allclose(chances(tmp_path / "turns", probe), expected, atol=0.01)
    cljax.load_run(tmp_path / "second.npz").train(files[2], test_share=0).save(tmp_path / "last")
    np.testing.assert_allclose(chances(tmp_path / "last", probe), expected, atol=0.01)

    probe.to_csv(tmp_path / "probe.csv", index=False)
    arguments = [tmp_path / "last", tmp_path / "probe.csv", "--out", tmp_path / "out.csv"]
    assert predict.main(list(map(str, arguments))) == 0
    assert [row["prediction"] for row in read(tmp_path / "out.csv")] == [*classifier.predict(probe)]
    assert export.main([str(tmp_path / "last"), "--out", str(tmp_path / "export")]) == 0


@pytest.mark.parametrize(
    ("method", "settings"),
    [("slda", {}), ("ranpac", RANDOM), pytest.param("er", NETWORK, marks=pytest.mark.slow)],
)
def test_a_far_value_does_not_swamp_the_other_columns(method, settings):
    def dated(x, days):
        return x.assign(day=pd.Timestamp("2026-03-02") + pd.to_timedelta(days + x.index % 7, "D"))

    (x, y), (asked, truth) = table([0, 1, 2]), table([0, 1, 2], seed=1)
    classifier = Classifier(method, **settings).fit(dated(x, 0), y)
    usual = classifier.score(dated(asked, 0), truth)
    assert usual > 0.93
    for later in (dated(asked, 28), dated(asked, 5000), dated(asked, 0).assign(d=1e9)):
        assert classifier.score(later, truth) > usual - 0.04

    wild, labels = table([0, 1, 2], seed=2)
    wild.loc[7, "a"] = 9_999_999
    assert (
        classifier.partial_fit(dated(wild, 7), labels).score(dated(asked, 0), truth) > usual - 0.02
    )
    changed, labels = table([0, 1, 2], seed=3)
    classifier.partial_fit(dated(changed.assign(d=changed["d"] * 1000), 14), labels)
    for each in (asked, asked.assign(d=asked["d"] * 1000)):
        assert classifier.score(dated(each, 14), truth) > usual - 0.04


def test_one_class_a_call_is_as_good_as_one_fit():
    x, y = load_digits(return_X_y=True)
    apart = Classifier("ncm")
    for digit in range(10):
        apart.partial_fit(x[:1200][y[:1200] == digit], y[:1200][y[:1200] == digit])
    together = Classifier("ncm").fit(x[:1200], y[:1200])
    assert apart.score(x[1200:], y[1200:]) > 0.85
    assert np.mean(apart.predict(x[1200:]) == together.predict(x[1200:])) > 0.98


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("slda", {}),
        ("er", NETWORK | {"epochs": 10}),
        *(pytest.param(name, RANDOM, marks=pytest.mark.slow) for name in ("ranpac", "klda")),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("ncm", "fecam")),
    ],
)
def test_a_column_that_comes_later_is_learnt(method, settings):
    (x, y), (later, _) = table([0, 1]), table([2], seed=1)
    labels = np.resize(["cat", "dog"], 300)
    later["new"] = 1000 + 10 * (labels == "dog") + np.random.default_rng(0).normal(size=300)
    classifier = Classifier(method, **settings).partial_fit(x, y).partial_fit(later, labels)
    assert classifier.score(later, labels) > 0.9
    assert classifier.score(x.to_dict("records"), y) > 0.9


def test_records_may_bring_any_number_of_categories_and_lack_any_field():
    classifier = Classifier("slda").partial_fit([{"code": "c0", "mass": None}], [0])
    for number in range(1, 80):
        record = {"code": f"c{number % 40}", "mass": number % 7}
        classifier.partial_fit([record], [number % 2])
    asked = [{"code": f"c{number}"} for number in range(40)]
    assert classifier.predict(asked).tolist() == [0, 1] * 20
    assert [column.kind for column in classifier.model_.schema.columns] == ["category", "number"]

    records = [{"code": "c1"}, {"mass": 3.5}, {}, {"code": None, "mass": 1, "other": "x"}]
    alone = [classifier.predict_proba([record])[0] for record in records]
    np.testing.assert_allclose(classifier.predict_proba(records), alone, atol=1e-6)
    with warnings.catch_warnings(record=True, action="always") as notes:
        classifier.predict([{"code": "new"}, {"code": "newer"}])
    assert len(notes) == 1 and "column 'code'" in str(notes[0].message)


def test_a_users_model_that_cannot_grow_is_refused_and_stays_as_it_was(tmp_path):
    (tmp_path / "fixed.py").write_text(
        "import flax.linen as nn\n"
        "def four(outputs):\n"
        "    return nn.Sequential([lambda x: x.reshape(len(x), 4), nn.Dense(outputs)])\n"
    )
    x, y = table([0, 1])
    classifier = Classifier("sgd", model=f"{tmp_path}/fixed.py:four").partial_fit(x, y)
    before = classifier.predict_proba(x)
    with pytest.raises(InputError, match=r"four cannot grow to 5 features .* ignore_columns"):
        classifier.partial_fit(x.assign(e=x.index), y)
    np.testing.assert_array_equal(classifier.predict_proba(x), before)


def test_a_served_model_of_sums_has_learnt_its_tests_and_no_figure_counts_them(tmp_path):
    weeks = [table([0, 1], 10), table([1, 2], 10)]
    files = [saved(tmp_path / f"{n}.csv", *each) for n, each in enumerate(weeks)]
    flags = ("--method", "slda", "--ridge", 1e-4, "--no-balance")
    assert train(tmp_path / "1", *flags, "--data", files[0]) == 0
    assert train(tmp_path / "2", "--from", tmp_path / "1", "--data", files[1]) == 0
    one, two = results(tmp_path / "1"), results(tmp_path / "2")
    first = read_first_test(tmp_path / "2")
    assert first["test/0"] == one["accuracy"][0][-1][0] and two["domains"] == ["0", "1"]

    x, y = pd.concat([x for x, _ in weeks]), np.concatenate([y for _, y in weeks])
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).decision_function(x)
    logits = np.log(chances(tmp_path / "2", x).to_numpy().clip(1e-30))
    gaps = [each[:, 1] - each[:, 0] for each in (oracle, logits)]
    assert np.corrcoef(*gaps)[0, 1] > 0.999
    cljax.load_run(tmp_path / "2").save(tmp_path / "model.npz")
    held = np.load(tmp_path / "2/tests.npz")["0.x"][0]
    assert held.tobytes() not in (tmp_path / "model.npz").read_bytes()


def read_first_test(run):
    return pd.read_json(run / "scalars/seed-0.jsonl", lines=True).iloc[0]


def test_with_a_gradient_method_a_small_class_gives_up_no_example(tmp_path):
    x, y = table([0, 0, 0, 1], 36)
    flags = ("--method", "sgd", "--width", 8, "--epochs", 1, "--scenario", "splits", "--stages", 2)
    assert train(tmp_path / "1", *flags, "--data", saved(tmp_path / "a.csv", x, y)) == 0
    held = np.load(tmp_path / "1/splits.npz")["0"] == 2
    assert set(y[held]) == {"ant"} and results(tmp_path / "1")["untested"] == ["class bee"]


def test_train_tests_and_scores_as_the_command_does(tmp_path):
    files = [saved(tmp_path / f"{n}.csv", *table([n, n + 1], 40)) for n in range(2)]
    flags = ("--method", "sgd", "--width", 8, "--epochs", 4, "--online", "--test-every", 2)
    assert train(tmp_path / "1", *flags, "--data", files[0]) == 0
    assert train(tmp_path / "2", "--from", tmp_path / "1", "--data", files[1]) == 0
    model, found = cljax.load_run(tmp_path / "1").train(files[1]), results(tmp_path / "2")
    assert model.result.online == found["metrics"]["online_accuracy"]["mean"]
    assert len(model.result.checks) == len(found["checks"][0]) == 2
    model.save(tmp_path / "model")
    x = table([0, 1, 2], 20)[0]
    np.testing.assert_allclose(
        chances(tmp_path / "model", x), chances(tmp_path / "2", x), atol=1e-5
    )


def test_row_by_row_on_electricity_is_as_good_as_the_command(data_dir):
    rows = pd.read_csv(f"{data_dir}/electricity.csv").to_numpy()
    x, y = rows[:, :-1].astype(float), rows[:, -1].astype(int)
    classifier, right = Classifier("sgd").partial_fit(x[:1], y[:1]), 0
    for row in range(1, len(y)):
        right += classifier.predict(x[row : row + 1])[0] == y[row]
        classifier.partial_fit(x[row : row + 1], y[row : row + 1])
    assert right / len(y) > 0.88


@pytest.mark.parametrize("far", [100, 1e5])
def test_a_class_that_lies_far_out_in_one_column_leaves_the_others_as_they_were(far):
    (x, y), (fresh, labels) = table((0, 1, 2), apart=2), table((0, 1, 2), seed=1, apart=2)
    swans = table((3,), 30)[0].assign(a=lambda rows: rows["a"] + far)
    model = Classifier("slda").fit(x, y)
    before = model.predict_proba(fresh)
    after = model.partial_fit(swans, ["swan"] * 30).predict_proba(fresh)[:, :3]
    oracle = LinearDiscriminantAnalysis().fit(pd.concat([x, swans]), [*y, *["swan"] * 30])
    assert model.score(fresh, labels) > oracle.score(fresh, labels) - 0.02
    assert abs(after - before).mean() < 0.05
