"""The held-out examples of the runs so far, on which later runs test for forgetting."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cljax.data import Dataset, Domain, Schema, Stream
from cljax.data.labelling import part_of
from cljax.data.splits import TEST
from cljax.io import stored_models
from cljax.model.corrections import renumbered
from cljax.model.examples import Examples, with_classes
from cljax.model.staging import unused_name

_MADE = "by an earlier run"
_PARTS = ("x", "y", "targets", "indicators", "keys")


@dataclass(frozen=True)
class KeptTests:
    """Test examples, in a data set for each domain. A gap is NaN, until a run fills it.

    Attributes:
        learnt: The names of the domains whose other examples were trained on.
    """

    domains: Sequence[Domain] = ()
    learnt: Sequence[str] = ()

    @classmethod
    def of_stream(cls, stream: Stream) -> "KeptTests":
        found = []
        for domain in stream.numbering.domains:
            if TEST in domain.dataset.split and not domain.is_untested:
                own = part_of(domain.dataset, domain.rows("test"))
                parts = {name: getattr(own, name) for name in _PARTS}
                parts["x"] = domain.viewed(Examples.of_dataset(own).x)
                data = _dataset(domain.name, bool(own.split_made), parts)
                found.append(replace(domain, dataset=data, pixels=None))
        met = stream.met(len(stream.stages))
        return cls(
            found, [name for name, is_met in zip(stream.domains, met, strict=True) if is_met]
        )

    @classmethod
    def read(cls, path: Path, learnt: Sequence[str]) -> "KeptTests":
        arrays, found = stored_models.read_arrays(path, "tests"), []
        for index, each in enumerate(json.loads(arrays["domains"].item())):
            parts = {name: arrays.get(f"{index}.{name}") for name in _PARTS}
            data = _dataset(each["name"], each.get("withheld", False), parts)
            found.append(Domain(name=each["name"], dataset=data, classes=tuple(each["classes"])))
        return cls(found, learnt)

    def write(self, path: Path) -> None:
        names = [
            {"name": d.name, "classes": d.classes, "withheld": bool(d.dataset.split_made)}
            for d in self.domains
        ]
        arrays = {"domains": np.array(json.dumps(names))}
        for index, domain in enumerate(self.domains):
            for part in _PARTS:
                if (array := getattr(domain.dataset, part)) is not None:
                    arrays[f"{index}.{part}"] = array
        stored_models.write_arrays(path, "tests", arrays)

    def __len__(self) -> int:
        return sum(len(domain.dataset.y) for domain in self.domains)

    @property
    def withheld(self) -> list[Dataset]:
        """Those that cljax itself took out of the training data. A user's own tests stay tests."""
        return [d.dataset for d in self.domains if d.dataset.split_made and d.name in self.learnt]

    def beside(self, datasets: Sequence[Dataset]) -> "KeptTests":
        """The tests with the schema, the features and the classes of later data."""
        first, taken = datasets[0], [each.name for each in datasets]
        schema = first.schema
        assert schema is not None

        def following(domain: Domain) -> Domain:
            unnamed = map(str, range(len(first.class_names), max(domain.classes) + 1))
            rows = Examples.of_dataset(domain.dataset).widened(schema)
            x = schema.filled(rows.x)
            own = replace(
                domain.dataset,
                name=unused_name(f"{domain.name}, kept", taken),
                x=x,
                gaps=None if x is rows.x else np.isnan(rows.x),
                indicators=rows.y if schema.several else None,
                class_names=(*first.class_names, *unnamed),
                schema=schema,
            )
            return replace(domain, dataset=own)

        return replace(self, domains=list(map(following, self.domains)))

    def without(self, schema: Schema, rows: Examples) -> tuple["KeptTests", np.ndarray]:
        """The tests less one copy of each of some examples, and which of those were among them."""
        x, is_test, domains = schema.filled(rows.x), np.zeros(len(rows), bool), []
        for domain in self.domains:
            kept = Examples.of_dataset(domain.dataset)
            labels = with_classes(kept.y, schema).reshape(len(kept), -1)
            inputs, stays = schema.filled(kept.x), np.ones(len(kept), bool)
            for row in np.flatnonzero(~is_test):
                alike = np.flatnonzero(stays & (labels == rows.y[row]).all(1))
                # An encoder's features are rounded differently from one machine to the next.
                close = np.isclose(inputs[alike], x[row], rtol=0, atol=1e-5)
                if (copies := alike[close.all(tuple(range(1, close.ndim)))]).size:
                    stays[copies[0]], is_test[row] = False, True
            if stays.any():
                rest = part_of(domain.dataset, np.flatnonzero(stays))
                domains.append(replace(domain, dataset=rest))
        return replace(self, domains=domains), is_test

    def without_classes(self, gone: Sequence[int]) -> "KeptTests":
        """The tests once some classes, which none of them has, have lost their numbers."""

        def following(domain: Domain) -> Domain:
            data = domain.dataset
            if data.indicators is not None:
                own = replace(data, indicators=renumbered(data.indicators, gone))
                return replace(domain, dataset=own)
            classes = renumbered(np.setdiff1d(domain.classes, gone), gone).tolist()
            own = replace(data, y=renumbered(data.y, gone))
            return replace(domain, dataset=own, classes=tuple(classes))

        return replace(self, domains=list(map(following, self.domains)))


def _dataset(name: str, withheld: bool, parts: dict[str, Any]) -> Dataset:
    """Its classes have no names until a run numbers them."""
    split, made = np.full(len(parts["y"]), TEST, np.int8), _MADE if withheld else None
    return Dataset(name=name, split=split, class_names=(), split_made=made, **parts)
