"""Brings inputs to one shape and one scale, or through an encoder."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays, limits
from cljax.data.catalogue.named import stretched
from cljax.data.readers import images
from cljax.data.readers.contents import Contents
from cljax.data.schema import Encode, Schema
from cljax.data.sources import conformed_inputs

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGE_ENCODER = "facebook/dinov2-small"
_LEAST_COUNT = 32  # Pixels that were scaled or standardised stay below this.


def agreed(sources: Sequence[Contents], schema: Schema) -> tuple[Schema, list[np.ndarray]]:
    """The inputs of a run's first sources, and a schema with the shape and scale of them all."""
    options, xs = schema.options, []
    for source in sources:
        if source.pictures:
            xs.append(
                images.stacked(source.where, source.pictures, options.image_size, schema.white)
            )
            continue
        assert source.x is not None
        xs.append(arrays.laid_out(source.where, source.x, options.inputs in ("auto", "images")))
        if source.x.ndim == 3 and options.inputs == "auto":
            source.notes.append("arrays of 3 axes are taken for images (--inputs overrules)")
    names = [source.where for source in sources]
    if options.inputs == "ids":
        xs = [arrays.to_ids(name, x) for name, x in zip(names, xs, strict=True)]
    else:
        schema, xs = _one_scale(names, xs, schema)
    shape = xs[0].shape[1:]
    if all(x.ndim == 4 for x in xs):
        size = (options.image_size,) * 2 if options.image_size else shape[:2]
        shape = (*size, max(x.shape[3] for x in xs))
    elif options.image_size:
        raise InputError(f"--image-size is for images, and {names[0]} has inputs of shape {shape}")
    dtype = np.result_type(*(x.dtype for x in xs)).name
    xs = [conformed_inputs(name, x, shape, dtype) for name, x in zip(names, xs, strict=True)]
    return replace(schema, shape=shape, dtype=dtype), xs


def _one_scale(
    names: Sequence[str], xs: list[np.ndarray], schema: Schema
) -> tuple[Schema, list[np.ndarray]]:
    """Bytes or floats, such that one value means the same in every source."""
    pixels = xs[0].ndim == 4 and schema.options.inputs != "sequences"
    factors = [arrays.byte_factor(x) if pixels and x.dtype != np.uint8 else 0 for x in xs]
    plain = [x for x, f in zip(xs, factors, strict=True) if x.dtype != np.uint8 and not f]
    whole = {x.dtype for x, factor in zip(xs, factors, strict=True) if factor == 1}
    counted = any(x.dtype in whole or x.max() > _LEAST_COUNT for x in plain)
    for index, x in enumerate(xs):  # A dark file of 0 and 1 is on the scale of those like it.
        if factors[index] == 255 and x.dtype in whole and arrays.byte_factor(x, (1,)):
            factors[index] = 1
    origins: Any = ()
    if not pixels and not schema.columns and len({x.shape[1:] for x in xs}) == 1:
        origins = found.tolist() if (found := arrays.origins(xs)).any() else ()
    done = [
        arrays.scaled_to_bytes(name, x, factor)
        if (factor or x.dtype == np.uint8) and not counted
        else arrays.to_floats(name, x, origins)
        for name, x, factor in zip(names, xs, factors, strict=True)
    ]
    factor = 0 if counted else next(filter(None, factors), 0)
    return replace(schema, counted=counted, byte_factor=factor, origins=tuple(origins)), done


def of_array(name: str, x: np.ndarray, schema: Schema, *, shifted: bool = False) -> np.ndarray:
    """Later inputs, in the shape and on the scale of the schema's.

    Args:
        shifted: Whether a table's features are less their columns' origins already.
    """
    if schema.shape == x.shape[1:]:
        x = arrays.laid_out(name, x, images=False)
    else:
        x = arrays.laid_out(name, x, schema.images)
    if not schema.images and x.shape[1:] != schema.shape:
        raise InputError(f"the inputs of {name} have shape {x.shape[1:]}, not {schema.shape}")
    if schema.dtype == "int32":
        return arrays.to_ids(name, x)
    if not shifted and any(shifts := list(schema.shifts.values())):
        x = x - np.array(shifts)
    if schema.dtype == "uint8":
        x = arrays.to_bytes(name, x, schema.byte_factor)
    elif schema.counted or schema.origins:
        x = arrays.to_floats(name, x, schema.origins)
    elif schema.images and x.dtype.kind in "iu" and arrays.byte_factor(x, (1,)):
        x = arrays.scaled_to_bytes(name, x, 1)
    elif x.dtype != np.uint8:
        x = arrays.to_floats(name, x)
    if schema.images and x.ndim == 4 and (x.shape[3], schema.shape[2]) == (3, 1):
        x = arrays.mapped(name, x, _grey)
    x = conformed_inputs(name, x, schema.shape, schema.dtype)
    return np.stack([stretched(image) for image in x]) if schema.stretched else x


