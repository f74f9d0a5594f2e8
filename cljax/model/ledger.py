"""Which examples a model's sums hold, so that it can subtract exactly those and no others.

An example is known by a 64-bit hash of its raw input. The ledger holds no input.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import Schema, Stream, limits
from cljax.data.schema.units import UNBOUNDED, Units
from cljax.model import building, staging
from cljax.model.examples import Examples, with_classes
from cljax.model.spec import Spec
from cljax.types import Batch

RETIRED = -1
"""Stands for the label of an example whose class the model no longer has."""

_GAP = np.float32("nan").view(np.uint32)


@dataclass(frozen=True, kw_only=True, eq=False)
class Ledger:
    """An entry for each of the N times that an example was learnt.

    Attributes:
        complete: Whether it lists all that was learnt. Otherwise an example that it lacks is
            subtracted on trust.
        y, weights: As `Examples` has them. The classes that were retired are -1, -2 and so on.
        widths: How many features there were at the time [N].
        clipped: The entry, the feature and the bound of each value that was out of range [M, 3].
        bounds: Every bound that a range has had, and how many entries lie beyond it: the feature,
            1 for a high bound or -1 for a low one, the bound and that number [B, 4].
        uses: How many entries have each of a table's features.
    """

    complete: bool = True
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    y: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    widths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    clipped: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    bounds: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    uses: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Ledger":
        """The inverse of `to_arrays`. A model that was stored without one lists nothing."""
        own = {n.removeprefix("ledger/"): arrays[n] for n in arrays if n.startswith("ledger/")}
        return cls(complete=bool(own.pop("complete", False)), **own)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {f"ledger/{name}": np.asarray(array) for name, array in vars(self).items()}

    def __len__(self) -> int:
        return len(self.keys)

    def with_examples(self, schema: Schema, rows: Examples) -> "Ledger":
        y = np.concatenate([with_classes(self.y, schema), rows.y]) if len(self) else rows.y
        clipped = _clipped(schema, rows.x) + np.array([len(self), 0, 0])
        return replace(
            self,
            keys=np.append(self.keys, keys_of(schema, rows)),
            y=y,
            weights=np.append(self.weights, rows.weights),
            widths=np.append(self.widths, np.full(len(rows), schema.shape[-1], np.int32)),
            clipped=np.concatenate([self.clipped, clipped]),
            bounds=_counted(_with_ranges(self.bounds, schema), schema, rows.x, 1),
            uses=self.uses_in(schema) + features_in(schema, rows.x).sum(0),
        )

    def with_stream(self, spec: Spec, stream: Stream) -> "Ledger":
        """With the training examples of a stream, if the spec's learner can subtract them."""
        schema = staging.schema_of(stream.numbering.datasets[0])
        if spec.family != "stream" or building.final_learner(spec, schema).subtract is None:
            return self
        ledger = self
        for index in np.flatnonzero(stream.trained.any(0)):
            domain = stream.numbering.domains[index]
            if domain.pixels is not None or spec.general("later_shots"):
                ledger = replace(ledger, complete=False)
            else:
                rows = Examples.of_dataset(domain.dataset, domain.rows("train"))
                ledger = ledger.with_examples(schema, rows)
        return ledger

    def uses_in(self, schema: Schema) -> np.ndarray:
        return np.pad(self.uses, (0, schema.table_width - len(self.uses)))

    def find(self, schema: Schema, rows: Examples, numbers: np.ndarray) -> np.ndarray:
        """An entry for each example, and none twice. It is -1 for one that is taken on trust.

        Args:
            numbers: What errors call the rows [N].
        """
        keys, labels = keys_of(schema, rows), with_classes(self.y, schema)
        waiting: dict[Any, dict[bytes, list[int]]] = {}
        for entry in np.flatnonzero(np.isin(self.keys, keys)).tolist():
            label = np.maximum(labels[entry], RETIRED).astype(np.int32).tobytes()
            waiting.setdefault(self.keys[entry], {}).setdefault(label, []).append(entry)
        entries = np.full(len(rows), -1)
        for row, (key, y) in enumerate(zip(keys, rows.y, strict=True)):
            by_label = waiting.get(key, {})
            if copies := by_label.get(y.astype(np.int32).tobytes()):
                entries[row] = copies.pop()
            elif self.complete or np.any(y == RETIRED):
                fault = "was never learnt, or has been subtracted already"
                if others := next(filter(None, by_label.values()), None):
                    fault = f"was learnt as {_described(schema, labels[others[-1]])}"
                raise InputError(
                    f"row {numbers[row]} {fault}: subtract only examples that the model has "
                    "learnt, with the labels that they had"
                )
        return entries

    def as_learnt(self, schema: Schema, rows: Examples, entries: np.ndarray) -> Batch:
        """Examples as the sums got them, though the schema may have grown since."""
        x, y, weights = schema.filled(rows.x).copy(), rows.y.copy(), rows.weights.copy()
        listed = np.flatnonzero(entries >= 0)
        y[listed] = with_classes(self.y, schema)[entries[listed]]
        weights[listed] = self.weights[entries[listed]]
        for row in listed[self.widths[entries[listed]] < x.shape[-1]]:
            width = self.widths[entries[row]]
            x[row, width:] = schema.units.centre[width:]
        row_of = dict(zip(entries[listed], listed, strict=True))
        for entry, place, bound in self.clipped[np.isin(self.clipped[:, 0], entries)]:
            x[row_of[entry]].flat[int(place)] = bound
        return Batch(x=x, y=y, mask=np.ones(len(y), bool), weights=weights)

    def without(self, schema: Schema, rows: Examples, entries: np.ndarray) -> "Ledger":
        """Without some examples, which `find` has given these entries."""
        listed = rows[entries >= 0]
        learnt = self.as_learnt(schema, listed, entries[entries >= 0]).x
        uses = self.uses_in(schema) - features_in(schema, listed.x).sum(0)
        bounds = _counted(self.bounds, schema, np.where(np.isnan(listed.x), np.nan, learnt), -1)
        return replace(self, bounds=bounds, uses=uses).less(entries)

    def narrowed(self, units: Units) -> tuple["Ledger", Units]:
        """Each range at the narrowest of its bounds that no entry lies beyond."""
        features, sides, bounds = self.bounds[:, 0].astype(int), *self.bounds.T[1:3]
        reach, side = np.stack([-units.low, units.high]), (sides > 0).astype(int)
        is_free = self.bounds[:, 3] == 0
        np.minimum.at(reach, (side[is_free], features[is_free]), (sides * bounds)[is_free])
        ledger = replace(self, bounds=self.bounds[sides * bounds <= reach[side, features]])
        return ledger, replace(units, low=-reach[0], high=reach[1])

    def less(self, entries: np.ndarray) -> "Ledger":
        """Without some entries, whose inputs are not at hand."""
        stays = ~np.isin(np.arange(len(self)), entries)
        owners = self.clipped[:, 0].astype(int)
        clipped = np.column_stack([np.cumsum(stays)[owners] - 1, self.clipped[:, 1:]])
        kept = {name: getattr(self, name)[stays] for name in ("keys", "y", "weights", "widths")}
        return replace(self, **kept, clipped=clipped[stays[owners]])


