"""`--from`: a finished run goes on with new data."""

import hashlib
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cljax
from cljax import data, report
from cljax.methods.registry import METHODS
from cljax.model.settings import flag
from cljax.studies import figures, finished
from tests.experiment.test_resume import assert_same, stopped
from tests.helpers import DISTINCT, KEY, results, train
from tests.methods.test_contract import SIZES
from tests.model.weeks import NAMES, rows, table

ACIL = ("--method", "acil", "--random-features", 40, "--batch-size", 64)
PROBE = rows(list(range(8)), 64, seed=9)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def chances(folder):
    run = cljax.load_run(folder)
    return pd.DataFrame(run.predict(PROBE).probabilities, columns=run.class_names)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    home = tmp_path_factory.mktemp("weeks")
    flags = ("--method", "sgd", "--width", 8, "--learning-rate", 0.03, "--seeds", 0, 1)
    assert train(home / "1", *flags, "--data", table(home / "week.csv", [0, 1])) == 0
    (home / "week.csv").unlink()
    return home / "1"


def test_forgetting_shows_and_the_earlier_folder_is_left_alone(first, tmp_path, capsys):
    before, new = contents(first), table(tmp_path / "week.csv", [2, 3], 400)
    assert train(tmp_path / "2", "--from", first, "--data", new) == 0
    assert contents(first) == before and "kept 88 held-out examples" in capsys.readouterr().out
    one, two = results(first), results(tmp_path / "2")
    assert two["domains"] == ["week", "week (2)"] and two["stage_domains"] == [
        ["week"],
        ["week (2)"],
    ]
    assert two["problem"]["class_names"] == ["ant", "owl", "bee", "cat"]
    assert two["problem"]["input_scaling"] == one["problem"]["input_scaling"]
    assert (one["config"]["epochs"], two["config"]["epochs"]) == (300, 30)
    accuracy = np.array(two["accuracy"], float)
    np.testing.assert_array_equal(accuracy[:, :2, :1], one["accuracy"])
    assert np.isnan(accuracy[:, 0, 1]).all() and accuracy[:, 2, 1].min() > 0.9
    lost = accuracy[:, 1, 0] - accuracy[:, 2, 0]
    assert lost.min() > 0.5 and two["metrics"]["forgetting"]["per_seed"] == pytest.approx(lost)
    seen = np.c_[accuracy[:, 1, 0], accuracy[:, 2] @ [8 / 88, 80 / 88]]
    assert two["metrics"]["average_incremental_accuracy"]["per_seed"] == pytest.approx(seen.mean(1))
    assert report.main([str(tmp_path / "2"), "--out", str(tmp_path / "report")]) == 0
    curve = figures.learning_curves(finished.load([tmp_path / "2"], None)).axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata(), np.c_[[1, 2], 100 * seen.mean(0)])

    flags = ("--from", first, "--data", new)
    assert stopped(tmp_path / "broken", *flags) == 1
    assert train(tmp_path / "broken", "--resume") == 0
    assert_same(tmp_path / "2", tmp_path / "broken", "seed-1")
    assert train(tmp_path / "2", "--from", tmp_path / "broken", "--data", new, "--resume") == 2
    assert "--from was" in capsys.readouterr().err


def test_tests_within_a_stage_cover_what_earlier_runs_learnt(tmp_path, capsys):
    a, b, never, c = (
        table(tmp_path / f"{n}.csv", [2 * n, 2 * n + 1], 40 + 40 * n) for n in range(4)
    )
    flags = ("--method", "sgd", "--width", 8, "--learning-rate", 0.03, "--epochs", 30)
    assert train(tmp_path / "1", *flags, "--data", a, b, never, "--held-out", 2) == 0
    flags = ("--from", tmp_path / "1", "--data", c, "--held-out", "none", "--test-every", 10)
    assert train(tmp_path / "2", *flags) == 0
    found, sizes = results(tmp_path / "2"), np.array([8, 16, 32])
    accuracy, metrics = np.array(found["accuracy"][0], float)[:, [0, 1, 3]], found["metrics"]
    scores = np.array([check["scores"] for check in found["checks"][0]], float)
    assert np.isnan(scores[:, 2]).all()
    assert metrics["anytime_accuracy"]["mean"] == pytest.approx(
        np.mean(scores[:, [0, 1, 3]] @ sizes / 56)
    )
    gap = np.max((accuracy[2, :2] - scores[:, :2]) @ sizes[:2] / 24)
    assert gap > 0.2 and metrics["stability_gap"]["mean"] == pytest.approx(gap)

    # A log's lines count the same examples: none of a class that is yet to come.
    logged = re.findall(r"done, accuracy so far ([\d.]+)%", capsys.readouterr().err)
    seen = [accuracy[n, :n] @ sizes[:n] / sizes[:n].sum() for n in (1, 2, 3)]
    assert logged == [f"{100 * value:.1f}" for value in seen]


