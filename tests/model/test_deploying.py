"""Exports for ONNX Runtime, and the example programs that run them without cljax."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from jax import lax
from PIL import Image

import cljax
from cljax import Classifier, InputError, encoders
from cljax.checks import RunFailed
from cljax.model.exporting import write
from cljax.model.trained import Trained
from cljax.portable import lowering, operators
from tests.encoders import tiny
from tests.helpers import ROOT, train
from tests.model.weeks import NAMES, photographs, rows

PROGRAMS = {path.stem: path.read_text("utf-8") for path in ROOT.glob("examples/label_*.py")}
Y = np.arange(36) % 3
TEXTS = [f"where is my {name} {n}" for n, name in enumerate(NAMES[Y])]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def printed(name, folder, more="", banned=("jax", "jaxlib", "cljax")):
    """Each line that one of the programs prints, and then the value of `more`."""
    code = f"import sys\nsys.modules.update(dict.fromkeys({banned}))\n{PROGRAMS[name]}"
    code += f"print(json.dumps({more}.tolist()))" if more else ""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=folder, timeout=300)
    return [json.loads(line) for line in said.splitlines()]


def assert_answers_as(run, x, folder, tolerance=1e-3, **inputs):
    """The graph, given `inputs`, answers as `run.predict(x)` does."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [each.name for each in session.get_outputs()]
    assert names == (["probabilities", "novelty"] if run.class_names else ["values"])
    answer = run.predict(x)
    for name, found in zip(names, session.run(None, inputs), strict=True):
        np.testing.assert_allclose(found, getattr(answer, name), atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def birds():
    return Classifier("ncm").fit(rows([0, 1, 2]).iloc[:, :3], rows([0, 1, 2]).label).model_


def label_texts(run, texts, folder):
    """What the page's program says of some texts, which must be what the model says."""
    write(run, folder / "model", "onnx")
    (folder / "inbox.txt").write_text("\n".join(texts), "utf-8")
    [found] = printed("label_texts", folder)
    answer, threshold = run.predict(texts), run.novelty_threshold()
    is_novel = answer.novelty > (np.inf if threshold is None else threshold)
    assert found == np.where(is_novel, None, answer.values).tolist()
    return found


def test_the_program_for_texts(tmp_path, monkeypatch):
    bert = encoders.load(tiny.write_bert(tmp_path / "bert"), prefix="how to ")
    run = Classifier("ncm", bert).fit(TEXTS, NAMES[Y]).model_
    texts = [*TEXTS[:6], "lost", "Send MONEY, 1 2 3! " * 20]
    threshold = float(np.median(run.predict(texts).novelty))
    monkeypatch.setattr(Trained, "novelty_threshold", lambda self: threshold)
    assert label_texts(run, texts, tmp_path).count(None) == 4
    assert_answers_as(run, texts, tmp_path / "model", token_ids=bert.prepare(texts))


def test_the_program_for_texts_on_minilm(data_dir, with_hub, tmp_path, monkeypatch):
    cache = os.environ.get("HF_HUB_CACHE", f"{os.environ['HF_HOME']}/hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", cache)
    known, new = (pd.read_csv(f"{data_dir}/banking77/{part}.csv") for part in ("train", "test"))
    intents = ["card_arrival", "exchange_rate", "pin_blocked", "age_limit"]
    known[known.category.isin(intents)].groupby("category").head(25).to_csv(
        tmp_path / "known.csv", index=False
    )
    flags = ("--encoder", "sentence-transformers/all-MiniLM-L6-v2", "--method", "ranpac")
    assert train(tmp_path / "run", "--data", tmp_path / "known.csv", *flags) == 0
    new = new[new.category.isin(intents)].groupby("category").tail(5)
    texts = [*(" ".join(text.split()) for text in new.text), "The owls hunt in the barn. " * 60]
    *found, stranger = label_texts(cljax.load_run(tmp_path / "run"), texts, tmp_path)
    assert np.mean(found == new.category) >= 0.8 and stranger is None


@pytest.mark.parametrize("kind", ["dinov2", slow("vit"), slow("resnet")])
def test_the_programs_for_photographs_prepare_them_as_training_did(kind, tmp_path):
    folder = tmp_path / kind
    tiny.write_resnet(folder) if kind == "resnet" else tiny.write_vit(folder, kind=kind)
    encoder, known = encoders.load(folder), photographs(tmp_path / "known", [0, 1, 2])
    paths = sorted(known.glob("*/*.png"))
    run = Classifier("ncm", encoder).fit(paths, [path.parent.name for path in paths]).model_
    (tmp_path / "unlabelled").mkdir()
    new = [tmp_path / f"unlabelled/{index}.jpg" for index in range(9)]
    for orientation, (path, old) in enumerate(zip(new, paths[::2], strict=True)):
        exif = Image.Exif()
        exif[274] = orientation
        with Image.open(old) as image:
            image.putalpha(Image.linear_gradient("L").resize(image.size))
            image.convert("RGB").save(path, exif=exif) if orientation else image.save(path, "png")

    names = write(run, tmp_path / "model", "onnx")
    assert names == ["model.json", "model.onnx", "preprocessing.json"]
    labels, images = printed("label_photographs", tmp_path, "images")
    np.testing.assert_array_equal(images, encoder.prepare(new))
    assert labels == run.predict(new).values.tolist()
    assert_answers_as(run, new, tmp_path / "model", images=np.uint8(images))
    if kind == "vit":
        write(run, tmp_path / "jax/model")
        np.save(tmp_path / "jax/images.npy", np.uint8(images))
        assert printed("label_with_jax", tmp_path / "jax", banned=("cljax",)) == [labels]


def test_the_program_for_a_table_needs_only_model_json(tmp_path):
    table = rows([0, 1, 2], 60)[["a", "b", "c", "label"]]
    table["serial"] = 1.7e9 + np.arange(60) % 7
    table["seen"] = pd.date_range("2024-03-01", periods=60, freq="31h").astype(str)
    table["nest"] = np.resize(["Barn", "old hole", "A", "a"], 60)
    table.loc[::7, ["b", "seen", "nest"]] = None
    later = table[:9].assign(nest="reeds", ring=np.arange(9.0))  # Their features come last.
    classifier = Classifier("slda")
    for part in (table, later):
        classifier.partial_fit(part.drop(columns="label"), part.label)
    new = pd.concat([table, later]).drop(columns="label").replace({"old hole": "Old  HOLE"})
    new.iloc[1, 0] = None
    new.to_csv(tmp_path / "new.csv", index=False)
    run = classifier.model_

    write(run, tmp_path / "model", "onnx")
    labels, features = printed("label_rows", tmp_path, "np.float32(rows)")
    np.testing.assert_allclose(features, run.schema.inputs(tmp_path / "new.csv"), atol=1e-5)
    assert labels == run.predict(tmp_path / "new.csv").values.tolist()
    assert_answers_as(run, tmp_path / "new.csv", tmp_path / "model", features=np.float32(features))
    described = json.loads((tmp_path / "model/model.json").read_bytes())
    kinds = {feature["kind"] for feature in described["features"]}
    assert kinds == {"number", "category", "date", "sin", "cos", "missing"}
    assert any(each["origin"] for each in described["features"] if each["kind"] == "number")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in ("fecam", "sgd")),
        *((method, {"random_features": 64}) for method in ("acil", "klda", "ranpac-adapted")),
        ("icarl", {"network": "linear"}),
        ("sgd", {"network": "conv4", "width": 4}),
        ("sgd", {"network": "resnet18", "width": 2, "dtype": "bfloat16"}),
    ],
)
def test_methods_and_networks(method, settings, tmp_path):
    x = np.float32(rows([0, 1, 2], 36).iloc[:, :8])
    if "width" in settings:
        x = np.random.default_rng(0).integers(0, 256, (36, 16, 16, 3), np.uint8)
    run = Classifier(method, **settings).partial_fit(x, Y).model_
    write(run, tmp_path / "model", "onnx")
    inputs = {"features" if x.ndim == 2 else "images": run.schema.inputs(x)}
    assert_answers_as(run, x, tmp_path / "model", 0.05 if "dtype" in settings else 1e-3, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("tuned", [False, True])
def test_lora_and_two_columns_of_texts_beside_a_number(tuned, tmp_path):
    bert = encoders.load(tiny.write_bert(tmp_path / "bert"))
    table, inputs = pd.DataFrame({"text": TEXTS}), {"token_ids": bert.prepare(TEXTS)[:, :20]}
    classifier = Classifier("sgd", bert, lora_rank=2, learning_rate=0.05)
    if not tuned:
        table = table.assign(reply=TEXTS[::-1], a=Y * 2.5)
        inputs |= {"token_ids_2": bert.prepare(TEXTS[::-1]), "features": np.float32(table[["a"]])}
        classifier = Classifier("slda", bert)
    run = classifier.partial_fit(table, Y).model_
    write(run, tmp_path / "model", "onnx")
    assert_answers_as(run, table, tmp_path / "model", **inputs)


@pytest.mark.slow
def test_several_labels_an_example(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    run = Classifier("ranpac", random_features=64).fit(x, (x > 0).astype(int)).model_
    assert (run.predict(x).probabilities.sum(1) > 1.5).any()
    write(run, tmp_path / "model", "onnx")
    assert_answers_as(run, x, tmp_path / "model", features=x)


@pytest.mark.slow
def test_an_episodic_regression(tmp_path):
    flags = ("--method", "maml", "--benchmark", "sinusoid", "--budget", "smoke")
    assert train(tmp_path / "run", *flags) == 0
    x = np.linspace(-5, 5, 10, dtype=np.float32)[:, None]
    run = cljax.load_run(tmp_path / "run").adapt(x, 2 * np.sin(x))
    write(run, tmp_path / "model", "onnx")
    assert_answers_as(run, x / 2, tmp_path / "model", features=x / 2)


def every_operation(x):
    """Of one example [4, 6], whose values are between 0 and 1."""
    order, kernel = jnp.argmax(x, 0), np.linspace(-1, 1, 12, dtype="f").reshape(2, 3, 1, 2)
    low, high, first = x < 0.4, x >= 0.7, x[:, :1]
    truths = [low | high, ~low & (x <= 0.6), x > first, x == first, x != first]
    truths += [jnp.isfinite(1 / jnp.floor(2 * x)), jnp.where(low, x > 0.2, high)]
    simple = (abs, lax.asinh, lax.ceil, lax.cos, lax.erf, lax.erfc, lax.exp, lax.log, lax.log1p)
    simple += (lax.logistic, lax.neg, lax.rsqrt, lax.sin, lax.sqrt, lax.square, lax.tanh, jnp.copy)
    image = x[None, :, :, None]
    found = [
        *(function(x) for function in simple),
        *truths,
        *(low.any(0), low.all(1), x.max(1), x.min(0), x.argmin(1), low.argmax(0), x.cumsum(1)),
        *(jnp.sign(x - 0.5), x**3, x**x, jnp.clip(x, 0.3, 0.6), jax.nn.softmax(x)),
        *(jax.scipy.special.entr(x), jax.nn.logsumexp(x, 1), jax.grad(lambda x: (x * x).sum())(x)),
        *(x[order], jnp.take_along_axis(x, order[None], 0), jnp.asarray(kernel)[order.clip(0, 1)]),
        *(x[::2, 1:], *jnp.split(x, [1], 1), jnp.stack(jnp.unstack(x)[::-1], 1)),
        *(jnp.pad(x, [(1, 0), (0, 2)], constant_values=3), lax.reshape(x, (3, 8), (1, 0))),
        *(jnp.einsum("ij,kj->ki", x, x * x), x.at[np.array([2, 0, 2])].add(x[1:])),
        lax.conv_general_dilated(
            image, kernel, (1, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        ),
        lax.reduce_window(image, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        *lax.scan(lambda total, row: (total * row + 1, total), x[0], x, reverse=True),
    ]
    return {"all": jnp.concatenate([jnp.ravel(each).astype(float) for each in found])}


def test_every_operation_gives_what_jax_gives(monkeypatch):
    used, node = set(), lowering._applied

    def applied(graph, equation, operands):
        used.add(equation.primitive.name)
        return node(graph, equation, operands)

    monkeypatch.setattr(lowering, "_applied", applied)
    function = jax.jit(jax.vmap(every_operation))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 6"), np.float32)
    graph = lowering.to_graph(function, {"x": spec}, ["all"])
    x = np.random.default_rng(0).uniform(0.05, 0.95, (5, 4, 6)).astype(np.float32)
    [found] = onnxruntime.InferenceSession(graph.serialised()).run(None, {"x": x})
    np.testing.assert_allclose(found, function(x)["all"], atol=1e-5, rtol=1e-5)
    assert operators.RULES.keys() - used <= {"iota", "stack", "unstack"}  # The last two are new.


def test_a_failed_export_says_why_and_leaves_nothing(birds, tmp_path, monkeypatch):
    def refused(error, message, run=birds, format="onnx"):
        with pytest.raises(error, match=message):
            write(run, tmp_path / "model", format)
        assert not any(tmp_path.iterdir())

    refused(InputError, "onnx", format="tflite")
    counts = encoders.from_function(lambda texts: [[1.0]] * len(texts), modality="text", name="own")
    refused(InputError, "own is a Python function", replace(birds, encoder=counts))
    monkeypatch.setattr(Trained, "predictor", lambda self: lambda x: {"values": jnp.sort(x) - x})
    refused(InputError, "the operation sort.*--format jax")
    monkeypatch.setattr(Trained, "predictor", lambda self: lambda x: {"values": x - x[:, :1]})
    monkeypatch.setitem(operators.RULES, "sub", operators.RULES["add"])
    refused(RunFailed, "different values.*--format jax")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused(InputError, "the onnx extra")


def test_model_json_gives_the_versions_that_read_it_and_no_infinite_threshold(
    birds, tmp_path, monkeypatch
):
    monkeypatch.setattr(Trained, "novelty_threshold", lambda self: float("inf"))
    project = Path(ROOT, "pyproject.toml").read_text("utf-8")
    runtime = re.search(r"onnxruntime>=[\d.]+", project)[0]
    for format, required in (("jax", f"jax>={jax.__version__}"), ("onnx", runtime)):
        assert write(birds, tmp_path / format, format) == sorted(["model.json", f"model.{format}"])
        described = json.loads((tmp_path / format / "model.json").read_bytes())
        assert (described["requires"], described["novelty_threshold"]) == (required, None)