def merged_copies(schema: Schema, rows: Examples) -> Examples:
    """Each example once, with its copies' weight, in an order that they alone decide.

    So a weight of 2 gives exactly what a second copy does. Weights below 1 add no evidence.
    """
    if rows.weights.min() < 1:
        return rows
    marks = np.column_stack([keys_of(schema, rows).view(np.int64), rows.y])
    _, first, copies = np.unique(marks, axis=0, return_index=True, return_inverse=True)
    return replace(rows[first], weights=np.bincount(copies, rows.weights).astype(np.float32))


def keys_of(schema: Schema, rows: Examples) -> np.ndarray:
    """A hash of each input [N], which later columns and categories do not change."""
    keys = []
    for block in limits.blocks(rows.x):
        for key, values in zip(rows.keys[block], _raw(schema, rows.x[block]), strict=True):
            content = key.tobytes() + values.tobytes().rstrip(b"\0")
            keys.append(hashlib.blake2b(content, digest_size=8).digest())
    return np.frombuffer(b"".join(keys), "<u8")


def features_in(schema: Schema, x: np.ndarray) -> np.ndarray:
    """Which of a table's own features each row has [N, table_width]."""
    if not schema.table_width:
        return np.zeros((len(x), 0), bool)
    own, is_quantity = x[:, -schema.table_width :], schema.quantities[-schema.table_width :]
    return ~np.isnan(own) & (is_quantity | (own != 0))


def _raw(schema: Schema, x: np.ndarray) -> np.ndarray:
    """The values that a user gave, as bits. A gap is 0, and so is what was worked out of them."""
    if schema.modality and not schema.table_width:
        return x[:, :0]
    if x.dtype != np.float32:
        return x
    bits = np.where(np.isnan(x), 0, (x + 0).view(np.uint32) ^ _GAP)
    if not schema.table_width:
        return bits
    is_given = np.zeros(schema.table_width, bool)
    for column in schema.columns:
        is_given[list(column.places[:1] if column.is_quantity else column.places)] = True
    return bits[:, -schema.table_width :] * (is_given & features_in(schema, x))


def _clipped(schema: Schema, x: np.ndarray) -> np.ndarray:
    """The row, the place and the bound of each value that lies outside its feature's range."""
    if not len(schema.units):
        return np.zeros((0, 3))
    rule = schema.units.scaling()
    rows, places = np.nonzero(((x < rule.low) | (x > rule.high)).reshape(len(x), -1))
    features = places % len(rule.low)
    values = x.reshape(len(x), -1)[rows, places]
    return np.column_stack([rows, places, values.clip(rule.low[features], rule.high[features])])


def _with_ranges(bounds: np.ndarray, schema: Schema) -> np.ndarray:
    """A ledger's bounds, and the schema's new ones. A range of one exact value is not listed."""
    units = schema.units
    parts, is_coarse = [bounds], (units.low < units.high) & (units.high < UNBOUNDED)
    if len(schema.shape) > 1 or not is_coarse.any():
        return bounds
    for side, current in ((-1, units.low), (1, units.high)):
        own = bounds[bounds[:, 1] == side]
        widest = np.full(len(units), -np.inf)
        np.maximum.at(widest, own[:, 0].astype(int), side * own[:, 2])
        new = np.flatnonzero(is_coarse & (side * current > widest))
        parts.append(np.column_stack(np.broadcast_arrays(new, side, current[new], 0)))
    return np.concatenate(parts)


def _counted(bounds: np.ndarray, schema: Schema, x: np.ndarray, sign: int) -> np.ndarray:
    """A ledger's bounds, once some inputs have come or gone."""
    bounds, features = bounds.copy(), bounds[:, 0].astype(int)
    sides, values = bounds.T[1:3].astype(np.float32)
    for block in limits.blocks(x) if len(bounds) and len(x) else ():
        learnt = x[block].clip(schema.units.low, schema.units.high)[:, features]
        bounds[:, 3] += sign * (sides * learnt > sides * values).sum(0)
    return bounds


def _described(schema: Schema, y: np.ndarray) -> str:
    if y.ndim:
        return repr([schema.class_names[number] for number in np.flatnonzero(y)])
    return repr(schema.class_names[y]) if y >= 0 else "a class that has been dropped"
