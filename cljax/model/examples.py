"""Labelled examples as a schema has read them, with all that a model needs to know them again."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import Dataset, Schema, limits
from cljax.data.schema.form import Encode
from cljax.model import building
from cljax.model.spec import Spec
from cljax.types import Batch


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples:
    """N examples.

    Attributes:
        x: Inputs [N, ...], in which a gap is NaN.
        y: Class numbers [N], indicators of several labels [N, C], or a regression's targets.
        keys: A hash of the texts or images that an encoder was given, or else 0 [N].
        weights: How many examples each counts as [N].
    """

    x: np.ndarray
    y: np.ndarray
    keys: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, keys: Any = None, weights: Any = None) -> "Examples":
        if len(x) != len(y):
            raise InputError(f"X has {len(x)} rows, and y has {len(y)} labels: give one a row")
        keys = np.zeros(len(y), np.uint64) if keys is None else keys
        weights = np.ones(len(y), np.float32) if weights is None else weights
        return cls(x=x, y=y, keys=keys, weights=weights)

    @classmethod
    def of_dataset(cls, data: Dataset, rows: Any = slice(None)) -> "Examples":
        x = data.x[rows] if data.gaps is None else np.where(data.gaps[rows], np.nan, data.x[rows])
        y = data.y if data.indicators is None else data.indicators
        return cls.of(x, y[rows], None if data.keys is None else data.keys[rows])

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Examples":
        return Examples(**{name: array[rows] for name, array in vars(self).items()})

    def __add__(self, other: "Examples") -> "Examples":
        both = {name: (array, getattr(other, name)) for name, array in vars(self).items()}
        return Examples(**{name: np.concatenate(pair) for name, pair in both.items()})

    def widened(self, schema: Schema) -> "Examples":
        """With gaps for the features that a later schema has, and none of its new labels."""
        return replace(self, x=schema.widened(self.x), y=with_classes(self.y, schema))

    def repeated(self) -> "Examples":
        """With copies in place of weights, which are whole numbers."""
        copies = self[np.arange(len(self)).repeat(self.weights.astype(int))]
        return replace(copies, weights=np.ones(len(copies), np.float32))

    def batch(self, schema: Schema) -> Batch:
        mask = np.ones(len(self), bool)
        return Batch(x=schema.filled(self.x), y=self.y, mask=mask, weights=self.weights)


def taken_in(
    spec: Spec, schema: Schema, x: Any, y: Any, classes: Any, weights: Any, encode: Encode | None
) -> tuple[Schema, Examples]:
    """The schema with all that some examples bring, and those examples by it."""
    if classes is not None:
        schema = schema.with_labels(classes, declared=True)
    schema, inputs, keys = schema.with_labels(y).with_inputs(x, encode)
    rows = Examples.of(inputs, schema.numbers_of(y), keys)
    if weights is None:
        return schema, rows
    weights = checked_weights(weights, len(rows))
    if building.in_numpy(spec, schema):
        return schema, replace(rows, weights=weights)[weights > 0]
    if (weights % 1).any():
        raise InputError(
            f"{spec.method} weighs an example by repeating it: give whole numbers in sample_weight"
        )
    limits.require_room(weights.sum(dtype=float) * inputs[0].nbytes, "repeating the examples")
    return schema, replace(rows, weights=weights).repeated()


def with_classes(y: np.ndarray, schema: Schema) -> np.ndarray:
    """Labels as they are, or indicators with a column for each of a later schema's classes."""
    if y.dtype != bool or y.shape[1] == len(schema.class_names):
        return y
    return np.pad(y, [(0, 0), (0, len(schema.class_names) - y.shape[1])])


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    try:
        weights = np.array(sample_weight, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must be numbers ({error})") from error
    if weights.shape not in ((), (count,)):
        raise InputError(f"sample_weight has the shape {weights.shape}, and there are {count} rows")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("sample_weight must be finite, and not negative")
    if not weights.any():
        raise InputError("every sample weight is zero, so there is nothing to learn")
    return np.broadcast_to(weights, count).copy()
