"""What `cljax.train` prints, held against its `results.json` and against SciPy."""

import re

import jax
import numpy as np
import pytest
import scipy.stats

from cljax.experiment import plots
from cljax.experiment.closing_table import closing_table, wilson_interval
from cljax.experiment.config import resolve
from cljax.experiment.console import Console
from tests.helpers import results, train


def rows_of(output):
    """The printed table's rows, as cells under their first. There must be exactly one table."""
    (body,) = re.findall(r"^-[- ]+\n(.*?)\n\n", output, re.MULTILINE | re.DOTALL)
    rows = (re.split(r"\s{2,}", line.strip()) for line in body.splitlines())
    return {row[0]: row[1:] for row in rows}


def wilson(accuracy, count):
    found = scipy.stats.binomtest(round(accuracy * count), count).proportion_ci(method="wilson")
    return f"{100 * found.low:.2f} to {100 * found.high:.2f}"


def made_up(scores, measure="accuracy", **more):
    """Results of the stages a and b, on 30 and 10 test examples."""
    data = {"x": {"examples": {"train": 100, "test": 40}}}
    return {
        "method": "m",
        "benchmark": "own-data",
        "seeds": list(range(len(scores))),
        "config": {"test_split": "test", "data": data, "test_episodes": 50},
        "domains": ["a", "b"],
        "stage_domains": [["a"], ["b"]],
        "stages": [[{}, {}]],
        "metrics": {},
        measure: scores,
    } | more


def shown(found, counts=(30, 10)):
    return closing_table(found, counts).for_terminal()


@pytest.mark.parametrize(("right", "count"), [(0, 1), (5, 5), (3, 10), (9120, 10_000)])
def test_wilsons_interval_is_scipys(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(expected))


def test_a_run_prints_its_data_what_was_changed_and_one_table(tmp_path, capsys):
    flags = ("--method", "er", "--budget", "smoke", "--examples", 200, "--width", 8)
    assert train(tmp_path, *flags) == 0
    output, found = capsys.readouterr().out, results(tmp_path)
    assert "digits (200 train, 200 test)" in output and str(tmp_path) in output
    (settings,) = re.findall("^with: .*", output, re.MULTILINE)
    assert "--width 8" in settings and "--learning-rate 0.05" in settings
    assert settings.count("--") <= 8
    rows, final = rows_of(output), found["accuracy"][0][-1]
    assert rows["150° (held out)"] == [
        "200 examples",
        f"{100 * final[-1]:.2f}",
        wilson(final[-1], 200),
    ]
    # Every angle turns the same 200 images, so together they are no more than 200.
    assert rows["all"][0] == "200 examples"
    for column, name in ((1, "average_accuracy"), (3, "forgetting")):
        expected = 100 * found["metrics"][name]["mean"]
        assert float(rows["all"][column]) == pytest.approx(expected, abs=0.006)


def test_test_then_train_stands_beside_its_references_and_no_learnt_row_is_scored(tmp_path, capsys):
    y = np.repeat([0, 1, 0, 1], 10)
    np.savez(tmp_path / "rows.npz", x=np.eye(2)[y], y=y)
    flags = ("--method", "sgd", "--network", "linear", "--order", "given")
    assert train(tmp_path / "run", *flags, "--data", tmp_path / "rows.npz") == 0
    said = capsys.readouterr()
    rows, metrics = rows_of(said.out), results(tmp_path / "run")["metrics"]
    assert len(rows) == 3 and "Nothing was held out" in said.out and "accuracy" not in said.err
    for label, name in (
        ("sgd, test-then-train", "online"),
        ("repeating the last label", "last_label"),
    ):
        mean = metrics[f"{name}_accuracy"]["mean"]
        assert rows[label] == ["40 examples", f"{100 * mean:.2f}", wilson(mean, 40)]


@pytest.mark.parametrize("task_free", [False, True])
def test_an_episodic_method_that_needs_boundaries_is_warned_of_their_lack(task_free, capsys):
    Console().settings(resolve("osml", given={"task_free": task_free}), {}, jax.devices())
    assert ("osml acts where stages begin and end" in capsys.readouterr().err) == task_free


def test_seeds_have_a_deviation_and_domains_count_by_their_examples():
    text = shown(made_up([[[0, 0], [0.9, 0], [0.5, 0.9]], [[0, 0], [0.9, 0], [0.7, 0.7]]]))
    assert rows_of(text)["all"] == [
        "40 examples",
        "65.00 ± 7.07",
        wilson(0.65, 40),
        "30.00 ± 14.14",
    ]
    assert "over 2 seeds" in text


def test_a_domain_with_nothing_held_out_has_no_figure_in_the_table_or_the_plot():
    found = made_up([[[0, 0], [0.9, 0], [0.6, 0.987]]], tested_on="train", untested=["b"])
    assert rows_of(shown(found)) == {
        "a": ["30 examples", "60.00", wilson(0.6, 30), "30.00"],
        "b": ["nothing held out"],
    }
    assert np.nanmax([*plots.accuracy_by_domain(found).axes[0].lines[2].get_ydata(), -1]) == -1
    del found["untested"]
    assert closing_table(found, (30, 10)).rows == []


def test_episodes_have_their_own_interval():
    halves = [{"accuracy": [[0, 0], [0, 0], [0.06, 0.08]]}]
    rows = rows_of(shown(made_up([[[0, 0], [0.9, 0], [0.5, 0.7]]], intervals=halves), (9, 9)))
    assert rows["a"][:3] == ["50 episodes", "50.00", "44.00 to 56.00"]
    assert rows["all"][:3] == ["100 episodes", "60.00", "55.00 to 65.00"]


def test_a_regression_that_goes_on_shows_its_error_before_and_how_far_it_has_risen():
    more = {"score_name": "squared_error", "score_direction": "lower"}
    scores = [[[9, None], [0.5, 7], [2, 1]]]
    text = shown(made_up(scores, "score", parent={}, earlier_stages=1, **more))
    assert rows_of(text)["a"] == ["30 examples", "0.5", "2", "1.5"] and "squared error" in text
