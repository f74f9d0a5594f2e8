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
    "为什么 my card",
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
    tokenise = transformers.AutoTokenizer.from_pretrained(folder_of(encoder))
    model = transformers.AutoModel.from_pretrained(folder_of(encoder))
    options = {"truncation": True, "max_length": max_tokens or 256, "return_tensors": "pt"}
    tokens = [model(**tokenise(text, **options)).last_hidden_state[0] for text in TEXTS]
    agree(encoder(TEXTS), np.stack([each.mean(0) for each in tokens]))


@pytest.mark.parametrize("prefix", [None, "query: "])
def test_e5_with_its_prefix(transformers, prefix):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer("intfloat/e5-small-v2").encode(TEXTS, prompt=prefix)
    agree(encoders.load("intfloat/e5-small-v2", prefix=prefix)(TEXTS), expected)


WHOLE, TOKENIZER = "config_sentence_transformers.json", "tokenizer_config.json"
SENTENCE, POOLER = "sentence_bert_config.json", "1_Pooling/config.json"
PROMPT = {"prompts": {"query": "where is ", "document": "new "}, "default_prompt_name": "query"}
OWN_SETTINGS = {
    "a default prompt": {WHOLE: PROMPT},
    "a prompt that is not pooled": {WHOLE: PROMPT, POOLER: {"include_prompt": False}},
    "fewer features": {WHOLE: {"truncate_dim": 5}},
    "cased": {TOKENIZER: {"do_lower_case": False}},
    "accents": {TOKENIZER: {"strip_accents": False}},
    "chinese": {TOKENIZER: {"tokenize_chinese_chars": False}},
    "special tokens as text": {TOKENIZER: {"split_special_tokens": True}},
    "cut from the left": {TOKENIZER: {"truncation_side": "left"}},
    "the tokenizer's length": {
        TOKENIZER: {"model_max_length": 9},
        SENTENCE: {"max_seq_length": None},
    },
    "overruled": {SENTENCE: {"tokenizer_args": {"do_lower_case": False, "model_max_length": 9}}},
}


@pytest.mark.parametrize("case", OWN_SETTINGS)
def test_a_checkpoints_own_settings(transformers, tmp_path, case):
    from sentence_transformers import SentenceTransformer

    folder = tiny.write_bert(tmp_path)
    randomised(transformers, folder, "bert", vocab_size=99, max_position_embeddings=64)
    vocabulary = {token: index for index, token in enumerate([*tiny.VOCABULARY, "[MASK]"])}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    usual = encoders.load(folder)(TEXTS)
    changes = OWN_SETTINGS[case]
    for file in {POOLER, *changes}:
        stated = json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}
        stated |= {"word_embedding_dimension": 16} if file == POOLER else {}
        (folder / file).write_text(json.dumps(stated | changes.get(file, {})))
    expected = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    assert expected.shape != usual.shape or abs(expected - usual).max() > 1e-3
    encoder = encoders.load(folder)
    agree(encoder(TEXTS), expected)
    agree(encoder.apply(encoder.weights, encoder.prepare(TEXTS)), expected)


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
def test_a_space_before_the_first_word(transformers, tmp_path, kind):
    randomised(transformers, tmp_path, kind, vocab_size=99, max_position_embeddings=64)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"Ġ▁acdmry"]
    if kind == "roberta":
        made = transformers.RobertaTokenizer({t: i for i, t in enumerate(tokens)}, merges=[])
    else:
        made = transformers.XLMRobertaTokenizer([(token, -1.0) for token in tokens])
    made.save_pretrained(tmp_path)
    stated = json.loads((tmp_path / TOKENIZER).read_bytes())
    (tmp_path / TOKENIZER).write_text(json.dumps(stated | {"add_prefix_space": kind == "roberta"}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("my card").input_ids
    [ids] = encoders.load(tmp_path).prepare(["my card"])
    assert ids[ids >= 0].tolist() == expected != made("my card").input_ids


def test_a_processors_own_file_outranks_the_image_processors(transformers, photographs, tmp_path):
    model = randomised(transformers, tmp_path, "dinov2", image_size=70)
    transformers.BitImageProcessorPil(size={"shortest_edge": 70}, crop_size=70).save_pretrained(
        tmp_path
    )
    nested = transformers.BitImageProcessorPil(size={"shortest_edge": 48}, crop_size=42).to_dict()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    process = transformers.BitImageProcessorPil.from_pretrained(tmp_path)
    expected = model(**process(photographs, return_tensors="pt")).pooler_output
    agree(encoders.load(tmp_path, pooling="class", normalize=False)(photographs), expected)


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
