"""Writes tiny checkpoints with random weights, in the layouts of transformers and timm.

Each function returns the folder, which `encoders.load` and `--encoder` take with no network.
"""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH, HEADS, INNER = 16, 2, 24
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = ["card", "lost", "my", "the", "money", "send", "where", "is", "new", "how", "to", "pin"]
_CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [*SPECIAL, *WORDS, *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS), *".,?!"]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class _Random(dict):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def array(self, name, *shape, scale=0.3, around=0.0):
        self[name] = (around + scale * self.rng.normal(size=shape)).astype(np.float32)

    def linear(self, name, outputs, *inputs, bias=True):
        self.array(f"{name}.weight", outputs, *inputs, scale=np.prod(inputs) ** -0.5)
        if bias:
            self.array(f"{name}.bias", outputs, scale=0.1)

    def norm(self, name, width=WIDTH, running=False):
        self.array(f"{name}.weight", width, scale=0.1, around=1)
        self.array(f"{name}.bias", width, scale=0.1)
        if running:
            self.array(f"{name}.running_mean", width, scale=0.1)
            self.array(f"{name}.running_var", width, scale=0.1, around=1)


def _saved(folder, tensors, files, prefix=""):
    folder = Path(folder)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content), "utf-8")
    save_file({prefix + key: value for key, value in tensors.items()}, folder / "model.safetensors")
    return folder


def write_vit(folder, *, kind="dinov2", layers=2, swiglu=False, seed=0):
    """A "vit" or "dinov2" for images of 16 pixels, with patches of 4."""
    t, dinov2 = _Random(seed), kind == "dinov2"
    t.array("embeddings.cls_token", 1, 1, WIDTH)
    t.array("embeddings.position_embeddings", 1, 17, WIDTH)
    t.linear("embeddings.patch_embeddings.projection", WIDTH, 3, 4, 4)
    t.norm("layernorm")
    up, down = ("mlp.fc1", "mlp.fc2") if dinov2 else ("intermediate.dense", "output.dense")
    up, down = ("mlp.weights_in", "mlp.weights_out") if swiglu else (up, down)
    for at in (f"encoder.layer.{index}." for index in range(layers)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            t.linear(f"{at}attention.{name}", WIDTH, WIDTH)
        t.linear(at + up, 2 * INNER if swiglu else INNER, WIDTH)
        t.linear(at + down, WIDTH, INNER)
        for name in ("norm1", "norm2") if dinov2 else ("layernorm_before", "layernorm_after"):
            t.norm(at + name)
        for name in ("layer_scale1", "layer_scale2") if dinov2 else ():
            t.array(f"{at}{name}.lambda1", WIDTH, around=0.7)
    config = {
        "model_type": kind,
        "hidden_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "layer_norm_eps": 1e-3,
        "hidden_act": "gelu",
        "image_size": 16,
        "patch_size": 4,
        "use_swiglu_ffn": swiglu,
    }
    preprocessor = {"image_processor_type": "ViTImageProcessor", "size": 16}
    if dinov2:
        preprocessor = {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 20},
            "crop_size": {"height": 16, "width": 16},
            "image_mean": MEAN,
            "image_std": STD,
        }
    files = {"config.json": config, "preprocessor_config.json": preprocessor}
    return _saved(folder, t, files, "" if dinov2 else "vit.")


def write_bert(folder, *, layers=2, max_tokens=32, pooling="mean_tokens", seed=0):
    """A sentence encoder whose vocabulary is a few words, and letters to spell any other."""
    t = _Random(seed)
    t.array("embeddings.word_embeddings.weight", len(VOCABULARY), WIDTH, scale=1)
    t.array("embeddings.position_embeddings.weight", 160, WIDTH)
    t.array("embeddings.token_type_embeddings.weight", 2, WIDTH)
    t.norm("embeddings.LayerNorm")
    for at in (f"encoder.layer.{index}." for index in range(layers)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            t.linear(f"{at}attention.{name}", WIDTH, WIDTH)
        t.linear(f"{at}intermediate.dense", INNER, WIDTH)
        t.linear(f"{at}output.dense", WIDTH, INNER)
        t.norm(f"{at}attention.output.LayerNorm")
        t.norm(f"{at}output.LayerNorm")
    config = {
        "model_type": "bert",
        "hidden_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "layer_norm_eps": 1e-3,
        "hidden_act": "gelu",
    }
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer(),
        "modules.json": [
            {"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
            {"name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        ],
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": max_tokens},
    }
    return _saved(folder, t, files)


def tokenizer():
    """The contents of a tokenizer.json."""
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: index for index, token in enumerate(VOCABULARY)},
        },
    }


def write_resnet(folder, *, kind="timm", bottleneck=False, seed=0):
    """A ResNet of five blocks for images of 32 pixels, as "timm" or "transformers" saves it."""
    t, timm = _Random(seed), kind == "timm"

    def layer(names, outputs, inputs, size):
        conv, norm = names[:2] if timm else (f"{names[2]}.convolution", f"{names[2]}.normalization")
        t.linear(conv, outputs, inputs, size, size, bias=False)
        t.norm(norm, outputs, running=True)

    layer(("conv1", "bn1", "embedder.embedder"), 4, 3, 7)
    inputs, depths = 4, [1, 2, 1, 1]
    for stage, width in enumerate((4, 8, 12, 16)):
        for index in range(depths[stage]):
            at, long = f"layer{stage + 1}.{index}", f"encoder.stages.{stage}.layers.{index}"
            shapes = [(width, inputs, 3), (width, width, 3)]
            shapes = [(3, inputs, 1), (3, 3, 3), (width, 3, 1)] if bottleneck else shapes
            for i, shape in enumerate(shapes):
                layer((f"{at}.conv{i + 1}", f"{at}.bn{i + 1}", f"{long}.layer.{i}"), *shape)
            if width != inputs:
                names = (f"{at}.downsample.0", f"{at}.downsample.1", f"{long}.shortcut")
                layer(names, width, inputs, 1)
            inputs = width
    if timm:
        stated = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.875}
        config = {"architecture": "resnet10", "pretrained_cfg": stated | {"mean": MEAN, "std": STD}}
        return _saved(folder, t, {"config.json": config})
    preprocessor = {
        "feature_extractor_type": "ConvNextFeatureExtractor",
        "size": 32,
        "image_mean": MEAN,
        "image_std": STD,
    }
    config = {"model_type": "resnet", "depths": depths}
    files = {"config.json": config, "preprocessor_config.json": preprocessor}
    return _saved(folder, t, files, "resnet.")
