"""A user's model around a pretrained encoder, and the examples that are built so."""

import functools
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import cljax
from cljax import InputError, encoders, plugins, testing
from tests.encoders import tiny
from tests.helpers import ROOT, results, saved, train

TEXTS = ["where is my card", "pin"]
EXAMPLES = {
    "o_lora": ("--model", f"{ROOT}/examples/o_lora.py:Adapted", "--lora-rank", 2),
    "l2p": ("--model", f"{ROOT}/examples/l2p.py:Prompted"),
    "plain_lora": ("--lora-rank", 2),
}
IN_CHECKPOINT = {
    "key": "attention.self.key",
    "out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}


@pytest.mark.parametrize("name", IN_CHECKPOINT)
def test_an_adapter_equals_a_change_to_that_one_layer_of_the_checkpoint(bert, tmp_path, name):
    file = shutil.copytree(bert.name, tmp_path / "merged") / "model.safetensors"
    tensors = load_file(file)
    weight = tensors[f"encoder.layer.1.{IN_CHECKPOINT[name]}.weight"]
    weight += (change := np.float32(np.random.default_rng(0).normal(size=weight.shape)))
    save_file(tensors, file)

    def adapter(layer, place, x):
        return x @ change.T if (layer, place) == (1, name) else None

    found = jax.jit(functools.partial(bert.apply, adapter=adapter))(
        bert.weights, bert.prepare(TEXTS)
    )
    np.testing.assert_allclose(found, encoders.load(file.parent)(TEXTS), atol=1e-4)
    assert abs(found - bert(TEXTS)).max() > 0.01


@pytest.mark.parametrize("which", ["vit", "bert"])
def test_prompts_are_attended_to_and_are_not_pooled(request, images, which):
    """A second copy of every token changes no attention's mean, and no pooled mean."""
    encoder = request.getfixturevalue(which)
    inputs = images if which == "vit" else TEXTS[:1]
    x = encoder.prepare(inputs)
    real = None if which == "vit" else int((x >= 0).sum())

    def features(front):
        def embed(tokens):
            return jnp.concatenate([front(tokens[:, :real]), tokens], axis=1)

        return jax.jit(functools.partial(encoder.apply, embed=embed))(encoder.weights, x)

    np.testing.assert_allclose(features(lambda own: own[:, ::-1]), encoder(inputs), atol=1e-5)
    assert abs(features(jnp.negative) - encoder(inputs)).max() > 0.01
    with pytest.raises(InputError, match="put more in front"):
        encoder.apply(encoder.weights, x, embed=lambda tokens: tokens[:, 1:])


@pytest.fixture
def weeks(tmp_path):
    """Four classes, each known by one word."""
    rng = np.random.default_rng(0)
    for name, words in (("first", tiny.WORDS[:4]), ("later", tiny.WORDS[4:6])):
        labels = np.resize(words, 40 * len(words))
        texts = [f"{word} {word} {rng.choice(tiny.WORDS[6:])} {n}" for n, word in enumerate(labels)]
        pd.DataFrame({"text": texts, "label": labels}).to_csv(tmp_path / f"{name}.csv", index=False)
    return tmp_path / "first.csv", tmp_path / "later.csv"


@pytest.mark.parametrize(
    "name", ["o_lora", *(pytest.param(n, marks=pytest.mark.slow) for n in ("l2p", "plain_lora"))]
)
def test_an_example_learns_reloads_and_goes_on(bert, weeks, tmp_path, name):
    code = "--method", f"{ROOT}/examples/{name}.py:{name}", *EXAMPLES[name]
    flags = "--scenario", "splits", "--stages", 2, "--epochs", 15, "--learning-rate", 0.01
    flags += "--encoder", bert.name, "--max-tokens", 8, "--batch-size", 16
    assert train(tmp_path / "1", *code, *flags, "--data", weeks[0]) == 0
    found, arrays = results(tmp_path / "1"), saved(tmp_path / "1")[1]
    assert found["accuracy"][0][1][0] > 0.9
    if name == "plain_lora":  # Nothing in it keeps one stage's classes apart from another's.
        assert found["metrics"]["task_incremental_accuracy"]["mean"] > 0.9
    else:
        assert found["accuracy"][0][2][1] > 0.5
    assert found["frozen"][0]["name"] == bert.name and not any("words" in key for key in arrays)
    model, table = cljax.load_run(tmp_path / "1", allow_import=True), pd.read_csv(weeks[0])
    assert np.mean(model.predict(list(table.text)).values == table.label) > 0.45
    if name == "o_lora":
        assert train(tmp_path / "2", *code, "--from", tmp_path / "1", "--data", weeks[1]) == 0
        first, then = (a["model_state.earlier.down"] for a in (arrays, saved(tmp_path / "2")[1]))
        np.testing.assert_array_equal(then[:, :, :4], first)
        overlaps = then[:, :, :2] @ then[:, :, 2:].swapaxes(2, 3)
        assert then.shape[2] == 6 and abs(then[:, :, 4:]).mean() > 0.02 > abs(overlaps).mean()
        assert cljax.load_run(tmp_path / "2", allow_import=True).predict(["pin"]).values.shape == (
            1,
        )


@pytest.mark.slow
def test_a_method_that_needs_its_own_model_is_checked_on_it(tmp_path):
    encoder = encoders.load(tiny.write_bert(tmp_path, max_tokens=6))
    y = np.arange(12, dtype=np.int32) % 3
    x = encoder.prepare([f"{tiny.WORDS[label]} {tiny.WORDS[n]}" for n, label in enumerate(y)])
    method, module = (plugins.imported(f"{ROOT}/examples/l2p.py:{n}") for n in ("l2p", "Prompted"))
    with pytest.raises(AssertionError, match="give model and examples"):
        testing.check_method(method)
    model = functools.partial(module, encoder=encoder)
    testing.check_method(method, model=model, examples=cljax.Batch(x=x, y=y, mask=y >= 0))


def test_flags_that_cannot_reach_a_model_are_refused(bert, weeks, tmp_path, capsys):
    flags = "--method", "sgd", *EXAMPLES["l2p"]
    assert train(tmp_path / "run", *flags, "--budget", "smoke") == 2
    assert "name one with --encoder" in capsys.readouterr().err
    flags += "--encoder", bert.name, "--data", weeks[0], "--lora-rank", 2
    assert train(tmp_path / "run", *flags) == 2
    assert "--lora-rank would not reach" in capsys.readouterr().err


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_imports_public_names_alone(name):
    text = (ROOT / f"examples/{name}.py").read_text("utf-8")
    used = re.findall(r"\bcljax\.(\w+)", text.split('"""', 2)[2])
    used += ", ".join(re.findall(r"from cljax import (.*)", text)).replace(",", "").split()
    assert used and set(used) <= set(cljax.__all__)
