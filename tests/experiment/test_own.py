"""A user's data, model and method on the command line, and what they do with the finished run."""

import json
import shutil

import numpy as np
import pytest
import scipy.special

import cljax
from cljax import InputError, data
from cljax.experiment.store import logs
from tests.experiment.test_resume import assert_same, stopped
from tests.helpers import results, saved, train

PLUGINS = '''
import cljax, optax
from dataclasses import replace

def network(outputs, input_shape, rngs):
    from flax import nnx
    return nnx.Sequential(
        nnx.Linear(input_shape[0], 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu,
        nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, outputs, rngs=rngs),
    )

def shrunk(model, optimizer, *, shrink=0.0):
    """Args:
        shrink: A weight decay.
    """
    decay = optax.add_decayed_weights(shrink) if shrink > 0 else optax.identity()
    return cljax.sgd(model, optax.chain(decay, optimizer))

@cljax.method("episodic")
def meta(model, optimizer):
    return cljax.anil(model, optimizer)

def counting(model, optimizer, *, stage):
    import jax.numpy as jnp
    plain = cljax.sgd(model, optimizer)
    return replace(
        plain,
        init=lambda *given: replace(plain.init(*given), extras=jnp.zeros(stage.count)),
        end_stage=lambda key, state, sample: (
            replace(state, extras=state.extras.at[stage.index].set(stage.index + 1)), {}
        ),
    )

def silent(model, optimizer):
    return replace(cljax.sgd(model, optimizer), step=lambda key, state, batch: (state, {}))

closeness = cljax.Score(
    name="closeness", function=lambda a, b: -abs(a - b).mean(1), higher_is_better=True
)
'''


def table(path, labels, rows=60):
    """Features on very different scales, in which class c has a high feature c."""
    y = np.resize(labels, rows)
    x = (np.random.default_rng(0).normal(size=(rows, 4)) + 6 * np.eye(4)[y]) * [
        1,
        1e4,
        1e-3,
        50,
    ] + 900
    lines = [
        f"{','.join(map(str, row))},{'wxyz'[label] * 2}" for row, label in zip(x, y, strict=True)
    ]
    path.write_text("a,b,c,d,label\n" + "\n".join(lines))
    return x, np.array(["wxyz"[label] * 2 for label in y])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "mine.py").write_text(PLUGINS)
    (folder / "broken.py").write_text("x = 1\n1 / 0\n")
    table(folder / "one.csv", [0, 1])
    table(folder / "two.csv", [1, 2])
    return folder


@pytest.fixture(scope="module")
def tabular(home):
    flags = ("--data", home / "one.csv", home / "two.csv", home / "one.csv")
    assert train(home / "er", "--method", "er", *flags, "--width", 16, "--seeds", 4, 5) == 0
    return home / "er"


def test_each_path_is_a_stage_and_the_split_is_recorded(tabular):
    found = results(tabular)
    assert found["stage_domains"] == [["one"], ["two"], ["one"]] and found["domains"] == [
        "one",
        "two",
    ]
    assert found["config"]["network"] == "mlp" and found["metrics"]["worst_accuracy"]["mean"] > 0.9
    assert found["config"]["data"]["one"]["split_made"] == "by example, with seed 0"
    assert np.bincount(np.load(tabular / "splits.npz")["1"]).tolist() == [48, 0, 12]


def test_a_finished_run_predicts_without_its_data_and_learns_a_new_class(tabular, tmp_path):
    shutil.copytree(tabular, tmp_path / "moved")
    run = cljax.load_run(tmp_path / "moved", seed=5)
    x, y = table(tmp_path / "new.csv", [0, 1, 2, 3], rows=120)
    answer = run.predict(x)
    scaling, weights = results(tabular)["problem"]["input_scaling"], saved(tabular, "seed-5")[1]
    origins = [column.origin for column in run.schema.columns]
    units = results(tabular)["schema"]["units"]
    z = ((x - origins).clip(units["low"], units["high"]) - scaling[0]) / scaling[1]
    hidden = z.clip(-3, 3) + np.sign(z) * np.log1p(4 * (abs(z) - 3).clip(0)) / 4
    for layer in ("Dense_0", "Dense_1", "head"):
        logits = hidden @ weights[f"params.{layer}.kernel"] + weights[f"params.{layer}.bias"]
        hidden = np.maximum(logits, 0)
    np.testing.assert_allclose(answer.probabilities, scipy.special.softmax(logits, 1), atol=0.02)
    assert (answer.values == y)[y != "zz"].mean() > 0.9 and not answer.disagreement.any()
    later = run.train(tmp_path / "new.csv", learning_rate=0.003)
    assert (later.predict(x).values == y).mean() > 0.9 and later.class_names[3] == "zz"
    np.testing.assert_array_equal(run.predict(x).probabilities, answer.probabilities)
    assert later.result.domains == ("new", "one", "two") and later.result.scores[0, 1:].min() > 0.9
    assert later.train(data.dataset(x, ["new"] * 120), epochs=1).class_names[4] == "new"
    with pytest.raises(InputError, match="another --width"):
        run.train(tmp_path / "new.csv", width=3)
    with pytest.raises(InputError, match="3 columns with no names, but the model's are a, b, c, d"):
        run.predict(x[:, :3])


