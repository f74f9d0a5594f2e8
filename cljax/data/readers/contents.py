"""What every reader is told, and what it gives back before any choice is made."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cljax.checks import Count, InputError, Natural, Share, require, rule_of
from cljax.data import arrays
from cljax.data.readers.images import Picture
from cljax.data.splits import SplitBy

if TYPE_CHECKING:
    from cljax.data.readers.frames import Frame

LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices that a user may make in reading. `cljax.data.read` describes each."""

    split_by: SplitBy = None
    split_seed: Natural = 0
    test_share: Share = 0.2
    smallest_tested: Count = 2
    ways: Count = 5
    regression: bool = False
    several_labels: bool = False
    ordered: bool = False
    standardize: bool = True
    inputs: Literal["auto", "images", "sequences", "ids"] = "auto"
    image_size: Natural = 0
    class_depth: Natural = 0
    domain_folders: bool = False
    label_column: str = ""
    label_columns: Sequence[str] = ()
    label_separator: str = ""
    text_column: str = ""
    time_column: str = ""
    domain_column: str = ""
    category_columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    header: Literal["auto", "yes", "no"] = "auto"
    decimal: Literal["auto", "point", "comma"] = "auto"
    date_order: Literal["auto", "day", "month"] = "auto"
    quotes: Literal["auto", "yes", "no"] = "auto"
    encoding: str = ""

    def changed(self, **given: Any) -> "Options":
        annotations = {each.name: each.type for each in dataclasses.fields(self)}
        for name, value in given.items():
            require("reading option", name, annotations)
            if name.endswith("_columns"):
                given[name] = (value,) if isinstance(value, str) else tuple(map(str, value))
            elif name.endswith("_column"):
                given[name] = str(value)
            elif rule := rule_of(annotations[name]):
                rule.check(name, value)
        given["ordered"] = bool(given.get("ordered", self.ordered) or given.get("time_column"))
        return dataclasses.replace(self, **given)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that the user has named."""
        single = (self.label_column, self.text_column, self.time_column, self.domain_column)
        return tuple(filter(None, (*single, *self.category_columns, *self.ignore_columns)))


@dataclass(kw_only=True, eq=False)
class Contents:
    """The examples of one domain of one source. They are in `x`, `pictures` or `frames`.

    Attributes:
        name: What its data set will be called.
        where: What errors call it.
        y: Labels of any type, or indices into `class_names`. Booleans [N, C] are several labels.
        ids, quantities: Whether the source itself says that `x`, or `y`, holds those.
        notes: What was guessed or passed over, to be shown to the user.
    """

    name: str
    where: str
    x: np.ndarray | None = None
    pictures: Sequence[Picture] = ()
    frames: Sequence["Frame"] = ()
    y: Any = None
    split: Any = None
    groups: Any = None
    class_names: Sequence[str] | None = None
    ids: bool = False
    quantities: bool = False
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        if self.frames:
            return sum(map(len, self.frames))
        return len(self.pictures if self.x is None else self.x)

    @property
    def has_several_labels(self) -> bool:
        """Rows of 0 and 1 that all have one 1 are single labels, unless they name their classes."""
        y = np.asarray(self.y)
        if not arrays.are_indicators(y):
            return False
        is_named = y.dtype == bool and self.class_names is not None
        return is_named or (y.shape[1] > 1 and bool((y.sum(1) != 1).any()))

    def inputs_of(self, rows: np.ndarray) -> "Contents":
        """The inputs of some rows, which are in ascending order."""
        starts = np.cumsum([0, *map(len, self.frames)])
        frames = [
            frame[rows[(rows >= start) & (rows < start + len(frame))] - start]
            for frame, start in zip(self.frames, starts, strict=False)
        ]
        pictures = [self.pictures[row] for row in rows] if self.pictures else ()
        x = None if self.x is None else self.x[rows]
        return Contents(name=self.name, where=self.where, x=x, pictures=pictures, frames=frames)


def joined(name: object, parts: dict[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    """The inputs and labels of each split, as one set, with training examples first."""
    order = sorted(parts, key=lambda split: split != "train")
    xs, ys = zip(*(parts[split] for split in order), strict=True)
    if len({(x.shape[1:], x.dtype) for x in xs}) > 1 or list(map(len, xs)) != list(map(len, ys)):
        found = ", ".join(f"{s}: {x.dtype} {x.shape} and {y.shape}" for s, (x, y) in parts.items())
        raise InputError(f"the inputs and labels of {name} disagree ({found})")
    split = np.repeat(order, [len(y) for y in ys])
    return {"x": arrays.concatenated(name, xs), "y": np.concatenate(ys), "split": split}
