"""Takes a closed-form learner's state between the host, a device and a file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError
from cljax.methods.closed_form import fitting, sufficient
from cljax.methods.closed_form.feature_map import directions_of
from cljax.methods.closed_form.fitting import ClosedForm, extras_of
from cljax.types import State, Tree

_DIRECTIONS = "extras.features.directions"
_SCATTER, _FACTOR = "extras.sums.scatter", "extras.sums.factor"


def to_host(state: State) -> State:
    """The state as NumPy's arrays, on which the learner's functions compile nothing."""
    extras = extras_of(state, "to_host")
    if extras.on_host:
        return state
    extras = jax.tree.map(np.array, extras)
    sums, solution = extras.sums, extras.solution
    if extras.rule.marks is not None:
        sums, solution = _as_type((sums, solution), np.float64)
    if extras.features.directions is not None and sums.scatter is not None:
        sums = replace(sums, factor=sums.means[:0].copy())
    return replace(state, extras=replace(extras, on_host=True, sums=sums, solution=solution))


def to_device(state: State) -> State:
    """The state in the fixed shapes that `jit` needs. Its arrays go to a device when first used."""
    extras = extras_of(state, "to_device")
    if not extras.on_host:
        return state
    sums = replace(sufficient.folded(extras.sums), factor=None)
    extras = replace(extras, on_host=False, sums=sums, inverse=None)
    return replace(state, extras=_as_type(extras, np.float32))


def to_arrays(state: State) -> dict[str, np.ndarray]:
    """The state's arrays by their paths, solved, and in the least room.

    A scatter is kept as its lower triangle, or as a factor if that has fewer rows. Directions that
    the seed gives again are left out.
    """
    extras_of(state, "to_arrays", whole=True)
    extras = replace(fitting.solved(to_host(state).extras), inverse=None)
    sums, directions = sufficient.settled(extras.sums), extras.features.directions
    if sums.scatter is None and sums.factor is not None:
        sums = replace(sums, factor=sufficient.factor_of(*sufficient.spectrum_of(sums.factor)))
    elif sums.scatter is not None:
        lower = sufficient.folded(sums).scatter[:, np.tri(extras.features.width, dtype=bool)]
        sums = replace(sums, scatter=lower, factor=None)
    arrays = _by_path(replace(extras, sums=sums))
    if directions is not None:
        drawn = directions_of(extras.features.seed, *directions.shape)
        if np.array_equal(directions, drawn):
            del arrays[_DIRECTIONS]
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray], fresh: State) -> State:
    """A state on the host, from `to_arrays` or from a checkpoint's arrays.

    Args:
        fresh: What the learner's `init` gives on the host, for the same classes and inputs.
    """
    extras: ClosedForm = fresh.extras
    found, width = dict(arrays), extras.features.width
    slots = max(np.size(found.get("extras.sums.counts", ())), len(extras.sums.counts))
    hidden = slots - extras.classes
    more = replace(extras, sums=replace(extras.sums, counts=np.zeros(slots)))
    extras = replace(
        fitting.grown(extras, more) if hidden > extras.hidden else extras, hidden=hidden
    )

    sums = extras.sums
    if sums.factor is not None and _SCATTER in found:
        sums = replace(sums, scatter=np.empty((1, width, width), np.float32))
        found[_FACTOR] = sums.factor
    elif sums.factor is not None and _FACTOR in found:
        sums = replace(sums, factor=np.empty((*found[_FACTOR].shape[:1], width), np.float32))
    if np.shape(found.get(_SCATTER, ()))[1:] == (width * (width + 1) // 2,):
        found[_SCATTER] = _symmetric(found[_SCATTER], width)
    if extras.features.directions is not None and _DIRECTIONS not in found:
        seed = _stored(found, "extras.features.seed", extras.features.seed)
        found[_DIRECTIONS] = directions_of(seed, *extras.features.directions.shape)

    template = replace(extras, sums=sums)
    leaves = [_stored(found, name, like) for name, like in _by_path(template).items()]
    return replace(fresh, extras=jax.tree.unflatten(jax.tree.structure(template), leaves))


def _by_path(extras: ClosedForm) -> dict[str, np.ndarray]:
    return {
        "extras." + jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(extras)
    }


def _stored(arrays: Mapping[str, np.ndarray], name: str, like: np.ndarray) -> np.ndarray:
    array = arrays.get(name)
    if array is None or array.shape != like.shape or array.dtype.kind != like.dtype.kind:
        raise InputError(f"the stored array {name} is missing, or does not fit this model")
    return array.astype(like.dtype, copy=False)


def _symmetric(lower: np.ndarray, width: int) -> np.ndarray:
    full, is_lower = np.empty((len(lower), width, width), lower.dtype), np.tri(width, dtype=bool)
    for square, values in zip(full, lower, strict=True):
        square[is_lower] = values
        square.T[is_lower] = values
    return full


def _as_type(tree: Tree, dtype: Any) -> Tree:
    def cast(leaf: np.ndarray) -> np.ndarray:
        return np.asarray(leaf, dtype if leaf.dtype.kind == "f" else None)

    return jax.tree.map(cast, tree)
