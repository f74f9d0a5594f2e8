import errno
import signal
import socket
import time

import chex
import pytest

from cljax.data import limits
from cljax.data.catalogue import generated
from cljax.engine import programs
from cljax.engine.devices import Layout
from cljax.experiment import build_data, executor, plots
from cljax.experiment.console import Console
from cljax.experiment.store import folder
from cljax.io import atomic
from cljax.methods.registry import METHODS
from tests.helpers import DISTINCT, finish, fixed_data, results, saved, start, toy_images, train

STREAM = ("--budget", "smoke", "--examples", 200, "--width", 8)
EPISODIC = ("--budget", "smoke", "--network", "mlp", "--domains", "textures,textures")
ER = ("--method", "er", *STREAM)


def stopped(out, *flags, after=6, kinds=("train",), devices=1, number=signal.SIGTERM):
    """Runs one step at a time, and gets a signal after some pieces of work."""
    seen = []

    def advance(self, names, kind, *rest):
        seen.extend([kind] * (kind in kinds))
        if kind in kinds and len(seen) == after:
            signal.raise_signal(number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Console, "advance", advance)
        patch.setattr(executor, "_CALL_SECONDS", 0)
        return train(out, *flags, devices=devices)


def assert_same(first, second, run="seed-0"):
    assert results(first) == results(second)
    chex.assert_trees_all_equal(saved(first, run)[1], saved(second, run)[1])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert train(out, *ER) == 0
    return out


