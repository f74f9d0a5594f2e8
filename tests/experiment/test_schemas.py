"""The schema on the command line: tables, streams in time, encoders and splits of classes."""

import json
from dataclasses import replace

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import cljax
from cljax import data, encoders
from cljax.data.schema import roles
from cljax.experiment import build_data
from cljax.experiment.config import resolve
from cljax.methods.wrappers import in_running_units
from cljax.model import staging
from tests.encoders import tiny
from tests.experiment.test_resume import assert_same, stopped
from tests.helpers import KEY, results, saved, train

RNG = np.random.default_rng(0)
KINDS = np.repeat(RNG.choice(["ant", "bee", "cat"], 30), 4)
MIXED = pd.DataFrame(
    {
        "day": pd.date_range("2024-01-01", periods=120),
        "mass": np.where(RNG.random(120) < 0.1, np.nan, RNG.normal(5e4, 1e3, 120)),
        "nest": [f"of {kind}" for kind in KINDS],
        "label": KINDS,
    }
)
SMALL = ("--width", 8, "--devices", 1)


def test_a_mixed_table_trains_and_resumes_by_its_stored_schema(tmp_path, capsys, monkeypatch):
    MIXED.to_csv(tmp_path / "t.csv", index=False)
    flags = ("--method", "sgd", "--data", tmp_path / "t.csv", *SMALL, "--learning-rate", 0.05)
    flags += ("--epochs", 8)
    assert train(tmp_path / "a", *flags) == 0 and stopped(tmp_path / "b", *flags) == 1
    assert "dates day; numbers mass (with gaps); categories nest (3" in capsys.readouterr().out
    found = results(tmp_path / "a")
    assert found["metrics"]["average_accuracy"]["mean"] > 0.9
    assert found["schema"] == json.loads((tmp_path / "a/run.json").read_text())["schema"]
    scaled = [
        n
        for n, m in zip(
            found["problem"]["columns"], found["problem"]["input_scaling"][0], strict=True
        )
        if m
    ]
    assert [name.split()[0] for name in scaled] == ["day", "mass"]
    monkeypatch.delattr(roles, "with_label")
    assert train(tmp_path / "b", *flags, "--resume") == 0
    assert_same(tmp_path / "a", tmp_path / "b")


def test_a_run_of_format_1_keeps_a_label_that_would_now_be_asked_for(tmp_path):
    (tmp_path / "t.csv").write_text("plan,usage,churned\n" + "a,1.5,0\nb,2.5,1\n" * 3)
    config = resolve("sgd", sources=[str(tmp_path / "t.csv")])
    with pytest.raises(cljax.InputError, match="--label-column"):
        build_data.datasets_of(config, None)
    assert build_data.datasets_of(config, None, resuming=data.Schema())[0].class_names == ("a", "b")


def test_a_stream_in_time_never_learns_from_its_future(tmp_path, capsys):
    later = MIXED.index >= 60
    changed = MIXED.assign(
        mass=MIXED["mass"].mask(later, -1e9), label=MIXED["label"].mask(later, "ant")
    )
    for name, frame in (("a", MIXED), ("b", changed)):
        frame.sample(frac=1, random_state=0).to_csv(tmp_path / f"{name}.csv", index=False)
        flags = ("--data", tmp_path / f"{name}.csv", "--time-column", "day", "--pieces", 2)
        assert train(tmp_path / name, "--method", "sgd", *flags, *SMALL) == 0
    a, b = results(tmp_path / "a"), results(tmp_path / "b")
    assert a["stages"][0][0] == b["stages"][0][0] and a["stages"][0][1] != b["stages"][0][1]
    assert sum(stage["online_count"] for stage in a["stages"][0]) == 120
    assert a["metrics"]["last_label_accuracy"]["mean"] == np.sum(KINDS[1:] == KINDS[:-1]) / 120
    assert "repeating the last label" in capsys.readouterr().out
    assert cljax.load_run(tmp_path / "a").class_names == ("ant", "bee", "cat")


