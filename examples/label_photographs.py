"""Prints a class for each photograph in the folder `unlabelled`.

The folder `model` is an ONNX export. This needs only onnxruntime and pillow.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession("model/model.onnx")
classes = json.loads(Path("model/model.json").read_bytes())["classes"]
frame = json.loads(Path("model/preprocessing.json").read_bytes())


def prepared(path):
    """Turns it upright, puts it over white, resizes it, and keeps the middle."""
    with path.open("rb") as file:
        image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    side, size = frame["image_size"], [frame["resize_to"]] * 2
    if frame["keep_aspect"]:
        size = [frame["resize_to"] * length // min(image.size) for length in image.size]
    to_whole = round if frame["round_offset"] else int
    left, top = (to_whole((length - side) / 2) for length in size)
    image = image.resize(size, Image.Resampling[frame["resample"].upper()])
    return np.asarray(image.crop((left, top, left + side, top + side)))


images = np.stack([prepared(path) for path in sorted(Path("unlabelled").glob("*.jpg"))])
[probabilities] = session.run(["probabilities"], {"images": images})
print(json.dumps([classes[best] for best in probabilities.argmax(1)]))
