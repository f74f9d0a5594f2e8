"""Merges and drops a closed-form learner's classes, with no need for their examples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cljax.checks import InputError
from cljax.methods.closed_form import fitting, heads, packing, sufficient
from cljax.methods.closed_form.fitting import ClosedForm, extras_of
from cljax.methods.closed_form.sufficient import Examples, Sums
from cljax.types import State


def merge_classes(state: State, classes: Sequence[int]) -> State:
    """The state as if the examples of these classes had all had the first one's label.

    The others' places are deleted, so the classes after them move down.
    """
    extras = _editable(state, "merge_classes", classes)
    if extras.sums.overlapping:
        raise InputError(
            "labels that can occur together cannot be merged, since the sums do not say which "
            "examples had both: subtract the examples, and learn them again"
        )
    sums, (target, *others) = extras.sums, [extras.hidden + each for each in classes]
    if not others:
        return state
    members = np.zeros((len(others), len(sums.counts)), sums.means.dtype)
    members[:, target] = 1
    means = Examples(
        h=sums.means[others], members=members, weights=sums.counts[others], rows=sums.rows[others]
    )
    sums, _ = sufficient.added(sums, means)
    sums = replace(sums, distances=sums.distances + members.T @ sums.distances[others])
    if extras.rule.kind == "quadratic":
        sums.scatter[target] += sums.scatter[others].sum(0)  # `added` has made it anew.
    return _with_slots(state, extras, sums, np.delete(np.arange(len(sums.counts)), others))


def drop_class(state: State, number: int) -> State:
    """The state without a class. Its place is deleted, so the classes after it move down.

    For `fecam`, or with several labels an example, it is as if the class had never been learnt. The
    other learners pool the scatter of all classes, so they retire it: it is never predicted, and
    the others' scores stay exactly as they were. Its sums move to a hidden slot, from which its
    examples can be subtracted under the label -1 if it was the first to retire, -2 if the second.
    """
    extras = _editable(state, "drop_class", [number])
    if extras.classes == 1:
        raise InputError("the only class cannot be dropped")
    sums, slot = extras.sums, extras.hidden + number
    others = np.delete(np.arange(len(sums.counts)), slot)
    if extras.rule.kind == "quadratic":
        sums = replace(sums, squares=np.diagonal(sums.scatter, 0, 1, 2)[others].sum(0))
    elif sums.counts[slot] > 0 and not sums.overlapping:
        retiring = replace(extras, hidden=extras.hidden + 1)
        return _with_slots(state, retiring, sums, np.append(slot, others))
    return _with_slots(state, extras, sums, others)


def retired_classes(state: State) -> int:
    """How many classes `drop_class` has retired."""
    extras = extras_of(state, "retired_classes")
    return 0 if extras.sums.overlapping else extras.hidden


def _editable(state: State, function: str, classes: Sequence[int]) -> ClosedForm:
    extras = extras_of(state, function, whole=True)
    if extras.adapting is not None:
        raise InputError("ranpac_adapted has tuned its network on its classes, so they must stay")
    if not classes or len(set(classes) & set(range(extras.classes))) < len(classes):
        raise InputError(f"{function} needs distinct classes from 0 to {extras.classes - 1}")
    return packing.to_host(state).extras


def _with_slots(state: State, extras: ClosedForm, sums: Sums, slots: np.ndarray) -> State:
    """A solved state of just these slots, on the host if `state` was."""
    sums = replace(
        sums,
        counts=sums.counts[slots],
        rows=sums.rows[slots],
        means=sums.means[slots],
        scatter=sums.scatter[slots] if extras.rule.kind == "quadratic" else sums.scatter,
        distances=sums.distances[slots],
    )
    empty = heads.no_solution(sums, extras.rule)
    extras = replace(extras, sums=sums, solution=empty, stale=np.True_, inverse=None)
    edited = replace(state, extras=fitting.solved(extras))
    return edited if state.extras.on_host else packing.to_device(edited)
