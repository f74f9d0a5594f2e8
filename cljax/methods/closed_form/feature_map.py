"""The fixed maps h(x) whose sums the closed-form learners gather."""

import functools
import math
from dataclasses import field
from typing import Literal, TypeAlias

import numpy as np

from cljax.methods.closed_form.two_ways import Values, library_of, ratio
from cljax.types import record
from cljax.vectors import scrambled

Kind: TypeAlias = Literal["identity", "affine", "sphere", "relu", "cosine"]

_MEAN_OF_4_BYTES, _DEVIATION_OF_4_BYTES = 510, 147.8
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@record
class FeatureMap:
    """A map from rows x [N, D] to features h [N, M], with z = [bias, x] / |[bias, x]|.

    Unlike x / |x|, z is one-to-one, so a table of few columns loses nothing by it.

    Attributes:
        kind: h is x for "identity", [bias, x] for "affine", z for "sphere", relu(z W) for "relu",
            and cos(frequency z W + phase) for "cosine". The last two have a mean |h|^2 of 1.
        columns: D.
        seed: What the directions of later columns are drawn from.
        directions: W [1 + D, M].
    """

    kind: Kind = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})
    bias: Values
    frequency: Values
    seed: Values
    directions: Values
    phase: Values

    def __call__(self, rows: Values) -> Values:
        xp = library_of(rows)
        if self.kind == "identity":
            return rows
        lifted = xp.concatenate([xp.ones_like(rows[:, :1]) * self.bias, rows], axis=1)
        if self.kind == "affine":
            return lifted
        if self.directions is None:
            return on_sphere(lifted)
        projected = on_sphere(lifted) @ self.directions
        scale = math.sqrt(2 / self.directions.shape[1])
        if self.phase is None:
            return scale * xp.maximum(projected, 0)
        return scale * xp.cos(self.frequency * projected + self.phase)

    @property
    def width(self) -> int:
        if self.directions is not None:
            return self.directions.shape[1]
        return self.columns if self.kind == "identity" else self.columns + 1


def feature_map(
    seed: Values, kind: Kind, *, columns: int, width: int, bias: Values, frequency: Values
) -> FeatureMap:
    """Draws a map from a uint32. Only "relu" and "cosine" use `seed` and `width`."""
    xp = library_of(seed)
    phase = np.float32(np.arange(width) * _GOLDEN_ANGLE % (2 * math.pi))
    return FeatureMap(
        kind=kind,
        columns=columns,
        bias=xp.asarray(bias, np.float32),
        frequency=xp.asarray(frequency, np.float32),
        seed=seed,
        directions=directions_of(seed, columns + 1, width) if width else None,
        phase=xp.asarray(phase) if kind == "cosine" else None,
    )


def directions_of(seed: Values, rows: int, width: int) -> Values:
    """Nearly standard normal numbers [rows, width]: each is the sum of the four bytes of a hash.

    NumPy and every device draw the very same ones, so a file need hold only the seed. A row does
    not depend on how many follow it, so a map can gain columns.
    """
    if library_of(seed) is np:
        return _remembered(int(seed), rows, width)
    return _drawn(seed, rows, width)


def on_sphere(rows: Values) -> Values:
    """Each of the rows [N, D] over its length. A row of zeros stays so."""
    return ratio(rows, library_of(rows).sqrt((rows * rows).sum(1, keepdims=True)))


@functools.lru_cache(maxsize=2)
def _remembered(seed: int, rows: int, width: int) -> np.ndarray:
    directions = _drawn(np.uint32(seed), rows, width)
    directions.flags.writeable = False
    return directions


def _drawn(seed: Values, rows: int, width: int) -> Values:
    xp = library_of(seed)
    of_rows = scrambled(scrambled(xp.arange(1, rows + 1, dtype=np.uint32)) ^ seed)
    bits = scrambled(of_rows[:, None] + scrambled(xp.arange(width, dtype=np.uint32))[None])
    total: Values = sum((bits >> shift) & 255 for shift in (0, 8, 16, 24))
    return (total.astype(np.float32) - _MEAN_OF_4_BYTES) * np.float32(1 / _DEVIATION_OF_4_BYTES)
