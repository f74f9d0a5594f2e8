"""Brings inputs and labels, as people keep them, to one form."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import limits

_CHANNELS = (1, 3, 4)


def as_array(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"the examples of {name} differ in shape: resize them") from error


def inputs_from(name: str, x: np.ndarray, images: bool = True) -> np.ndarray:
    """Finite uint8 or float32 inputs [N, ...]. Images become [N, H, W, C], as bytes if they are."""
    x = laid_out(name, x, images)
    if x.dtype == np.uint8:
        return x
    if images and x.ndim == 4 and (factor := byte_factor(x)):
        return scaled_to_bytes(name, x, factor)
    return to_floats(name, x)


def laid_out(name: str, x: np.ndarray, images: bool = True) -> np.ndarray:
    """Numbers [N, ...] within the limits, with the channels of images last."""
    limits.check_shape(name, x.shape)
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name}'s inputs must be numbers in one array, not {x.dtype}")
    if x.ndim == 1 or (images and x.ndim == 3):
        return x[..., None]
    if images and x.ndim == 4 and x.shape[1] in _CHANNELS and x.shape[3] not in _CHANNELS:
        return x.transpose(0, 2, 3, 1)
    return x


def byte_factor(x: np.ndarray, factors: Sequence[int] = (255, 1)) -> int:
    """The first factor that turns every value into a whole number from 0 to 255, or else 0."""

    def are_bytes(values: np.ndarray) -> bool:
        return bool((np.abs(values - values.round().clip(0, 255)) < 1e-3).all())

    with np.errstate(over="ignore", invalid="ignore"):
        for factor in factors:
            if all(are_bytes(x[rows] * np.float32(factor)) for rows in limits.blocks(x)):
                return factor
    return 0


def scaled_to_bytes(name: str, x: np.ndarray, factor: int) -> np.ndarray:
    if x.dtype == np.uint8:
        return x
    return mapped(name, x, lambda part: (part * np.float32(factor)).round().astype(np.uint8))


def to_bytes(name: str, x: np.ndarray, usual: int = 0) -> np.ndarray:
    """Bytes from whole numbers, or from floats from 0 to 1. 0 and 1 alone go by `usual`."""
    if x.dtype == np.uint8:
        return x
    whole = byte_factor(x, (1,))
    if x.min() >= 0 and x.max() <= 1 and not (whole and usual == 1):
        return scaled_to_bytes(name, x, 255)
    if not whole:
        raise InputError(f"{name} must be bytes, or floats from 0 to 1, as the other data were")
    return scaled_to_bytes(name, x, 1)


def to_floats(
    name: str, x: np.ndarray, origins: Sequence[float] = (), *, gaps: bool = False
) -> np.ndarray:
    """Finite float32 values, less any `origins` along the last axis. With `gaps`, or NaN."""
    if x.dtype != np.float32 or len(origins):
        with np.errstate(over="ignore"):
            x = mapped(
                name, x, lambda p: (p - np.array(origins) if len(origins) else p).astype("f4")
            )
    for rows in limits.blocks(x):
        bad = np.isinf(x[rows]) if gaps else ~np.isfinite(x[rows])
        fault = "is not finite as a float32"
        refuse_rows(name, bad.any(tuple(range(1, x.ndim))), fault, rows.start)
    return x


def to_ids(name: str, x: np.ndarray) -> np.ndarray:
    if x.dtype == np.int32:
        return x
    for rows in limits.blocks(x):
        with np.errstate(invalid="ignore"):
            bad = (x[rows] != x[rows].astype(np.int32)).any(tuple(range(1, x.ndim)))
        refuse_rows(name, bad, "has an id that is not a whole number of 32 bits", rows.start)
    return mapped(name, x, lambda part: part.astype(np.int32))


def origins(parts: Sequence[np.ndarray]) -> np.ndarray:
    """What to take from each entry of the last axis, so that float32 tells its values apart.

    It is 0, except for values such as Unix times, which are large and lie close together. It is
    then a round number near them, which gives none of them away.
    """
    found = np.zeros(parts[0].shape[-1])
    if all(x.dtype.itemsize < 4 or x.dtype == np.float32 for x in parts):
        return found
    axes = tuple(range(parts[0].ndim - 1))
    low = np.min([x.min(axes) for x in parts], axis=0).astype(float)
    high = np.max([x.max(axes) for x in parts], axis=0).astype(float)
    if sum(map(len, parts)) == 1:  # Later rows may lie close to a first one that is large.
        return np.where(np.isfinite(low) & (abs(low) >= 2**24), np.round(low / 2**20) * 2**20, 0)
    with np.errstate(invalid="ignore", over="ignore"):
        size, span = np.minimum(abs(low), abs(high)), high - low
        coarse = (span > 0) & (size > 16 * span) & ((size >= 2**24) | (size > 2**15 * span))
        for index in np.flatnonzero(coarse):
            values = np.concatenate([x[..., index].ravel() for x in parts])
            if len(np.unique(values.astype(np.float32))) < len(np.unique(values)):
                grid = 2 ** np.ceil(np.log2(span[index]))
                found[index] = grid * np.floor(low[index] / grid)
    return found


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
    check_classes(name, len(values))
    texts = [label_name(value) for value in values.tolist()]
    refuse_rows(name, np.array([not text for text in texts])[codes], "has no label")
    names = in_order(texts)
    numbers = {text: number for number, text in enumerate(names)}
    return np.array([numbers[text] for text in texts], np.int32)[codes], names


def indicators(rows: Sequence[Sequence[int]], classes: int) -> np.ndarray:
    """Booleans [N, classes], from the numbers of each row's classes."""
    found = np.zeros((len(rows), classes), bool)
    for marks, numbers in zip(found, rows, strict=True):
        marks[list(numbers)] = True
    return found


def are_indicators(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.dtype.kind in "biuf" and bool(np.isin(y, (0, 1)).all())


def check_classes(name: str, count: int) -> None:
    if count > limits.MOST_CLASSES:
        raise InputError(
            f"{name} has {count:,} classes, past the limit of {limits.MOST_CLASSES:,}: "
            "if the labels are quantities, ask for regression"
        )


def label_name(value: Any) -> str:
    if isinstance(value, float | np.floating) and value % 1 == 0:
        value = int(value)
    if not isinstance(value, bytes):
        value = str(value).encode(errors="surrogateescape")  # A folder's name may not be UTF-8.
    return unicodedata.normalize("NFC", value.decode(errors="backslashreplace").strip())


def refuse_alike(
    places: Mapping[str, Iterable[str]], kind: str = "class", strict: bool = False
) -> None:
    """Stops at two spellings of one name, such as "cat" in one place and "Cat" in another.

    A place that has both is taken to mean both, unless `strict`. So are single letters.
    """
    spellings: dict[str, dict[str, list[str]]] = {}
    for place, names in places.items():
        for name in names:
            key = name
            if len(name) > 1:  # Neither case, nor the width of letters, nor a full stop counts.
                key = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).casefold())
            if not strict:
                key = (
                    key.lstrip("0")
                    if key.isdecimal()
                    else re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", key)
                )
            spellings.setdefault(key, {}).setdefault(name, []).append(place)
    for found in spellings.values():
        if len(found) > 1 and (strict or not set.intersection(*map(set, found.values()))):
            (one, here), (other, there) = list(found.items())[:2]
            second = "also" if there == here else f"{there[0]} has"
            raise InputError(
                f"{here[0]} has the {kind} {one!r}, and {second} {other!r}: spell them alike, or "
                "further apart"
            )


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
