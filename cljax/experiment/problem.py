"""What a run's learner is built for: its data's schema, its outputs, and its scaling."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cljax.data import Dataset, Schema, Stream
from cljax.data.splits import TRAIN
from cljax.experiment.build_data import reading_of, schema_of
from cljax.experiment.config import Config
from cljax.methods.wrappers import Scaling

_SAMPLE_VALUES = 2**24


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Stored with the results, so that a finished run opens without its data.

    Attributes:
        class_names: What the outputs mean. Episodes and regressions have none.
        input_scaling, target_scaling: Fixed before training, from the first source.
        running: Whether the learner standardises by what it has seen, as on an ordered stream.
    """

    schema: Schema
    outputs: int
    class_names: tuple[str, ...]
    input_scaling: Scaling | None
    target_scaling: Scaling | None
    running: bool = False

    @classmethod
    def of(cls, config: Config, stream: Stream) -> "Problem":
        first = stream.numbering.datasets[0]
        schema = schema_of(first)
        outputs = stream.classes + config.settings.get("spare_classes", 0)
        names = () if stream.episodic or stream.regression else first.class_names
        if config.parent:  # The inputs keep the scale that the learner knows.
            earlier = cls._from_json(schema, config.parent["problem"])
            return replace(earlier, outputs=max(outputs, earlier.outputs), class_names=names)
        scaled = config.settings.get("standardize", config.ordered)
        fixed = scaled and not config.ordered
        return cls(
            schema=schema,
            outputs=outputs,
            class_names=names,
            input_scaling=_input_scaling(first, fixed, config.needs.optimizer),
            target_scaling=_moments(first, first.targets) if fixed else None,
            running=scaled and config.ordered,
        )

    def to_json(self) -> dict[str, Any]:
        """The keys "problem" and "schema" of `results.json`, and "encoder" if there is one."""
        schema = self.schema
        own = ("outputs", "class_names", "input_scaling", "target_scaling", "running")
        problem = {
            name: getattr(schema, name) for name in ("shape", "dtype", "regression", "stretched")
        }
        problem |= {"columns": schema.feature_names} | {name: getattr(self, name) for name in own}
        return {"problem": problem, **stored_schema(schema)}

    @classmethod
    def from_results(cls, config: Config, results: dict[str, Any]) -> "Problem":
        stored = results["problem"]
        if "schema" in results:
            schema = Schema.from_json(results["schema"])
        else:
            schema = Schema.from_problem(stored, **reading_of(config))
        return cls._from_json(schema, stored)

    @classmethod
    def _from_json(cls, schema: Schema, stored: dict[str, Any]) -> "Problem":
        scalings: dict[str, Any] = {
            name: stored[name] and tuple(map(tuple, stored[name]))
            for name in ("input_scaling", "target_scaling")
        }
        return cls(
            schema=schema,
            outputs=stored["outputs"],
            class_names=tuple(stored["class_names"]),
            running=stored.get("running", False),
            **scalings,
        )


def stored_schema(schema: Schema) -> dict[str, Any]:
    return {"schema": schema.to_json()} | ({"encoder": schema.encoder} if schema.encoder else {})


@functools.lru_cache(maxsize=2)
def _input_scaling(data: Dataset, standardise: bool, descends: bool) -> Scaling | None:
    """Standardises numbers and dates. An encoder's features get a mean square of 1 instead.

    Gradient descent needs that, and so do features that sit beside standardised columns.
    """
    schema = schema_of(data)
    marks, found = schema.standardised, None
    if standardise and marks.any():
        found = _moments(data, data.x, by_feature=not schema.images)
    encoded = schema.encoder["size"] if schema.encoder and schema.dtype == "float32" else 0
    if not (encoded and (descends or schema.shape != (encoded,))):
        if found is None or marks.all():
            return found
        encoded = 0
    if schema.shape == (encoded,):
        return (0.0,), (1 / math.sqrt(encoded),)
    mean, deviation = np.where(marks, found or ((0.0,), (1.0,)), [[0.0], [1.0]])
    if encoded:
        others = sum(len(column.features) for column in schema.columns)
        deviation[: len(deviation) - others] = 1 / math.sqrt(encoded)
    return tuple(mean.tolist()), tuple(deviation.tolist())


def _moments(data: Dataset, values: np.ndarray | None, by_feature: bool = True) -> Scaling | None:
    if values is None:
        return None
    rows = np.flatnonzero(data.split == TRAIN)
    rows = rows[:: -(-len(rows) * data.x[0].size // _SAMPLE_VALUES)]
    by_feature = by_feature and values.ndim <= 3
    sample = values[rows].astype(np.float64).reshape(-1, values.shape[-1] if by_feature else 1)
    deviation = np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1)
    return tuple(sample.mean(0).tolist()), tuple(deviation.tolist())
