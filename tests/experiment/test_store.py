"""What a run folder remembers, and what it costs to keep."""

import json
import shutil

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import cljax
from cljax.engine.history import Record
from cljax.experiment import cli, presets
from cljax.io.checkpoints import Checkpoints, filled
from cljax.model import defaults
from tests.experiment.test_resume import ER, assert_same, flip_a_byte, stopped
from tests.helpers import finish, results, saved, start, train


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert train(out, *ER) == 0
    return out


def test_a_resumed_run_takes_what_is_not_typed_from_its_folder(tmp_path, whole, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert stopped("runs/er-rotated-digits", *ER) == 1
    shutil.copytree("runs/er-rotated-digits", "bare")
    monkeypatch.setitem(presets.BENCHMARKS["rotated-digits"].defaults, "learning_rate", 0.7)
    monkeypatch.setitem(defaults.SMOKE["stream"], "epochs", 2)
    assert cli.main([*map(str, ER), "--resume", "--devices", "1"]) == 0
    assert train("bare", "--resume") == 0
    for out in ("runs/er-rotated-digits", "bare"):
        assert_same(whole, out)


def test_config_repeats_or_varies_a_run(tmp_path, whole, capsys):
    text = 'method = "er"\nbudget = "smoke"\nexamples = 200\nwidth = 8\nlearning-rate = 0.9\n'
    (tmp_path / "er.toml").write_text(text, "utf-8-sig")
    assert train(tmp_path / "a", "--config", tmp_path / "er.toml", "--learning-rate", 0.05) == 0
    assert train(tmp_path / "b", "--config", whole / "results.json") == 0
    assert results(tmp_path / "a") == results(tmp_path / "b") == results(whole)
    config, _ = cli.parse(["--config", str(whole), "--method", "der", "--seeds", "3"])
    assert (config.seeds, config.settings["width"], config.settings["logit_weight"]) == (
        [3],
        8,
        0.5,
    )
    (tmp_path / "er.toml").write_text(text + "widht = 3")
    assert train(tmp_path / "c", "--config", tmp_path / "er.toml") == 2
    assert "did you mean --width?" in capsys.readouterr().err


def test_a_save_writes_only_the_new_findings(tmp_path):
    saver, record = Checkpoints(tmp_path, print), Record()
    state = cljax.State(params=np.ones(2, jnp.bfloat16), model_state={}, opt_state=())
    sizes = []
    for stage in range(30):
        record.stages.append({"loss": 1.0})
        record.tests.append([{"correct": 1, "count": 2}] * 200)
        record.stage = stage + 1
        saver.save({"run": (record, state)}, {})
        saver.wait()
        newest = max((tmp_path / "run").iterdir())
        assert sorted(path.name for path in newest.iterdir()) == ["record.json", "state.npz"]
        sizes.append(
            [(path).stat().st_size for path in (newest / "record.json", tmp_path / "run.jsonl")]
        )
    assert max(size for size, _ in sizes) < 500 and len(set(np.diff(sizes, axis=0)[:, 1])) == 1
    notes, arrays = Checkpoints(tmp_path, print).newest("run")
    assert Record(**notes["record"]) == record
    chex.assert_trees_all_equal(filled(state, arrays), state)


def test_a_finished_run_with_a_damaged_last_checkpoint_is_rebuilt(tmp_path, whole):
    out = shutil.copytree(whole, tmp_path / "run")
    flip_a_byte(max((out / "checkpoints/seed-0").iterdir()))
    with pytest.raises(cljax.InputError, match="--resume --out"):
        cljax.load_run(out)
    assert train(out, "--resume") == 0
    assert_same(whole, out)
    cljax.load_run(out)


def test_tests_within_stages_resume(tmp_path):
    flags = (*ER, "--test-every", 5)
    assert train(tmp_path / "a", *flags) == 0
    for after in (6, 9):
        assert (
            stopped(tmp_path / "b", *flags, "--resume", after=after, kinds=("train", "test")) == 1
        )
    assert stopped(tmp_path / "b", *flags, "--resume", after=5) == 1
    assert train(tmp_path / "b", "--resume") == 0
    assert_same(tmp_path / "a", tmp_path / "b")
    logs = [(tmp_path / run / "scalars/seed-0.jsonl").read_text() for run in "ab"]
    (checks,), metrics = (results(tmp_path / "a")[key] for key in ("checks", "metrics"))
    assert logs[0] == logs[1] and [check["step"] for check in checks] == [5, 10, 15, 20]
    assert metrics["anytime_accuracy"]["mean"] == np.mean([check["overall"] for check in checks])


def test_edited_code_goes_on_with_a_warning_but_is_never_called_finished(tmp_path, capsys):
    code = tmp_path / "decayed.py"
    code.write_text("import optax\ndef make(rate): return optax.adamw(rate, weight_decay=0.1)\n")
    flags = (*ER, "--optimizer", f"{code}:make")
    assert stopped(tmp_path / "run", *flags) == 1
    assert train(tmp_path / "run", "--resume") == 2
    assert "if you trust it" in capsys.readouterr().err
    code.write_text(code.read_text().replace("0.1", "0.5"))
    assert train(tmp_path / "run", *flags, "--resume") == 0
    assert "decayed.py:make has changed since the run began" in capsys.readouterr().err
    assert train(tmp_path / "run", *flags, "--resume") == 2
    assert "holds another run (the file of" in capsys.readouterr().err


def test_sizes_that_cannot_fit_get_one_line_and_leave_the_folder_usable(tmp_path):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, (7 * 10**9,) * 2)
from cljax.train import main
for flags in ("--width 100000", "--memory-size 10000000000", "--batch-size 1000000000"):
    assert main([*"--method er --budget smoke --out {tmp_path}/run".split(), *flags.split()]) == 2
"""
    output = finish(start("-c", script, module=None))
    assert output.count("and there are 7.0") == 3 and "Traceback" not in output
    assert not (tmp_path / "run").exists()


def test_a_run_that_ended_before_its_first_save_does_not_block_its_folder(tmp_path, capsys):
    assert train(tmp_path, *ER, "--learning-rate", 1e30) == 1
    assert "params.Dense_0.bias (and 5 more) was first not finite" in capsys.readouterr().err
    assert train(tmp_path, *ER) == 0 and saved(tmp_path)[0]["stage"] == 6
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/run.json").write_text(json.dumps({"my": "notes"}))
    assert train(tmp_path / "mine", *ER) == 2
    assert json.loads((tmp_path / "mine/run.json").read_text()) == {"my": "notes"}
