"""The held-out examples of the runs so far, on which later runs test for forgetting."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cljax.data import Dataset, Domain, Stream
from cljax.data.datasets import part_of
from cljax.data.readers.files import read_npz
from cljax.data.splits import TEST
from cljax.io import atomic
from cljax.io.formats import FORMATS, check_format
from cljax.model.staging import unused_name

_MADE = "by an earlier run"


@dataclass(frozen=True)
class KeptTests:
    """Test examples, as a model gets them, in a data set for each domain.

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
                source, rows = domain.dataset, domain.rows("test")
                targets = None if source.targets is None else source.targets[rows]
                x, made = domain.viewed(source.x[rows]), bool(source.split_made)
                data = _dataset(domain.name, made, x, source.y[rows], targets)
                found.append(replace(domain, dataset=data, pixels=None))
        met = stream.met(len(stream.stages))
        return cls(
            found, [name for name, is_met in zip(stream.domains, met, strict=True) if is_met]
        )

    @classmethod
    def read(cls, path: Path, learnt: Sequence[str], *, regression: bool) -> "KeptTests":
        number, names = read_npz(path, ("format", "domains"))
        check_format("tests", number, path)
        parts = ("x", "y", "targets") if regression else ("x", "y")
        found = []
        for index, each in enumerate(json.loads(names.item())):
            arrays = read_npz(path, [f"{index}.{part}" for part in parts])
            data = _dataset(each["name"], each.get("withheld", False), *arrays)
            found.append(Domain(name=each["name"], dataset=data, classes=tuple(each["classes"])))
        return cls(found, learnt)

    def write(self, path: Path) -> None:
        names = [
            {"name": d.name, "classes": d.classes, "withheld": bool(d.dataset.split_made)}
            for d in self.domains
        ]
        arrays = {"format": np.array(FORMATS["tests"]), "domains": np.array(json.dumps(names))}
        for index, domain in enumerate(self.domains):
            for part in ("x", "y", "targets"):
                if (array := getattr(domain.dataset, part)) is not None:
                    arrays[f"{index}.{part}"] = array
        with atomic.writing(path) as file:
            np.savez(file, allow_pickle=False, **arrays)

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
            own = replace(
                domain.dataset,
                name=unused_name(f"{domain.name}, kept", taken),
                x=schema.filled(schema.widened(domain.dataset.x)),
                class_names=(*first.class_names, *unnamed),
                schema=schema,
            )
            return replace(domain, dataset=own)

        return replace(self, domains=list(map(following, self.domains)))

    def without(self, x: np.ndarray, y: np.ndarray) -> tuple["KeptTests", np.ndarray]:
        """The tests less one copy of each of some examples, and which of those were among them."""
        is_test, domains = np.zeros(len(y), bool), []
        for domain in self.domains:
            kept = domain.dataset
            stays = np.ones(len(kept.y), bool)
            for row in np.flatnonzero(~is_test):
                rows = np.flatnonzero(stays & (kept.y == y[row]))
                # An encoder's features are rounded differently from one machine to the next.
                close = np.isclose(kept.x[rows], x[row], rtol=0, atol=1e-5)
                if (copies := rows[close.all(tuple(range(1, close.ndim)))]).size:
                    stays[copies[0]], is_test[row] = False, True
            if stays.any():
                domains.append(replace(domain, dataset=part_of(kept, np.flatnonzero(stays))))
        return replace(self, domains=domains), is_test


def _dataset(
    name: str, withheld: bool, x: np.ndarray, y: np.ndarray, targets: np.ndarray | None = None
) -> Dataset:
    """Its classes have no names until a run numbers them."""
    split, made = np.full(len(y), TEST, np.int8), _MADE if withheld else None
    return Dataset(
        name=name, x=x, y=y, split=split, class_names=(), targets=targets, split_made=made
    )