def test_an_own_method_and_model_resume_and_open_only_when_trusted(home, tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    flags = ("--method", f"{home}/mine.py:shrunk", "--model", f"{home}/mine.py:network")
    flags += ("--data", home / "one.csv", "--shrink", 0.01, "--epochs", 6, "--online")
    assert train(tmp_path / "a", *flags) == 0 and stopped(tmp_path / "b", *flags) == 1
    with pytest.raises(InputError, match="not finished"):
        cljax.load_run(tmp_path / "b")
    with (tmp_path / "b/scalars/seed-0.jsonl").open("a") as file:
        file.write('{"stage": 0, "step": 11, "loss": 9}\n{"stage": 0, "st')
    assert train(tmp_path / "b", *flags, "--resume") == 0
    assert_same(tmp_path / "a", tmp_path / "b")
    rows = [logs.read(tmp_path / run / "scalars/seed-0.jsonl") for run in "ab"]
    assert rows[0] == rows[1] and [row["step"] for row in rows[0]] == [*range(13), 12]
    with pytest.raises(InputError, match="allow_import=True"):
        cljax.load_run(tmp_path / "a")
    assert cljax.load_run(tmp_path / "a", allow_import=True).class_names == ("ww", "xx")


def test_an_episodic_run_on_own_data_adapts_to_named_classes(home, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(200) % 20
    x = 3 * rng.normal(size=(20, 6))[y] + 0.3 * rng.normal(size=(200, 6))
    np.savez(tmp_path / "blobs.npz", x=x, y=y)
    flags = ("--data", tmp_path / "blobs.npz", "--ways", 3, "--shots", 2, "--budget", "smoke")
    assert train(tmp_path / "a", "--method", f"{home}/mine.py:meta", *flags) == 0
    classes = results(tmp_path / "a")["config"]["data"]["blobs"]["classes"]
    assert [len(classes[split]) for split in ("train", "val", "test")] == [13, 3, 4]
    assert train(tmp_path / "b", "--method", "routed", *flags) == 0
    run, rows = cljax.load_run(tmp_path / "b"), np.flatnonzero(y < 2)
    names = np.array(["owl", "ant"])[y[rows]]
    answer = run.adapt(x[rows[:6]], names[:6]).predict(x[rows[6:]])
    assert (answer.values == names[6:]).all() and answer.probabilities.shape == (14, 2)
    entropy = scipy.special.entr(answer.probabilities).sum(1)
    np.testing.assert_array_max_ulp(answer.entropy, entropy, maxulp=4)
    with pytest.raises(InputError, match="call adapt"):
        run.predict(x)
    assert (run.adapt(x[:100], y[:100]).predict(x[100:]).values == y[100:].astype(str)).mean() > 0.9
    with pytest.raises(InputError, match="needs 20 outputs"):
        cljax.load_run(tmp_path / "a", allow_import=True).adapt(x, y)


def test_a_regression_reports_in_its_own_units_and_sweeps_in_its_scores_direction(home, tmp_path):
    x = np.random.default_rng(0).uniform(0, 100, (200, 1))
    np.savez(tmp_path / "prices.npz", x=x, y=5e4 + 1e3 * x)
    flags = ("--method", "sgd", "--data", tmp_path / "prices.npz", "--regression", "--width", 16)
    for name, score in (("squared_error", "auto"), ("closeness", f"{home}/mine.py:closeness")):
        assert (
            train(tmp_path / name, *flags, "--score", score, "--sweep", "learning-rate=1e-6,0.01")
            == 0
        )
        found = results(tmp_path / name)
        assert found["sweep"]["winner"] == {"learning_rate": 0.01} and "accuracy" not in found
        assert found["metrics"]["average_score"]["mean"] == pytest.approx(found["score"][0][-1][0])
    assert (found["score_name"], found["score_direction"]) == ("closeness", "higher")
    values = cljax.load_run(tmp_path / "squared_error").predict([10, 80]).values
    np.testing.assert_allclose(values, [[6e4], [13e4]], rtol=0.03)


@pytest.mark.parametrize("method", ["maml", pytest.param("vcbml", marks=pytest.mark.slow)])
def test_the_sinusoid_benchmark_is_learnt(method, tmp_path):
    flags = ("--benchmark", "sinusoid", "--episodes", 6000, "--test-episodes", 40)
    assert train(tmp_path, "--method", method, *flags) == 0
    untrained, final = np.ravel(results(tmp_path)["score"])
    assert final < 0.5 * untrained and results(tmp_path)["score_direction"] == "lower"


def test_scalars_reach_a_callback_and_tensorboard(home, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    from cljax.data.catalogue.tfds import _tf_records
    from cljax.train import main

    rows, flags = (
        [],
        f"--method sgd --epochs 2 --tensorboard --data {home}/one.csv --out {tmp_path}",
    )
    assert main(flags.split(), callback=rows.append) == 0
    lines = (tmp_path / "scalars/seed-0.jsonl").read_text().splitlines()
    assert rows == [{"run": "seed-0", **json.loads(line)} for line in lines] and len(rows) == 6
    (path,) = tmp_path.glob("tensorboard/seed-0/*")
    values = [v for record in _tf_records(path) for v in Event.FromString(record).summary.value]
    losses = [v.simple_value for v in values if v.tag == "loss"]
    np.testing.assert_allclose(losses, [row["loss"] for row in rows[1:5]], rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method er --data absent.npz", "absent.npz does not exist"),
        ("--method er --data mine.py", "give an .npz or .csv"),
        ("--method er --data one.csv --benchmark split-mnist", "not both"),
        ("--method er --label-column a", "is for runs with --data"),
        ("--method er --data one.csv two.csv --scenario splits", "one source"),
        ("--method er --data one.csv --scenario splits --stages 3", "too few for 3 groups"),
        ("--method er --data one.csv --scenario rotations", "only images rotate"),
        ("--method er --data one.csv --network resnet18", "need images"),
        ("--method maml --data one.csv", "5-way episodes need 10"),
        ("--method protonet --benchmark sinusoid", "only classifies"),
        ("--method er --score absolute_error", "is for regression"),
        ("--method broken.py:f", "ZeroDivisionError: division by zero at line 2"),
        ("--method absent:f", "No module named 'absent'"),
        ("--method mine.py:absent", "nothing named 'absent'"),
        ("--method mine.py:shrunk --shrnk 1", "did you mean --shrink?"),
        ("--method mine.py:shrunk --benchmark sinusoid", "@cljax.method"),
        ("--method mine.py:silent --data one.csv", 'info["loss"]'),
        ("--method er --model mine.py:network --width 3", "not for --model"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(home, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(home)
    assert train(home / "nothing", *flags.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not (home / "nothing").exists()


def test_a_method_is_told_its_stage_and_has_room_however_it_goes_on(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS, "utf-8")
    y = np.arange(80) % 2
    np.savez(tmp_path / "rows.npz", x=np.eye(2)[y] + 0.5, y=y)
    flags = "--method", f"{tmp_path}/mine.py:counting", "--data", tmp_path / "rows.npz"
    flags += "--epochs", 1
    assert train(tmp_path / "1", *flags, "--scenario", "splits", "--stages", 2) == 0
    model = cljax.load_run(tmp_path / "1", allow_import=True)
    assert model.state.extras.tolist() == [1, 2]
    for _ in range(3):
        model = model.learn(np.eye(2), [0, 1])
    model.save(tmp_path / "model.npz")
    assert train(tmp_path / "2", *flags, "--from", tmp_path / "model.npz") == 0
    last = cljax.load_run(tmp_path / "2", allow_import=True)
    assert last.state.extras.tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
