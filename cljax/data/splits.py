"""Seeded splits, for data that has none or has the wrong kind."""

import re
from typing import Literal

import numpy as np

from cljax.checks import InputError

SplitBy = Literal["example", "class"] | None

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def split_named(file: str) -> str | None:
    """The split that a word in a file's name stands for."""
    words = [SPELLINGS[word] for word in re.split(r"[-._ ]", file.lower()) if word in SPELLINGS]
    return words[-1] if words else None


def suits(y: np.ndarray, split: np.ndarray, by: str | None) -> bool:
    """Whether a split has both parts, and shares or separates its classes as `by` asks."""
    trained, tested = y[split == TRAIN], y[split == TEST]
    if not (len(trained) and len(tested)):
        return False
    return by is None or bool(np.isin(tested, trained).any()) == (by == "example")


def rows_by_class(y: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(y, kind="stable"), np.cumsum(np.bincount(y))[:-1])


def by_example(name: str, y: np.ndarray, seed: int, share: float, smallest: int) -> np.ndarray:
    """A share of each class is for testing, and at least one example.

    Args:
        smallest: A class with fewer examples gives up none.
    """
    rng, split = np.random.default_rng(seed), np.zeros(len(y), np.int8)
    for rows in rows_by_class(y):
        shuffled = rng.permutation(rows)
        if len(rows) >= max(smallest, 2):
            count = min(max(round(len(rows) * share), 1), len(rows) - 1)
            split[shuffled[:count]] = TEST
    if np.bincount(y).max() < 2:
        raise InputError(
            f"no two examples of {name} share a label, so none can be kept for testing: "
            "check the labels, ask for regression, or give --test-share 0"
        )
    return split


def by_class(name: str, y: np.ndarray, seed: int, ways: int) -> np.ndarray:
    """Classes in CIFAR-FS's shares of 64, 16 and 20, and at least `ways` in any split."""
    classes = np.random.default_rng(seed).permutation(np.unique(y))
    if len(classes) < 2 * ways:
        raise InputError(
            f"{name} has {len(classes)} classes or groups, but {ways}-way episodes need "
            f"{2 * ways}, to test on unseen ones: ask for fewer ways"
        )
    test, val = (max(round(share * len(classes)), ways) for share in (0.2, 0.16))
    val *= len(classes) - test - val >= ways
    split = TEST * np.isin(y, classes[:test]) + VAL * np.isin(y, classes[test : test + val])
    return split.astype(np.int8)
