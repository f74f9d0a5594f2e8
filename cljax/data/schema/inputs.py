"""Brings sources' inputs to one shape and one scale, or through an encoder."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays, limits
from cljax.data.readers import images
from cljax.data.readers.contents import Contents
from cljax.data.schema.form import Encode, Form
from cljax.data.splits import SPLITS

F = TypeVar("F", bound=Form)

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGE_ENCODER = "facebook/dinov2-small"
_LEAST_COUNT = 32  # Pixels that were scaled or standardised stay below this.


def surveyed(
    form: F,
    sources: Sequence[Contents],
    trains: Sequence[np.ndarray],
    encode: Encode | None,
    *,
    settled: bool = False,
) -> F:
    """The form with what some training sources add to it.

    Each source gets its inputs as `x`, but for those that an encoder is to make.

    Args:
        trains: Marks each source's training rows.
        settled: Whether the columns are to stay as they are.
    """
    is_first = not form.shape
    if any(source.frames for source in sources):
        modality = getattr(encode, "modality", "")
        form = _tabular().with_features(form, sources, trains, modality, settled)
    if is_first:
        form = replace(form, modality=_modality(form, sources[0], encode))
        white = images.white_level(each for source in sources for each in source.pictures)
        if white != images.FULL_WHITE:
            form = replace(form, white=white)
            note = f"the 16-bit images fill {white.bit_length()} bits, so {white} is white"
            sources[0].notes.append(note)
    if form.modality:
        return form
    if is_first:
        form, parts = _agreed(sources, form)
    else:
        parts = [_unencoded(form, source) for source in sources]
    for source, x in zip(sources, parts, strict=True):
        source.x = x
    return form


def encoded(
    form: F, sources: Sequence[Contents], encode: Encode | None
) -> tuple[F, list[np.ndarray]]:
    """The inputs of `surveyed` sources, and a form that knows the encoder, if there is one."""
    check_encoder(form, encode, sources[0].where)
    parts: list[Any] = [source.x for source in sources]
    for index, source in enumerate(sources if encode else ()):
        parts[index] = x = _through(encode, source, form)
        if not form.shape:
            record = getattr(encode, "record", None)
            form = replace(form, shape=x.shape[1:], dtype=x.dtype.name, encoder=record)
    return form, parts


def of_source(form: Form, source: Contents, encode: Encode | None) -> np.ndarray:
    """A source's inputs, by a form that does not change."""
    if source.frames:
        source = replace(source)
        _tabular().read_features(form, source)
    return _through(encode, source, form) if encode else _unencoded(form, source)


def unknown_in(form: Form, source: Contents) -> tuple[str, ...]:
    """Notes on what a source holds, or lacks, that is read as gaps."""
    return tuple(note for f in source.frames for note in _tabular().columns.unknown_in(form, f))


def of_dataset(data: Any, where: str) -> Contents:
    """A `Dataset` as a source again, in the units and with the columns that it came with."""
    own: Form = data.schema or Form()
    found = Contents(name=data.name, where=where, y=data.y, split=np.array(SPLITS)[data.split])
    if own.feature_names:
        found.frames = [_tabular().columns.as_table(where, own, data.x)]
    else:
        found.x = data.x + np.array(own.origins) if own.origins else data.x
    if data.targets is not None:
        return replace(found, y=data.targets, groups=data.y, quantities=True)
    if data.indicators is not None:
        found.y = data.indicators
    return replace(found, class_names=data.class_names, ids=data.x.dtype == np.int32)


def _tabular() -> ModuleType:
    """Imported late, since Arrow is slow to import and only tables need it."""
    from cljax.data.schema import tabular

    return tabular


def _modality(form: Form, first: Contents, encode: Encode | None) -> str:
    """The kind of encoder that the data need, or take if it is given."""
    kinds = {column.kind: column.name for column in form.columns}
    if "text" in kinds and "image" in kinds:
        raise InputError(
            f"{first.where} has text in column {kinds['text']!r} and images in {kinds['image']!r}, "
            "and a model has one encoder: name one of them in --ignore-columns"
        )
    if "text" in kinds:
        return "text"
    if "image" in kinds:
        return "image" if encode or len(form.columns) > 1 else ""
    return "image" if encode and encode.modality == "image" and not form.columns else ""