def test_running_statistics_are_those_of_the_real_rows_so_far():
    x = np.float32(RNG.normal(1e4, 2, (6, 5, 3)) * [1, 1, 0] + [0, 0, 0.1])
    y, mask = 3 * x[..., :1], np.arange(30).reshape(6, 5) % 4 > 0
    batches = cljax.Batch(x=x, y=y, mask=mask)
    plain = cljax.sgd(
        cljax.networks.mlp(1, width=2), optax.sgd(0.0), loss=cljax.losses.squared_error
    )
    echo = replace(
        plain,
        predict=lambda key, state, x, support=None: cljax.Prediction(
            outputs=x[None], weights=np.ones(1)
        ),
    )
    learner = in_running_units(echo, features=np.array([True, False, True]))
    state = learner.init(KEY, jax.tree.map(lambda leaf: leaf[0], batches))
    state = jax.lax.scan(lambda s, batch: learner.step(KEY, s, batch), state, batches)[0]
    seen = x[mask].astype(float)
    expected = np.c_[(x[0, :, 0] - seen[:, 0].mean()) / seen[:, 0].std(), x[0, :, 1], np.zeros(5)]
    np.testing.assert_allclose(learner.predict(KEY, state, x[0]).outputs[0], expected, atol=2e-3)
    learner = in_running_units(plain, features=np.ones(3, bool), targets=True)
    state = learner.init(KEY, jax.tree.map(lambda leaf: leaf[0], batches))
    state = jax.lax.scan(lambda s, batch: learner.step(KEY, s, batch), state, batches)[0]
    assert abs(learner.predict(KEY, state, x[0]).mean() - 3e4).max() < 30


def test_a_model_with_an_embedding_gets_integers(tmp_path):
    (tmp_path / "bag.py").write_text(
        "import flax.linen as nn\n"
        "class Bag(nn.Module):\n"
        "    outputs: int\n"
        "    @nn.compact\n"
        "    def __call__(self, ids):\n"
        "        return nn.Embed(9, self.outputs)(ids).mean(1)\n"
    )
    ids = RNG.integers(0, 9, (60, 1))
    np.savez(tmp_path / "a.npz", x=ids, y=ids % 2)
    flags = ("--data", tmp_path / "a.npz", "--model", f"{tmp_path}/bag.py:Bag", "--epochs", 10)
    assert train(tmp_path / "a", "--method", "sgd", *flags, "--learning-rate", 0.3) == 0
    found = results(tmp_path / "a")
    assert found["problem"]["dtype"] == "int32" and found["accuracy"][0][-1] == [1]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoded")
    tiny.write_bert(folder / "bert")
    tiny.write_vit(folder / "vit")
    MIXED.assign(text=[f"the {kind} is here {n}" for n, kind in enumerate(KINDS)]).to_csv(
        folder / "t.csv"
    )
    np.savez(folder / "p.npz", x=RNG.integers(0, 256, (80, 9, 9, 3), np.uint8), y=np.arange(80) % 8)
    return folder


def test_texts_train_through_an_encoder_whose_record_is_stored(home, tmp_path):
    flags = ("--data", home / "t.csv", "--encoder", home / "bert", "--ignore-columns", "day,nest")
    assert train(tmp_path, "--method", "sgd", *flags, "--epochs", 1, *SMALL) == 0
    found, record = results(tmp_path), encoders.load(home / "bert").record
    assert found["encoder"] == record == json.loads((tmp_path / "run.json").read_text())["encoder"]
    size, deviations = record["size"], found["problem"]["input_scaling"][1]
    assert found["problem"]["shape"] == [size + 2] and deviations[:size] == pytest.approx(
        [size**-0.5] * size
    )
    assert deviations[size] > 500 and deviations[size + 1] == 1
    assert cljax.load_run(tmp_path).class_names == ("ant", "bee", "cat")


def test_pixels_are_turned_before_they_are_encoded(home):
    given = {"scenario": "angles", "encoder": str(home / "vit"), "examples": 6, "held_out": "150"}
    config = resolve("sgd", sources=[str(home / "p.npz")], given=given)
    datasets = build_data.datasets_of(config, None)
    pixels = data.read(home / "p.npz", examples=6)[1][0]
    view = data.batch_stream(data.rotated(pixels, angles=[50]), batch_size=6)
    batch = next(view.iterate(view.tests[0]))
    expected = encoders.load(home / "vit")(np.asarray(batch.x))
    np.testing.assert_allclose(datasets[2].x[datasets[2].split == 2], expected, atol=1e-5)
    stream = build_data.stream_of(staging.fitted(config, datasets), datasets, 0)
    assert stream.domains[2] == "50°" and len(stream.stages) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--method protonet --data p.npz --encoder vit --ways 2 --shots 2 --budget smoke",
        "--method maml --benchmark three-domains --encoder vit --budget smoke --domains glyphs",
        "--method er --benchmark rotated-digits --encoder vit --examples 40",
        "--method er --data t.csv --encoder bert --ignore-columns day,nest,mass "
        "--lora-rank 2 --epochs 1",
    ],
)
def test_an_encoder_serves_episodes_benchmarks_and_lora(home, tmp_path, flags, monkeypatch):
    monkeypatch.chdir(home)
    assert (
        train(tmp_path / "a", *flags.split()) == 0
        and stopped(tmp_path / "b", *flags.split(), after=3) == 1
    )
    assert train(tmp_path / "b", "--resume") == 0
    assert_same(tmp_path / "a", tmp_path / "b")
    assert any("adapters" in key for key in saved(tmp_path / "a")[1]) == ("lora" in flags)
    assert cljax.load_run(tmp_path / "a").state.params


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lwf", "icarl", "bic", "wa", "gdumb", "mir", "gem", "mas"])
def test_a_class_incremental_method_tunes_an_encoder_with_seeds_under_one_vmap(
    home, tmp_path, method
):
    flags = (
        f"--method {method} --data {home}/p.npz --encoder {home}/vit --lora-rank 2 --budget smoke "
    )
    flags += "--scenario splits --stages 2 --seeds 0 1 --runs-per-device 2 --average-decay 0.5"
    assert (
        train(tmp_path, *flags.split(), *["--memory-size", 16] * (method not in ("lwf", "mas")))
        == 0
    )
    arrays = saved(tmp_path)[1]
    assert arrays["params.adapters.query.up"].any() and not any(
        "encoder" in name for name in arrays
    )
    assert cljax.load_run(tmp_path).predict(
        np.zeros((1, 16, 16, 3), np.uint8)
    ).probabilities.sum() == pytest.approx(1)


