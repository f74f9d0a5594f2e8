"""The fixed maps h(x) whose sums the closed-form learners gather."""

import math
from dataclasses import field
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from cljax.trees import exact_product
from cljax.types import Array, Key, Scalar, record
from cljax.vectors import unit_length

Kind: TypeAlias = Literal["identity", "affine", "sphere", "relu", "cosine"]

_STEPS_IN_A_DEVIATION = 32


@record
class FeatureMap:
    """A map from rows x [N, D] to features h [N, M], with z = [x, bias] / |[x, bias]|.

    Unlike x / |x|, z is one-to-one, so a table of few columns loses nothing by it.

    Attributes:
        kind: h is x for "identity", [x, bias] for "affine", z for "sphere", relu(z W) for "relu",
            and cos(frequency z W + phase) for "cosine". The last two have a mean |h|^2 of 1.
        columns: D.
        directions: W [D + 1, M], standard normal, and rounded to bytes to keep the state small.
    """

    kind: Kind = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})
    bias: Array
    frequency: Array
    directions: Array | None
    phase: Array | None

    def __call__(self, rows: Array) -> Array:
        if self.kind == "identity":
            return rows
        lifted = jnp.pad(rows, ((0, 0), (0, 1)), constant_values=self.bias)
        if self.kind == "affine":
            return lifted
        if self.directions is None:
            return unit_length(lifted)
        directions = self.directions.astype(jnp.float32)
        projected = exact_product(unit_length(lifted) / _STEPS_IN_A_DEVIATION, directions)
        scale = math.sqrt(2 / directions.shape[1])
        if self.phase is None:
            return scale * jax.nn.relu(projected)
        return scale * jnp.cos(self.frequency * projected + self.phase[None])


def feature_map(
    key: Key, kind: Kind, *, columns: int, width: int, bias: Scalar, frequency: Scalar
) -> FeatureMap:
    """Draws a map. Only "relu" and "cosine" use `key` and `width`."""
    direction_key, phase_key = jax.random.split(key)
    directions = phase = None
    if kind in ("relu", "cosine"):
        normal = jax.random.normal(direction_key, (columns + 1, width), jnp.float32)
        normal = jnp.roll(normal, -1, axis=0)  # So the bias's direction is the same for any D.
        directions = jnp.clip(jnp.round(_STEPS_IN_A_DEVIATION * normal), -127, 127).astype(jnp.int8)
    if kind == "cosine":
        phase = jax.random.uniform(phase_key, (width,), jnp.float32, maxval=2 * math.pi)
    return FeatureMap(
        kind=kind,
        columns=columns,
        bias=jnp.array(bias, jnp.float32),
        frequency=jnp.array(frequency, jnp.float32),
        directions=directions,
        phase=phase,
    )


def width_of(kind: Kind, *, columns: int, width: int) -> int:
    """M, for the arguments of `feature_map`."""
    return {"identity": columns, "affine": columns + 1, "sphere": columns + 1}.get(kind, width)
