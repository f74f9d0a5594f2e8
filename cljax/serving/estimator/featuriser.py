"""Turns arrays, tables, texts and images into a learner's inputs, as the first call decided."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from cljax import data, encoders
from cljax.checks import InputError
from cljax.data import Schema
from cljax.data.inputs import TEXT_ENCODER
from cljax.data.readers import cells, frames, objects
from cljax.data.readers.contents import Options, listed
from cljax.encoders import Encoder
from cljax.serving.estimator import open_columns

_LARGEST = float(np.finfo(np.float32).max)


class _NotNumbers(InputError, TypeError):
    """scikit-learn expects a TypeError for a cell that is neither a number nor a string."""


@dataclass(frozen=True, kw_only=True)
class Featuriser:
    """How a classifier reads its inputs. No input's features depend on another's.

    Attributes:
        names: The columns of the first table, if the inputs were one.
        width: The number of columns of a table, or of an array of numbers.
        gaps: The columns of numbers that get a further feature, which marks their gaps.
        pixels: Whether the numbers came as bytes, which are read as 0 to 1.
    """

    kind: Literal["numbers", "table", "texts", "images"]
    schema: Schema = field(default_factory=Schema)
    encoder: Encoder | None = None
    names: tuple[str, ...] = ()
    width: int = 0
    gaps: tuple[int, ...] = ()
    pixels: bool = False

    def raw(self, x: np.ndarray) -> np.ndarray:
        """Which entries of the last axis of features `x` are quantities on a scale of their own."""
        if self.kind == "numbers":
            return np.arange(x.shape[1]) < (0 if self.pixels else self.width)
        marks = replace(self.schema, shape=x.shape[1:], dtype=x.dtype.name).standardised
        marks = marks.reshape(-1, x.shape[-1])[0] & (self.kind != "texts")
        if self.encoder and not self.encoder.record.get("normalize"):
            marks[: self.encoded] = True
        return marks

    @property
    def encoded(self) -> int:
        """How many of the features, which come first, are an encoder's."""
        columns = sum(column.kind in ("text", "image") for column in self.schema.columns)
        return self.encoder.size * max(columns, 1) if self.encoder else 0

    def read(self, given: Any, *, learn: bool = False) -> tuple["Featuriser", np.ndarray]:
        """The features [N, ...] of `given`, and a featuriser that has its categories if `learn`."""
        given = _indexable(given)
        if self.kind == "numbers":
            return self, self._of_numbers(given)
        if self.kind == "table":
            frame = self._frame(given)
            schema = open_columns.with_categories(frame, self.schema) if learn else self.schema
            x = _bounded(open_columns.features_of(frame, schema, self.encoder))
            return replace(self, schema=schema), x
        if self.kind == "texts":
            assert self.encoder is not None
            return self, self.encoder(given)
        return self, self.schema.inputs(given, encode=self.encoder)

    def _of_numbers(self, given: Any) -> np.ndarray:
        named = self.names and _is_table(given)
        if named and (_names(given) != self.names or not hasattr(given, "iloc")):
            frame = _as_frame(given)
            given = np.stack([cells.numbers(frame, name) for name in self.names], axis=1)
        x = self._counted(_numbers(given))
        if self.pixels:
            return x / np.float32(255)
        return np.hstack([x, np.isnan(x[:, self.gaps])]) if self.gaps else x

    def _frame(self, given: Any) -> frames.Frame:
        if _is_table(given):
            return _as_frame(given)
        rows = self._counted(_matrix(np.asarray(given, object)))
        return frames.of_columns("X", zip(self.names, rows.T, strict=True))

    def _counted(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1] != self.width:
            raise InputError(
                f"X has {x.shape[1]} features, but Classifier is expecting {self.width} features "
                "as input: give the columns that it was fitted on"
            )
        return x


def first_reading(
    given: Any, encoder: Any, options: Options, spare_categories: int
) -> tuple[Featuriser, np.ndarray]:
    """Decides from a classifier's first inputs how all are read, and gives their features."""
    given = _indexable(given)
    if isinstance(encoder, str | os.PathLike):
        encoder = encoders.load(encoder, options.image_size or None)
    elif encoder is not None and not callable(encoder):
        raise InputError(f"encoder is {encoder!r:.60}: give a name, a folder or a function")
    modality = "" if encoder is None else getattr(encoder, "modality", "any")
    if not _is_table(given):
        first = next(iter(given))
        is_image = objects.is_picture(first) or np.ndim(first) > 1
        if isinstance(first, str) and (modality == "text" or not (is_image or modality == "image")):
            if encoder is None:
                raise InputError(
                    f"X holds texts: give an encoder for them, such as encoder={TEXT_ENCODER!r}"
                )
            return Featuriser(kind="texts", encoder=as_encoder(encoder, "text")).read(given)
        if is_image or isinstance(first, str | os.PathLike):
            return _of_images(given, encoder, options)
    plain = not _is_table(given) or (
        hasattr(given, "iloc") and all(kind.kind in "biufc" for kind in given.dtypes)
    )
    if plain and encoder is None and not options.names and not _has_words(given):
        x = _numbers(given)
        return Featuriser(
            kind="numbers",
            names=_names(given),
            width=x.shape[1],
            gaps=tuple(np.flatnonzero(np.isnan(x).any(0)).tolist()),
            pixels=isinstance(given, np.ndarray) and given.dtype == np.uint8,
        ).read(given)
    if not _is_table(given):
        given = dict(enumerate(_matrix(np.asarray(given, object)).T))
    frame = _as_frame(given)
    schema = open_columns.schema_of(frame, options, modality, spare_categories)
    names = _names(given) or tuple(frame.columns)
    encoder = as_encoder(encoder, schema.modality, options.image_size)
    found = Featuriser(kind="table", schema=schema, encoder=encoder, names=names, width=len(names))
    return found.read(given)


