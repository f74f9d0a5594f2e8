"""Labelled examples in host memory, and domains, which are views of them."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cljax.checks import Count, InputError, Natural, Probability, checked

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """N labelled examples. Make one with `dataset`, which checks it.

    Attributes:
        x: Inputs [N, ...], uint8 or float32. Images are [N, H, W, C].
        y: Labels from 0 [N].
        split: Each example's index into ("train", "val", "test") [N].
        class_names: The name of each label.
    """

    name: str
    x: np.ndarray
    y: np.ndarray
    split: np.ndarray
    class_names: tuple[str, ...]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The data's size and hash."""
        digest = hashlib.sha256(repr((self.x.shape, self.x.dtype.name)).encode())
        for array in (self.x, self.y, self.split):
            digest.update(np.ascontiguousarray(array).data)
        sizes = {name: int(np.sum(self.split == index)) for index, name in enumerate(SPLITS)}
        return {"examples": sizes, "shape": list(self.x.shape[1:]), "sha256": digest.hexdigest()}


@dataclass(frozen=True, kw_only=True, eq=False)
class Domain:
    """Some classes of a data set, with their pixels rearranged in one fixed way.

    Attributes:
        classes: The labels that belong to the domain.
        pixels: For each entry of a flattened input, the entry that it is read from, or -1 for
            zero. None leaves inputs as they are.
    """

    name: str
    dataset: Dataset
    classes: tuple[int, ...]
    pixels: np.ndarray | None = None

    def rows(self, split: str) -> np.ndarray:
        """The data set's rows that are in this domain and in `split`."""
        if split not in SPLITS:
            raise InputError(f"a split is one of {', '.join(SPLITS)}, not {split!r}")
        member = np.zeros(len(self.dataset.class_names), bool)
        member[list(self.classes)] = True
        rows = np.flatnonzero(member[self.dataset.y] & (self.dataset.split == SPLITS.index(split)))
        if not len(rows):
            raise InputError(f"{self.name} has no {split} examples")
        return rows.astype(np.int32)


def dataset(
    x: np.ndarray,
    y: np.ndarray,
    split: Sequence[str] | np.ndarray,
    *,
    name: str = "data",
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """Checks arrays, and makes a `Dataset` of them.

    Args:
        x: Inputs [N, ...]. Bytes are read as 0 to 1, and other numbers as they are.
        y: Labels [N]. Without `class_names`, any values: they are numbered in sorted order.
        split: "train", "val" or "test" for each example [N].
        class_names: The names of labels 0, 1 and so on.
    """
    x, y, split = np.asarray(x), np.asarray(y), np.asarray(split)
    if x.ndim < 2 or not x.size or not y.shape == split.shape == x.shape[:1]:
        raise InputError(
            f"{name} needs inputs [N, ...] with N labels and N splits, "
            f"but their shapes are {x.shape}, {y.shape} and {split.shape}"
        )
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name}'s inputs must be numbers, not {x.dtype}")
    if x.dtype != np.uint8:
        x = x.astype(np.float32)
        _refuse_rows(name, ~np.isfinite(x).reshape(len(x), -1).all(1), "is not finite")
    _refuse_rows(name, y != y, "has NaN for its label")
    _refuse_rows(name, ~np.isin(split, SPLITS), "has a split other than train, val or test")
    if class_names is None:
        values, y = np.unique(y, return_inverse=True)
        class_names = values.tolist()
    _refuse_rows(name, ~np.isin(y, np.arange(len(class_names))), "has a label with no class name")
    codes = ((split == "val") + 2 * (split == "test")).astype(np.int8)
    names = tuple(str(value) for value in class_names)
    return Dataset(name=name, x=x, y=y.astype(np.int32), split=codes, class_names=names)


@checked
def with_validation(data: Dataset, *, fraction: Probability = 0.1, seed: Natural = 0) -> Dataset:
    """Moves a random `fraction` of each class's training examples to the validation split."""
    rng, split = np.random.default_rng(seed), data.split.copy()
    for label in range(len(data.class_names)):
        rows = np.flatnonzero((data.y == label) & (data.split == 0))
        split[rng.permutation(rows)[: round(fraction * len(rows))]] = 1
    return replace(data, split=split)


@checked
def subsampled(data: Dataset, *, examples: Count, seed: Natural = 0) -> Dataset:
    """Keeps at most `examples` of each split, chosen at random."""
    rng = np.random.default_rng(seed)
    kept = [rng.permutation(np.flatnonzero(data.split == s))[:examples] for s in range(len(SPLITS))]
    rows = np.sort(np.concatenate(kept))
    return replace(data, x=data.x[rows], y=data.y[rows], split=data.split[rows])


def _refuse_rows(name: str, bad: np.ndarray, fault: str) -> None:
    if bad.any():
        raise InputError(f"row {np.argmax(bad)} of {name} {fault}")