def _agreed(sources: Sequence[Contents], form: F) -> tuple[F, list[np.ndarray]]:
    """The inputs of a run's first sources, and a form with the shape and scale of them all."""
    options, xs = form.options, []
    for source in sources:
        if source.pictures:
            xs.append(images.stacked(source.where, source.pictures, options.image_size, form.white))
            continue
        assert source.x is not None
        xs.append(arrays.laid_out(source.where, source.x, options.inputs in ("auto", "images")))
        if source.x.ndim == 3 and options.inputs == "auto":
            source.notes.append("arrays of 3 axes are taken for images (--inputs overrules)")
    names = [source.where for source in sources]
    if options.inputs == "ids":
        xs = [arrays.to_ids(name, x) for name, x in zip(names, xs, strict=True)]
    else:
        form, xs = _one_scale(names, xs, form)
    shape = xs[0].shape[1:]
    if all(x.ndim == 4 for x in xs):
        size = (options.image_size,) * 2 if options.image_size else shape[:2]
        shape = (*size, max(x.shape[3] for x in xs))
    elif options.image_size:
        raise InputError(f"--image-size is for images, and {names[0]} has inputs of shape {shape}")
    dtype = np.result_type(*(x.dtype for x in xs)).name
    xs = [_conformed(name, x, shape, dtype) for name, x in zip(names, xs, strict=True)]
    return replace(form, shape=shape, dtype=dtype), xs


def _one_scale(names: Sequence[str], xs: list[np.ndarray], form: F) -> tuple[F, list[np.ndarray]]:
    """Bytes or floats, such that one value means the same in every source."""
    pixels = xs[0].ndim == 4 and form.options.inputs != "sequences"
    factors = [arrays.byte_factor(x) if pixels and x.dtype != np.uint8 else 0 for x in xs]
    plain = [x for x, f in zip(xs, factors, strict=True) if x.dtype != np.uint8 and not f]
    whole = {x.dtype for x, factor in zip(xs, factors, strict=True) if factor == 1}
    least_count = _LEAST_COUNT if xs[0].ndim > 2 else 1
    counted = any(x.dtype in whole or np.fmax.reduce(x, None) > least_count for x in plain)
    for index, x in enumerate(xs):  # A dark file of 0 and 1 is on the scale of those like it.
        if factors[index] == 255 and x.dtype in whole and arrays.byte_factor(x, (1,)):
            factors[index] = 1
    origins: Any = ()
    if not pixels and not form.columns and len({x.shape[1:] for x in xs}) == 1:
        origins = found.tolist() if (found := arrays.origins(xs)).any() else ()
    done = [
        arrays.scaled_to_bytes(name, x, factor)
        if (factor or x.dtype == np.uint8) and not counted
        else arrays.to_floats(name, x, origins, gaps=x.ndim == 2)
        for name, x, factor in zip(names, xs, factors, strict=True)
    ]
    factor = 0 if counted else next(filter(None, factors), 0)
    return replace(form, counted=counted, byte_factor=factor, origins=tuple(origins)), done


def _unencoded(form: Form, source: Contents) -> np.ndarray:
    if source.pictures:
        x = images.decoded(source.where, source.pictures, form.shape, form.white)
        return _of_array(source.where, x, form)
    assert source.x is not None
    if source.frames and source.x.shape[1:] == form.shape:
        return source.x
    return _of_array(source.where, source.x, form)


def _of_array(name: str, x: np.ndarray, form: Form) -> np.ndarray:
    """Later inputs, in the shape and on the scale of the form's."""
    if form.shape == x.shape[1:]:
        x = arrays.laid_out(name, x, images=False)
    else:
        x = arrays.laid_out(name, x, form.images)
    if not form.images and x.shape[1:] != form.shape:
        raise InputError(f"the inputs of {name} have shape {x.shape[1:]}, not {form.shape}")
    if form.dtype == "int32":
        return arrays.to_ids(name, x)
    if form.table_width and form.shifts.any():
        x = x - form.shifts
    if form.dtype == "uint8":
        x = arrays.to_bytes(name, x, form.byte_factor)
    elif form.counted or form.origins or form.table_width:
        x = arrays.to_floats(name, x, form.origins, gaps=x.ndim == 2)
    elif form.images and x.dtype.kind in "iu" and arrays.byte_factor(x, (1,)):
        x = arrays.scaled_to_bytes(name, x, 1)
    elif x.dtype != np.uint8:
        x = arrays.to_floats(name, x, gaps=x.ndim == 2)
    if form.images and x.ndim == 4 and (x.shape[3], form.shape[2]) == (3, 1):
        x = arrays.mapped(name, x, _grey)
    x = _conformed(name, x, form.shape, form.dtype)
    return np.stack([images.stretched(image) for image in x]) if form.stretched else x


