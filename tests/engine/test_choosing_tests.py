"""`test_on`, `evaluate`, and what a run writes when it does not test everything."""

import json
from dataclasses import replace

import numpy as np
import optax
import pytest

import cljax
from cljax import data, report
from cljax.experiment import plots
from cljax.io.stored_models import read_results
from tests.helpers import KEY, results, toy_images, train
from tests.model.weeks import table

LEARNER = cljax.sgd(cljax.networks.mlp(4, width=8), optax.sgd(0.1))
DOMAINS = data.permuted(toy_images(), count=4)
STREAM = data.batch_stream([*DOMAINS, DOMAINS[0]], batch_size=8, held_out="permutation 3")
MADE = {
    "seen": [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 1], [1, 1, 1, 1]],
    "current": [[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0]],
}
FLAGS = ("--method", "sgd", "--network", "linear", "--scenario", "permutations", "--epochs", 1)


@pytest.fixture
def images(tmp_path):
    toy = toy_images(train=24, test=6)
    np.savez(tmp_path / "toy.npz", x=toy.x, y=toy.y)
    return "--data", tmp_path / "toy.npz"


@pytest.mark.parametrize("test_on", MADE)
def test_the_chosen_tests_are_those_entries_of_the_whole_matrix(test_on):
    whole, chosen = cljax.run(LEARNER, STREAM), cljax.run(LEARNER, STREAM, test_on=test_on)
    np.testing.assert_array_equal(chosen.scores, np.where(MADE[test_on], whole.scores, np.nan))


def test_evaluate_gives_a_runs_last_row_and_leaves_the_state_as_it_is():
    result = cljax.run(LEARNER, STREAM, test_on="current")
    expected = []
    for test in STREAM.tests:
        [batch] = STREAM.iterate(test)
        guesses = LEARNER.predict(KEY, result.state, batch.x).outputs[0].argmax(1)
        expected.append(np.mean(guesses == batch.y))
    for _ in range(2):
        np.testing.assert_allclose(cljax.evaluate(LEARNER, result.state, STREAM), expected)


def test_tests_within_stages_are_refused_under_current():
    with pytest.raises(cljax.InputError, match="give --test-on seen"):
        cljax.run(LEARNER, STREAM, test_on="current", test_every=2)


def test_only_defined_metrics_are_given_and_they_equal_those_of_a_whole_run(tmp_path, images):
    found = {}
    for test_on in ("all", "seen", "current"):
        assert train(tmp_path / test_on, *FLAGS, *images, "--test-on", test_on) == 0
        found[test_on] = results(tmp_path / test_on)["metrics"]
        assert found[test_on].items() <= found["all"].items()
    assert found["all"].keys() - found["seen"].keys() == {"forward_transfer"}
    assert list(found["current"]) == ["learning_accuracy"]
    whole = np.array(results(tmp_path / "all")["accuracy"][0])
    assert found["all"]["learning_accuracy"]["mean"] == pytest.approx(whole[1:].diagonal().mean())
    stored = results(tmp_path / "current")
    assert stored["format"] == 2 and results(tmp_path / "seen")["format"] == 1
    assert stored["accuracy"][0][:2] == [{}, {"permutation 1": whole[1, 0]}]
    assert read_results(tmp_path / "current")["accuracy"][0][2] == [None, whole[2, 1], *[None] * 3]
    assert report.main([*(str(tmp_path / n) for n in found), "--out", str(tmp_path / "r")]) == 0
    assert "Learning accuracy" in (tmp_path / "r/paper-table.md").read_text("utf-8")


def test_files_and_output_grow_with_the_stages_and_the_plot_does_not(tmp_path, images, capsys):
    sizes, lines = [], []
    for stages in (10, 100):
        out = tmp_path / str(stages)
        assert train(out, *FLAGS, *images, "--test-on", "current", "--stages", stages) == 0
        files = [out / "results.json", *out.rglob("*.jsonl")]
        sizes.append(np.array([path.stat().st_size for path in files]))
        lines.append(len("".join(capsys.readouterr()).splitlines()))
    assert (sizes[1] < 11 * sizes[0]).all() and lines[1] - lines[0] < 110
    [axes] = plots.of_run(read_results(out)).axes
    assert len(axes.lines) == 1 and np.isfinite(axes.lines[0].get_ydata()).sum() == 100


def test_a_run_that_goes_on_tests_the_earlier_domains_once_and_can_subtract(tmp_path):
    first, second = table(tmp_path / "a.csv", [0, 1]), table(tmp_path / "b.csv", [2, 3])
    flags = "--method", "ncm", "--test-on", "current"
    assert train(tmp_path / "1", *flags, "--data", first) == 0
    assert train(tmp_path / "2", "--from", tmp_path / "1", "--data", second) == 0
    assert train(tmp_path / "3", "--from", tmp_path / "2", "--subtract", first) == 0
    for run in "23":
        rows = json.loads((tmp_path / run / "results.json").read_bytes())["accuracy"][0]
        assert [list(row) for row in rows] == [[], ["a"], ["a", "b"]]
    assert results(tmp_path / "2")["metrics"]["average_accuracy"]["mean"] > 0.9
    assert cljax.load_run(tmp_path / "3").class_names == ("bee", "cat")


@pytest.mark.parametrize("scenario", ["permutations", "rotations"])
def test_a_stream_that_cannot_fit_is_refused(tmp_path, images, capsys, scenario):
    assert train(tmp_path / "run", *FLAGS, *images, "--scenario", scenario, "--stages", 10**9) == 2
    assert "past the limit of 10,000" in capsys.readouterr().err


def test_a_matrix_of_tests_that_cannot_fit_is_refused_with_the_remedy():
    many = replace(STREAM, stages=STREAM.stages * 2500, tests=STREAM.tests * 25_000)
    with pytest.raises(cljax.InputError, match="give --test-on current"):
        cljax.run(LEARNER, many)
