"""Tiny random checkpoints against the naive versions, and what follows from being pure JAX."""

import json

import jax
import jax.export
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cljax import encoders
from cljax.encoders import wordpieces
from tests.encoders import naive, tiny

TEXTS = ["Where is my card?", "", "lost " * 70, "pin", "send the money " * 60, "zebra ☃", "my pin"]


def close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def standardised(image, resized, corner, side, resample, mean=tiny.MEAN, std=tiny.STD):
    pixels = np.asarray(Image.fromarray(image).resize(resized, resample))
    return (pixels[corner[1] :, corner[0] :][:side, :side] / 255 - mean) / std


def summaries(layers, skip=1):
    return np.concatenate([part for x in layers for part in (x[0], x[skip:].mean(0))])


def ids_of(text, limit):
    """WordPiece on the tiny vocabulary, for the texts above."""
    tokens = []
    for word in text.lower().replace("?", " ?").split():
        spelt = [word[0], *(f"##{c}" for c in word[1:])] if word.isascii() else ["[UNK]"]
        tokens += [word] if word in tiny.VOCABULARY else spelt
    return [tiny.VOCABULARY.index(token) for token in ["[CLS]", *tokens[: limit - 2], "[SEP]"]]


@pytest.mark.parametrize(
    ("side", "resized", "corner", "swiglu"),
    [(None, (25, 20), (4, 2), False), (24, (37, 30), (6, 3), True), (12, (18, 15), (3, 1), False)],
)
def test_dinov2_at_its_own_size_and_at_others(tmp_path, images, side, resized, corner, swiglu):
    folder = tiny.write_vit(tmp_path, swiglu=swiglu)
    found = encoders.load(folder, side, normalize=False)(images)
    inputs = (standardised(x, resized, corner, side or 16, Image.BICUBIC) for x in images)
    close(found, [summaries(naive.Network(folder).vit(x)) for x in inputs])
    assert found.dtype == np.float32


@pytest.mark.parametrize(
    ("pooling", "pooled"),
    [
        ("class", lambda layers: layers[3][0]),
        ("mean", lambda layers: layers[3][1:].mean(0)),
        ("two-layers", lambda layers: summaries(layers[2:])),
        ("four-layers", summaries),
    ],
)
def test_each_pooling_of_a_vit(tmp_path, images, pooling, pooled):
    folder = tiny.write_vit(tmp_path, kind="vit", layers=4)
    encoder = encoders.load(folder, pooling=pooling, normalize=False)
    inputs = (standardised(x, (16, 16), (0, 0), 16, Image.BILINEAR, 0.5, 0.5) for x in images)
    close(encoder(images), [pooled(naive.Network(folder).vit(x)) for x in inputs])


def test_by_default_each_part_has_an_equal_share_of_unit_length(vit, images):
    parts = encoders.load(vit.name, normalize=False)(images).reshape(4, 4, tiny.WIDTH)
    close(vit(images), (parts / np.linalg.norm(parts, axis=2, keepdims=True)).reshape(4, -1) / 2)


@pytest.mark.parametrize(
    ("kind", "bottleneck", "left", "pooling"),
    [("timm", False, 8, None), ("transformers", True, 7, "four-layers")],
)
def test_resnets(tmp_path, images, kind, bottleneck, left, pooling):
    # This shape leaves 7.5 pixels on each side of the crop, which the two libraries round apart.
    images = np.stack([np.asarray(Image.fromarray(x).resize((94, 72))) for x in images])
    folder = tiny.write_resnet(tmp_path / "given", kind=kind, bottleneck=bottleneck)
    twin = naive.Network(tiny.write_resnet(tmp_path / "twin", bottleneck=bottleneck))
    stages = [twin.resnet(standardised(x, (47, 36), (left, 2), 32, Image.BICUBIC)) for x in images]
    expected = [np.concatenate(means) if pooling else means[-1] for means in stages]
    close(encoders.load(folder, pooling=pooling, normalize=False)(images), expected)


@pytest.mark.parametrize(
    ("stated", "pooling", "pooled"),
    [
        ("mean_tokens", None, lambda layers: layers[1].mean(0)),
        ("cls_token", None, lambda layers: layers[1][0]),
        ("max_tokens", "two-layers", lambda layers: summaries(layers, skip=0)),
    ],
)
def test_packed_texts_equal_each_text_alone(tmp_path, stated, pooling, pooled):
    folder = tiny.write_bert(tmp_path, max_tokens=100, pooling=stated)
    expected = [pooled(naive.Network(folder).bert(ids_of(text, 100))) for text in TEXTS]
    close(encoders.load(folder, pooling=pooling, normalize=False)(TEXTS), expected)


