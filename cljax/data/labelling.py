"""A source's labels, checked and numbered, and its split into training and test examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from cljax.checks import InputError
from cljax.data import arrays, splits
from cljax.data.readers.contents import Contents, Options
from cljax.data.splits import SPLITS


@dataclass(frozen=True, kw_only=True, eq=False)
class Labelling:
    """All of a `Dataset` but its inputs.

    Attributes:
        indicators: Which labels each example has, if it may have several [N, C]. `y` is then 0.
        split_made: How the split was made, if the data came without a suitable one.
    """

    name: str
    y: np.ndarray
    split: np.ndarray
    class_names: tuple[str, ...]
    targets: np.ndarray | None = None
    indicators: np.ndarray | None = None
    split_made: str | None = None


L = TypeVar("L", bound=Labelling)


def of_source(source: Contents, options: Options) -> Labelling:
    """Where the source's own split is absent or does not suit, one is made, and noted in it."""
    where, y = source.where, arrays.as_array(source.where, source.y)
    _check_lengths(source, y)
    if options.several_labels:
        return _of_several(source, options)
    class_names, targets = source.class_names, None
    if options.regression:
        if y.dtype.kind not in "biuf":
            raise InputError(f"{where}'s targets must be numbers for regression, not {y.dtype}")
        targets = arrays.inputs_from(f"{where}'s targets", y.astype(np.float64), images=False)
        y = np.zeros(len(y), int) if source.groups is None else np.asarray(source.groups)
        class_names = None
    if class_names is None:
        y, class_names = arrays.labels_from(where, y)
    elif y.ndim > 1 or y.dtype.kind not in "biuf":
        raise InputError(f"the labels of {where} must be indices into its class_names")
    arrays.check_classes(where, len(class_names))
    names = tuple(str(value) for value in class_names)
    arrays.refuse_rows(where, ~np.isin(y, range(len(names))), "has a label with no class name")
    y = y.astype(np.int32)
    split = _codes(where, source.split, len(y))
    tested, trained = (np.unique(y[split == part]) for part in (splits.TEST, splits.TRAIN))
    if len(tested) == 1 < len(trained) and tested[0] not in trained and not options.regression:
        raise InputError(
            f"every test example of {where} has the class {names[tested[0]]!r}, which no training "
            "example has: label them, or move them out"
        )
    found = Labelling(name=source.name, y=y, split=split, class_names=names, targets=targets)
    return _with_split(source, found, options)


def classes_by_split(where: str, data: Labelling) -> dict[str, Sequence[str]]:
    """The classes in each part of a data set's own split, under a name for errors."""
    if data.split_made or not data.split.any() or data.indicators is not None:
        return {where: data.class_names}
    return {
        f"the {split} split of {where}": [
            data.class_names[y] for y in np.unique(data.y[data.split == i])
        ]
        for i, split in enumerate(SPLITS)
    }


def counts_of(data: Labelling) -> np.ndarray:
    """How many examples each class has."""
    if data.indicators is not None:
        return data.indicators.sum(0)
    return np.bincount(data.y, minlength=len(data.class_names))


def renumbered(data: L, class_names: Sequence[str]) -> L:
    """Labels that index other names, among which are all of their own."""
    numbers = {name: number for number, name in enumerate(class_names)}
    places = np.array([numbers[name] for name in data.class_names], np.int32)
    if data.indicators is None:
        return replace(data, y=places[data.y], class_names=tuple(class_names))
    indicators = np.zeros((len(data.y), len(class_names)), bool)
    indicators[:, places] = data.indicators
    return replace(data, indicators=indicators, class_names=tuple(class_names))


def part_of(data: L, rows: np.ndarray) -> L:
    by_row = {name: each for name, each in vars(data).items() if isinstance(each, np.ndarray)}
    return replace(data, **{name: each[rows] for name, each in by_row.items()})


def _of_several(source: Contents, options: Options) -> Labelling:
    """A source with one label an example may follow one that had several."""
    if source.has_several_labels:
        indicators = np.asarray(source.y, bool)
        names = range(indicators.shape[1]) if source.class_names is None else source.class_names
    else:
        single = of_source(source, replace(options, several_labels=False, test_share=0))
        names = single.class_names
        indicators = single.y[:, None] == np.arange(len(names))
    if len(names) != indicators.shape[1]:
        raise InputError(f"{source.where} needs a class name for each column of its labels")
    found = Labelling(
        name=source.name,
        y=np.zeros(len(indicators), np.int32),
        split=_codes(source.where, source.split, len(indicators)),
        class_names=tuple(map(str, names)),
        indicators=indicators,
    )
    return _with_split(source, found, options)


def _check_lengths(source: Contents, y: np.ndarray) -> None:
    shapes = {"inputs": (len(source),) if source.x is None else source.x.shape, "labels": y.shape}
    for part, values in (("splits", source.split), ("groups", source.groups)):
        if values is not None:
            shapes[part] = np.shape(values)
    is_empty = not (shapes["inputs"] and all(shapes["inputs"]))
    if is_empty or y.ndim > 2 or len({shape[:1] for shape in shapes.values()}) > 1:
        found = ", ".join(f"{part} {shape}" for part, shape in shapes.items())
        raise InputError(
            f"{source.where} needs one label for each input, but the shapes are {found}"
        )


def _with_split(source: Contents, data: Labelling, options: Options) -> Labelling:
    is_split = splits.suits(data.y, data.split, options.split_by)
    if is_split or options.ordered or not options.test_share:
        return data
    seed = options.split_seed
    if options.split_by == "class":
        ways = 1 if options.regression else options.ways
        split = splits.by_class(source.where, data.y, seed, ways)
    else:
        smallest = 2 if options.regression else options.smallest_tested
        split = splits.by_example(source.where, data.y, seed, options.test_share, smallest)
        if 1 < np.bincount(data.y)[data.y].min() < smallest:
            source.notes.append(f"a class of under {smallest} examples gives up none for testing")
    if data.split.any() and len(np.unique(data.split)) > 1:
        source.notes.append(f"the split that {source.where} came with does not suit")
    if not split.any():
        return replace(data, split=split)
    made = f"by {options.split_by or 'example'}, with seed {seed}"
    source.notes.append(f"a split is made {made}")
    return replace(data, split=split, split_made=made)


def _codes(name: str, split: npt.ArrayLike | None, count: int) -> np.ndarray:
    if split is None:
        return np.zeros(count, np.int8)
    words, rows = np.unique(np.asarray(split).astype(str), return_inverse=True)
    known = [splits.SPELLINGS.get(word.strip().lower()) for word in words]
    codes = np.array([SPLITS.index(word) if word else -1 for word in known], np.int8)[rows]
    arrays.refuse_rows(name, codes < 0, "has a split other than train, val or test")
    return codes if "test" in known else codes * np.int8(2)
