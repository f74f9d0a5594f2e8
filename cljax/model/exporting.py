"""Writes a model's predictor, encoder included, through `jax.export`."""

from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

import cljax
from cljax.data import Schema
from cljax.io import atomic
from cljax.io.formats import FORMATS
from cljax.model.encoding import encoder_of
from cljax.model.trained import Trained
from cljax.types import Array, Info

PLATFORMS = ("cpu", "cuda", "tpu")
_RETURNED = ("probabilities", "novelty", "values")


def write(run: Trained, out: Path) -> list[str]:
    """Makes the folder `out`, whole or not at all, and returns its files' names."""
    schema, predictor = run.schema, run.predictor()
    encoder = run.encoder or (schema.encoder and encoder_of(schema.encoder))
    # With LoRA, the encoder is part of the model.
    frozen = encoder if encoder and schema.dtype == "float32" else None
    arguments = _arguments(schema, frozen is not None)

    def alone(*parts: Array) -> Info:
        """One example, so that any learner's code sees static shapes and no neighbour."""
        rows = [part[None] for part in parts]
        for index, argument in enumerate(arguments):
            if frozen and argument["holds"] != "features":
                rows[index] = frozen.apply(frozen.weights, rows[index])
        found = predictor(jnp.concatenate(rows, axis=1))
        return {name: values[0] for name, values in found.items() if name in _RETURNED}

    exported = jax.export.export(jax.jit(jax.vmap(alone)), platforms=PLATFORMS)(*_specs(arguments))
    description = {
        "format": FORMATS["export"],
        "versions": {"cljax": cljax.__version__, "jax": jax.__version__},
        "classes": list(run.class_names),
        "arguments": arguments,
        "novelty_threshold": run.novelty_threshold(),
        "schema": schema.to_json(),
    }
    with atomic.replacing(out) as partial:
        partial.mkdir(parents=True)
        (partial / "model.jax").write_bytes(exported.serialize())
        atomic.write_json(partial / "model.json", description)
        if encoder:
            encoder.save_preprocessing(partial)
    return sorted(path.name for path in out.iterdir())


def _arguments(schema: Schema, frozen: bool) -> list[dict[str, Any]]:
    """What the program takes: each text or image that is encoded, and then any other features."""
    names = list(schema.table_features)
    if not schema.encoder:
        holds = "images" if schema.images else "features"
        found = {"holds": holds, "dtype": schema.dtype, "shape": ["batch", *schema.shape]}
        return [found | ({"columns": names} if names else {})]
    sizes = schema.encoder["preprocessing"]
    if schema.modality == "text":
        each = {"holds": "token ids", "dtype": "int32", "shape": ["batch", sizes["max_tokens"]]}
    else:
        each = {
            "holds": "images",
            "dtype": "uint8",
            "shape": ["batch", *[sizes["image_size"]] * 2, 3],
        }
    encoded = [[column.name] for column in schema.columns if column.kind == schema.modality]
    arguments = [each | {"columns": column} for column in encoded] or [each]
    others = {"holds": "features", "dtype": "float32", "shape": ["batch", len(names)]}
    return [*arguments, others | {"columns": names}] if frozen and names else arguments


def _specs(arguments: list[dict[str, Any]]) -> list[jax.ShapeDtypeStruct]:
    """Token ids may be padded to any length up to the encoder's limit."""
    lengths = {
        f"tokens{index}": each["shape"][1]
        for index, each in enumerate(arguments)
        if each["holds"] == "token ids"
    }
    scope = jax.export.SymbolicScope([f"{name} <= {most}" for name, most in lengths.items()])

    def spec(index: int, each: dict[str, Any]) -> jax.ShapeDtypeStruct:
        shape = ["batch", name] if (name := f"tokens{index}") in lengths else each["shape"]
        symbolic = jax.export.symbolic_shape(", ".join(map(str, shape)), scope=scope)
        return jax.ShapeDtypeStruct(symbolic, each["dtype"])

    return [spec(*pair) for pair in enumerate(arguments)]
