"""What a method can ask of the engine: frozen weights, folds, schedules, tests and more classes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import cljax
from cljax import data, frozen
from cljax.engine.api import recipe_of
from cljax.engine.devices import Layout
from cljax.engine.history import Run
from cljax.engine.loop import Group
from tests.engine.test_loop import FIVE, counter, logits_data
from tests.helpers import KEY, results, saved, train

FROZEN_MODEL = """
import cljax, jax.numpy as jnp, numpy as np

wide = np.random.default_rng(0).standard_normal((4, 5_625_000), np.float32)
body = cljax.freeze({"kernel": wide}, name="wide", revision="v1")

def network(outputs):
    def apply(key, params, state, x, *, mode, mask=None):
        folded = state["body"].weights["kernel"].reshape(4, -1, 8).mean(1)
        return 500 * x @ folded @ params, state

    return cljax.Model(init=lambda key, x: (jnp.zeros((8, outputs)), {"body": body}), apply=apply)
"""


def blobs(classes, count=40):
    y = np.arange(count * classes) % classes
    x = np.random.default_rng(0).normal(size=(len(y), 4)) + 6 * np.eye(4)[y]
    return np.float32(x), y


def test_90_mb_of_frozen_weights_are_in_no_state_checkpoint_or_program(tmp_path, monkeypatch):
    (tmp_path / "wide.py").write_text(FROZEN_MODEL)
    x, y = blobs(3, 10)
    np.savez(tmp_path / "blobs.npz", x=x, y=y)
    shared, lowered, lower = [], [], jax.stages.Lowered.compile

    def call(self, function, common, *rest, call=Layout.call, **options):
        shared.extend(leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(common.weights))
        return call(self, function, common, *rest, **options)

    def measured(self, *arguments):
        lowered.append(len(self.as_text()))
        return lower(self, *arguments)

    monkeypatch.setattr(Layout, "call", call)
    monkeypatch.setattr(jax.stages.Lowered, "compile", measured)
    flags = ("--method", "cls-er", "--model", f"{tmp_path}/wide.py:network", "--epochs", 2)
    flags += ("--data", tmp_path / "blobs.npz", "--average-decay", 0.5, "--learning-rate", 0.1)
    assert train(tmp_path / "run", *flags, "--seeds", *range(8)) == 0
    assert len(shared) > 8 and len(set(shared)) == 1
    assert len(lowered) == 3 and max(lowered) < 1e6
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*")) < 1e6
    assert "opt_state.0.mu" in saved(tmp_path / "run")[1]
    (origin,) = results(tmp_path / "run")["frozen"]
    assert (origin["name"], origin["revision"], len(origin["sha256"])) == ("wide", "v1", 64)
    opened = cljax.load_run(tmp_path / "run", allow_import=True)
    assert opened.state.model_state["body"].weights["kernel"].nbytes == 90e6
    assert (opened.predict(x).values == y.astype(str)).mean() > 0.8


def test_seeds_under_one_vmap_share_frozen_weights_and_equal_a_plain_loop():
    kernel = np.float32(np.random.default_rng(0).normal(size=(4, 3)))
    body = cljax.freeze(kernel, name="kernel")
    model = cljax.Model(
        init=lambda key, x: (jnp.ones(3), body),
        apply=lambda key, scale, state, x, *, mode, mask=None: (x @ state.weights * scale, state),
    )
    learner = cljax.sgd(model, optax.adam(0.1))
    stream = data.batch_stream([data.whole(data.dataset(*blobs(3, 10)))], batch_size=8)
    runs = [Run(recipes=[recipe_of(learner)], stream=stream, seed=seed) for seed in range(3)]
    layout = Layout(runs_per_device=3)
    group = Group(runs, layout, layout.share(stream.inputs()))
    list(group.advance())
    assert group.state.model_state.weights is None
    state = learner.init(KEY, next(stream.iterate(stream.stages[0])))
    for batch in stream.iterate(stream.stages[0]):
        state, _ = learner.step(KEY, state, batch)
    np.testing.assert_allclose(group.state.params, [state.params] * 3, rtol=1e-5)
    np.testing.assert_array_equal(cljax.run(learner, stream).state.model_state.weights, kernel)
    assert frozen.origins(state) == [cljax.freeze(kernel.copy(), name="kernel").origin]


def test_a_modules_loaded_weights_are_arguments_of_init(monkeypatch):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = nnx.Linear(4, 50_000, rngs=nnx.Rngs(0))
    lowered, lower = [], jax.stages.Lowered.compile

    def watched(self, *options):
        lowered.append(self.as_text())
        return lower(self, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", watched)
    learner = cljax.sgd(cljax.networks.from_nnx(module), optax.sgd(0.1))
    stream = data.batch_stream([data.whole(data.dataset(*blobs(3, 10)))], batch_size=8)
    layout = Layout()
    run = Run(recipes=[recipe_of(learner)], stream=stream, seed=0)
    group = Group([run], layout, layout.share(stream.inputs()))
    np.testing.assert_array_equal(group.state.params["kernel"][0], module.kernel[...])
    assert len(lowered) == 1 and len(lowered[0]) < 20_000


def test_a_fold_meets_each_example_once_in_chunks_whatever_the_epochs():
    x, y = blobs(2, 400)
    stream = data.batch_stream(data.split(data.dataset(x, y), count=2), batch_size=1, epochs=2)
    assert stream.stages[0].epoch_steps > stream.stages[0].chunk
    review = cljax.Fold(
        start=lambda key, state: jnp.zeros(4),
        add=lambda key, state, total, batch: total + batch.mask @ batch.x,
        finish=lambda key, state, total: (state, {"sum": total}),
    )
    result = cljax.run(cljax.averaged(replace(counter(), review=review)), stream)
    for label, found in enumerate(result.stages):
        rows = (y == label) & (stream.numbering.datasets[0].split == 0)
        np.testing.assert_allclose(found["sum"], x[rows].sum(0), rtol=1e-4, atol=1e-3)


def test_a_hooks_sample_never_repeats_an_example():
    x, y = blobs(2, 25)
    stream = data.batch_stream([data.whole(data.dataset(x, y))], batch_size=8, epochs=3)
    learner = cljax.agem(cljax.networks.mlp(2, width=2), optax.sgd(0.1), memory_size=120)
    memory = cljax.run(learner, stream).state.memory
    assert memory.size == 40 == len(np.unique(memory.data["x"][:40], axis=0))


@pytest.mark.parametrize("order", ["sequential", "shuffled", "blended"])
def test_online_scores_and_fresh_marks_count_first_showings_only(order):
    def step(key, state, batch):
        fresh = state.params["examples"] + batch.fresh.sum()
        return replace(state, params=state.params | {"examples": fresh}), {"loss": 0.0}

    learner = replace(counter(), step=step, asks_fresh=True)
    stream = data.batch_stream([FIVE, FIVE], batch_size=2, epochs=3, order=order)
    result = cljax.run(learner, stream, online=True)
    assert result.state.params["examples"] == 5 and result.online == 0.8
    assert sum(stage["online_count"] for stage in result.stages) == 5


def test_online_accuracy_on_coin_flips_is_chance(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "coins.npz", x=rng.normal(size=(200, 20)), y=rng.integers(0, 2, 200))
    assert (
        train(tmp_path / "run", "--method", "sgd", "--online", "--data", tmp_path / "coins.npz")
        == 0
    )
    found = results(tmp_path / "run")
    assert found["config"]["epochs"] > 50 and found["stages"][0][0]["online_count"] == 160
    assert found["metrics"]["online_accuracy"]["mean"] == pytest.approx(0.5, abs=0.12)


def test_every_measure_uses_the_tests_own_classes_and_no_spare_output():
    logits = np.float32(3 * np.eye(4, 5) + [0, 0, 5, 5, 9])
    source = logits_data(logits, [0, 1, 2, 3])
    for task_incremental, among in ((True, [0, 1]), (False, [0, 1, 2, 3])):
        stream = data.batch_stream(
            data.split(source, count=2), batch_size=2, task_incremental=task_incremental
        )
        layout = Layout()
        run = Run(recipes=[recipe_of(counter())] * 2, stream=stream, seed=0, online=True)
        group = Group([run], layout, layout.share(stream.inputs()))
        list(group.advance())
        record, logs = group.records[0], scipy.special.log_softmax(logits[:2, among], axis=1)
        assert record.latest("negative_log_likelihood")[0] == pytest.approx(-logs[0, 0], rel=1e-5)
        assert record.online == (1 if task_incremental else 0.5)
        assert [test["correct_in_task"] for test in record.tests[-1]] == [2, 2]


def test_a_learner_can_be_a_function_of_its_place_in_the_stream():
    def scheduled(stage):
        info = {
            "loss": 0.0,
            "place": jnp.array([stage.index, stage.start, stage.steps, stage.step]),
        }
        return replace(counter(), step=lambda key, state, batch: (state, info))

    rows = []
    cljax.run(scheduled, data.batch_stream([FIVE, FIVE], batch_size=2), callback=rows.append)
    places = [[row[f"place/{i}"] for i in range(4)] for row in rows if "loss" in row]
    assert places == [[stage, 3 * stage, 3, step] for stage in (0, 1) for step in range(3)]


def test_tests_within_a_stage_follow_the_state_and_leave_the_matrix_alone():
    def predict(key, state, x, support):  # Right only after an even number of steps.
        return cljax.Prediction(
            outputs=(-1) ** state.params["steps"] * x[None], weights=jnp.ones(1)
        )

    learner = replace(counter(), predict=predict)
    stream = data.batch_stream([FIVE, replace(FIVE, name="again")], batch_size=1)
    result = cljax.run(learner, stream, test_every=3)
    assert [(c["stage"], c["step"], c["scores"]) for c in result.checks] == [
        (0, 3, [0.2, None]),
        (1, 6, [0.8, 0.8]),
        (1, 9, [0.2, 0.2]),
    ]
    np.testing.assert_array_equal(result.accuracy, cljax.run(learner, stream).accuracy)


def test_solving_happens_once_before_each_test():
    def solve(key, state):
        return replace(state, params=state.params | {"begun": state.params["begun"] + 100})

    stream = data.batch_stream([FIVE, replace(FIVE, name="again")], batch_size=1)
    assert cljax.run(replace(counter(), solve=solve), stream).state.params["begun"] == 302


def test_classes_grow_between_stages_and_between_runs():
    def learner(classes):
        model = cljax.networks.mlp(classes, width=16, depth=1)
        return cljax.averaged(cljax.derpp(model, optax.adam(0.02), memory_size=50), decay=0.5)

    x, y = blobs(4)
    small, large = learner(2), learner(4)
    stream = data.batch_stream(data.split(data.dataset(x, y), count=2), batch_size=8, epochs=8)
    result = cljax.run([small, large], stream)
    assert result.accuracy[1, 1] == 0 and result.accuracy[2].min() > 0.9
    with pytest.raises(cljax.InputError, match="has 2 outputs, but the data need 4"):
        cljax.run(small, stream)

    first = data.batch_stream(
        [data.whole(data.dataset(x[y < 2], y[y < 2]))], batch_size=8, epochs=8
    )
    state = cljax.run(small, first).state
    later = cljax.run(large, replace(stream, stages=stream.stages[1:]), state=state)
    assert later.state.memory.seen == 2 * state.memory.seen and later.accuracy[-1].min() > 0.9
    assert state.params["head"]["bias"].shape == (2,)


def test_a_second_run_of_a_learner_compiles_nothing(monkeypatch):
    learner = counter()
    cljax.run(learner, data.batch_stream([FIVE], batch_size=2))
    monkeypatch.setattr(jax.stages.Lowered, "compile", pytest.fail)
    cljax.run(learner, data.batch_stream([FIVE], batch_size=2, seed=1), seed=1)


def test_many_small_tests_share_one_call_of_their_own_size(monkeypatch):
    x, y = np.eye(40, dtype="f4")[np.arange(2000) % 40], np.arange(2000) % 40
    stream, shapes = data.batch_stream(data.split(data.dataset(x, y), count=20), batch_size=80), []

    def call(self, function, *arguments, call=Layout.call, **options):
        shapes.extend([arguments[3].mask.shape] if function.__name__ == "test" else [])
        return call(self, function, *arguments, **options)

    monkeypatch.setattr(Layout, "call", call)
    assert cljax.run(counter(), stream).accuracy.min() == 1 and shapes == [(1, 20, 20)] * 21
