"""LoRA against adapters merged into a checkpoint, and inside a real run."""

import functools
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import cljax
from cljax import InputError, encoders, frozen
from cljax.types import EVALUATE
from tests.encoders import tiny

KEY = jax.random.key(0)


def outputs(function, params, state, x):
    return jax.jit(functools.partial(function, mode=EVALUATE))(KEY, params, state, x)[0]


@pytest.mark.parametrize(("which", "inner"), [("vit", "attention"), ("bert", "self")])
def test_adapters_start_at_nothing_and_equal_merged_weights(
    request, images, tmp_path, which, inner
):
    encoder = request.getfixturevalue(which)
    inputs = images if which == "vit" else ["where is my card", "pin"]
    model, x = encoders.lora(encoder, 3, rank=2, alpha=3.0, gain=5.0), encoder.prepare(inputs)
    params, state = model.init(KEY, x)
    features = jax.jit(lambda params: model.features(KEY, params, state, x, mode=EVALUATE)[0])
    np.testing.assert_allclose(features(params) / 5, encoder(inputs), atol=1e-5)

    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: np.float32(0.3 * rng.normal(size=leaf.shape)), params)
    file = shutil.copytree(encoder.name, tmp_path / "merged") / "model.safetensors"
    tensors = load_file(file)
    for name, pair in params["adapters"].items():
        for layer, change in enumerate(pair["down"] @ pair["up"]):
            tensors[f"encoder.layer.{layer}.attention.{inner}.{name}.weight"] += 1.5 * change.T
    save_file(tensors, file)
    merged = 5 * encoders.load(file.parent)(inputs)
    np.testing.assert_allclose(features(params), merged, atol=5e-5)
    logits = merged @ params["head"]["kernel"] + params["head"]["bias"]
    np.testing.assert_allclose(outputs(model.apply, params, state, x), logits, atol=5e-5)


def test_only_adapters_and_head_are_parameters(vit, images):
    params, state = jax.eval_shape(encoders.lora(vit, 3, rank=2).init, KEY, vit.prepare(images))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 2 * 2 * (2 * 16 * 2) + 64 * 3 + 3
    assert jax.tree.leaves(frozen.stripped(state)) == []
    (origin,) = frozen.origins(state)
    assert origin.name == vit.name and origin.arrays is vit.weights
    resized = encoders.lora(encoders.load(vit.name, 24), 3)
    assert frozen.origins(jax.eval_shape(resized.init, KEY, images)) != [origin]


def test_adapters_learn_in_a_run_and_the_pretrained_weights_stay(tmp_path):
    """With the head's weights held still, the adapters alone must separate the classes."""
    encoder = encoders.load(tiny.write_bert(tmp_path, max_tokens=6), dtype="bfloat16")
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    texts = [f"{('card', 'pin')[label]} {' '.join(rng.choice(tiny.WORDS[1:9], 3))}" for label in y]
    data = cljax.data.dataset(encoder.prepare(texts), y)
    labels = {"adapters": "train", "head": "hold"}
    optimizer = optax.partition({"train": optax.adam(0.02), "hold": optax.set_to_zero()}, labels)
    learner = cljax.er(encoders.lora(encoder, 2), optimizer, memory_size=50, replay_size=4)
    stream = cljax.data.batch_stream([cljax.data.whole(data)], batch_size=12, epochs=3)
    result = cljax.run(learner, stream)
    assert result.accuracy[0, 0] < 0.75 and result.accuracy[-1, 0] > 0.95
    after = frozen.restored(result.state.model_state)["encoder"].weights
    assert jax.tree.all(jax.tree.map(np.array_equal, after, encoder.weights))


def test_only_a_transformer_can_be_adapted(vit, tmp_path):
    mine = encoders.from_function(lambda x: [[1]] * len(x), modality="text", name="mine")
    for encoder in (mine, encoders.load(tiny.write_resnet(tmp_path))):
        with pytest.raises(InputError, match="adapters and prompts are for a transformer"):
            encoders.lora(encoder, 3)
    with pytest.raises(InputError, match="rank must be"):
        encoders.lora(vit, 3, rank=0)