def as_encoder(encoder: Any, modality: Any, image_size: int = 0) -> Encoder | None:
    """An `Encoder`, also from a function of texts or images."""
    if encoder is None or isinstance(encoder, Encoder):
        return encoder
    name = getattr(encoder, "__name__", type(encoder).__name__)
    size = image_size if modality == "image" else 0
    return encoders.from_function(encoder, modality=modality, name=name, image_size=size)


def _of_images(given: Any, encoder: Any, options: Options) -> tuple[Featuriser, np.ndarray]:
    encoder = as_encoder(encoder, "image", options.image_size)
    if encoder is not None and encoder.modality != "image":
        raise InputError(f"X holds images, and {encoder.name} encodes texts: give another encoder")
    size = 0 if encoder else options.image_size
    labels = np.zeros(len(given), int)
    schema, [found] = data.read([(given, labels)], encode=encoder, ordered=True, image_size=size)
    return Featuriser(kind="images", schema=schema, encoder=encoder), np.asarray(found.x)


def _indexable(given: Any) -> Any:
    """A table, a list or an array, with at least one row."""
    if type(given) is np.ndarray and given.ndim and len(given):
        return given
    if hasattr(given, "toarray"):
        given = given.toarray()
    elif isinstance(given, Mapping):
        return given if any(map(np.ndim, given.values())) else [given]
    elif (
        hasattr(given, "__array__")
        and not objects.is_table(given)
        and not objects.is_picture(given)
    ):
        given = np.asarray(given)
    several = isinstance(given, Sequence | np.ndarray) or objects.is_table(given)
    if not several or isinstance(given, str | bytes) or getattr(given, "ndim", 1) == 0:
        raise InputError(f"X is one {type(given).__name__}: give a list, an array or a DataFrame")
    if not len(given):
        raise InputError("X has 0 samples: give at least one")
    return given


def _is_table(given: Any) -> bool:
    if isinstance(given, np.ndarray) and given.dtype != object:
        return False
    return objects.is_table(given) or isinstance(given[0], Mapping)


def _names(given: Any) -> tuple[str, ...]:
    names = getattr(given, "column_names", None) or getattr(given, "columns", ())
    found = tuple(str(name).strip() for name in names)
    if len(set(found)) < len(found):
        raise InputError(f"X has two columns of one name among {listed(found)}: rename one")
    return found


def _as_frame(given: Any) -> frames.Frame:
    if objects.is_table(given):
        return frames.of_object("X", given)
    return frames.of_records("X", list(given))


def _has_words(given: Any) -> bool:
    """Whether some cell of an array is a string that spells no number."""
    try:
        _numbers(given)
    except InputError as error:
        return isinstance(error.__cause__, ValueError) and np.asarray(given, object).ndim == 2
    return False


def _matrix(x: np.ndarray) -> np.ndarray:
    if x.ndim != 2:
        raise InputError(
            f"X has shape {x.shape}, not [rows, features]. Reshape your data: one row is [row]"
        )
    if not x.shape[1]:
        raise InputError(
            f"X has 0 feature(s) (shape={x.shape}) while a minimum of 1 is required: give some"
        )
    return x


def _numbers(given: Any) -> np.ndarray:
    """Floats [N, D], with NaN for a gap."""
    try:
        x = given.to_numpy() if hasattr(given, "iloc") else np.asarray(given)
        if x.dtype == object and hasattr(given, "iloc"):
            x = given.astype(object).to_numpy(na_value=np.nan)
        if x.dtype.kind != "c" and x.dtype != np.float32:
            x = x.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:100]
        raise _NotNumbers(f"X must be rows of numbers ({cause}): correct it") from error
    if x.dtype.kind == "c":
        raise InputError("Complex data not supported: give the real and imaginary parts apart")
    return _bounded(_matrix(x))


def _bounded(x: np.ndarray) -> np.ndarray:
    if (large := abs(x) > _LARGEST).any():
        raise InputError(
            f"row {large.any(1).argmax()} of X has inf, or a value too large for a float32: "
            "correct it, or make it NaN"
        )
    return x
