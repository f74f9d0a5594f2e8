import io
import json
import re
import shutil
import signal
import time

import numpy as np
import pytest

from cljax import grid
from cljax.experiment import cli, plots
from cljax.studies import figures, grid_plan
from tests.helpers import finish, results, start

MINE = """
import os, pathlib, cljax

def mine(model, optimizer, *, memory_size=5):
    if pathlib.Path(__file__).with_name("crash").exists() and memory_size == 8:
        os._exit(9)
    return cljax.er(model, optimizer, memory_size=memory_size, replay_size=4)
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    y = np.arange(200) % 4
    x = np.random.default_rng(0).normal(size=(200, 4)) + 4 * np.eye(4)[y]
    np.savez(tmp_path / "a.npz", x=x, y=y)
    flags = "--scenario splits --stages 2 --epochs 2 --network linear --out"
    return ["--data", str(tmp_path / "a.npz"), *flags.split(), str(tmp_path / "grid")]


def test_each_method_gets_only_the_flags_axes_and_sweeps_that_it_has():
    axes = {"--memory-size": ["5", "9"], "--class-order": ["1", "2"]}
    methods = ["er --learning-rate 0.3", "ncm", "derpp --sweep label-weight=1,2"]
    shared = ["--replay-size=3", "--sweep", "learning-rate=0.1,0.2", "--no-augment"]
    shared += ["--benchmark", "split-mnist"]
    cells = {c.folder: c for c in grid_plan.cells(methods, ["ER", "ncm", "DER++"], axes, shared)}
    assert len(cells) == 4 + 2 + 4
    assert (
        " ".join(cells["ncm_class-order-2"].arguments)
        == "--benchmark split-mnist --method ncm --class-order 2"
    )
    er, _ = cli.parse(cells["ER_memory-size-9_class-order-2"].arguments)
    assert (er.settings["learning_rate"], er.settings["replay_size"], er.sweep) == (0.3, 3, {})
    first, second = (cells[f"DER++_memory-size-9_class-order-{order}"] for order in (1, 2))
    assert list(cli.parse(first.arguments)[0].sweep) == ["learning_rate", "label_weight"]
    assert (first.tuned_by, second.tuned_by) == ("", first.folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods er derp", "did you mean der"),
        ("--methods er --replay-siz 3", "did you mean --replay-size"),
        ("--methods er er", "tell them apart with --names"),
        ("--methods sgd --memory-sizes 5", "not a setting of any of these methods"),
        ("--methods er --memory-sizes 5 0", "er: --memory-size must be"),
        ("--methods er --class-orders 1 1", "are the same"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(flags, message, data, tmp_path, capsys):
    assert grid.main([*flags.split(), *data]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "grid").exists()


def test_a_grid_tunes_once_on_validation_data_and_refuses_other_settings(
    data, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(plots, "png", lambda figure: b"")
    data = [*data, "--in-process", "--devices", "1"]
    command = ["--methods", "sgd", "--names", "../=S", "--class-orders", "1", "1993", *data]
    sweep = ["--sweep", "learning-rate=1e-9,1e-8,0.3"]
    assert grid.main([*command, *sweep]) == grid.main([*command, *sweep]) == 0
    first, second = (results(path.parent) for path in sorted(tmp_path.glob("grid/*/results.json")))
    assert first["sweep"]["winner"] == {"learning_rate": 0.3} and "sweep" not in second
    assert second["config"]["learning_rate"] == 0.3 and first["domains"] != second["domains"]
    said = capsys.readouterr()
    assert said.err.count("done earlier") == 2
    assert (
        "at the edge of its sweep" in said.err and "over 2 runs, which differ in class" in said.out
    )
    assert grid.main(command) == 2 and "had another --sweep" in capsys.readouterr().err
    listing = tmp_path / "grid/grid.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"format": 2}))
    assert grid.main([*command, *sweep]) == 2 and "upgrade cljax" in capsys.readouterr().err


def test_a_finished_run_is_refused_once_its_data_or_its_code_have_changed(
    data, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(plots, "png", lambda figure: b"")
    code, arrays = tmp_path / "mine.py", tmp_path / "a.npz"
    code.write_text("import cljax\ndef mine(model, rule): return cljax.sgd(model, rule)\n")
    command = ["--methods", f"{code}:mine", *data, "--in-process", "--devices", "1"]
    assert grid.main(command) == 0
    flipped = io.BytesIO()
    with np.load(arrays) as stored:
        np.savez(flipped, x=-stored["x"], y=stored["y"])
    for file, content, cause in (
        (code, code.read_bytes() + b"# Edited.", "mine.py:mine has changed"),
        (arrays, flipped.getvalue(), "the data in a have changed"),
    ):
        before, _ = file.read_bytes(), capsys.readouterr()
        file.write_bytes(content)
        assert grid.main(command) == 2
        said = capsys.readouterr()
        assert cause in said.err and "done earlier" not in said.err and not said.out
        file.write_bytes(before)
    shutil.rmtree(tmp_path / "grid/mine/checkpoints")  # A grid needs only the results.
    assert grid.main(command) == 0 and "done earlier" in capsys.readouterr().err
    assert not (tmp_path / "grid/mine/checkpoints").exists()

    # This process still holds the old code, which must not run under the new file's name.
    code.write_text(code.read_text() + "# Edited.")
    shutil.rmtree(tmp_path / "grid/mine")
    assert grid.main(command) == 1 and "restart Python" in capsys.readouterr().err


def test_a_method_that_raises_leaves_the_others_and_is_named(data, tmp_path, capsys):
    (tmp_path / "bad.py").write_text("def bad(model, optimizer):\n    return 1 / 0\n")
    methods = ["--methods", f"{tmp_path}/bad.py:bad", "sgd", "--in-process", "--devices", "1"]
    assert grid.main([*methods, *data]) == 1
    said = capsys.readouterr()
    assert "bad: failed: ZeroDivisionError" in said.err and "bad has not finished" in said.err
    assert "1 / 0" in (tmp_path / "grid/bad.log").read_text() and "\nsgd " in said.out


@pytest.mark.slow
def test_a_grid_survives_a_crash_stops_on_a_signal_and_resumes(data, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "crash").touch()
    command = ["--methods", f"{tmp_path}/mine.py:mine", "ncm", "--memory-sizes", "8", "20", *data]
    command[command.index("--epochs") + 1] = "1"

    def table():
        return re.sub(" +", " ", (tmp_path / "grid/report/paper-table.md").read_text("utf-8"))

    assert grid.main(command) == 1
    assert "1 of 3 runs failed" in capsys.readouterr().err and "| mine | " in table()
    assert "memory 8" not in table() and "| ncm | " in table()
    kept = (tmp_path / "grid/ncm/results.json").stat().st_mtime_ns
    (tmp_path / "crash").unlink()
    process, begun = (
        start(*command, module="cljax.grid"),
        tmp_path / "grid/mine_memory-size-8/run.json",
    )
    while not begun.exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert "interrupted" in finish(process, 1)
    assert grid.main(command) == 0 and "memory 8" in table() and "n/a" not in table()
    assert (tmp_path / "grid/ncm/results.json").stat().st_mtime_ns == kept
    (tmp_path / "mine.py").write_text(MINE + "# Edited.")
    assert grid.main(command) == 2
    assert capsys.readouterr().err.count("mine.py:mine has changed") == 2


@pytest.mark.slow
def test_a_file_that_starts_jax_leaves_the_device_to_the_runs(tmp_path, data, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    note = "import jax\nONE = jax.numpy.ones(1)\nprint('platforms:', jax.config.jax_platforms)\n"
    (tmp_path / "own.py").write_text(MINE + note)
    method = f"{tmp_path / 'own.py'}:mine"
    assert "platforms: cpu" in finish(start("--methods", method, *data, module="cljax.grid"))
    assert "platforms: None" in (tmp_path / "grid/mine.log").read_text()
