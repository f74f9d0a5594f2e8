"""Tells whether labels that were given in Python are several an example, and in which form."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays


class LabelSets(NamedTuple):
    """Each example's labels, and all the labels that were named, which a matrix may never set."""

    rows: list[list[Any]]
    labels: list[Any]
    is_matrix: bool


def sets_in(y: Any, *, known: Any = None, lists: bool = False) -> LabelSets | None:
    """From lists of labels or an indicator matrix. Single labels give None.

    Args:
        known: The labels so far, if examples are known to have several. An array's first columns
            are theirs, and a single label is a list of one.
        lists: Whether lists that hold only 0 and 1 are still lists of labels.
    """
    y = y.toarray() if hasattr(y, "toarray") else y
    if getattr(y, "ndim", 1) == 2 or hasattr(y, "columns"):
        return _of_matrix(y, known) if y.shape[1] > 1 or known is not None else None
    if not hasattr(y, "__len__") or isinstance(y, str) or not getattr(y, "ndim", 1):
        return None
    if known is None and not (len(y) and _is_list(next(iter(y)))):
        return None
    rows = [np.asarray(r).tolist() if isinstance(r, np.ndarray) else r for r in y]
    rows = [list(row) if _is_list(row) else [row] for row in rows]
    try:
        labels = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    except TypeError as error:
        raise InputError(f"y has an {error}: give a list of labels for each row") from error
    lengths = set(map(len, rows))
    if known is None and lengths == {1} and not isinstance(labels[0], str):
        return None  # A column of single labels.
    if not lists and len(lengths) == 1 and min(lengths) > 1 and {*labels} <= {0, 1}:
        return _of_matrix(np.array(rows), known)
    return LabelSets(rows, labels, is_matrix=False)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | set) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _of_matrix(y: Any, known: Any) -> LabelSets:
    marks = np.asarray(y)
    if not arrays.are_indicators(marks):
        raise InputError(
            f"y has the shape {marks.shape}: give one label a row, lists of labels, or 0 and 1"
        )
    labels = list(getattr(y, "columns", [] if known is None else known))
    unused = (number for number in itertools.count(len(labels)) if number not in labels)
    labels += itertools.islice(unused, max(marks.shape[1] - len(labels), 0))
    rows = [[labels[column] for column in np.flatnonzero(row)] for row in marks]
    return LabelSets(rows, labels, is_matrix=True)
