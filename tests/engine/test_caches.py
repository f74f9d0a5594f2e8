"""Work that is not done twice, and waits that do not leave the device idle."""

import time

import chex
import jax
import numpy as np
import optax
import pytest

import cljax
from cljax import data
from cljax.engine import api, compiler, devices, program_cache, programs
from cljax.engine.devices import Layout
from cljax.engine.history import Run
from cljax.engine.loop import Group
from cljax.engine.program_cache import ProgramCache
from cljax.experiment import launch
from cljax.experiment.config import resolve
from tests.engine.test_loop import FIVE, TOY, counter
from tests.helpers import SMALL, results, saved, start, train
from tests.model.weeks import rows, table


def test_a_second_run_of_a_learner_traces_nothing():
    learner = cljax.er(SMALL, optax.sgd(0.1), memory_size=9, replay_size=3)
    counts = []
    for seed in (0, 1):
        cljax.run(learner, data.batch_stream([data.whole(TOY)], batch_size=8, seed=seed), seed=seed)
        counts.append(api._layout().compilations)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("count", [1, 4])
def test_the_next_chunk_is_sent_before_the_host_waits_for_the_last(count, monkeypatch):
    stream = data.batch_stream([FIVE], batch_size=1, epochs=4)
    recipes, layout = [api.recipe_of(counter())], Layout(jax.devices()[:count])
    runs = [Run(recipes=recipes, stream=stream, seed=s, every_stage=False) for s in range(count)]
    group, events = Group(runs, layout, layout.share(stream.inputs())), []
    work = group.advance(lambda kind: 5)
    assert next(work) == ("hook", 0)

    def watch(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: events.append(event) or function(*a, **k))

    watch(devices, "_place", "u")
    watch(layout, "call", "C")
    watch(layout, "unstack", "W")
    with jax.transfer_guard_host_to_device("disallow"):  # Only the uploads that are counted.
        assert [next(work) for _ in range(4)] == [("train", 5)] * 4
    assert "".join(events) == "uuuC" + "uuuCW" * 3 + "W"
    assert [state.params["steps"] for state in group.to_host(group.state)] == [20] * count


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Runs a command as a new process would, and says whether it traced its training step."""
    table(tmp_path / "a.csv", [0, 1])
    repeat, calls, outs = programs._repeat, [], []
    monkeypatch.setattr(programs, "_repeat", lambda *a: calls.append(1) or repeat(*a))

    def command(*flags, method="sgd", file="a.csv", since=np.inf):
        calls.clear()
        devices._layout.cache_clear()
        monkeypatch.setattr(compiler, "_cache", ProgramCache(tmp_path / "traces", since))
        outs.append(tmp_path / f"run{len(outs)}")
        sizes = ("--width", 3, "--epochs", 2) if method != "ncm" else ()
        assert train(outs[-1], "--method", method, "--data", tmp_path / file, *sizes, *flags) == 0
        return bool(calls)

    command.outs = outs
    yield command
    devices._layout.cache_clear()


@pytest.mark.parametrize("method", ["sgd", "ncm"])
def test_a_stored_trace_gives_the_same_run(traced, method):
    assert traced("--online", method=method) and not traced("--online", method=method)
    assert results(traced.outs[0]) == results(traced.outs[1])
    chex.assert_trees_all_equal(*(saved(out)[1] for out in traced.outs))


def test_a_stale_or_damaged_trace_is_never_used(traced, tmp_path, monkeypatch):
    assert traced() and not traced("--learning-rate", 0.1, "--seeds", 5)
    rows([0, 1], seed=1).to_csv(tmp_path / "rescaled.csv", index=False)
    rows([0, 1]).drop(columns="a").to_csv(tmp_path / "narrower.csv", index=False)
    assert not traced(file="rescaled.csv")  # Units are a program's arguments.
    assert traced(file="narrower.csv") and traced("--optimizer", "adamw")
    assert traced(since=0)  # The source is newer than the process.
    for path in (tmp_path / "traces").iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert traced() and not traced()
    assert traced("--optimizer", "optax:adam") and traced("--optimizer", "optax:adam")


def test_the_key_follows_the_source_and_jaxs_settings(tmp_path, monkeypatch):
    def key():
        return ProgramCache(tmp_path, time.time() + 1).key((), programs.train)

    monkeypatch.setattr(cljax, "__path__", [str(tmp_path)])
    monkeypatch.setattr(program_cache, "_LIBRARIES", ())
    keys = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "module.py").write_text(text)
        keys.append(key())
    with jax.default_matmul_precision("bfloat16"):
        assert keys[0] == keys[2] and len({*keys, key()}) == 3


def test_a_cpu_is_divided_among_runs_or_evenly_among_costly_episodes():
    sweep = resolve("er", seeds=[0, 1], sweep={"learning_rate": [0.1, 0.2, 0.3]})
    assert [launch.cpu_devices(sweep, cores) for cores in (1, 4, 64)] == [1, 4, 6]
    assert [launch.cpu_devices(resolve("maml"), cores) for cores in (1, 2, 3, 64)] == [1, 2, 2, 4]
    assert launch.cpu_devices(resolve("maml"), 4, may_wait=False) == 1
    for light in (resolve("er"), resolve("maml", "sinusoid")):
        assert launch.cpu_devices(light, 4) == 1


LATE_DEVICE = """
import sys, time
from cljax.experiment import launch
if not launch.let_devices_wait(*map(int, sys.argv[1:])):
    sys.exit(print("no such flags"))
import jax, numpy as np
late = lambda x: jax.pure_callback(lambda x: time.sleep(4 * int(x)) or x, x, x)
print("sum", *jax.pmap(lambda x: jax.lax.psum(late(x), "d"), "d")(np.arange(2, dtype="i4")))
"""


@pytest.mark.slow
def test_the_command_decides_how_long_a_cpu_device_may_wait(tmp_path):
    children = [
        start("-c", LATE_DEVICE, *seconds, module=None, devices=2, cwd=tmp_path)
        for seconds in ([], [1])
    ]
    patient, hasty = (child.communicate(timeout=100)[0] for child in children)
    if "no such flags" in patient:
        pytest.skip("this jaxlib has a fixed limit")
    assert patient.strip() == "sum 1 1"
    assert "Termination timeout" in hasty
