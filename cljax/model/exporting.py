"""Writes a model's predictor, encoder included, as one program for JAX or for ONNX Runtime."""

import collections
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

import cljax
from cljax.checks import InputError, require
from cljax.data import Schema
from cljax.data.schema.form import CYCLES, DAY, Column
from cljax.io import atomic
from cljax.io.formats import FORMATS
from cljax.model.encoding import encoder_of
from cljax.model.trained import Trained
from cljax.types import Array, Info

PLATFORMS = ("cpu", "cuda", "tpu")
_RETURNED = ("probabilities", "values", "novelty")
_READERS = {"jax": f"jax>={jax.__version__}", "onnx": "onnxruntime>=1.20.1"}
_SAMPLE_TEXTS = ("Where is my new card?", "", "I sent 25.50 on Monday, and it is lost! " * 4)


def write(run: Trained, out: Path, format: Literal["jax", "onnx"] = "jax") -> list[str]:
    """Makes the folder `out`, whole or not at all, and returns its files' names."""
    require("format", format, list(_READERS))
    if format == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("--format onnx needs the onnx extra: pip install onnx onnxruntime")
    schema, predictor = run.schema, run.predictor()
    encoder = run.encoder or (schema.encoder and encoder_of(schema.encoder))
    if encoder and encoder.weights is None:
        raise InputError(
            f"{encoder.name} is a Python function, which cannot be exported: use a checkpoint"
        )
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

    function = jax.jit(jax.vmap(alone))
    if format == "onnx":
        arguments = _named(arguments)
        program = _as_onnx(function, arguments, schema, encoder)
    else:
        exported = jax.export.export(function, platforms=PLATFORMS)(*_specs(arguments))
        program = bytes(exported.serialize())
    description = {
        "format": FORMATS["export"],
        "versions": {"cljax": cljax.__version__, "jax": jax.__version__},
        "requires": _READERS[format],
        "classes": list(run.class_names),
        "several_labels": schema.several,
        "novelty_threshold": run.novelty_threshold(),
        "arguments": arguments,
        "features": _table_features(schema),
        "schema": schema.to_json(),
    }
    with atomic.replacing(out) as partial:
        partial.mkdir(parents=True)
        (partial / f"model.{format}").write_bytes(program)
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


def _table_features(schema: Schema) -> list[dict[str, Any]]:
    """How each of a table's own features is made from a row, in their order."""
    found = [{"column": None, "kind": "unused", "gap": 0}] * schema.table_width
    for column in schema.columns:
        for place, feature in zip(column.places, _features_of(column), strict=True):
            found[place] = {"column": column.name, **feature}
    return found


def _features_of(column: Column) -> list[dict[str, Any]]:
    """`gap` is a feature's value where the cell is empty."""
    if not column.is_quantity:
        return [{"kind": "category", "category": each, "gap": 0} for each in column.categories]
    fill = None if column.fill is None else column.fill / column.per_unit
    found: list[dict[str, Any]] = [{"kind": column.kind, "origin": column.origin, "gap": fill}]
    for cycle in column.cycles:
        found += [
            {"kind": wave, "period": CYCLES[cycle] * DAY, "gap": 0} for wave in ("sin", "cos")
        ]
    if column.gaps:
        found.append({"kind": "missing", "gap": 1})
    return found


def _named(arguments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """ONNX takes inputs by name. A second column of texts is `token_ids_2`."""
    counts: collections.Counter[str] = collections.Counter()
    named = []
    for argument in arguments:
        name = argument["holds"].replace(" ", "_")
        counts[name] += 1
        named.append({"name": f"{name}_{counts[name]}" if counts[name] > 1 else name, **argument})
    return named


def _as_onnx(
    function: Callable[..., Info], arguments: list[dict[str, Any]], schema: Schema, encoder: Any
) -> bytes:
    """The graph, once ONNX Runtime has agreed with JAX on a batch and on one unpadded example."""
    from cljax.portable.checking import checked_onnx

    rng = np.random.default_rng(0)
    specs, batch, first = {}, {}, {}
    for argument, spec in zip(arguments, _specs(arguments), strict=True):
        name, shape = argument["name"], (len(_SAMPLE_TEXTS), *argument["shape"][1:])
        if argument["holds"] == "token ids":
            x = encoder.prepare(_SAMPLE_TEXTS)
            x = x[:, (x >= 0).any(0)]
        elif argument["dtype"] == "float32":
            x, units = rng.normal(size=shape), schema.units
            if len(units):
                x = units.centre[-shape[-1] :] + units.scale[-shape[-1] :] * x
        else:  # Of a user's ids, only the lowest are sure to exist.
            x = rng.integers(256 if argument["dtype"] == "uint8" else 2, size=shape)
        specs[name], batch[name] = spec, x.astype(spec.dtype)
        first[name] = x[:1, x[0] >= 0] if argument["holds"] == "token ids" else batch[name][:1]
    return checked_onnx(function, specs, _RETURNED, batch, first)
