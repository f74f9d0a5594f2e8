"""The one rule by which numbers are scaled for a learner.

Each feature has a centre, a scale and a range. A learner gets::

    z = (clip(x, low, high) - centre) / scale

so no value counts for more than the most extreme that training saw. Past `KNEE` scales, z grows
only logarithmically, so that a column whose habits have changed cannot swamp the others.

The centre is set by a feature's first values and the scale when it first varies, while all earlier
rows still give 0. Neither changes again, so what a learner has stored keeps its meaning. The range
widens with the data, but not as far as a wild cell. All are rounded coarsely, so that no one row
can be worked out from them.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

KNEE = 3.0
SETTLED = 32
"""So many rows are enough to set units by, and to tell a wild cell from an ordinary one."""
UNBOUNDED = float(np.finfo(np.float32).max)

_TAIL = 0.25
_FARTHEST = 100.0
_TRIMMED = 0.05
_REACH = 2.0
_SAMPLE_VALUES = 2**20
_TYPICAL_VALUES = 2**16
_ARRAYS = ("centre", "scale", "low", "high")


class Scaling(NamedTuple):
    """The rule's arguments, as arrays that broadcast against the last axis of the inputs.

    Attributes:
        gain: What the result is multiplied by.
    """

    centre: Any
    scale: Any
    low: Any
    high: Any
    knee: Any
    gain: Any

    def __call__(self, x: Any) -> Any:
        """Applies the rule to a NumPy or a JAX array."""
        xp = x.__array_namespace__()
        centre, scale, low, high, knee, gain = (each[(None,) * (x.ndim - 1)] for each in self)
        z = (xp.minimum(xp.maximum(x, low), high) - centre) / scale
        within = xp.minimum(xp.maximum(z, -knee), knee)
        beyond = _TAIL * xp.log1p(xp.abs(z - within) / _TAIL)
        return gain * (within + xp.sign(z) * beyond)

    def excess(self, x: Any) -> Any:
        """How far each input [N, ...] lies outside the ranges: a mean square, in scales [N]."""
        xp = x.__array_namespace__()
        scale, low, high = (a[(None,) * (x.ndim - 1)] for a in (self.scale, self.low, self.high))
        outside = x - xp.minimum(xp.maximum(x, low), high)
        scales = xp.minimum(xp.abs(outside), _FARTHEST * scale) / scale * (low < high)
        return (scales * scales).reshape(x.shape[0], -1).mean(1)


def _nothing() -> np.ndarray:
    return np.zeros(0, np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class Units:
    """The centre, scale and range of each feature [D].

    Attributes:
        low, high: They are equal until a feature varies, and `low` is the greater until it has
            had a value.
        rows: How many rows they have met, up to `SETTLED`.
        linear: Whether the learner knows them as a plain change of scale, with no knee.
    """

    centre: np.ndarray = field(default_factory=_nothing)
    scale: np.ndarray = field(default_factory=_nothing)
    low: np.ndarray = field(default_factory=_nothing)
    high: np.ndarray = field(default_factory=_nothing)
    rows: int = 0
    linear: bool = False

    def __len__(self) -> int:
        return len(self.centre)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Units) and self.to_json() == other.to_json()

    def with_features(self, centre: Any, scale: Any, low: Any, high: Any) -> "Units":
        """Units with further features after these."""
        added = zip(_ARRAYS, np.broadcast_arrays(centre, scale, low, high), strict=True)
        joined: dict[str, Any] = {
            name: np.append(getattr(self, name), new).astype(np.float32) for name, new in added
        }
        return replace(self, **joined)

    def with_values(self, places: Any, **values: float) -> "Units":
        """Units with another centre, scale, low or high for some features."""
        changed: dict[str, Any] = {name: getattr(self, name).copy() for name in values}
        for name, value in values.items():
            changed[name][np.array(places, int)] = value
        return replace(self, **changed)

    def with_rows(self, x: np.ndarray, quantities: np.ndarray) -> "Units":
        """Units that also suit the training rows `x` [N, D], in which NaN is a gap.

        Args:
            quantities: The features that get a centre and a scale [D]. The rest keep their own.
        """
        rows = min(self.rows + len(x), SETTLED)
        least, most = np.fmin.reduce(x), np.fmax.reduce(x)
        outside = np.flatnonzero((least < self.low) | (most > self.high))
        if not outside.size:
            return self if rows == self.rows else replace(self, rows=rows)

        step = -(-len(x) * outside.size // _SAMPLE_VALUES)
        sample = x[::step, outside]
        if step > 1:
            sample = np.vstack([sample, least[outside], most[outside]])
        ordered = np.sort(sample.astype(np.float64), axis=0)
        was_low, was_high = (each[outside].astype(np.float64) for each in (self.low, self.high))
        low, high = _widened(ordered, was_low, was_high, trusting=rows < SETTLED)

        ordered = np.clip(ordered, low, high)
        is_first = quantities[outside] & (was_low > was_high)
        first_varies = quantities[outside] & (was_low >= was_high) & (low < high)
        earlier = np.where(was_low == was_high, was_low, np.nan)
        scale = np.where(
            first_varies, _scale_of(np.vstack([ordered, earlier])), self.scale[outside]
        )
        centre = np.where(low < high, _rounded(np.nanmean(ordered, axis=0), scale), low)
        centre = np.where(is_first, centre, self.centre[outside])

        low, high = _rounded_outwards(low, high)
        found = {"centre": centre, "scale": scale, "low": low, "high": high}
        changed: dict[str, Any] = {name: getattr(self, name).copy() for name in found}
        for name, values in found.items():
            changed[name][outside] = np.clip(values, -UNBOUNDED, UNBOUNDED)
        return replace(self, rows=rows, **changed)

    def scaling(self, *, knee: float = KNEE, gain: float = 1.0) -> Scaling:
        """The rule for these units. A feature that has had no value gives 0."""
        unseen = self.low > self.high
        low, high = (np.where(unseen, self.centre, bound) for bound in (self.low, self.high))
        is_open = (low == -UNBOUNDED) | self.linear
        knees = np.where(is_open, UNBOUNDED, knee).astype(np.float32)
        return Scaling(self.centre, self.scale, low, high, knees, np.full(1, gain, np.float32))

    def to_json(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).tolist() for name in _ARRAYS}
        return arrays | {"rows": self.rows, "linear": self.linear}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Units":
        arrays: dict[str, Any] = {name: np.array(stored[name], np.float32) for name in _ARRAYS}
        return cls(**arrays, rows=stored["rows"], linear=stored["linear"])


def typical(values: np.ndarray) -> float:
    """The mean of some values [N], with any wild ones drawn in, to an eighth of their scale."""
    if not values.size:
        return 0.0
    values = values[:: -(-len(values) // _TYPICAL_VALUES), None]
    ordered = np.sort(values, axis=0)
    low, high = _widened(ordered, UNBOUNDED, -UNBOUNDED, trusting=len(values) < SETTLED)
    if low == high:
        return low.item()
    ordered = np.clip(ordered, low, high)
    return _rounded(ordered.mean(0), _scale_of(ordered) / 8).item()


def _widened(
    ordered: np.ndarray, low: Any, high: Any, *, trusting: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Ranges that also hold the sorted columns of `ordered`, but for their wild values.

    The core of a column is its old range, the middle half of its values, and all but the outer
    twentieths of its distinct values. A value is wild if it lies more than `_REACH` times the
    core's length outside the core. Wild values widen the range by half, so that they stay
    distinct from all others, and so that the range soon follows a lasting change.
    """
    present, is_distinct = ~np.isnan(ordered), _is_distinct(ordered)
    place, count = np.arange(len(ordered))[:, None], present.sum(0)
    rank, distinct = np.cumsum(is_distinct, axis=0), is_distinct.sum(0)
    quarter, trimmed = np.maximum(count // 4, 1), np.ceil(_TRIMMED * distinct)
    in_core = (place >= quarter) & (place < count - quarter)
    in_core |= present & (rank > trimmed) & (rank <= distinct - trimmed)

    def hull(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least = ordered.min(0, where=members, initial=UNBOUNDED)
        most = ordered.max(0, where=members, initial=-UNBOUNDED)
        return np.minimum(low, least), np.maximum(high, most)

    start, stop = hull(in_core)
    reach = np.where(trusting | (stop <= start), np.inf, _REACH * (stop - start))
    below, above = ordered < start - reach, ordered > stop + reach
    start, stop = hull(present & ~below & ~above)
    half = (stop - start) / 2
    return np.where(below.any(0), start - half, start), np.where(above.any(0), stop + half, stop)


def _rounded_outwards(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """To the finest grid of powers of two on which a range takes at most eight steps.

    So a range that widened a little at a time ends as one that widened at once.
    """
    grid = 2.0 ** np.ceil(np.log2(np.where(low < high, high - low, 8) / 8))
    grid = np.where(np.ceil(high / grid) - np.floor(low / grid) > 8, 2 * grid, grid)
    rounded = grid * np.floor(low / grid), grid * np.ceil(high / grid)
    return np.where(low < high, rounded[0], low), np.where(low < high, rounded[1], high)


def _is_distinct(ordered: np.ndarray) -> np.ndarray:
    """Marks the first of each run of equal values in sorted columns, and no gap."""
    return ~np.isnan(ordered) & (np.diff(ordered, axis=0, prepend=np.nan) != 0)


def _scale_of(values: np.ndarray) -> np.ndarray:
    """About the deviation of each column's distinct values.

    Counting each value once keeps the scale of a column that is nearly always 0 from being tiny.
    """
    ordered = np.sort(values, axis=0)
    return _power_of_two(ordered.std(0, where=_is_distinct(ordered)))


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    """The nearest one that a float32 can divide by, or 1 for a size of 0."""
    powers = np.round(np.log2(np.where(sizes > 0, sizes, 1)))
    return 2.0 ** np.clip(powers, -120, 120)


def _rounded(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    return grid * np.round(values / grid)