def test_a_run_that_may_keep_nothing_keeps_nothing_and_says_what_that_hides(
    first, tmp_path, capsys
):
    flags = ("--data", table(tmp_path / "a.csv", [0, 1]), "--seeds", 1, "--epochs", 1)
    assert train(tmp_path / "2", "--from", first, *flags, "--no-keep-tests") == 0
    assert not (tmp_path / "2/tests.npz").exists()
    assert train(tmp_path / "3", "--from", tmp_path / "2", *flags) == 0
    assert "forgetting will not show" in capsys.readouterr().err
    found = results(tmp_path / "3")
    assert found["domains"] == ["a"] and not (tmp_path / "3/tests.npz").exists()
    assert (found["parent"]["stages"], found["parent"]["steps"]) == (2, 301)


@pytest.mark.parametrize("weeks", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_weekly_runs_equal_one_run_on_everything(weeks, tmp_path):
    classes = [[0, 1], [2, 1], [3, 0], [4], [5, 6], [7, 2], [0, 7]][:weeks]
    files = [table(tmp_path / f"{n}.csv", each, seed=n) for n, each in enumerate(classes)]
    assert train(tmp_path / "all", *ACIL, "--data", *files) == 0
    for week, file in enumerate(files):
        start = ("--from", tmp_path / f"run{week - 1}") if week else ACIL
        assert train(tmp_path / f"run{week}", *start, "--data", file) == 0
        file.unlink()
        shutil.rmtree(tmp_path / f"run{week - 1}", ignore_errors=True)
    once, weekly = chances(tmp_path / "all"), chances(tmp_path / f"run{week}")
    np.testing.assert_allclose(weekly[once.columns], once, atol=2e-3)
    found = results(tmp_path / f"run{week}"), results(tmp_path / "all")
    assert found[0]["accuracy"][0][-1] == found[1]["accuracy"][0][-1]


def test_subtracting_corrects_a_label_whether_it_was_learnt_or_held_out(tmp_path, capsys):
    right = rows([0, 1, 2], 60)
    wrong = right.assign(label=right["label"].mask(right.index < 20, "ant"))
    for name, frame in (("all", wrong), ("wrong", wrong[:20]), ("right", right[:20])):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    assert train(tmp_path / "1", *ACIL, "--data", tmp_path / "all.csv") == 0
    flags = ("--subtract", tmp_path / "wrong.csv", "--data", tmp_path / "right.csv")
    assert train(tmp_path / "2", "--from", tmp_path / "1", *flags, "--test-share", 0) == 0
    held = np.load(tmp_path / "1/splits.npz")["0"] == 2
    assert f"and {held[:20].sum()} are dropped" in capsys.readouterr().out and held[:20].any()
    assert len(np.load(tmp_path / "2/tests.npz")["0.y"]) == held[20:].sum()

    run, learnt = cljax.load_run(tmp_path / "2"), right  # It is served with its tests learnt too.
    x, key = run.schema.inputs(learnt), KEY
    y = np.int32(np.searchsorted(run.class_names, learnt["label"]))
    batch = cljax.Batch(x=x, y=y, mask=np.ones(len(y), bool))
    fresh = run.learner.init(key, batch)
    fresh = replace(fresh, extras=replace(fresh.extras, features=run.state.extras.features))
    clean = run.learner.step(key, fresh, batch)[0]
    expected = run.learner.predict(key, clean, run.schema.inputs(PROBE)).probabilities()
    np.testing.assert_allclose(run.predict(PROBE).probabilities, expected, atol=2e-3)


def streams():
    return [name for name in DISTINCT if METHODS[name].family == "stream"]


@pytest.mark.slow
@pytest.mark.parametrize("method", streams())
def test_every_stream_method_gains_classes(method, tmp_path):
    sizes = SIZES | {"memory_size": 60, "replay_size": 16, "random_features": 40}
    flags = [w for n in METHODS[method].settings if n in sizes for w in (flag(n), sizes[n])]
    assert (
        train(
            tmp_path / "1", "--method", method, *flags, "--data", table(tmp_path / "a.csv", [0, 1])
        )
        == 0
    )
    assert (
        train(
            tmp_path / "2",
            "--from",
            tmp_path / "1",
            "--data",
            table(tmp_path / "b.csv", [1, 2, 3], 120),
        )
        == 0
    )
    found = results(tmp_path / "2")
    assert found["problem"]["outputs"] == 4 and found["accuracy"][0][-1][-1] > 0.6


def blobs(path, seed, shift):
    rng, y = np.random.default_rng(seed), np.arange(200) % 20
    x = shift + rng.normal(size=(20, 6))[y] + 0.2 * rng.normal(size=(200, 6))
    np.savez(path, x=x, y=y)
    return path


@pytest.mark.slow
def test_an_episodic_run_meets_a_new_domain_and_opens_a_component(tmp_path):
    flags = ("--method", "routed", "--ways", 3, "--shots", 2, "--budget", "smoke", "--episodes", 80)
    assert train(tmp_path / "1", *flags, "--data", blobs(tmp_path / "near.npz", 0, 0)) == 0
    (tmp_path / "near.npz").unlink()
    new = blobs(tmp_path / "far.npz", 1, 30)
    assert train(tmp_path / "2", "--from", tmp_path / "1", "--data", new) == 0
    one, two = results(tmp_path / "1"), results(tmp_path / "2")
    assert (one["components"], two["components"], two["domains"]) == ([1], [2], ["near", "far"])
    assert np.sum(two["episodes_routed"][0], axis=1).tolist() == [80, 80]
    first = json.loads((tmp_path / "2/scalars/seed-0.jsonl").read_text().splitlines()[0])
    assert first["test/near"] == one["accuracy"][0][-1][0]


@pytest.mark.slow
def test_a_benchmarks_run_goes_on_and_its_rotations_are_tested_again(tmp_path):
    assert train(tmp_path / "1", "--method", "sgd", "--budget", "smoke", "--width", 8) == 0
    digits = data.load("digits")
    np.savez(tmp_path / "new.npz", x=255 - digits.x[:100], y=np.resize(["a", "b"], 100))
    flags = ("--from", tmp_path / "1", "--data", tmp_path / "new.npz")
    assert train(tmp_path / "2", *flags) == 0
    one, two = results(tmp_path / "1"), results(tmp_path / "2")
    assert two["domains"] == [*one["domains"], "new"] and two["problem"]["outputs"] == 12
    assert two["metrics"]["target_accuracy"]["mean"] == pytest.approx(two["accuracy"][0][-1][6])


def test_a_data_set_that_was_read_apart_gets_the_runs_columns_and_origins():
    times = {"at": 1.7e9 + np.arange(6), "nest": list("aabbcc"), "label": list("xyxyxy")}
    schema, _ = data.read([times])
    later = {"nest": list("cdcd"), "at": 1.7e9 + np.arange(7, 11), "label": list("xyxy")}
    expected = np.c_[7:11, np.zeros((4, 2)), [1, 0, 1, 0]]
    np.testing.assert_array_equal(schema.inputs(data.load(later)), expected)
    [extended] = data.read([data.load(later)], schema=schema)[1]
    np.testing.assert_array_equal(extended.x, np.c_[expected, [0, 1, 0, 1]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name them with --data"),
        ("--data a.csv --method er", "goes on with sgd"),
        ("--data a.csv --width 3", "another --width"),
        ("--data a.csv --seeds 2", "has the seeds [0, 1]"),
        ("--data a.csv --no-standardize", "another --standardize"),
        ("--data a.csv --test-split val", "no --test-split val"),
        ("--data a.csv --subtract a.csv", "only a closed-form learner"),
        ("--data a.csv --encoder some/model", "trained with no encoder"),
        ("--data other.csv", "no column 'a'"),
        ("--data a.csv --optimizer sgd", "another --optimizer would change the shape"),
        ("--data a.csv --sweep learning-rate=0.1,1", "favour forgetting"),
        ("--data capital.csv", "Owl"),
    ],
)
def test_bad_input_gets_one_line(first, flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = rows([0, 2])
    frame.to_csv("a.csv", index=False)
    frame[["label"]].assign(z=1).to_csv("other.csv", index=False)
    frame.replace(NAMES[0], "Owl").to_csv("capital.csv", index=False)
    assert train("out", "--from", first, *flags.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not (tmp_path / "out").exists()


def test_the_earlier_folder_is_never_the_output(first, tmp_path):
    before, flags = contents(first), ("--from", first, "--data", table(tmp_path / "a.csv", [0, 1]))
    assert (
        train(first, *flags) == train(first, *flags, "--resume") == train(first / "in", *flags) == 2
    )
    assert contents(first) == before