@given(st.lists(st.integers(0, 300), max_size=80))
def test_packing_places_each_text_once_within_its_row(lengths):
    rows = [(size, row) for size, some in wordpieces.packed(lengths).items() for row in some]
    assert sorted(text for _, row in rows for text in row) == list(range(len(lengths)))
    for size, row in rows:
        _, members = wordpieces.laid_out([[5] * lengths[text] for text in row], size)
        assert members.sum(1)[: len(row)].tolist() == [lengths[text] for text in row]
        assert size in (16, 32, 64, 128, 256, 512) and members.sum(0).max() <= 1


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).integers(6, 40, 2000).tolist()
    assert sum(lengths) / (64 * len(wordpieces.packed(lengths)[64])) > 0.95


def test_features_do_not_depend_on_neighbours_and_few_shapes_compile(vit, bert, images, caplog):
    order = np.random.default_rng(0).integers(0, 4, 5000)
    for encoder, inputs in ((vit, images), (bert, np.array(TEXTS[:4]))):
        alone = np.concatenate([encoder(inputs[row : row + 1]) for row in range(4)])
        close(encoder(inputs[order]), alone[order])
        with jax.log_compiles():
            close(encoder(inputs[order[:2000]]), alone[order[:2000]])
            close(encoder(inputs[:3]), alone[:3])
        assert encoder([]).shape == (0, encoder.size)
    assert "Compiling" not in caplog.text


def test_a_transformer_compiles_one_layer_however_many_it_has(vit, images, tmp_path, caplog):
    vit(images)
    with jax.log_compiles():
        encoders.load(tiny.write_vit(tmp_path, layers=5))(images)
    assert "Compiling" not in caplog.text


def test_every_device_gets_a_share(vit, images):
    assert vit._dispatcher.batch_size(1, 1) == jax.local_device_count()
    prepared = vit.prepare(images[:1]).repeat(jax.local_device_count(), 0)
    shards = vit._dispatcher._program(prepared).addressable_shards
    assert {shard.device: len(shard.data) for shard in shards} == dict.fromkeys(jax.devices(), 1)


def test_bfloat16_is_near_float32_and_recorded(vit, images, tmp_path):
    for exact in (vit, encoders.load(tiny.write_resnet(tmp_path))):
        rounded = encoders.load(exact.name, dtype="bfloat16")
        assert 1e-5 < np.abs(rounded(images) - exact(images)).max() < 0.02
        assert rounded.record["dtype"] == "bfloat16"


def test_apply_exports_for_any_batch_size(vit, bert, images, tmp_path):
    resnet = encoders.load(tiny.write_resnet(tmp_path))
    for encoder, inputs in ((vit, images), (bert, TEXTS), (resnet, images)):
        prepared = encoder.prepare(inputs)
        shape = (*jax.export.symbolic_shape("n"), *prepared.shape[1:])
        exported = jax.export.export(jax.jit(encoder.apply), platforms=["cpu", "cuda", "tpu"])(
            encoder.weights, jax.ShapeDtypeStruct(shape, prepared.dtype)
        )
        close(exported.call(encoder.weights, prepared), encoder(inputs))


def test_float_images_are_read_as_0_to_1(vit, images):
    close(jax.jit(vit.apply)(vit.weights, vit.prepare(images) / np.float32(255)), vit(images))


def test_the_saved_files_are_enough_to_prepare_inputs(vit, bert, images, tmp_path):
    stated, spec = bert.save_preprocessing(tmp_path / "text")
    stated, loaded = json.loads(stated.read_text()), tokenizers.Tokenizer.from_file(str(spec))
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    for text, row in zip(TEXTS, bert.prepare(TEXTS), strict=True):
        ids = list(loaded.encode(text).ids)
        assert row.tolist() == ids + [stated["padding"]] * (stated["max_tokens"] - len(ids))

    stated = json.loads(vit.save_preprocessing(tmp_path / "image")[0].read_text())
    assert (stated["image_size"], stated["resize_to"], stated["resample"]) == (16, 20, "bicubic")
    close(np.array(stated["mean"]) / 255, tiny.MEAN)
