"""Scenarios: ways to make domains. Each takes a data set or a domain, so they compose."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cljax.checks import Count, InputError, Natural, checked
from cljax.data.datasets import Dataset, Domain


def whole(source: Dataset | Domain) -> Domain:
    """A data set as one domain, unchanged."""
    if isinstance(source, Domain):
        return source
    return Domain(name=source.name, dataset=source, classes=tuple(np.unique(source.y).tolist()))


@checked
def split(source: Dataset | Domain, *, count: Count) -> list[Domain]:
    """Cuts the classes, in order, into `count` groups that are as even as can be."""
    base = whole(source)
    if count > len(base.classes):
        raise InputError(f"{base.name} has {len(base.classes)} classes: too few for {count} groups")
    groups = [tuple(group.tolist()) for group in np.array_split(base.classes, count)]
    return [
        replace(base, name=_name(source, f"classes {group[0]}-{group[-1]}"), classes=group)
        for group in groups
    ]


def rotated(source: Dataset | Domain, *, angles: Sequence[float]) -> list[Domain]:
    """Turns images anticlockwise about their centre, by nearest neighbours, with black corners."""
    base = whole(source)
    shape = base.dataset.x.shape[1:]
    if len(shape) not in (2, 3):
        raise InputError(f"only images rotate, and {base.name}'s examples have shape {shape}")
    return [
        _rearranged(base, _name(source, f"{angle:g}°"), _rotation(shape, angle)) for angle in angles
    ]


@checked
def permuted(source: Dataset | Domain, *, count: Count, seed: Natural = 0) -> list[Domain]:
    """Shuffles the entries of every input, in `count` fixed ways."""
    base, rng = whole(source), np.random.default_rng(seed)
    size = base.dataset.x[0].size
    return [
        _rearranged(base, _name(source, f"permutation {index + 1}"), rng.permutation(size))
        for index in range(count)
    ]


def _name(source: Dataset | Domain, own: str) -> str:
    return f"{source.name}, {own}" if isinstance(source, Domain) else own


def _rearranged(base: Domain, name: str, pixels: np.ndarray) -> Domain:
    if base.pixels is not None:
        pixels = np.where(pixels < 0, -1, base.pixels[pixels])
    return replace(base, name=name, pixels=pixels.astype(np.int32))


def _rotation(shape: tuple[int, ...], degrees: float) -> np.ndarray:
    height, width = shape[:2]
    down, right = np.mgrid[:height, :width] - np.reshape([height - 1, width - 1], (2, 1, 1)) / 2
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    row = np.floor(cosine * down + sine * right + height / 2).astype(int)
    column = np.floor(cosine * right - sine * down + width / 2).astype(int)
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    entries = np.arange(np.prod(shape)).reshape(height, width, -1)
    return np.where(inside[..., None], entries[row % height, column % width], -1).ravel()
