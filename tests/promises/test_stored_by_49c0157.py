"""What 49c0157 stored opens, predicts as it did, and goes on learning. See `stored.py`."""

import json
import shutil
from pathlib import Path

import jax.export
import numpy as np
import pytest
from packaging.version import Version

import cljax
from cljax import encoders, export, grid, report
from tests.helpers import results, train
from tests.promises import stored
from tests.promises.expected import expected_by, logged_steps, slow_but

EXPECTED = expected_by("49c0157")
ASKED, LATER = stored.classes_of("asked", 8), stored.classes_of("later")


@pytest.fixture(autouse=True)
def in_the_archive(unpack):
    unpack("49c0157")


@pytest.mark.parametrize("name", slow_but(("table-slda", "spare"), stored.RUNS))
def test_a_run_predicts_as_it_did(name):
    found = stored.answers(name, f"finished/{name}", ASKED)
    np.testing.assert_allclose(found, EXPECTED["runs"][name], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in stored.RUNS if name not in stored.NEVER_STOPPED])
def test_a_stopped_run_resumes(name, capsys):
    finished, stopped = Path("finished", name), Path("stopped", name)
    for path in (finished / "run.json", stopped / "run.json") if name == "from" else ():
        request = json.loads(path.read_bytes())  # It names its parent by the whole path.
        request["parent"]["run"] = str(Path("finished/table-slda").resolve())
        path.write_text(json.dumps(request))
    assert train(finished, "--resume") == 0
    assert train(stopped, "--resume") == 0
    said = capsys.readouterr()
    assert "nothing to do" in said.out and "damaged" not in said.err
    assert results(stopped)["domains"] == results(finished)["domains"]
    assert logged_steps(stopped) == logged_steps(finished)
    shutil.rmtree(stopped / "models", ignore_errors=True)  # These have learnt the tests too.
    found, expected = stored.answers(name, stopped, ASKED), np.array(EXPECTED["runs"][name])
    if name in stored.CLOSED_FORM:  # It fits its ridge and temperature anew, by today's rule.
        second, first = np.sort(expected)[:, -2:].T
        is_clear = first - second > 0.05  # One row was a toss-up for ncm and fecam.
        assert is_clear.sum() >= 7 and (found.argmax(1) == expected.argmax(1))[is_clear].all()
    else:
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", stored.RUNS)
def test_a_run_goes_on_with_new_data(name):
    earlier, flags = f"finished/{name}", stored.RUNS[name]
    new = "later-episodes" if "--ways" in flags else "later"
    going_on = ["--from", earlier, "--data", f"{new}.{stored.inputs_of(name)[1]}"]
    if name == "encoder":
        going_on += ["--encoder", "bert"]
    elif name not in stored.CLOSED_FORM and "--ways" not in flags:
        going_on += ["--epochs", "20"]
    assert train("next", *going_on) == 0
    kept = [] if name == "ordered" else results(earlier)["domains"]  # That run held nothing out.
    assert results("next")["domains"] == [*kept, new]

    old, later = (stored.answers(name, "next", y) for y in (ASKED, LATER))
    if "--ways" in flags:  # The support set has the first two classes.
        np.testing.assert_array_equal(old.argmax(1)[:2], np.argmax(EXPECTED["runs"][name], 1)[:2])
    elif name == "regression":
        assert abs(later - 4).mean() < abs(stored.answers(name, earlier, LATER) - 4).mean() / 2
    else:
        assert np.mean(later.argmax(1) == 4) > 0.9
    if name in stored.CLOSED_FORM:
        assert np.sum(old.argmax(1) == ASKED) >= 7  # 49c0157's own ncm and fecam then miss one.


def opened(name, path):
    parameters = stored.CLASSIFIERS[name][0]
    return cljax.Classifier.load(path, encoder=parameters.get("encoder"))


@pytest.mark.parametrize("name", slow_but(("ranpac-young",), stored.CLASSIFIERS))
def test_a_classifier_predicts_as_it_did(name):
    classifier, expected = opened(name, f"classifiers/{name}.npz"), EXPECTED["classifiers"][name]
    asked = stored.CLASSIFIERS[name][1](ASKED)
    assert list(map(str, classifier.classes_)) == expected["classes"]
    np.testing.assert_allclose(
        classifier.predict_proba(asked), expected["probabilities"], atol=1e-4
    )
    if "width" in stored.CLASSIFIERS[name][0]:  # A closed-form learner's measure has changed.
        np.testing.assert_allclose(
            classifier.novelty(asked), expected["novelty"], rtol=1e-3, atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", stored.CLASSIFIERS)
def test_a_classifier_learns_a_new_class_and_is_saved_again(name):
    parameters, inputs, labels, _ = stored.CLASSIFIERS[name]
    classifier = opened(name, f"classifiers/{name}.npz")
    has_network = "width" in parameters
    y = stored.classes_of("later", 1000) if has_network else LATER
    classifier.partial_fit(inputs(y), labels[y]).save("again.npz")
    again = opened(name, "again.npz")
    assert set(again.classes_) == set(labels)
    assert again.score(inputs(LATER), labels[LATER]) > 0.9
    if not has_network:
        assert again.predict(inputs(ASKED)).tolist() == labels[ASKED].tolist()


@pytest.mark.slow
def test_an_export_runs_and_todays_export_can_take_its_place():
    assert export.main(["finished/encoder", "--encoder", "bert", "--out", "today"]) == 0
    old, new = (json.loads(Path(each, "model.json").read_bytes()) for each in ("export", "today"))
    assert old.keys() <= new.keys()
    assert (old["classes"], old["arguments"]) == (new["classes"], new["arguments"])
    assert {p.name for p in Path("export").iterdir()} <= {p.name for p in Path("today").iterdir()}

    ids = encoders.load("bert").prepare(stored.texts(ASKED))
    can_read_the_old = Version(jax.__version__) >= Version(old["versions"]["jax"])
    for folder in ("export", "today") if can_read_the_old else ("today",):
        program = jax.export.deserialize(bytearray(Path(folder, "model.jax").read_bytes()))
        found = program.call(ids)["probabilities"]
        np.testing.assert_allclose(found, EXPECTED["runs"]["encoder"], atol=1e-4)


@pytest.mark.parametrize("name", slow_but(("bert",), ("bert", "vit")))
def test_a_feature_cache_is_read_and_nothing_is_computed_again(name):
    encoder = encoders.load(name)
    inputs = stored.texts(ASKED) if name == "bert" else stored.images(ASKED)
    before = {path: path.read_bytes() for path in Path("features").iterdir()}
    features = encoders.cached(encoder, "features")(inputs)
    assert {path: path.read_bytes() for path in Path("features").iterdir()} == before
    np.testing.assert_allclose(features, encoder(inputs), atol=1e-5)


@pytest.mark.slow
def test_a_grid_is_reported_and_takes_another_method():
    before = {path: path.read_bytes() for path in Path("grid").glob("*/results.json")}
    assert len(before) == 2 and report.main(["grid", "--out", "report"]) == 0
    assert grid.main([*stored.GRID.split(), "slda"]) == 0
    assert {path: path.read_bytes() for path in before} == before
    table = Path("grid/report/paper-table.md").read_text("utf-8")
    assert all(method in table for method in ("sgd", "ncm", "slda"))