def test_plda_learns_from_an_encoder_resumes_and_serves_any_number_of_ways(home, tmp_path):
    flags = ("--method", "plda", "--data", home / "p.npz", "--encoder", home / "vit")
    flags += ("--encoder-dtype", "bfloat16", "--ways", 2, "--shots", 1, "--budget", "smoke")
    assert train(tmp_path / "a", *flags) == 0 and stopped(tmp_path / "b", *flags, after=3) == 1
    assert train(tmp_path / "b", "--resume") == 0
    assert_same(tmp_path / "a", tmp_path / "b")
    assert (
        results(tmp_path / "a")["encoder"] == encoders.load(home / "vit", dtype="bfloat16").record
    )
    x, names = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8), ["a", "b", "c"]
    assert cljax.load_run(tmp_path / "a").adapt(x, names).predict(x).values.tolist() == names


def test_a_first_stage_of_its_own_size_and_an_order_of_classes(home):
    given = {"scenario": "splits", "stages": 3, "first_classes": 4, "class_order": "1993"}
    config = resolve("sgd", sources=[str(home / "p.npz")], given=given | {"epochs": 1})
    stream = build_data.stream_of(config, build_data.datasets_of(config, None), 0)
    order = np.random.RandomState(1993).permutation(8)
    expected = [sorted(group) for group in np.split(order, [4, 6])]
    assert [list(domain.classes) for domain in stream.numbering.domains] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data t.csv", "--encoder sentence-transformers/all-MiniLM-L6-v2"),
        ("--data t.csv --encoder vit", "give an encoder for that"),
        ("--data p.npz --encoder bert", "has no text input"),
        ("--data p.npz --encoder vit --augment", "--augment"),
        ("--data p.npz --lora-rank 2", "needs --encoder"),
        ("--data p.npz --time-column a", "is not a table"),
        ("--data p.npz --class-order 3", "needs a split benchmark"),
        ("--data t.csv --time-column day --order shuffled", "--order given"),
        ("--image-size 32", "needs --encoder or --data"),
        ("--benchmark pacs --data-dir .", "Put your copy in"),
    ],
)
def test_bad_input_gets_one_line(home, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(home)
    assert train(home / "nothing", "--method", "sgd", *flags.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not (home / "nothing").exists()


@pytest.mark.slow
def test_electricity_trains_in_order_of_time_from_its_raw_table(data_dir, tmp_path):
    flags = ("--data", f"{data_dir}/electricity.csv", "--order", "given")
    assert train(tmp_path, "--method", "sgd", *flags) == 0
    metrics = {name: each["mean"] for name, each in results(tmp_path)["metrics"].items()}
    assert metrics["last_label_accuracy"] == pytest.approx(0.8533, abs=1e-4)
    assert metrics["majority_accuracy"] == pytest.approx(0.575, abs=1e-3)
    assert metrics["online_accuracy"] > 0.87


def test_an_ordered_stream_has_plain_sgd_unless_an_optimiser_is_named():
    def chosen(**given):
        settings = resolve("er", sources=["t.csv"], given=given).settings
        return settings["optimizer"], settings["learning_rate"], settings["clip"]

    assert chosen(order="given") == chosen(time_column="day") == ("sgd", 0.1, 1.0)
    assert chosen(order="given", optimizer="sgd") == ("sgd", 0.1, 1.0)
    assert chosen(order="given", optimizer="adam") == chosen() == ("adam", 1e-3, 0)
