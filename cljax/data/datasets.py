"""Labelled examples in host memory, and domains, which are views of them."""

import functools
import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt

from cljax.checks import Count, InputError, Natural, Probability, checked
from cljax.data import arrays, limits, splits
from cljax.data.splits import SPLITS

if TYPE_CHECKING:
    from cljax.data.schema import Schema

SplitBy = Literal["example", "class"] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """N labelled examples. Make one with `dataset`, which checks it.

    Attributes:
        x: Inputs [N, ...], uint8, float32, or int32 for ids. Images are [N, H, W, C].
        y: Labels from 0 [N].
        split: Each example's index into ("train", "val", "test") [N].
        class_names: The name of each label.
        targets: For regression, the quantities [N, T]. `y` is then each example's group.
        columns: The names of a table's features.
        split_made: How the split was made, if the data came without a suitable one.
        schema: What it was read by, if it came from `read` or `load`.
        fingerprint: A hash of what an encoder was given. It stands for `x` in the summary, since
            features are rounded differently from one machine to the next.
    """

    name: str
    x: np.ndarray
    y: np.ndarray
    split: np.ndarray
    class_names: tuple[str, ...]
    targets: np.ndarray | None = None
    columns: tuple[str, ...] | None = None
    split_made: str | None = None
    schema: "Schema | None" = field(default=None, repr=False)
    fingerprint: str = ""

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The data's size and hash."""
        digest = hashlib.sha256(repr((self.x.shape, self.x.dtype.name)).encode())
        for array in (
            np.frombuffer(self.fingerprint.encode(), np.uint8) if self.fingerprint else self.x,
            self.y,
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
        numbered_name: A second name, with classes by their labels, such as "classes 0-1".
    """

    name: str
    dataset: Dataset
    classes: tuple[int, ...]
    pixels: np.ndarray | None = None
    numbered_name: str = ""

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
    x = as_array(name, x)
    shape = x.shape
    if x.ndim and x.size:
        x = _inputs(name, x, images, x.dtype == np.int32 and x.ndim <= 2 if ids is None else ids)
    data = labelled(
        name,
        shape,
        y,
        split,
        class_names=class_names,
        groups=groups,
        regression=regression,
        split_by=split_by,
        split_seed=split_seed,
        ways=ways,
    )
    if not regression:
        arrays.refuse_alike(classes_by_split(name, data))
    return replace(data, x=x)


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


def labelled(
    name: str,
    shape: tuple[int, ...],
    y: npt.ArrayLike,
    split: npt.ArrayLike | None,
    *,
    class_names: Sequence[str] | None,
    groups: npt.ArrayLike | None,
    regression: bool,
    split_by: SplitBy,
    split_seed: int,
    ways: int,
    test_share: float = 0.2,
) -> Dataset:
    """A data set's labels and split, for inputs of `shape` that are still to come.

    With a `test_share` of 0, no split is made: the data keep their own, or are all for training.
    """
    y, targets = as_array(name, y), None
    lengths = {"inputs": shape[:1], "labels": y.shape[:1]}
    lengths |= {k: np.shape(v) for k, v in (("splits", split), ("groups", groups)) if v is not None}
    if not (shape and all(shape)) or y.ndim > 2 or len(set(lengths.values())) > 1:
        shapes = lengths | {"inputs": shape, "labels": y.shape}
        found = ", ".join(f"{part} {shape}" for part, shape in shapes.items())
        raise InputError(f"{name} needs one label for each input, but the shapes are {found}")
    if split_by not in (None, "example", "class"):
        raise InputError(f"split_by must be example or class, not {split_by!r}")
    if regression:
        if y.dtype.kind not in "biuf":
            raise InputError(f"{name}'s targets must be numbers for regression, not {y.dtype}")
        targets = arrays.inputs_from(f"{name}'s targets", y.astype(np.float64), images=False)
        y = np.zeros(len(y), int) if groups is None else np.asarray(groups)
        class_names, ways = None, 1
    if class_names is None:
        y, class_names = arrays.labels_from(name, y)
    elif y.ndim > 1 or y.dtype.kind not in "biuf":
        raise InputError(f"the labels of {name} must be indices into its class_names")
    arrays.check_classes(name, len(class_names))
    names = tuple(str(value) for value in class_names)
    arrays.refuse_rows(name, ~np.isin(y, range(len(names))), "has a label with no class name")
    y, codes, made = y.astype(np.int32), _codes(name, split, len(y)), None
    tested, trained = (np.unique(y[codes == part]) for part in (splits.TEST, splits.TRAIN))
    if len(tested) == 1 < len(trained) and tested[0] not in trained and not regression:
        raise InputError(
            f"every test example of {name} has the class {names[tested[0]]!r}, which no training "
            "example has: label them, or move them out"
        )
    if test_share and (split is None or not splits.suits(y, codes, split_by)):
        made = f"by {split_by or 'example'}, with seed {split_seed}"
        if split_by == "class":
            codes = splits.by_class(name, y, split_seed, ways)
        else:
            codes = splits.by_example(name, y, split_seed, test_share)
    x = np.empty((len(y), 0), np.float32)
    return Dataset(
        name=name, x=x, y=y, split=codes, class_names=names, targets=targets, split_made=made
    )


def classes_by_split(where: str, data: Dataset) -> dict[str, Sequence[str]]:
    """The classes in each part of a data set's own split, under a name for errors."""
    if data.split_made or not data.split.any():
        return {where: data.class_names}
    return {
        f"the {split} split of {where}": [
            data.class_names[y] for y in np.unique(data.y[data.split == i])
        ]
        for i, split in enumerate(SPLITS)
    }


def renumbered(data: Dataset, class_names: Sequence[str]) -> Dataset:
    """A data set whose labels index other names, among which are all of its own."""
    numbers = {name: number for number, name in enumerate(class_names)}
    y = np.array([numbers[name] for name in data.class_names], np.int32)[data.y]
    return replace(data, y=y, class_names=tuple(class_names))


@checked
def with_validation(data: Dataset, *, fraction: Probability = 0.1, seed: Natural = 0) -> Dataset:
    """Moves a random `fraction` of each class's training examples to the validation split."""
    rng, split = np.random.default_rng(seed), data.split.copy()
    for rows in splits.rows_by_class(data.y):
        rows = rows[data.split[rows] == splits.TRAIN]
        split[rng.permutation(rows)[: round(fraction * len(rows))]] = splits.VAL
    return replace(data, split=split)


@checked
def subsampled(data: Dataset, *, examples: Count, seed: Natural = 0) -> Dataset:
    """Keeps at most `examples` of each split, chosen at random."""
    return part_of(data, some_rows(data, examples, seed))


def some_rows(data: Dataset, examples: int, seed: int | None) -> np.ndarray:
    """At most `examples` rows of each split: at random, or the first if there is no `seed`."""
    order: Any = np.asarray if seed is None else np.random.default_rng(seed).permutation
    kept = [order(np.flatnonzero(data.split == split))[:examples] for split in range(len(SPLITS))]
    return np.sort(np.concatenate(kept))


def part_of(data: Dataset, rows: np.ndarray) -> Dataset:
    targets = None if data.targets is None else data.targets[rows]
    return replace(data, x=data.x[rows], y=data.y[rows], split=data.split[rows], targets=targets)


def as_array(name: str, values: npt.ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"the examples of {name} differ in shape: resize them") from error


def _codes(name: str, split: npt.ArrayLike | None, count: int) -> np.ndarray:
    if split is None:
        return np.zeros(count, np.int8)
    words, rows = np.unique(np.asarray(split).astype(str), return_inverse=True)
    known = [splits.SPELLINGS.get(word.strip().lower()) for word in words]
    codes = np.array([SPLITS.index(word) if word else -1 for word in known], np.int8)[rows]
    arrays.refuse_rows(name, codes < 0, "has a split other than train, val or test")
    return codes if "test" in known else codes * np.int8(2)
