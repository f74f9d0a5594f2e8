"""Real checkpoints, from photographs and sentences to features, against transformers.

These tests need the `oracles` extra, and download about 650 MB into the usual Hub cache once.
"""

import json
import os
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file

from cljax import encoders
from tests.encoders import tiny

pytestmark = pytest.mark.slow

TEXTS = [
    "Where is my new card?",
    "",
    "Pourquoi a-t-on refusé mon virement de 20 € ? 为什么 🙂",
    "A [PAD] or a [SEP]\nin the text, " + "and a very long tail " * 70,
    "send the money to my pin " * 14,
]


@pytest.fixture
def transformers(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delenv("CLJAX_OFFLINE")
    if not {"HF_HOME", "HF_HUB_CACHE"} & os.environ.keys():  # conftest.py moved XDG_CACHE_HOME.
        usual = Path.home() / ".cache" / "huggingface" / "hub"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(usual))
    with torch.no_grad():
        yield pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def photographs():
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:
        return [portrait.copy(), portrait.crop((90, 100, 421, 297))]


def folder_of(encoder):
    """Where the files are that `load` has just fetched."""
    found = huggingface_hub.try_to_load_from_cache(encoder.name, "config.json")
    return Path(found).parent


def agree(found, *parts):
    np.testing.assert_allclose(found, np.concatenate(parts, axis=-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "side", "processor", "sizes"),
    [
        ("facebook/dinov2-small", None, "Bit", {}),
        ("facebook/dinov2-small", 112, "Bit", {"size": {"shortest_edge": 128}, "crop_size": 112}),
        ("google/vit-base-patch16-224", None, "ViT", {}),
        ("google/vit-base-patch16-224", 96, "ViT", {"size": 96}),
    ],
)
def test_vision_transformers(transformers, photographs, name, side, processor, sizes):
    encoder = encoders.load(name, side, normalize=False)
    folder = folder_of(encoder)
    process = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(
        folder, **sizes
    )
    model = transformers.AutoModel.from_pretrained(folder)
    options = {"interpolate_pos_encoding": True} if processor == "ViT" else {}
    inputs = process(photographs, return_tensors="pt")
    outputs = model(**inputs, output_hidden_states=True, **options)
    ninth, last = model.layernorm(outputs.hidden_states[9]), outputs.last_hidden_state
    expected = ninth[:, 0], ninth[:, 1:].mean(1), last[:, 0], last[:, 1:].mean(1)
    agree(encoder(photographs), *expected)
    if side:
        agree(encoders.load(name, side, pooling="class", normalize=False)(photographs), last[:, 0])


@pytest.mark.parametrize("side", [None, 100])
def test_transformers_resnet(transformers, photographs, side):
    encoder = encoders.load("microsoft/resnet-50", side, pooling="two-layers", normalize=False)
    folder = folder_of(encoder)
    sizes = {"size": {"shortest_edge": side}} if side else {}
    process = transformers.ConvNextImageProcessorPil.from_pretrained(folder, **sizes)
    model = transformers.AutoModel.from_pretrained(folder)
    stages = model(**process(photographs, return_tensors="pt"), output_hidden_states=True)
    agree(encoder(photographs), *(x.mean((2, 3)) for x in stages.hidden_states[-2:]))


@pytest.mark.parametrize("side", [None, 128])
def test_timms_resnet_as_transformers_runs_its_tensors(transformers, photographs, side):
    import torch

    encoder = encoders.load("timm/resnet18.a1_in1k", side, normalize=False)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    model = transformers.ResNetModel(config).eval()
    layers = {("conv1", "bn1"): model.embedder.embedder}
    for number, stage in enumerate(model.encoder.stages, 1):
        for index, block in enumerate(stage.layers):
            at = f"layer{number}.{index}"
            layers |= {(f"{at}.conv{i}", f"{at}.bn{i}"): block.layer[i - 1] for i in (1, 2)}
            if hasattr(block.shortcut, "convolution"):
                layers[f"{at}.downsample.0", f"{at}.downsample.1"] = block.shortcut
    tensors = load_file(folder_of(encoder) / "model.safetensors")
    for names, layer in layers.items():
        for name, module in zip(names, (layer.convolution, layer.normalization), strict=True):
            keys = module.state_dict()
            module.load_state_dict({key: torch.tensor(tensors[f"{name}.{key}"]) for key in keys})

    def pixels(picture, side):
        """timm's transform for tests, at this checkpoint's crop of 95%."""
        size = [int(int(side / 0.95) * n / min(picture.size)) for n in picture.size]
        left, top = (round((n - side) / 2) for n in size)
        kept = np.asarray(picture.resize(size, Image.BICUBIC))[top:, left:][:side, :side]
        return ((kept / 255 - tiny.MEAN) / tiny.STD).transpose(2, 0, 1)

    inputs = torch.tensor(np.float32([pixels(picture, side or 224) for picture in photographs]))
    agree(encoder(photographs), model(inputs).pooler_output.flatten(1))


@pytest.mark.parametrize("max_tokens", [None, 12])
def test_a_sentence_encoder(transformers, max_tokens):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = encoders.load(name, max_tokens=max_tokens, normalize=False)
    huggingface_hub.hf_hub_download(name, "tokenizer_config.json")
    tokenise = transformers.AutoTokenizer.from_pretrained(folder_of(encoder))
    model = transformers.AutoModel.from_pretrained(folder_of(encoder))
    options = {"truncation": True, "max_length": max_tokens or 256, "return_tensors": "pt"}
    tokens = [model(**tokenise(text, **options)).last_hidden_state[0] for text in TEXTS]
    agree(encoder(TEXTS), np.stack([each.mean(0) for each in tokens]))


def randomised(transformers, folder, kind, **settings):
    """A small model of that kind, saved as today's transformers saves it."""
    import torch

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_berts_relatives(transformers, tmp_path, kind):
    import torch

    model = randomised(transformers, tmp_path, kind, vocab_size=99, max_position_embeddings=200)
    (tmp_path / "tokenizer.json").write_text(json.dumps(tiny.tokenizer()))
    texts = ["my card", "how to send money " * 60, "where is the pin " * 9, "lost"]
    encoder = encoders.load(tmp_path, normalize=False)
    ids = [torch.tensor(row[None, row >= 0]).long() for row in encoder.prepare(texts)]
    agree(encoder(texts), np.stack([model(each).last_hidden_state[0].mean(0) for each in ids]))


def test_dinov2_giants_gated_mlp(transformers, photographs, tmp_path):
    model = randomised(transformers, tmp_path, "dinov2", use_swiglu_ffn=True, image_size=70)
    process = transformers.BitImageProcessorPil(size={"shortest_edge": 48}, crop_size=42)
    process.save_pretrained(tmp_path)
    expected = model(**process(photographs, return_tensors="pt")).pooler_output
    agree(encoders.load(tmp_path, pooling="class", normalize=False)(photographs), expected)
