"""Brings inputs and labels, as people keep them, to one form."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import limits

_CHANNELS = (1, 3, 4)


def inputs_from(name: str, x: np.ndarray, images: bool = True) -> np.ndarray:
    """Finite uint8 or float32 inputs [N, ...]. Images become [N, H, W, C], as bytes if they are."""
    limits.check_shape(name, x.shape)
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name}'s inputs must be numbers in one array, not {x.dtype}")
    x = x[:, None] if x.ndim == 1 else x
    if images and x.ndim in (3, 4):
        if x.ndim == 3:
            x = x[..., None]
        elif x.shape[1] in _CHANNELS and x.shape[3] not in _CHANNELS:
            x = x.transpose(0, 2, 3, 1)
        if x.dtype != np.uint8 and (factor := _byte_factor(x)):
            return mapped(name, x, lambda part: (part * np.float32(factor)).round().astype("u1"))
    if x.dtype == np.uint8:
        return x
    if x.dtype != np.float32:
        with np.errstate(over="ignore"):
            x = mapped(name, x, lambda part: part.astype(np.float32))
    for rows in limits.blocks(x):
        bad = ~np.isfinite(x[rows]).all(tuple(range(1, x.ndim)))
        refuse_rows(name, bad, "is not finite as a float32", rows.start)
    return x


def labels_from(name: str, y: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels from 0 [N], and the names of the classes, from any values or from one-hot rows."""
    if y.ndim == 2 and y.shape[1] > 1:
        one_hot = (y == 1).sum(1) == 1
        refuse_rows(name, ~(one_hot & ((y == 0) | (y == 1)).all(1)), "has no single label")
        y = y.argmax(1)
    y = y.reshape(len(y))
    if y.dtype.kind == "O":
        refuse_rows(name, np.array([v is None or v != v for v in y]), "has no label")
        y = np.array([label_name(value) for value in y])
    if y.dtype.kind == "f":
        refuse_rows(name, ~np.isfinite(y), "has NaN for its label")
        refuse_rows(name, y % 1 != 0, "has a fraction for its label: ask for regression")
    values, codes = np.unique(y, return_inverse=True)
    if len(values) > limits.MOST_CLASSES:
        raise InputError(
            f"{name} has {len(values):,} classes, past the limit of {limits.MOST_CLASSES:,}: "
            "if the labels are quantities, ask for regression"
        )
    texts = [label_name(value) for value in values.tolist()]
    refuse_rows(name, np.array([not text for text in texts])[codes], "has no label")
    names = in_order(texts)
    numbers = {text: number for number, text in enumerate(names)}
    return np.array([numbers[text] for text in texts], np.int32)[codes], names


def label_name(value: Any) -> str:
    if isinstance(value, float | np.floating) and value % 1 == 0:
        value = int(value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Distinct names, with numbers in numerical order, so that "10" follows "9" as 10 does."""

    def rank(name: str) -> tuple[float, str]:
        return (float(name) if name.removeprefix("-").isdecimal() else math.inf), name

    return tuple(sorted(set(names), key=rank))


def mapped(name: str, x: np.ndarray, function: Callable[[Any], np.ndarray]) -> np.ndarray:
    """`function` of every row, a block at a time, so that `x` may be larger than memory."""
    first = function(x[:1])
    result = limits.allocate(name, (len(x), *first.shape[1:]), first.dtype)
    for rows in limits.blocks(x):
        result[rows] = function(x[rows])
    return result


def concatenated(name: object, parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts, out=limits.allocate(name, shape, parts[0].dtype))


def refuse_rows(name: str, bad: np.ndarray, fault: str, offset: int = 0) -> None:
    if bad.any():
        raise InputError(f"row {offset + np.argmax(bad)} of {name} {fault}")


def _byte_factor(x: np.ndarray) -> int | None:
    """What turns every value into a whole number from 0 to 255, if 255 or 1 does."""

    def are_bytes(values: np.ndarray) -> bool:
        return bool((np.abs(values - values.round().clip(0, 255)) < 1e-3).all())

    with np.errstate(over="ignore", invalid="ignore"):
        for factor in (255, 1):
            if all(are_bytes(x[rows] * np.float32(factor)) for rows in limits.blocks(x)):
                return factor
    return None
