"""Running means and deviations of raw features, and the units in which a learner gets them."""

from dataclasses import dataclass, replace

import numpy as np

LIMIT = 10.0
"""The most deviations from its mean that a scaled feature may be."""

_BLOCK = 2**20
_ROUNDING = 1e-12


@dataclass(frozen=True, kw_only=True)
class Scaler:
    """Statistics of the last axis of all inputs so far, in float64. NaN is a gap.

    A learner gets (x - centre) / unit. Once it has summed such rows, a feature's centre and unit
    must not change. They are set late only where every earlier row gave 0: the centre at the
    feature's first value, and the unit when it first varies.

    Attributes:
        marks: Which features to scale. The others have a centre of 0 and a unit of 1.
        count, mean, squares: Of each feature's values, and their squared distances from the mean.
        unit: Infinite until the feature varies.
    """

    marks: np.ndarray
    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    centre: np.ndarray
    unit: np.ndarray

    @classmethod
    def empty(cls, marks: np.ndarray) -> "Scaler":
        zeros, unit = np.zeros(len(marks)), np.where(marks, np.inf, 1.0)
        return cls(marks=marks, count=zeros, mean=zeros, squares=zeros, centre=zeros, unit=unit)

    @property
    def deviation(self) -> np.ndarray:
        """Infinite for a feature that has not varied."""
        found = np.sqrt(self.squares / np.maximum(self.count, 1))
        return np.where(found > _ROUNDING * abs(self.mean), found, np.inf)

    def added(self, x: np.ndarray) -> "Scaler":
        """With the values of `x` merged in (Chan, Golub and LeVeque, 1979)."""
        count, mean, squares = self.count, self.mean, self.squares
        for block in _blocks(x.reshape(-1, x.shape[-1])):
            known = ~np.isnan(block)
            more = known.sum(0)
            own = np.where(known, block, 0).sum(0, np.float64) / np.maximum(more, 1)
            share, gap = more / np.maximum(count + more, 1), own - mean
            within = np.square(np.where(known, block - own, 0)).sum(0)
            squares = squares + within + gap**2 * count * share
            count, mean = count + more, mean + gap * share
        new = replace(self, count=count, mean=mean, squares=squares)
        if not (unset := np.isinf(self.unit)).any():
            return new
        centre = np.where(unset & (self.count == 0), mean, self.centre)
        # The rows that were constant say nothing about how far the feature can move.
        dilution = np.sqrt(np.maximum(count, 1) / np.maximum(count - self.count, 1))
        unit = np.where(unset, dilution * new.deviation, self.unit)
        return replace(new, centre=centre, unit=unit)

    def recentred(self) -> "Scaler":
        """In the units of all inputs so far, for a learner that can follow a change of scale."""
        centre, unit = np.where(self.marks, self.mean, 0), np.where(self.marks, self.deviation, 1)
        return replace(self, centre=centre, unit=unit)

    def rows(self, x: np.ndarray, *, bounded: bool) -> np.ndarray:
        """`x` in the learner's units, as float32, with the mean so far in each gap."""
        limit = np.where(self.marks, LIMIT if bounded else 1e30, np.inf)

        def scaled(block: np.ndarray) -> np.ndarray:
            values = (np.where(np.isnan(block), self.mean, block) - self.centre) / self.unit
            return np.minimum(np.maximum(values, -limit), limit).astype(np.float32)

        return np.concatenate([scaled(block) for block in _blocks(x)])

    def outgrown(self) -> np.ndarray:
        """Which features lie past the limit of their units, in root mean square."""
        spread = np.sqrt(self.squares / np.maximum(self.count, 1) + (self.mean - self.centre) ** 2)
        return self.marks & (spread > LIMIT * self.unit)


def _blocks(x: np.ndarray) -> list[np.ndarray]:
    size = max(_BLOCK // x[0].size, 1)
    return [x[start : start + size] for start in range(0, len(x), size)]
