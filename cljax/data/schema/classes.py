"""Labels of any Python type, and the classes that they name.

A class is known by its name, which is text, so that a file and a program can mean the same class.
A program gets back the label that it gave.
"""

import datetime
import decimal
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays

_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    decimal.Decimal: (str, decimal.Decimal),
    np.datetime64: (str, np.datetime64),
}


def as_array(labels: Any) -> np.ndarray:
    """An array that holds each label as it was given."""
    if isinstance(labels, set | frozenset | range):
        labels = list(labels)
    if isinstance(labels, list | tuple) and not _share_a_dtype(labels):
        return np.fromiter(labels, object, len(labels))
    return np.asarray(labels)


def sorting(labels: Sequence[Any]) -> np.ndarray:
    """The order of the labels once they are sorted, or their own order if they cannot be."""
    try:
        return np.array(sorted(range(len(labels)), key=labels.__getitem__), int)
    except TypeError:
        return np.arange(len(labels))


def completed(names: Sequence[str], labels: Sequence[Any], numbered: bool) -> list[Any]:
    """A label for every class. One that only files have named is a whole number, or its name."""
    given = [*labels, *[None] * (len(names) - len(labels))]
    are_numbers = numbered and all(map(_spells_an_integer, names))
    return [
        label if label is not None else int(name) if are_numbers else name
        for name, label in zip(names, given, strict=True)
    ]


def with_new(
    names: Sequence[str], labels: Sequence[Any], new: Sequence[Any]
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The classes' names and labels, once some distinct labels that they lack are added.

    Args:
        labels: None for a class that only files have named. It takes a new label of its name.
    """
    by_name = dict.fromkeys(names) | dict(zip(names, labels, strict=False))
    for label in new:
        name = arrays.label_name(label)
        if by_name.get(name) is not None:
            raise InputError(
                f"the label {plain(label)!r} is not {plain(by_name[name])!r}, but is written "
                "like it: give them alike, or further apart"
            )
        by_name[name] = label
    arrays.check_classes("y", len(by_name))
    added = list(map(arrays.label_name, new))
    arrays.refuse_alike({"the earlier data": names, "y": added})
    return tuple(by_name), tuple(by_name.values())


def check(label: Any, row: int, *, declared: bool) -> None:
    """Refuses what is no label. A fraction is one only if it is `declared` a class."""
    is_float = isinstance(label, float | np.floating)
    if _is_gap(label) or (is_float and np.isinf(label)) or not arrays.label_name(label):
        raise InputError(f"row {row} of y has {plain(label)!r} for its label: fill or remove it")
    if is_float and label % 1 and not declared:
        raise InputError(
            f"y looks continuous, with {label} in row {row}: if these are classes, name them in "
            "partial_fit's classes=, or give them as strings"
        )


def to_json(label: Any) -> Any:
    """A label as JSON that keeps its type."""
    label = plain(label)
    if label is None or type(label) in (str, int, float, bool):
        return label
    if type(label) is tuple:
        return [to_json(each) for each in label]
    if type(label) not in _AS_TEXT:
        raise InputError(
            f"a label of type {type(label).__name__} cannot be saved without pickle: "
            "train on strings or numbers"
        )
    write, _ = _AS_TEXT[type(label)]
    return {type(label).__name__: write(label)}


def from_json(stored: Any) -> Any:
    if isinstance(stored, dict):
        [(type_name, text)] = stored.items()
        readers = {kind.__name__: read for kind, (_, read) in _AS_TEXT.items()}
        return readers[type_name](text)
    return tuple(map(from_json, stored)) if isinstance(stored, list) else stored


def plain(label: Any) -> Any:
    is_scalar = isinstance(label, np.generic) and not isinstance(label, np.datetime64)
    return label.item() if is_scalar else label


def _share_a_dtype(labels: Sequence[Any]) -> bool:
    """NumPy would turn mixed labels into one type, an IntEnum's into int, and tuples into rows."""
    kinds = {type(plain(label)) for label in labels}
    return len(kinds) == 1 and kinds <= {str, int, float, bool, complex, list, np.datetime64}


def _spells_an_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and str(int(name)) == name


def _is_gap(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA is neither true nor false.
        return True
