"""What a run's network must know of its data, and the scaling of users' floats."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from cljax.data import Dataset, Stream
from cljax.data.catalogue.named import FEW_SHOT
from cljax.experiment.config import Config
from cljax.methods.wrappers import lifted
from cljax.types import Array, Batch, Key, Learner, Prediction, State, Tree, map_batches

Scaling = tuple[tuple[float, ...], tuple[float, ...]]
"""Means and standard deviations: one for each feature, or one for all."""

_SAMPLE_VALUES = 2**24


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Stored with the results, so that a finished run opens without its data.

    Attributes:
        shape, dtype: Of one input.
        stretched: Whether each image was stretched over the range of a byte.
    """

    shape: tuple[int, ...]
    dtype: str
    outputs: int
    regression: bool
    class_names: tuple[str, ...]
    columns: tuple[str, ...] | None
    stretched: bool
    input_scaling: Scaling | None
    target_scaling: Scaling | None

    @classmethod
    def of(cls, config: Config, stream: Stream) -> "Problem":
        first, scaled = stream.numbering.datasets[0], config.settings.get("standardize", False)
        scalings = _scalings(first) if scaled else (None, None)
        return cls(
            shape=first.x.shape[1:],
            dtype=first.x.dtype.name,
            outputs=stream.classes + config.settings.get("spare_classes", 0),
            regression=stream.regression,
            class_names=() if stream.episodic or stream.regression else first.class_names,
            columns=first.columns,
            stretched=(config.sources or config.preset.datasets)[0] in FEW_SHOT,
            input_scaling=scalings[0],
            target_scaling=scalings[1],
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Problem":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return cls(**{name: frozen(value) for name, value in stored.items()})


def standardised(learner: Learner, inputs: Scaling | None, targets: Scaling | None) -> Learner:
    """A learner that sees standardised data, and predicts in the data's own units."""
    if inputs is None and targets is None:
        return learner

    def scaled(data: Tree) -> Tree:
        return map_batches(lambda b: replace(b, x=_into(inputs, b.x), y=_into(targets, b.y)), data)

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        found = learner.predict(key, state, _into(inputs, x), support=scaled(support))
        if targets is None:
            return found
        mean, deviation = np.array(targets, np.float32)[:, None, None]
        return replace(found, outputs=found.outputs * deviation + mean)

    wrapped = lifted(learner, view=lambda state, data: scaled(data))
    return replace(wrapped, init=lambda key, data: learner.init(key, scaled(data)), predict=predict)


def _into(scaling: Scaling | None, values: Array) -> Array:
    if scaling is None:
        return values
    mean, deviation = (jax.lax.broadcast_to_rank(np.array(s, "f4"), values.ndim) for s in scaling)
    return (values - mean) / deviation


@functools.lru_cache(maxsize=2)
def _scalings(data: Dataset) -> tuple[Scaling | None, Scaling | None]:
    rows = np.flatnonzero(data.split == 0)
    rows = rows[:: -(-len(rows) * data.x[0].size // _SAMPLE_VALUES)]

    def scaling(values: np.ndarray | None) -> Scaling | None:
        if values is None or values.dtype == np.uint8:
            return None
        sample = (
            values[rows].astype(np.float64).reshape(-1, values.shape[1] if values.ndim == 2 else 1)
        )
        deviation = np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1)
        return tuple(sample.mean(0).tolist()), tuple(deviation.tolist())

    return scaling(data.x), scaling(data.targets)
