import contextlib
import json
import os
import re

import numpy as np
import pytest
from PIL import Image

from cljax.experiment import cli, config
from cljax.experiment.presets import BENCHMARKS, BUDGETS
from cljax.methods.registry import METHODS
from cljax.model.defaults import SMOKE
from cljax.model.settings import settings_of
from tests.helpers import finish, results, saved, start, train

QUICK = ("--budget", "smoke", "--examples", 200)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "choose a method"),
        ("--method quantil", "did you mean quantile?"),
        ("--method er --alpha 0.5", "'--alpha' is not a flag of er"),
        ("--method er --memory-siz 5", "did you mean --memory-size?"),
        ("--method er stray", "'stray' is not a flag"),
        ("--method er --memory-size 1.5", "--memory-size must be a whole number"),
        ("--method er --memory-size 5,6", "cannot vary by stage"),
        ("--method er --learning-rate nan", "above 0"),
        ("--method er --learning-rate 0.1,0.2", "2 values for 6 stages"),
        ("--method quantile --alpha 1", "--alpha must be a number above 0 and below 1"),
        ("--method er --means three", "one of one, two"),
        ("--method er --benchmark four-domains", "er is for stream benchmarks"),
        ("--method er --seeds 1 1", "twice"),
        ("--method er --seeds -1", "from 0 to"),
        ("--method er --seeds 4294967296", "from 0 to"),
        ("--method er --sweep memory-size=1,2", "float settings"),
        ("--method er --sweep learning-rate", "NAME=A,B"),
        ("--method er --sweep learning-rate=1,2 --learning-rate 1", "both set and swept"),
        ("--method er --sweep learning-rate=1 learning-rate=2", "twice"),
        ("--method er --overlap 0.3", "needs --order blended"),
        ("--method joint --order sequential", "no other --order"),
        ("--method er --held-out 151", "not a domain to hold out"),
        ("--method maml --domains glyphs,mnist", "'mnist' is not a data set"),
        ("--method maml --shots 19", "has 20 train examples"),
        ("--method er --benchmark split-mnist", "cannot be downloaded"),
        (
            "--method er --benchmark split-mnist --data-dir nowhere",
            "ubyte.gz is missing",
        ),
        ("--method er --devices 99", "more than the 4"),
        ("--method er --checkpoint-seconds 0", "--checkpoint-seconds must be"),
        ("--method er --processes 2", "--coordinator"),
        ("--method maml --benchmark sinusoid --sharpness 2", "have no classes"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(flags, message, capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("CLJAX_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    assert cli.main(flags.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_help_lists_and_bad_flags_never_import_jax():
    script = """
import contextlib, sys
from cljax.experiment.cli import main
for flags in ("--list", "--help", "--method vcbml --help", "--method hal --oops", "--version"):
    with contextlib.suppress(SystemExit):
        main(flags.split())
assert not {"jax", "numpy"} & set(sys.modules)
"""
    output = finish(start("-c", script, module=None))
    assert all(name in output for name in (*METHODS, *BENCHMARKS, "--weight-samples"))


def test_every_preset_names_a_real_setting_and_resolves():
    for name, benchmark in BENCHMARKS.items():
        methods = [m for m in METHODS if METHODS[m].family == benchmark.family]
        known = {key for method in methods for key in settings_of(method)}
        for values in (benchmark.defaults, SMOKE[benchmark.family], *benchmark.budgets.values()):
            assert set(values) <= known
        for method in methods:
            assert set(benchmark.methods.get(method, {})) <= set(settings_of(method))
            if (method, name) == ("joint", "electricity"):
                with pytest.raises(ValueError, match="ordered stream's future"):
                    config.resolve(method, name)
                continue
            for budget in BUDGETS:
                values = config.resolve(method, name, budget=budget).settings
                given = {k: v for k, v in values.items() if k not in ("overlap", "pieces")}
                assert config.resolve(method, name, given=given).settings == values


def test_the_results_file_and_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        train("a [b]/é %20#?*", "--method", "quantile", "--budget", "smoke", "--seeds", 3, 1) == 0
    )
    output, out = capsys.readouterr().out, tmp_path / "a [b]/é %20#?*"
    assert all(
        text in output for text in ("--memory-size 1000", "150° (held out)", "--data PATH", "a [b]")
    )
    found = json.loads((out / "results.json").read_text("utf-8"), parse_constant=pytest.fail)
    accuracy = np.array(found["accuracy"])
    assert (found["format"], found["seeds"], accuracy.shape) == (1, [3, 1], (2, 7, 7))
    assert found["stage_domains"] == [[name] for name in found["domains"][:6]]
    assert set(found["seconds"]) == {"compile", "train", "evaluate", "total"}
    assert found["config"]["data"]["digits"]["examples"] == {"train": 1000, "val": 0, "test": 1000}
    average = found["metrics"]["average_accuracy"]
    np.testing.assert_allclose(average["per_seed"], accuracy[:, -1].mean(1), rtol=1e-6)
    assert average["std"] == pytest.approx(np.std(average["per_seed"], ddof=1))
    assert found["metrics"]["target_accuracy"]["mean"] == pytest.approx(accuracy[:, -1, -1].mean())
    assert average["mean"] > 0.3 > accuracy[:, 0].mean()
    with Image.open(out / "accuracy.png") as image:
        assert np.asarray(image).std() > 10

    _, arrays = saved(out, "seed-3")
    x = arrays["memory.data.x"].reshape(1000, -1) / 255
    for layer in ("Dense_0", "Dense_1", "head"):
        logits = x @ arrays[f"params.{layer}.kernel"] + arrays[f"params.{layer}.bias"]
        x = np.maximum(logits, 0)
    memorised = (logits.argmax(1) == arrays["memory.data.y"]).mean()
    assert found["metrics"]["memorisation"]["per_seed"][0] == pytest.approx(memorised, abs=2e-3)


def test_joint_is_one_stage_and_its_undefined_metrics_are_null(tmp_path):
    assert train(tmp_path, "--method", "joint", *QUICK) == 0
    found = results(tmp_path)
    assert len(found["stage_domains"]) == 1 and found["metrics"]["forgetting"]["mean"] is None


def test_a_blended_stream_tells_of_no_boundary(tmp_path, capsys):
    flags = ("--method", "si", "--order", "blended", *QUICK)
    assert train(tmp_path, *flags) == 2 and "would not be si" in capsys.readouterr().err
    assert train(tmp_path, *flags, "--no-task-free") == 0
    assert saved(tmp_path)[1]["extras.importance.head.kernel"].any()


def test_divergence_stops_the_run_and_names_the_step(tmp_path, capsys):
    assert train(tmp_path, "--method", "sgd", "--learning-rate", 1e30, *QUICK) == 1
    assert "not finite at step 2 of stage 1" in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()


def test_a_sweep_chooses_on_validation_data_and_survives_divergence(tmp_path):
    flags = ("--method", "sgd", "--budget", "smoke")
    assert train(tmp_path / "a", *flags, "--sweep", "learning-rate=1e-6,0.1,1e30", devices=2) == 0
    found = results(tmp_path / "a")
    sweep = found.pop("sweep")
    assert sweep["winner"] == {"learning_rate": 0.1} and sweep["validation_accuracy"][2] == [None]
    assert train(tmp_path / "b", *flags, "--learning-rate", 0.1) == 0
    assert found == results(tmp_path / "b")
    assert train(tmp_path / "c", *flags, "--learning-rate", 0.1, "--test-split", "val") == 0
    trained_angles = results(tmp_path / "c")["accuracy"][0][-1][:6]
    assert sweep["validation_accuracy"][1][0] == pytest.approx(np.mean(trained_angles), abs=5e-3)


def test_default_folders_are_never_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for extra in ([], [], ["--resume"]):
        assert cli.main(["--method", "sgd", *map(str, QUICK), *extra]) == 0
    assert sorted(os.listdir("runs")) == ["sgd-rotated-digits", "sgd-rotated-digits-2"]


@pytest.mark.parametrize("benchmark", [n for n, b in BENCHMARKS.items() if "mnist" in b.datasets])
def test_real_mnist_benchmarks_learn(data_dir, tmp_path, benchmark):
    flags = ("--method", "er", "--benchmark", benchmark, "--budget", "smoke")
    flags += ("--batch-size", 10 if benchmark == "split-mnist" else 32)
    assert train(tmp_path, *flags, "--data-dir", data_dir) == 0
    found = results(tmp_path)
    metric = "learning_accuracy" if found["config"]["test_on"] == "current" else "average_accuracy"
    assert found["metrics"][metric]["mean"] > 0.4


@pytest.mark.slow
def test_quantile_reaches_the_papers_accuracy(data_dir, tmp_path):
    flags = ("--method", "quantile", "--benchmark", "rotated-mnist", "--seeds", 0, 1, 2)
    finish(start(*flags, "--data-dir", data_dir, "--out", tmp_path, optimised=True))
    metrics = results(tmp_path)["metrics"]
    assert metrics["average_accuracy"]["mean"] == pytest.approx(0.8708, abs=0.02)
    assert metrics["target_accuracy"]["mean"] == pytest.approx(0.6012, abs=0.04)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", "1.0"), ("--benchmark four-domains", "0.004"), ("--data photos --budget smoke", "0.004")],
)
def test_help_shows_the_value_that_the_run_would_use(flags, expected, capsys):
    with contextlib.suppress(SystemExit):
        cli.main(["--method", "vcbml", *flags.split(), "--help"])
    shown = re.search(
        r"\n  --test-input-scale .*?Default:\s+(\S+)\.", capsys.readouterr().out, re.S
    )
    assert shown[1] == expected
