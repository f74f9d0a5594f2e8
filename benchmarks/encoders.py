"""cljax's encoders beside transformers, from files or strings to features, in turns.

python -m benchmarks.encoders --data-dir DIR

It needs the `oracles` extra, and PACS and Banking77 in DIR. A speed is reported only if both sides
reach the same features.
"""

import argparse
import csv
import functools
import multiprocessing
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import common
from cljax import encoders

TEXTS = "sentence-transformers/all-MiniLM-L6-v2"
# Each model's image size, the number of inputs, and the name and sizes of transformers' processor.
CASES: dict[str, tuple[int | None, int, str, dict[str, Any]]] = {
    TEXTS: (None, 800, "", {}),
    "facebook/dinov2-small": (112, 64, "Bit", {"size": {"shortest_edge": 128}, "crop_size": 112}),
    "google/vit-base-patch16-224": (224, 8, "ViT", {}),
    "microsoft/resnet-50": (224, 24, "ConvNext", {}),
}
PEER_BATCH = 32


@functools.lru_cache(maxsize=1)
def _peer(name: str, dtype: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _, _, processor, sizes = CASES[name]
    reader = getattr(
        transformers, f"{processor}ImageProcessorPil" if processor else "AutoTokenizer"
    )
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
    return reader.from_pretrained(name, **sizes), model


def peer_features(name: str, dtype: str, inputs: list[Any]) -> np.ndarray:
    """transformers as a careful user runs it, with texts sorted so that little is padding."""
    import torch

    read, model = _peer(name, dtype)
    order = np.arange(len(inputs))
    if name == TEXTS:
        tokens = read(inputs)["input_ids"]
        order = np.argsort([len(ids) for ids in tokens])
    features = []
    with torch.inference_mode():
        for start in range(0, len(inputs), PEER_BATCH):
            rows = order[start : start + PEER_BATCH]
            if name == TEXTS:
                batch = read.pad({"input_ids": [tokens[row] for row in rows]}, return_tensors="pt")
                mask = batch["attention_mask"][..., None]
                features.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
                continue
            batch = read([Image.open(inputs[row]) for row in rows], return_tensors="pt")
            pixels = batch["pixel_values"].to(model.dtype)
            if "resnet" in name:
                pixels = pixels.contiguous(memory_format=torch.channels_last)
                features.append(model(pixels).pooler_output.flatten(1))
            else:
                features.append(model(pixels).last_hidden_state[:, 0])
    return torch.cat(features).float().numpy()[np.argsort(order)]


def compared(peer: Executor, name: str, inputs: list[Any], rounds: int) -> list[dict[str, Any]]:
    side, rows = CASES[name][0], []

    def theirs(dtype: str) -> np.ndarray:
        return peer.submit(peer_features, name, dtype, inputs).result()

    for dtype in ("float32", "bfloat16"):
        pooling = "mean" if name == TEXTS or "resnet" in name else "class"
        encoder = encoders.load(name, side, pooling=pooling, normalize=False, dtype=dtype)
        found: dict[str, np.ndarray] = {}
        times = common.interleaved(
            {
                "ours": lambda e=encoder, f=found: f.update(ours=e(inputs)),
                "theirs": lambda d=dtype, f=found: f.update(theirs=theirs(d)),
            },
            rounds,
        )
        if dtype == "float32":
            exact = found["theirs"]
        error = np.linalg.norm(found["ours"] - exact) / np.linalg.norm(exact)
        if error > (1e-4 if dtype == "float32" else 0.05):
            raise SystemExit(f"the two sides disagree on {name}: by {error:.1g} in {dtype}")
        row = common.shown(
            encoder=Path(name).name + (f" at {side} pixels" if side else ""),
            precision=dtype,
            cljax=f"{len(inputs) / times['ours']:.3g} a second",
            transformers=f"{len(inputs) / times['theirs']:.3g} a second",
            times_faster=round(times["theirs"] / times["ours"], 2),
            relative_error=f"{error:.0e}",
        )
        rows.append(row)
    return rows


def cache_hit(modality: str, inputs: Any, size: int) -> dict[str, Any]:
    """A hit runs no network, so a function that costs nothing can fill the cache."""
    encoder = encoders.from_function(
        lambda batch: np.ones((len(batch), size)), modality=modality, name="ones"
    )
    with tempfile.TemporaryDirectory() as folder:
        cached = encoders.cached(encoder, folder, progress=False)
        cached(inputs)
        seconds = common.seconds(lambda: cached(inputs))
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
    return common.shown(
        inputs=f"{len(inputs):,} {modality}s",
        features=size,
        time_to_read=f"{seconds:.2g} s",
        file=f"{stored / 1e6:.0f} MB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with (options.data_dir / "banking77" / "test.csv").open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    photographs = sorted(map(str, (options.data_dir / "pacs" / "photo").glob("*/*.jpg")))
    rng, rows = np.random.default_rng(0), []
    # PyTorch runs in its own process, so that neither side's threads disturb the other's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        for name, (side, count, *_) in CASES.items():
            inputs = rng.choice(photographs if side else texts, count, replace=False).tolist()
            rows += compared(peer, name, inputs, options.rounds)
    common.save("encoders", rows, **{name: version(name) for name in ("torch", "transformers")})
    hits = [
        cache_hit("text", [f"{texts[row % len(texts)]} {row}" for row in range(100_000)], 384),
        cache_hit("image", rng.integers(0, 256, (100_000, 32, 32, 3), np.uint8), 1536),
    ]
    common.save("feature_cache", hits)


if __name__ == "__main__":
    main()
