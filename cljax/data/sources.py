"""Makes data sets that were made apart agree, so that they can share a stream."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import arrays
from cljax.data.datasets import Dataset, renumbered
from cljax.data.readers import images
from cljax.data.schema import Schema


def aligned(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Data sets that can share a stream. Classes and columns are matched by name.

    Images take the first set's size, and the most channels. If any set has floats, all do.
    `read` also gives files one scale and one reading of their cells, which this cannot.
    """
    first = datasets[0]
    if first.targets is None:
        arrays.refuse_alike({f"{d.name} ({i + 1})": d.class_names for i, d in enumerate(datasets)})
    names = arrays.in_order(name for data in datasets for name in data.class_names)
    if all(data.class_names == first.class_names for data in datasets):
        names = first.class_names
    shape = first.x.shape[1:]
    if all(data.x.ndim == 4 for data in datasets):
        shape = (*shape[:2], max(data.x.shape[3] for data in datasets))
    dtype = first.x.dtype if len({data.x.dtype for data in datasets}) == 1 else np.float32
    done = {
        data: conformed(data, shape, dtype, first.columns, names)
        for data in dict.fromkeys(datasets)
    }
    return [done[data] for data in datasets]


def conformed(
    data: Dataset,
    shape: Sequence[int],
    dtype: Any,
    columns: Sequence[str] | None,
    class_names: Sequence[str],
) -> Dataset:
    """A data set with given inputs and numbering of classes."""
    x = data.x
    if columns and data.columns and data.columns != tuple(columns):
        if odd := set(columns) ^ set(data.columns):
            raise InputError(f"{data.name} differs from the other data in column {min(odd)!r}")
        x = x[:, [data.columns.index(name) for name in columns]]
    x = conformed_inputs(data.name, x, shape, dtype)
    return replace(renumbered(data, class_names), x=x, columns=tuple(columns or ()) or None)


def unshifted(data: Dataset, schema: Schema) -> Dataset:
    """A data set that was read apart from a run, in its files' units and with the run's features.

    A category that it lacks is 0 throughout, and one that the run lacks is left out.
    """
    own = data.schema or Schema()
    shifts = own.shifts or dict.fromkeys(data.columns or (), 0.0)
    offsets = list(shifts.values()) or own.origins
    x = data.x + np.array(offsets) if any(offsets) else data.x
    if shifts and schema.shifts and list(shifts) != list(schema.shifts):
        columns = {c.name for c in own.columns} or set(shifts), {c.name for c in schema.columns}
        if odd := columns[0] ^ columns[1]:
            raise InputError(f"{data.name} differs from the run's data in column {min(odd)!r}")
        by_name = dict(zip(shifts, x.T, strict=True))
        x = np.stack([by_name.get(name, np.zeros(len(x))) for name in schema.shifts], axis=1)
    return replace(data, x=x)


def conformed_inputs(name: str, x: np.ndarray, shape: Sequence[int], dtype: Any) -> np.ndarray:
    x = images.reshaped(name, x, shape)
    if x.dtype == dtype:
        return x
    if x.dtype == np.uint8:
        return arrays.mapped(name, x, lambda part: part * np.float32(1 / 255))
    convert = {"uint8": arrays.to_bytes, "int32": arrays.to_ids}.get(np.dtype(dtype).name)
    return convert(name, x) if convert else arrays.to_floats(name, x)
