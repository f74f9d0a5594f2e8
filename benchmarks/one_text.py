"""The time to answer one text, beside ONNX Runtime on the encoder's own file; and peak memory.

python -m benchmarks.one_text --data-dir DIR

It needs the `onnx` extra, and Banking77 in DIR. The classifier has its defaults, and learns ten
texts of each intent. Every side starts from the string, and the peer stops at the features.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from benchmarks import common
from cljax import Classifier, encoders
from cljax.model import exporting

ENCODER, PEER = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
FIT_AND_USE = f"""
import collections, csv, resource, sys
from cljax import Classifier
by_intent = collections.defaultdict(list)
for row in csv.DictReader(open(sys.argv[1], encoding="utf-8", newline="")):
    by_intent[row["category"]].append(row["text"])
pairs = [(text, intent) for intent, texts in by_intent.items() for text in texts[:10]]
texts, intents = map(list, zip(*pairs))
classifier = Classifier(encoder="{ENCODER}").fit(texts, intents)
assert len(texts) == 770 and classifier.score(texts, intents) > 0.9
classifier.predict(texts[:1])
classifier.save(sys.argv[2])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def answerers(saved: Path, exported: Path) -> dict[str, Callable[[str], Any]]:
    classifier = Classifier.load(saved)
    exporting.write(classifier.model_, exported, "onnx")
    tokenizer = Tokenizer.from_file(str(exported / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    ours = onnxruntime.InferenceSession(exported / "model.onnx")
    theirs = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(PEER, "onnx/model.onnx"))

    def peer(text: str) -> np.ndarray:
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return theirs.run(None, inputs)[0].mean(1)

    def graph(text: str) -> np.ndarray:
        ids = np.array([tokenizer.encode(text).ids], np.int32)
        return ours.run(["probabilities", "novelty"], {"token_ids": ids})[0]

    text = "My new card has still not come"
    np.testing.assert_allclose(
        peer(text), encoders.load(ENCODER, normalize=False)([text]), atol=1e-4
    )
    np.testing.assert_allclose(
        np.sort(graph(text)), np.sort(classifier.predict_proba([text])), atol=1e-3
    )
    return {
        "ONNX Runtime, on the encoder's own file": peer,
        "ONNX Runtime, on the export": graph,
        "`Classifier.predict`": lambda text: classifier.predict([text]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    tables = parser.parse_args().data_dir.resolve() / "banking77"
    with (tables / "test.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::31]
    with tempfile.TemporaryDirectory() as folder:
        saved, exported = Path(folder, "intents.npz"), Path(folder, "model")
        arguments = ("-c", FIT_AND_USE, tables / "train.csv", saved)
        peak = int(common.process(*arguments, JAX_ENABLE_COMPILATION_CACHE="false")[1])
        works = {
            name: lambda answer=answer: [answer(text) for text in texts]
            for name, answer in answerers(saved, exported).items()
        }
        times = common.interleaved(works, rounds=7)
    peers = next(iter(times.values()))
    rows = [
        common.shown(
            way=name,
            one_text=f"{1000 * seconds / len(texts):.1f} ms",
            time_ratio=round(seconds / peers, 2),
        )
        for name, seconds in times.items()
    ]
    common.save("one_text", rows, texts=len(texts), onnxruntime=onnxruntime.__version__)
    common.save("text_memory", [common.shown(texts=770, peak_memory=f"{peak / 1e6:,.0f} MB")])


if __name__ == "__main__":
    main()