def _grey(x: np.ndarray) -> np.ndarray:
    """Luminance by ITU-R 601, as Pillow takes it."""
    grey = x @ np.array([[0.299], [0.587], [0.114]])
    return (np.rint(grey) if x.dtype == np.uint8 else grey).astype(x.dtype)


def _conformed(name: str, x: np.ndarray, shape: Sequence[int], dtype: str) -> np.ndarray:
    x = images.reshaped(name, x, shape)
    if x.dtype == dtype:
        return x
    if x.dtype == np.uint8:
        return arrays.mapped(name, x, lambda part: part * np.float32(1 / 255))
    convert: Any = {"uint8": arrays.to_bytes, "int32": arrays.to_ids}.get(dtype, arrays.to_floats)
    return convert(name, x)


def check_encoder(form: Form, encode: Encode | None, where: str) -> None:
    """That there is an encoder if, and of the kind that, the form needs."""
    kinds = [column.name for column in form.columns if column.kind == form.modality]
    what = f"column {kinds[0]!r} of {where}" if kinds else where
    if form.modality and getattr(encode, "modality", None) != form.modality:
        name = TEXT_ENCODER if form.modality == "text" else _IMAGE_ENCODER
        held = "text" if form.modality == "text" else "images"
        otherwise = ", or name it in --ignore-columns" if kinds else ""
        raise InputError(
            f"{what} holds {held}: give an encoder for that, such as --encoder {name}{otherwise}"
        )
    if encode is not None and not form.modality:
        remedy = "give --text-column, or no --encoder" if form.columns else "give no --encoder"
        raise InputError(f"{where} has no {encode.modality} input for the encoder: {remedy}")


def fingerprint(source: Contents, form: Form) -> str:
    """A hash of the texts, arrays and sizes of files that an encoder is given."""
    digest = hashlib.sha256()
    for rows in limits.blocks(source.x) if source.x is not None else ():
        digest.update(np.ascontiguousarray(source.x[rows]).tobytes())  # type: ignore[index]
    for _, content in source.pictures:
        if isinstance(content, Path):
            digest.update(b"%d," % content.stat().st_size)
    for frame in source.frames:
        for name in (column.name for column in form.columns if column.kind == "text"):
            if frame.find(name):
                digest.update(repr(frame.cells(name).to_pylist()).encode())
    return digest.hexdigest()


def keys_of(sources: Sequence[Contents], form: Form) -> np.ndarray | None:
    """A hash of what an encoder is given for each example [N]. Its features vary by rounding."""
    if not form.modality:
        return None
    keys = []
    for source in sources:
        columns: list[Any] = [[content for _, content in source.pictures] or source.x]
        if source.frames and form.modality == "text":
            columns = _tabular().for_encoder(form, source)
        elif source.frames:
            columns = _tabular().image_cells(form, source)
        for cells in zip(*columns, strict=True):
            digests = b"".join(hashlib.sha256(_bytes_of(cell)).digest() for cell in cells)
            keys.append(hashlib.sha256(digests).digest()[:8])
    return np.frombuffer(b"".join(keys), "<u8")


def _bytes_of(cell: Any) -> bytes:
    cell = cell() if callable(cell) else cell
    if isinstance(cell, Path):
        return cell.read_bytes()
    if isinstance(cell, str):
        return cell.encode()
    return cell if isinstance(cell, bytes) else np.asarray(cell).tobytes()


def _through(encode: Any, source: Contents, form: Form) -> np.ndarray:
    """What an encoder makes of a source's texts or images, and then a table's other features."""
    batches: list[Any] = []
    if source.frames:
        batches = _tabular().for_encoder(form, source)
    elif form.modality == "text":
        raise InputError(f"{source.where} holds no text, as the model's other data do")
    elif source.pictures:
        batches.append(images.for_encoder(source.pictures, form.white))
    else:
        assert source.x is not None
        x = arrays.laid_out(source.where, source.x)
        if x.ndim != 4:
            raise InputError(f"an encoder needs images, and {source.where} has shape {x.shape[1:]}")
        batches.append(arrays.to_bytes(source.where, x, form.byte_factor))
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
    if form.shape and x.shape[1:] != form.shape:
        raise InputError(
            f"the encoder gives inputs of shape {x.shape[1:]}, not the model's {form.shape}: use "
            "the encoder that it was trained with"
        )
    return x