TINY = {
    "stream": "--width 2 --batch-size 8 --order shuffled --pieces 2",
    "episodic": "--width 2 --network mlp --domains glyphs,textures --ways 2 --shots 1 --queries 1 "
    "--test-queries 1",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_every_method_resumes_in_a_new_process_to_the_same_bit(tmp_path, family, monkeypatch):
    monkeypatch.setattr(build_data, "_dataset", fixed_data)
    monkeypatch.setattr(plots, "png", lambda figure: b"")
    commands, methods = [], [name for name in DISTINCT if METHODS[name].family == family]
    methods = [name for name in methods if METHODS[name].needs.optimizer]
    for method in methods:
        flags = ["--method", method, "--budget", "smoke", *TINY[family].split()]
        flags += ["--random-features", "8"] * ("random_features" in METHODS[method].settings)
        assert train(tmp_path / method, *flags) == 0
        out = tmp_path / f"{method}-stopped"
        assert stopped(out, *flags, after=15 if family == "stream" else 8) == 1
        assert (saved(out)[0]["stage"], saved(out)[0]["step"] > 0) == (1, True)
        commands.append([*flags, "--out", str(out), "--resume", "--devices", "1"])
    script = f"""
import gc, sys
gc.disable()
from cljax.data import limits
from cljax.engine import programs
from cljax.engine.devices import Layout
from cljax.experiment import cli, plots
from cljax.data import limits
from cljax.engine import programs
from cljax.engine.devices import Layout
from cljax.experiment import build_data
from tests.helpers import fixed_data
build_data._dataset, plots.png = fixed_data, lambda figure: b""
assert not any(cli.main(command) for command in {commands})
assert "tensorflow" not in sys.modules and "flax.nnx" not in sys.modules
"""
    finish(start("-c", script, module=None, devices=4))
    for method in methods:
        assert_same(tmp_path / method, tmp_path / f"{method}-stopped")


def test_ctrl_c_after_each_kind_of_work_loses_and_repeats_nothing(tmp_path):
    flags = ("--method", "ewc", *STREAM, "--order", "shuffled", "--pieces", 2, "--examples", 40)
    assert train(tmp_path / "whole", *flags) == 0
    for after in range(7, 23):
        out, kinds = tmp_path / str(after), ("train", "test", "hook", "stage")
        assert stopped(out, *flags, after=after, kinds=kinds, number=signal.SIGINT) == 1
        assert train(out, *flags, "--resume") == 0
        assert_same(tmp_path / "whole", out)


@pytest.mark.slow
def test_kill_9_in_the_middle_of_a_save(tmp_path, unbroken):
    process = start(*ER, "--out", tmp_path, "--checkpoint-seconds", 0.001)
    run = tmp_path / "checkpoints/seed-0"
    while not (any(run.glob("0*")) and any(run.glob("*partial"))) and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert train(tmp_path, *ER, "--resume") == 0
    assert_same(unbroken, tmp_path)


def test_a_sweep_and_several_seeds_resume(tmp_path):
    flags = (*ER, "--seeds", 0, 1, "--sweep", "learning-rate=0.01,0.1")
    assert train(tmp_path / "whole", *flags) == 0
    for _ in range(2):
        assert stopped(tmp_path / "parts", *flags, "--resume", after=55) == 1
    assert train(tmp_path / "parts", *flags, "--resume") == 0
    assert_same(tmp_path / "whole", tmp_path / "parts", "seed-1")


def test_a_checkpoint_opens_on_another_number_of_devices(tmp_path, unbroken):
    assert stopped(tmp_path, *ER, "--seeds", 2, 1, 0, devices=4) == 1
    assert train(tmp_path, *ER, "--seeds", 2, 1, 0, "--resume", devices=2) == 0
    chex.assert_trees_all_close(saved(tmp_path)[1], saved(unbroken)[1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(*ER, "--seeds", 0, 1, 2), EPISODIC])
def test_two_hosts_on_loopback_resume_and_equal_one(tmp_path, flags, monkeypatch):
    if flags is EPISODIC:  # A user's own method, whose file starts JAX when it is imported.
        code = "import cljax, jax\nONE = jax.numpy.ones(1)\nmine = cljax.method('episodic')(\n"
        (tmp_path / "own.py").write_text(code + "lambda *parts: cljax.maml(*parts))")
        flags = ("--method", f"{tmp_path / 'own.py'}:mine", *flags)
    assert train(tmp_path / "one", *flags) == 0
    assert stopped(tmp_path / "host0", *flags, after=2) == 1
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    joined = (*flags, "--resume", "--coordinator", address, "--processes", 2, "--process-id")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    hosts = [start(*joined, index, "--out", tmp_path / f"host{index}") for index in (0, 1)]
    try:
        first, second = map(finish, hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "2 x cpu" in first and "accuracy" not in second and not (tmp_path / "host1").exists()
    chex.assert_trees_all_close(saved(tmp_path / "host0")[1], saved(tmp_path / "one")[1], atol=2e-4)


def contents(out):
    return {
        path: path.read_bytes()
        for path in out.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ((), 2, "already holds a run"),
        (("--resume",), 0, "nothing to do"),
        (("--resume", "--replay-size", 5), 2, "--replay-size was 64, not 5"),
        (("--resume", "--seeds", 1), 2, "--seeds was [0], not [1]"),
        (("--resume", "--method", "der"), 2, "--method was er, not der"),
    ],
)
def test_a_finished_run_is_left_as_it_is(unbroken, capsys, flags, status, message):
    before = contents(unbroken)
    assert train(unbroken, *ER, *flags) == status
    assert message in "".join(capsys.readouterr()) and contents(unbroken) == before


def test_other_data_are_refused(unbroken, capsys, monkeypatch):
    monkeypatch.setattr(generated, "digits", lambda: toy_images(name="digits"))
    monkeypatch.setattr(build_data, "_dataset", build_data._dataset.__wrapped__)
    assert train(unbroken, *ER, "--resume") == 2
    assert "the data in digits have changed" in capsys.readouterr().err


def test_a_folder_in_use_or_unwritable_is_refused_before_training(tmp_path, capsys):
    with folder.locked(tmp_path):
        assert "another process is writing" in finish(start(*ER, "--out", tmp_path, "--resume"), 2)
    (tmp_path / "file").touch()
    assert train(tmp_path / "file/run", *ER) == 2
    assert "cannot write to" in capsys.readouterr().err


def flip_a_byte(newest):
    largest = max(
        (path for path in newest.rglob("*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def edit_record(newest, old='"step": ', new='"step": 1'):
    text = (newest / "record.json").read_text()
    assert old in text
    (newest / "record.json").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        edit_record,
        lambda newest: (newest / "record.json").write_text(""),
        lambda newest: (newest / "state.npz").unlink(),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, capsys, damage):
    assert stopped(tmp_path, *ER) == 1
    damage(max((tmp_path / "checkpoints/seed-0").iterdir()))
    capsys.readouterr()
    assert train(tmp_path, *ER, "--resume") == 0
    error = capsys.readouterr().err
    assert "is damaged" in error and "stage 1 of" not in error
    assert_same(unbroken, tmp_path)


def test_a_newer_format_is_refused_and_kept(tmp_path, capsys):
    assert stopped(tmp_path, *ER) == 1
    edit_record(max((tmp_path / "checkpoints/seed-0").iterdir()), '"format": 3', '"format": 99')
    before = contents(tmp_path)
    assert train(tmp_path, *ER, "--resume") == 2
    assert "upgrade cljax" in capsys.readouterr().err and contents(tmp_path) == before


def test_a_full_disk_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, unbroken, capsys):
    def full(partial, path, publish=atomic._publish):
        if path.name == "000002":
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(partial, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atomic, "_publish", full)
        assert train(tmp_path, *ER) == 1
    error = capsys.readouterr().err
    assert "No space left" in error and "stage 4 of" not in error
    assert [path.name for path in (tmp_path / "checkpoints/seed-0").iterdir()] == ["000001"]
    assert train(tmp_path, *ER, "--resume") == 0
    assert_same(unbroken, tmp_path)


def test_runs_that_do_not_fit_together_go_in_smaller_groups(
    tmp_path, unbroken, monkeypatch, capsys
):
    def too_large_for_several(self, function, *rest, **options):
        if function is programs.train and self.width > 1:
            limits.require_room(1e18, "the program")
        return call(self, function, *rest, **options)

    call = Layout.call
    monkeypatch.setattr(Layout, "call", too_large_for_several)
    assert train(tmp_path, *ER, "--seeds", 0, 1, 2, 3, "--runs-per-device", 4) == 0
    assert "2 runs do not fit on one device, so 1 will" in capsys.readouterr().out
    chex.assert_trees_all_close(saved(tmp_path)[1], saved(unbroken)[1], atol=1e-5)
