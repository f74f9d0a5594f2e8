"""Labels of any type, and the numbers that a learner knows them by."""

import datetime
import decimal
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from cljax.checks import InputError
from cljax.data.arrays import check_classes

_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    decimal.Decimal: (str, decimal.Decimal),
}


@dataclass(frozen=True, eq=False)
class ClassTable:
    """The labels in the order of their arrival, which is that of the learner's outputs."""

    labels: np.ndarray

    @functools.cached_property
    def numbers(self) -> dict[Any, int]:
        return {label: number for number, label in enumerate(self.labels)}

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The numbers of the labels once they are sorted, if they can be."""
        try:
            return np.argsort(self.labels, kind="stable")
        except TypeError:
            return np.arange(len(self.labels))

    def with_labels(self, y: np.ndarray, *, declared: bool = False) -> "ClassTable":
        """The table with any new labels. A fraction is a class only if it is `declared` one."""
        try:
            rows = {label: row for row, label in enumerate(y) if label not in self.numbers}
        except TypeError as error:
            raise InputError(f"y has an {error}: give one hashable label a row") from error
        if not rows:
            return self
        for label, row in rows.items():
            is_float = isinstance(label, float | np.floating)
            if _is_gap(label) or (is_float and np.isinf(label)):
                raise InputError(f"row {row} of y has {label} for its label: fill or remove it")
            if is_float and label % 1 and not declared:
                raise InputError(
                    f"y looks continuous, with {label} in row {row}: if these are classes, name "
                    "them in partial_fit's classes=, or give them as strings"
                )
        check_classes("y", len(self.labels) + len(rows))
        new = y[list(rows.values())]
        new = new[ClassTable(new).order]
        parts = [self.labels, new] if len(self.labels) else [new]
        if len({part.dtype.kind.replace("u", "i") for part in parts}) > 1:
            parts = [part.astype(object) for part in parts]
        return ClassTable(np.concatenate(parts))

    def numbered(self, y: np.ndarray) -> np.ndarray:
        return np.array([self.numbers[label] for label in y], np.int32)


def as_labels(y: Any, name: str = "y") -> np.ndarray:
    """An array [N] that holds each label as it was given."""
    if y is None:
        raise InputError("Classifier requires y to be passed, but the target y is None")
    if isinstance(y, set | frozenset | range):
        y = list(y)
    kinds = set(map(type, y)) if isinstance(y, list | tuple) else set()
    if len(kinds) > 1 or any(issubclass(kind, tuple) for kind in kinds) or _has_subclass(kinds):
        return _objects(list(y))
    found = np.asarray(y)
    if found.ndim == 2 and found.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected: use y.ravel()"
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        found = found[:, 0]
    if found.dtype.kind == "c":
        raise InputError(f"Complex data not supported in {name}: give the labels as strings")
    if found.ndim != 1:
        raise InputError(f"{name} should be a 1d array, not {found.shape}: give a list of labels")
    return found


def to_plain(label: Any) -> Any:
    """A label of an array of objects, as JSON that keeps its type."""
    label = label.item() if isinstance(label, np.generic) else label
    if type(label) in (str, int, float, bool):
        return label
    if type(label) is tuple:
        return [to_plain(each) for each in label]
    if type(label) not in _AS_TEXT:
        raise InputError(
            f"a label of type {type(label).__name__} cannot be saved without pickle: "
            "train on strings or numbers"
        )
    return {type(label).__name__: _AS_TEXT[type(label)][0](label)}


def from_plain(stored: list[Any]) -> np.ndarray:
    """Undoes `to_plain` for each of some labels."""
    readers = {kind.__name__: pair[1] for kind, pair in _AS_TEXT.items()}

    def label(value: Any) -> Any:
        if isinstance(value, dict):
            [(kind, text)] = value.items()
            return readers[kind](text)
        return tuple(map(label, value)) if isinstance(value, list) else value

    return _objects([label(value) for value in stored])


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _has_subclass(kinds: set[type]) -> bool:
    """Whether NumPy would turn such labels, as it does an IntEnum's, into their base type."""
    own = kinds - {str, int, bool}
    return any(issubclass(kind, str | int) and not issubclass(kind, np.generic) for kind in own)


def _is_gap(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA is neither true nor false.
        return True
