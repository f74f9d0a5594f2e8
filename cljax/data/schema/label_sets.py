"""Reads several labels an example from a table: lists, separated words, or indicator columns."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cljax.checks import InputError
from cljax.data import arrays
from cljax.data.readers import cells
from cljax.data.readers.contents import LABEL_NAMES, Options
from cljax.data.readers.frames import Frame

_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_PRINTED_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED}),?)*\s*\]")
"""A list of strings, as pandas writes one into a text table."""


def gather(frame: Frame, options: Options, label: str) -> None:
    """Makes one column of lists, and the table's label, of any labels that are spread or listed.

    Args:
        label: What the model's earlier tables called theirs.
    """
    if options.label_columns:
        marks = np.stack([_indicator(frame, name) for name in options.label_columns], axis=1)
        names = np.array([frame.find(name) for name in options.label_columns])
        _replace(frame, list(names), ", ".join(names), [list(names[row]) for row in marks])
        return
    wanted = frame.label or options.label_column or label
    for name in [wanted] if wanted else LABEL_NAMES[:4]:
        spread = [n for n in frame.columns if re.fullmatch(rf"{re.escape(name)}\[\d+\]", n, re.I)]
        if spread and frame.find(name) is None:  # Lists of one length were read as columns.
            rows = list(zip(*(frame.columns[each].to_pylist() for each in spread), strict=True))
            if len(spread) > 1 and {value for row in rows for value in row} <= {0, 1}:
                rows = [tuple(np.flatnonzero(row)) for row in rows]
            _replace(frame, spread, spread[0].removesuffix("[0]"), rows)
        elif (own := frame.find(name)) and _holds_lists(frame, own):
            frame.label = own
        elif own and (printed := _printed_lists(frame, own)):
            frame.notes.append(f"column {own!r} holds lists, so an example may have several labels")
            _replace(frame, [own], own, printed)


def has_several(frames: Sequence[Frame], options: Options) -> bool:
    return bool(options.label_separator) or any(_holds_lists(f, f.label) for f in frames)


def indicators(frames: Sequence[Frame], options: Options) -> tuple[np.ndarray, tuple[str, ...]]:
    """Which labels each row has [N, C], and their names. An empty cell is a row with none."""
    rows: list[list[Any]] = []
    for frame in frames:
        if _holds_lists(frame, frame.label):
            rows += [row or [] for row in frame.cells(frame.label).to_pylist()]
        else:
            texts, mark = cells.as_text(frame, frame.label).to_pylist(), options.label_separator
            broken = ["\n" in text for text in texts]
            frame.refuse(frame.label, broken, "a label of several lines: check its quotes")
            rows += [text.split(mark) if mark else [text] for text in texts]
    rows = [[arrays.label_name(each) for each in row if each is not None] for row in rows]
    names = arrays.in_order(name for row in rows for name in row if name)
    arrays.refuse_alike({frames[0].name: names}, strict=True)
    arrays.check_classes(frames[0].name, len(names))
    numbers = {name: number for number, name in enumerate(names)}
    return arrays.indicators([[numbers[n] for n in row if n] for row in rows], len(names)), names


def _holds_lists(frame: Frame, name: str) -> bool:
    return hasattr(frame.cells(name).type, "value_field")


def _printed_lists(frame: Frame, name: str) -> list[list[str]]:
    """Nothing, unless every cell is one."""
    column = frame.cells(name)
    if not (cells.is_text(column) and str(column[0]).startswith("[")):
        return []
    texts = cells.as_text(frame, name).to_pylist()
    if not all(map(_PRINTED_LIST.fullmatch, texts)):
        return []
    return [["".join(parts) for parts in re.findall(_QUOTED, text)] for text in texts]


def _indicator(frame: Frame, name: str) -> np.ndarray:
    if name == frame.label:
        raise InputError(f"{frame.name} has its own label, so it takes no --label-columns")
    values = cells.numbers(frame, name)
    frame.refuse(name, ~np.isin(values, (0, 1)), "which is neither 0 nor 1: correct it")
    return values == 1


def _replace(frame: Frame, old: Sequence[str], name: str, rows: Sequence[Sequence[Any]]) -> None:
    lists = [[arrays.label_name(each) for each in row if each is not None] for row in rows]
    frame.columns = {key: column for key, column in frame.columns.items() if key not in old}
    frame.columns[name] = pa.chunked_array([pa.array(lists, pa.list_(pa.string()))])
    frame.label = name
