"""Prints a class for each row of new.csv, which has plain numbers, ISO dates and empty gaps.

The folder `model` is an ONNX export. This needs only onnxruntime.
"""

import csv
import json
import math
import re
import unicodedata
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model/model.onnx")
model = json.loads(Path("model/model.json").read_bytes())


def folded(text):
    if len(text) > 1:  # A single letter keeps its case.
        text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
    return re.sub(r"^(-?\d+)\.0$|(?<=\w\w)\.$", r"\1", text)  # 1.0 is 1, and "Bern." is "Bern".


def seconds(text):
    date = datetime.fromisoformat(text)
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def value(feature, row):
    cell, kind = row.get(feature["column"]), feature["kind"]
    if not cell:
        return float(feature["gap"])
    if kind == "number":
        return float(cell) - feature["origin"]
    if kind == "category":
        return folded(cell) == folded(feature["category"])
    if kind == "date":
        return (seconds(cell) - feature["origin"]) / 86_400
    if kind in ("sin", "cos"):
        return getattr(math, kind)(2 * math.pi * seconds(cell) / feature["period"])
    return 0


with open("new.csv", encoding="utf-8-sig", newline="") as file:
    rows = [[value(feature, row) for feature in model["features"]] for row in csv.DictReader(file)]
[probabilities] = session.run(["probabilities"], {"features": np.array(rows, np.float32)})
print(json.dumps([model["classes"][best] for best in probabilities.argmax(1)]))