def _grey(x: np.ndarray) -> np.ndarray:
    """Luminance by ITU-R 601, as Pillow takes it."""
    grey = x @ np.array([[0.299], [0.587], [0.114]])
    return (np.rint(grey) if x.dtype == np.uint8 else grey).astype(x.dtype)


def of_pictures(name: str, pictures: Sequence[images.Picture], schema: Schema) -> np.ndarray:
    return of_array(name, images.decoded(name, pictures, schema.shape, schema.white), schema)


def check_encoder(schema: Schema, encode: Encode | None, where: str) -> None:
    """That there is an encoder if, and of the kind that, the schema needs."""
    kinds = [column.name for column in schema.columns if column.kind == schema.modality]
    what = f"column {kinds[0]!r} of {where}" if kinds else where
    if schema.modality and getattr(encode, "modality", None) != schema.modality:
        name = TEXT_ENCODER if schema.modality == "text" else _IMAGE_ENCODER
        raise InputError(
            f"{what} holds {'text' if schema.modality == 'text' else 'images'}: give an encoder "
            f"for that, such as --encoder {name}" + ", or name it in --ignore-columns" * bool(kinds)
        )
    if encode is not None and not schema.modality:
        remedy = "give --text-column, or no --encoder" if schema.columns else "give no --encoder"
        raise InputError(f"{where} has no {encode.modality} input for the encoder: {remedy}")


def fingerprint(source: Contents, schema: Schema) -> str:
    """A hash of the texts, arrays and sizes of files that an encoder is given."""
    digest = hashlib.sha256()
    for rows in limits.blocks(source.x) if source.x is not None else ():
        digest.update(np.ascontiguousarray(source.x[rows]).tobytes())  # type: ignore[index]
    for _, content in source.pictures:
        if isinstance(content, Path):
            digest.update(b"%d," % content.stat().st_size)
    for frame in source.frames:
        for name in (column.name for column in schema.columns if column.kind == "text"):
            digest.update(repr(frame.cells(name).to_pylist()).encode())
    return digest.hexdigest()


def encoded(source: Contents, schema: Schema, encode: Encode) -> np.ndarray:
    """What an encoder makes of a source's texts or images, and then a table's other features."""
    batches: list[Any] = []
    if source.frames:
        from cljax.data.readers import columns

        read = columns.texts if schema.modality == "text" else columns.pictures
        for column in schema.columns:
            if column.kind == schema.modality:
                cells: Any = [each for frame in source.frames for each in read(frame, column.name)]
                batches.append(
                    cells if read is columns.texts else images.for_encoder(cells, schema.white)
                )
    elif schema.modality == "text":
        raise InputError(f"{source.where} holds no text, as the run's other data do")
    elif source.pictures:
        batches.append(images.for_encoder(source.pictures, schema.white))
    else:
        assert source.x is not None
        x = arrays.laid_out(source.where, source.x)
        if x.ndim != 4:
            raise InputError(f"an encoder needs images, and {source.where} has shape {x.shape[1:]}")
        batches.append(arrays.to_bytes(source.where, x, schema.byte_factor))
    parts = [np.asarray(encode(batch)) for batch in batches]
    if any(part.shape[:1] != (len(batches[0]),) for part in parts):
        raise InputError(
            f"the encoder gives shape {parts[0].shape} for {len(batches[0])} inputs, not a row each"
        )
    if source.frames and source.x is not None and source.x.shape[1]:
        parts.append(source.x)
    if parts[0].dtype.kind == "f":
        parts[0] = arrays.to_floats(f"the features of {source.where}", parts[0])
    if len(parts) > 1 and (parts[0].dtype.kind != "f" or parts[0].ndim != 2):
        raise InputError(
            f"an encoder that is being tuned takes one column alone, and {source.where} has "
            "others: name them in --ignore-columns"
        )
    x = np.concatenate(parts, axis=1, dtype=np.float32) if len(parts) > 1 else parts[0]
    if schema.shape and x.shape[1:] != schema.shape:
        raise InputError(
            f"the encoder gives inputs of shape {x.shape[1:]}, not the run's {schema.shape}: use "
            "the encoder that the run was trained with"
        )
    return x
