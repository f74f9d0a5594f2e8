"""Prints a class for each line of inbox.txt, or null for a novel one.

The folder `model` is an ONNX export. This needs only onnxruntime and tokenizers.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

session = onnxruntime.InferenceSession("model/model.onnx")
model = json.loads(Path("model/model.json").read_bytes())
prefix = json.loads(Path("model/preprocessing.json").read_bytes()).get("prefix", "")
tokenizer = Tokenizer.from_file("model/tokenizer.json")
if hasattr(tokenizer, "compile"):  # From version 1.0, it is needed.
    tokenizer = tokenizer.compile()


def label(text):
    ids = np.array([tokenizer.encode(prefix + text).ids], np.int32)
    probabilities, novelty = session.run(["probabilities", "novelty"], {"token_ids": ids})
    if model["novelty_threshold"] is not None and novelty[0] > model["novelty_threshold"]:
        return None
    return model["classes"][probabilities[0].argmax()]


texts = Path("inbox.txt").read_text("utf-8").splitlines()
print(json.dumps([label(text) for text in texts]))
