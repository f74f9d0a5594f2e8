"""Takes examples and classes out of a closed-form model, and merges its classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from cljax.checks import InputError
from cljax.data.schema import pruning
from cljax.methods.closed_form import editing
from cljax.model import building
from cljax.model.examples import Examples
from cljax.model.ledger import features_in
from cljax.model.storage import Snapshot

M = TypeVar("M", bound=Snapshot)


class NothingLeft(InputError):
    """Every example that a model had learnt has been subtracted."""


def subtracted(model: M, rows: Examples, numbers: np.ndarray) -> M:
    """The model's sums and ledger without some examples, which errors call by `numbers`."""
    subtract = building.final_learner(model.spec, model.schema).subtract
    if subtract is None:
        raise InputError(
            f"{model.spec.method} cannot subtract examples: only a closed-form learner can, "
            "and not after --order given. Train it again on the corrected data"
        )
    if not len(rows):
        return model
    schema, ledger = model.schema, model.ledger
    entries = ledger.find(schema, rows, numbers)
    state = subtract(model.state, ledger.as_learnt(schema, rows, entries))
    early = None
    if model.early is not None and len(model.early) == len(ledger):
        early = model.early[~np.isin(np.arange(len(ledger)), entries)]
    ledger, units = ledger.without(schema, rows, entries).narrowed(schema.units)
    schema = replace(schema, units=units)
    return replace(model, schema=schema, state=state, ledger=ledger, early=early, solved=False)


def pruned(model: M, gone: Examples, tests: Sequence[Examples] = ()) -> M:
    """The model without the classes, categories and columns that only the examples `gone` had.

    Args:
        tests: Examples that it has not learnt, and that it must still be able to take.
    """
    schema = replace(model.schema, notes=(), counts=(), sizes=())
    if schema.table_width and model.ledger.complete:
        unused = features_in(schema, gone.x).any(0) & (model.ledger.uses_in(schema) == 0)
        for rows in tests:
            unused &= ~features_in(schema, rows.x).any(0)
        is_quantity = schema.quantities[-schema.table_width :]
        emptied = schema.encoded_width + np.flatnonzero(unused & is_quantity)
        schema = replace(schema, units=schema.units.with_values(emptied, centre=0, low=0, high=0))
        schema = pruning.without_values(pruning.without_features(schema, unused), gone.x)
    bounds = model.ledger.bounds
    has_range = (schema.units.low < schema.units.high)[bounds[:, 0].astype(int)]
    model = replace(model, schema=schema, ledger=replace(model.ledger, bounds=bounds[has_range]))
    if not model.in_numpy:
        return model
    sums, hidden = model.state.extras.sums, model.state.extras.hidden
    if not (sums.counts[0 if sums.overlapping else hidden :].any() or tests):
        raise NothingLeft("that would leave the model with no example: train a new one")
    tested = {number for rows in tests for number in _classes_in(rows.y)}
    for number in reversed(_classes_in(gone.y)):
        if not (sums.counts[hidden + number] or number in tested):
            model = dropped(model, number) if len(model.schema.class_names) > 1 else model
    return model


def dropped(model: M, number: int) -> M:
    """The model that never predicts a class. `editing.drop_class` says what becomes of its sums."""
    _require_sums(model, "drop")
    if len(model.schema.class_names) == 1:
        raise InputError("the only class cannot be dropped")
    state, ledger = editing.drop_class(model.state, number), model.ledger
    retired = editing.retired_classes(state)
    if retired > editing.retired_classes(model.state):
        ledger = replace(ledger, y=np.where(ledger.y == number, -retired, ledger.y))
    elif not model.schema.several:
        ledger = ledger.less(np.flatnonzero(ledger.y == number))
    return _without_classes(replace(model, state=state, ledger=ledger), [number])


def merged(model: M, numbers: Sequence[int]) -> M:
    """The model as if the examples of some classes had all had the first one's label."""
    _require_sums(model, "merge")
    state, early = editing.merge_classes(model.state, numbers), model.early

    def relabelled(y: np.ndarray) -> np.ndarray:
        return np.where(np.isin(y, numbers), np.int32(numbers[0]), y)

    ledger = replace(model.ledger, y=relabelled(model.ledger.y))
    early = None if early is None else replace(early, y=relabelled(early.y))
    return _without_classes(replace(model, state=state, ledger=ledger, early=early), numbers[1:])


def renumbered(y: np.ndarray, gone: Sequence[int]) -> np.ndarray:
    """Labels once the places of some classes, which none of them has, are deleted."""
    if y.dtype == bool:
        return np.delete(y, [number for number in gone if number < y.shape[1]], axis=1)
    return (y - np.searchsorted(np.sort(gone), y)).astype(np.int32)


def _without_classes(model: M, gone: Sequence[int]) -> M:
    ledger, early = model.ledger, model.early
    return replace(
        model,
        schema=pruning.without_classes(model.schema, gone),
        ledger=replace(ledger, y=renumbered(ledger.y, gone)),
        early=None if early is None else replace(early, y=renumbered(early.y, gone)),
    )


def _classes_in(y: np.ndarray) -> list[int]:
    return (np.flatnonzero(y.any(0)) if y.ndim > 1 else np.unique(y[y >= 0])).tolist()


def _require_sums(model: Snapshot, verb: str) -> None:
    if not model.in_numpy:
        raise InputError(
            f"{model.spec.method} cannot {verb} classes exactly: only a closed-form learner such "
            "as ranpac can, and not after --order given. Train it again on the corrected data"
        )
