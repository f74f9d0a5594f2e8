"""The ridge learners take several labels an example, from Python and from files."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import accuracy_score, f1_score

import cljax
from cljax import Classifier, InputError, predict
from tests.helpers import results, train
from tests.model.weeks import read

TAGS = np.array(["card", "fee", "loan", "pin"])
RANDOM = {"random_features": 200}


def tickets(count=300, seed=0, tags=4):
    """Tag t raises feature t. Some rows have none."""
    rng = np.random.default_rng(seed)
    marks = (rng.random((count, 4)) < 0.35) & (np.arange(4) < tags)
    x = pd.DataFrame(rng.normal(size=(count, 4)) + 4 * marks, columns=list("abcd")).round(3)
    return x, marks, [TAGS[row].tolist() for row in marks]


def as_marks(lists):
    return np.array([np.isin(TAGS, each) for each in lists])


def test_labels_come_back_in_the_form_in_which_they_came():
    (x, marks, lists), (fresh, true, true_lists) = tickets(), tickets(seed=1)
    model = Classifier(**RANDOM).fit(x, lists)
    found = model.predict(fresh)
    assert model.classes_.tolist() == TAGS.tolist() and [] in found.tolist()
    assert f1_score(true, as_marks(found), average="micro") > 0.93
    assert model.score(fresh, true_lists) == accuracy_score(true, as_marks(found))
    forms = [marks, marks * 1.0, (marks * 1).tolist(), scipy.sparse.csr_array(marks)]
    for y in forms:
        np.testing.assert_array_equal(
            Classifier(**RANDOM).fit(x, y).predict(fresh), as_marks(found)
        )
    named = Classifier(**RANDOM).fit(x, pd.DataFrame(marks, columns=TAGS).iloc[:, ::-1])
    assert named.classes_.tolist() == TAGS[::-1].tolist()
    np.testing.assert_array_equal(named.predict(fresh)[:, ::-1], as_marks(found))
    sets = Classifier(**RANDOM).fit(x, pd.Series(map(set, lists)))
    assert sets.predict(fresh).tolist() == found.tolist()


@pytest.mark.parametrize("as_matrix", [False, True])
def test_labels_may_arrive_later_and_be_erased(as_matrix, tmp_path):
    first, second, (fresh, true, _) = tickets(tags=2), tickets(seed=1), tickets(seed=2)
    ys = (first[1][:, :2], second[1]) if as_matrix else (first[2], second[2])
    Classifier("acil", **RANDOM).partial_fit(first[0], ys[0]).save(tmp_path / "model.npz")
    model = Classifier.load(tmp_path / "model.npz")
    before = model.predict_proba(first[0])
    found = model.partial_fit(second[0], ys[1]).predict_proba(fresh)
    assert f1_score(true, found > 0.5, average="macro") > 0.9
    model.subtract(second[0], ys[1])
    np.testing.assert_allclose(model.predict_proba(first[0]), before, atol=0.01)
    model.drop_class(model.classes_[0])
    np.testing.assert_allclose(model.predict_proba(first[0]), before[:, 1:], atol=0.01)


def test_what_cannot_take_several_labels_says_so(tmp_path, capsys):
    x, _, lists = tickets(60)
    for method in ("slda", "ncm", "er", "ranpac-adapted"):
        with pytest.raises(InputError, match="for several, use ranpac or acil"):
            Classifier(method).fit(x, lists)
    with pytest.raises(InputError, match="the model has learnt one"):
        Classifier(**RANDOM).fit(x, np.resize(TAGS, 60)).partial_fit(x, lists)
    with pytest.raises(InputError, match="these examples have several"):
        Classifier(**RANDOM).fit(x, lists).predict_set(x)
    x.assign(label=lists).to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    assert train(tmp_path / "run", "--method", "er", "--data", tmp_path / "t.jsonl") == 2
    assert "for several, use ranpac or acil" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["jsonl", "parquet", "printed", "separated", "columns", "pair"])
def test_every_form_of_file_gives_the_same_labels(form, tmp_path):
    x, marks, lists = tickets(40)
    source, options = tmp_path / f"t.{form if form in ('jsonl', 'parquet') else 'csv'}", {}
    if form == "jsonl":
        x.assign(label=lists).to_json(source, orient="records", lines=True)
    elif form == "parquet":
        x.assign(tags=lists).to_parquet(source)
        options = {"label_column": "tags"}
    elif form == "printed":
        x.assign(label=lists).to_csv(source, index=False)
    elif form == "separated":
        x.assign(label=["| ".join(each) for each in lists]).to_csv(source, index=False)
        options = {"label_separator": "|"}
    elif form == "columns":
        x.join(pd.DataFrame(marks * 1, columns=TAGS)).to_csv(source, index=False)
        options = {"label_columns": TAGS}
    else:
        source = x, lists
    schema, [data] = cljax.data.read([source], **options)
    assert schema.class_names == tuple(TAGS) and data.columns == tuple("abcd")
    np.testing.assert_array_equal(data.indicators, marks)


def test_lists_of_one_length_and_a_matrix_in_a_file_are_several_labels(tmp_path):
    x, marks, _ = tickets(40)
    x.assign(label=[["fee", "pin"], ["card", "fee"]] * 20).to_parquet(tmp_path / "t.parquet")
    data = cljax.data.load(tmp_path / "t.parquet")
    assert data.class_names == ("card", "fee", "pin") and data.columns == tuple("abcd")
    assert data.indicators[:2].tolist() == [[False, True, True], [True, True, False]]
    np.savez(tmp_path / "t.npz", x=x, y=marks * 1)
    np.testing.assert_array_equal(cljax.data.load(tmp_path / "t.npz").indicators, marks)


def test_runs_report_the_f1_that_scikit_learn_finds(tmp_path, capsys):
    tests = []
    for week, tags in enumerate((2, 4)):
        x, marks, lists = tickets(seed=week, tags=tags)
        split = np.repeat(["train", "test"], [200, 100])
        path = tmp_path / f"{week}.jsonl"
        x.assign(label=lists, split=split).to_json(path, orient="records", lines=True)
        start = (
            ("--from", tmp_path / "0") if week else ("--method", "ranpac", "--random-features", 200)
        )
        assert train(tmp_path / str(week), *start, "--data", path) == 0
        tests.append((x[200:], marks[200:]))
    assert "Micro-F1" in capsys.readouterr().out
    x, true = pd.concat([x for x, _ in tests]), np.concatenate([marks for _, marks in tests])
    x.to_csv(tmp_path / "inbox.csv", index=False)
    arguments = [tmp_path / "1", tmp_path / "inbox.csv", "--out", tmp_path / "out.csv"]
    assert predict.main(list(map(str, arguments))) == 0
    found = as_marks([row["prediction"].split(";") for row in read(tmp_path / "out.csv")])
    assert Classifier.load(tmp_path / "1").predict(x).tolist() == [TAGS[r].tolist() for r in found]
    metrics = results(tmp_path / "1")["metrics"]
    for average in ("micro", "macro"):
        expected = f1_score(true, found, average=average)
        assert 0.9 < expected < 1 and metrics[f"{average}_f1"]["mean"] == pytest.approx(expected)
