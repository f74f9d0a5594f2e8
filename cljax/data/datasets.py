"""Labelled examples in host memory, and domains, which are views of them."""

import functools
import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from cljax.checks import Count, InputError, Natural, Probability, checked
from cljax.data import arrays, labelling, limits, splits
from cljax.data.labelling import Labelling
from cljax.data.readers.contents import Contents, Options
from cljax.data.schema.schema import Schema
from cljax.data.splits import SPLITS, SplitBy


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset(Labelling):
    """N labelled examples. Make one with `dataset`, which checks it.

    Attributes:
        x: Inputs [N, ...], uint8, float32, or int32 for ids. Images are [N, H, W, C].
        y: Labels from 0 [N].
        split: Each example's index into ("train", "val", "test") [N].
        class_names: The name of each label.
        targets: For regression, the quantities [N, T]. `y` is then each example's group.
        gaps: Which of a table's values were gaps before they were filled [N, D], if any were.
        keys: A hash of the texts or images that an encoder was given for each example [N].
        schema: What it was read by, if it came from `read` or `load`.
        fingerprint: A hash of what an encoder was given. It stands for `x` in the summary, since
            features are rounded differently from one machine to the next.
    """

    x: np.ndarray
    gaps: np.ndarray | None = None
    keys: np.ndarray | None = None
    schema: Schema | None = field(default=None, repr=False)
    fingerprint: str = ""

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of a table's features."""
        return self.schema.feature_names if self.schema else None

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The data's size and hash."""
        digest = hashlib.sha256(repr((self.x.shape, self.x.dtype.name)).encode())
        for array in (
            np.frombuffer(self.fingerprint.encode(), np.uint8) if self.fingerprint else self.x,
            self.y if self.indicators is None else self.indicators,
            self.split,
            self.y[:0] if self.targets is None else self.targets,
        ):
            for rows in limits.blocks(array):
                digest.update(np.ascontiguousarray(array[rows]).data)
        sizes = {name: int(np.sum(self.split == index)) for index, name in enumerate(SPLITS)}
        found = {"examples": sizes, "shape": list(self.x.shape[1:]), "sha256": digest.hexdigest()}
        return found | ({"split_made": self.split_made} if self.split_made else {})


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

    @property
    def is_untested(self) -> bool:
        """Whether it has no test examples, since no split was made or its classes are small."""
        data = self.dataset
        if not data.split_made:
            return not data.split.any()
        return not np.isin(data.y[data.split == splits.TEST], self.classes).any()

    def viewed(self, x: np.ndarray) -> np.ndarray:
        """Some of the data set's inputs, with their pixels rearranged."""
        if self.pixels is None:
            return x
        return np.where(self.pixels < 0, 0, x.reshape(len(x), -1)[:, self.pixels]).reshape(x.shape)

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


@checked
def dataset(
    x: npt.ArrayLike,
    y: npt.ArrayLike,
    split: npt.ArrayLike | None = None,
    *,
    name: str = "data",
    class_names: Sequence[str] | None = None,
    regression: bool = False,
    groups: npt.ArrayLike | None = None,
    images: bool = True,
    ids: bool | None = None,
    split_by: SplitBy = None,
    split_seed: Natural = 0,
    ways: Count = 5,
) -> Dataset:
    """Checks arrays, and makes a `Dataset` of them. A memory-mapped `x` stays on the disk.

    Args:
        x: Inputs [N, ...]. Bytes are read as 0 to 1, and other numbers as they are.
        y: Labels [N]. Without `class_names`, any values or one-hot rows, numbered in sorted order.
        split: "train", "val" or "test" for each example [N]. With no "test", "val" takes its place.
        class_names: The names of labels 0, 1 and so on.
        regression: Take `y` as quantities [N] or [N, T].
        groups: For regression, the function that each example belongs to [N]. An episode draws
            from one group, as it would from a class.
        images: Read `x` of 3 or 4 axes as images. Channels go last, and values that are whole
            numbers up to 255, or those over 255, become bytes.
        ids: Keep `x` as int32, for an embedding. By default only int32 of one or two axes is.
        split_by: "example" tests on the training classes, as a stream of batches needs, and
            "class" on others, as episodes need. If `split` is absent or of the other kind, a
            seeded one replaces it. By default any split stands, and none means "example".
        ways: The fewest classes in a part of a split by class. Regression needs one.
    """
    if split_by not in (None, "example", "class"):
        raise InputError(f"split_by must be example or class, not {split_by!r}")
    x = arrays.as_array(name, x)
    source = Contents(
        name=name, where=name, x=x, y=y, split=split, groups=groups, class_names=class_names
    )
    if x.ndim and x.size:
        x = _inputs(name, x, images, x.dtype == np.int32 and x.ndim <= 2 if ids is None else ids)
    options = Options(regression=regression, split_by=split_by, split_seed=split_seed, ways=ways)
    labels = labelling.of_source(source, options)
    if not regression:
        arrays.refuse_alike(labelling.classes_by_split(name, labels))
    return Dataset(**vars(labels), x=x)


def _inputs(name: str, x: np.ndarray, images: bool, ids: bool) -> np.ndarray:
    laid_out = arrays.laid_out(name, x, images and not ids)
    if ids:
        return arrays.to_ids(name, laid_out)
    if laid_out.ndim < 4 and (blurred := np.flatnonzero(arrays.origins([laid_out]))).size:
        warnings.warn(
            f"float32 cannot tell the values of feature {blurred[0]} of {name} apart: subtract "
            "their first value, or use `read`, which does",
            stacklevel=4,
        )
    return arrays.inputs_from(name, x, images)


@checked
def with_validation(data: Dataset, *, fraction: Probability = 0.1, seed: Natural = 0) -> Dataset:
    """Moves a random `fraction` of each class's training examples to the validation split."""
    rng, split = np.random.default_rng(seed), data.split.copy()
    for rows in splits.rows_by_class(data.y):
        rows = rows[data.split[rows] == splits.TRAIN]
        split[rng.permutation(rows)[: round(fraction * len(rows))]] = splits.VAL
    return replace(data, split=split)


def with_validation_classes(data: Dataset) -> Dataset:
    """Validates on the last sixth of the training classes, since neighbours may be related."""
    classes = np.unique(data.y[data.split == splits.TRAIN])
    moved = np.isin(data.y, classes[len(classes) - len(classes) // 6 :])
    return replace(data, split=np.where(moved, splits.VAL, data.split).astype(data.split.dtype))


@checked
def subsampled(data: Dataset, *, examples: Count, seed: Natural = 0) -> Dataset:
    """Keeps at most `examples` of each split, chosen at random."""
    return labelling.part_of(data, some_rows(data, examples, seed))


def some_rows(data: Labelling, examples: int, seed: int | None) -> np.ndarray:
    """At most `examples` rows of each split: at random, or the first if there is no `seed`."""
    order: Any = np.asarray if seed is None else np.random.default_rng(seed).permutation
    kept = [order(np.flatnonzero(data.split == split))[:examples] for split in range(len(SPLITS))]
    return np.sort(np.concatenate(kept))
