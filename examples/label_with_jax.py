"""Prints a class for each image in images.npy, which holds what label_photographs.py prepares.

The folder `model` is an export for JAX. This needs only jax and flatbuffers.
"""

import json
from pathlib import Path

import jax.export
import numpy as np

program = jax.export.deserialize(bytearray(Path("model/model.jax").read_bytes()))
classes = json.loads(Path("model/model.json").read_bytes())["classes"]
probabilities = program.call(np.load("images.npy"))["probabilities"]
print(json.dumps([classes[best] for best in probabilities.argmax(1)]))
