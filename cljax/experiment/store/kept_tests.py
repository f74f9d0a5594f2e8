"""A run's held-out examples, which its folder keeps so that later runs can test them again."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cljax.checks import InputError
from cljax.data import Dataset, Domain, Stream
from cljax.data.readers.files import read_npz
from cljax.data.splits import TEST
from cljax.io import atomic

FORMAT = 1


def of_stream(stream: Stream) -> list[Domain]:
    """Each domain that has a test split, as a data set of those examples as the model gets them."""
    found = []
    for domain in stream.numbering.domains:
        if TEST in domain.dataset.split:
            source, rows = domain.dataset, domain.rows("test")
            targets = None if source.targets is None else source.targets[rows]
            data = _dataset(domain.name, domain.viewed(source.x[rows]), source.y[rows], targets)
            found.append(replace(domain, dataset=data, pixels=None))
    return found


def write(path: Path, domains: Sequence[Domain]) -> None:
    names = [
        {"name": d.name, "numbered_name": d.numbered_name, "classes": d.classes} for d in domains
    ]
    arrays = {"format": np.array(FORMAT), "domains": np.array(json.dumps(names))}
    for index, domain in enumerate(domains):
        for part in ("x", "y", "targets"):
            if (array := getattr(domain.dataset, part)) is not None:
                arrays[f"{index}.{part}"] = array
    with atomic.writing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read(path: Path, regression: bool) -> list[Domain]:
    number, names = read_npz(path, ("format", "domains"))
    if number > FORMAT:
        raise InputError(f"{path} has format {number}: upgrade cljax to open it")
    found = []
    for index, each in enumerate(json.loads(names.item())):
        parts = read_npz(
            path, [f"{index}.{part}" for part in ("x", "y", "targets")[: 2 + regression]]
        )
        each["classes"] = tuple(each["classes"])
        found.append(Domain(dataset=_dataset(each["name"], *parts), **each))
    return found


def _dataset(name: str, x: np.ndarray, y: np.ndarray, targets: np.ndarray | None = None) -> Dataset:
    """Its classes have no names until a run numbers them."""
    split = np.full(len(y), TEST, np.int8)
    return Dataset(name=name, x=x, y=y, split=split, class_names=(), targets=targets)
