"""A closed-form learner's state, and what can be done to it, on the host or under `jit`."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import jax
import numpy as np

from cljax.checks import InputError
from cljax.methods.closed_form import heads, held_out, inverse, sufficient
from cljax.methods.closed_form.feature_map import FeatureMap, directions_of
from cljax.methods.closed_form.heads import Rule, Solution
from cljax.methods.closed_form.inverse import Centred, Inverse
from cljax.methods.closed_form.sufficient import Examples, Sums
from cljax.methods.closed_form.two_ways import Values, eigen, either_way, library_of, when
from cljax.types import Batch, State, as_float, record

LARGEST = 1e15
"""The largest size of an input's values, so that sums of their squares fit in a float32."""

RANDOM_RIDGES = {"start": 0.1, "least": 0.05}
PLAIN_RIDGES = {"start": 1.0, "least": 0.0}
"""Where the search for a ridge starts, and how low it may go, with random features and without."""

_NARROW = 64
"""Up to this many features, a full solve costs no more than an update."""

_BLOCK = 2**23
"""About how many numbers the host works on at once."""


@record
class ClosedForm:
    """The `extras` of a closed-form learner's state.

    Attributes:
        on_host: Whether it is of NumPy's arrays, whose shapes follow the examples.
        hidden: How many slots come before the classes': those of retired classes, or the one that
            holds every example when labels overlap.
        stale: Whether the sums or the rule have changed since `solution` was found. It is None
            in a compact state.
        inverse: On the host, what lets a step update the solution. It is never stored, but is
            found again when it is first needed.
        adapting: For `ranpac_adapted`, whether its model still trains.
    """

    on_host: bool = field(metadata={"static": True})
    hidden: int = field(metadata={"static": True})
    features: FeatureMap
    rule: Rule
    sums: Sums
    solution: Solution
    stale: Values
    inverse: Inverse | None = None
    adapting: Values = None

    @property
    def classes(self) -> int:
        return len(self.sums.counts) - self.hidden


def extras_of(state: State, function: str, *, whole: bool = False) -> ClosedForm:
    """A state's own part, unless `function` cannot take it."""
    if not isinstance(state.extras, ClosedForm):
        raise InputError(f"{function} needs the state of a closed-form learner, such as ranpac")
    if whole and state.extras.stale is None:
        raise InputError("a compact state cannot learn: go on from the state that it was made of")
    return state.extras


def learnt(extras: ClosedForm, batch: Batch) -> tuple[ClosedForm, Values]:
    """Adds a batch, but for any rows that are unusable, and says if there are none."""
    return _by_blocks(_learnt, extras, batch)


def unlearnt(extras: ClosedForm, batch: Batch) -> tuple[ClosedForm, Values]:
    """Subtracts a batch, and says if every row was usable and of a class that had so many."""
    return _by_blocks(_unlearnt, extras, batch)


@either_way
def solved(extras: ClosedForm) -> ClosedForm:
    """The state with a solution that is up to date."""
    if extras.stale is None:
        return extras
    if extras.on_host:
        return _solved_afresh(extras) if extras.stale else extras
    solution = when(extras.stale, lambda: _solved_afresh(extras).solution, lambda: extras.solution)
    return replace(extras, solution=solution, stale=extras.stale & False)


@either_way
def logits(extras: ClosedForm, x: Values) -> Values:
    """For inputs [N, ...], the logit of each class [N, C]."""
    xp, rule, solution = library_of(extras.sums.means), extras.rule, solved(extras).solution
    seen = solution.seen[extras.hidden :]

    def of_block(h: Values) -> Values:
        scores = solution.scores(rule, extras.sums.means, h)[:, extras.hidden :]
        found = solution.sharpness * rule.link(scores)
        return (
            xp.where(seen, found, -120) if rule.kind == "labels" else heads.seen_only(seen, found)
        )

    return _answers(of_block, extras, x)


@either_way
def novelty(extras: ClosedForm, x: Values) -> Values:
    """Half the squared distance to the nearest mean of a class that is not retired [N]."""
    xp, sums = library_of(extras.sums.means), extras.sums
    first = 0 if sums.overlapping else extras.hidden

    def of_block(h: Values) -> Values:
        squares = sums.squared_distances(h, extras.rule.marks)[:, first:]
        farthest = squares.max(1, keepdims=True)
        return xp.where(sums.counts[first:] > 0, squares, farthest).min(1) / 2

    return _answers(of_block, extras, x)


def grown(old: ClosedForm, fresh: ClosedForm) -> ClosedForm:
    """`old` with the classes and columns of `fresh`. Its examples had 0 in the new columns."""
    xp, features = library_of(fresh.sums.means), old.features
    slots, width = old.hidden + fresh.classes, fresh.features.width
    if fresh.classes < old.classes or fresh.features.columns < features.columns:
        raise InputError("a state can gain classes and columns, but not lose them")

    def padded(kept: Values, *shape: int) -> Values:
        if kept is None or kept.shape == shape:
            return kept
        return xp.pad(kept, [(0, new - size) for size, new in zip(kept.shape, shape, strict=True)])

    if features.directions is not None and fresh.features.columns > features.columns:
        drawn = directions_of(features.seed, fresh.features.columns + 1, width)
        directions = xp.concatenate([features.directions, drawn[features.columns + 1 :]])
        features = replace(features, directions=directions)
    scatter = None if fresh.sums.scatter is None and width > features.width else old.sums.scatter
    sums = replace(
        old.sums,
        counts=padded(old.sums.counts, slots),
        rows=padded(old.sums.rows, slots),
        means=padded(old.sums.means, slots, width),
        scatter=padded(scatter, slots if old.rule.kind == "quadratic" else 1, width, width),
        squares=padded(old.sums.squares, width),
        distances=padded(old.sums.distances, slots, 4),
    )
    empty = heads.no_solution(sums, old.rule)
    is_wider = width > features.width
    kept = None if is_wider else old.inverse
    return replace(
        old,
        features=replace(features, columns=fresh.features.columns),
        rule=replace(old.rule, marks=padded(old.rule.marks, width)),
        sums=sums,
        solution=jax.tree.map(lambda own, like: padded(own, *like.shape), old.solution, empty),
        stale=old.stale | is_wider,
        inverse=kept and replace(kept, solved=padded(kept.solved, slots, width)),
    )


@either_way
def _learnt(extras: ClosedForm, batch: Batch) -> tuple[ClosedForm, Values]:
    examples, usable = _examples(extras, batch, 1)
    sums, change = sufficient.added(extras.sums, examples)
    sums = sufficient.with_distances(sums, examples, extras.rule.marks)
    return _changed(extras, sums, examples, change), usable


@either_way
def _unlearnt(extras: ClosedForm, batch: Batch) -> tuple[ClosedForm, Values]:
    examples, usable = _examples(extras, batch, -1)
    usable &= (-examples.weights @ examples.members <= 1.001 * extras.sums.counts).all()
    sums, change = sufficient.removed(extras.sums, examples)
    return _changed(extras, sums, examples, change), usable


def _changed(extras: ClosedForm, sums: Sums, examples: Examples, change: Values) -> ClosedForm:
    """The state with new sums. Its solution is updated if it can be, and is otherwise stale."""
    rule, last = extras.rule, extras.solution
    is_small = extras.on_host and not extras.stale and len(change) <= last.updates
    if is_small and (old := extras.inverse or _updatable(extras)):
        view = _view(extras, sums)
        drift = inverse.penalty_of(sums, view, rule.ridge) / old.penalty - 1
        new = inverse.updated(old, extras.sums, examples, change, view, last.centre)
        if new is not None and (rule.ridge == 0 or abs(drift) < 1e-3):
            solution = heads.linear(sums, rule, view, new)
            solution = replace(solution, updates=last.updates - len(change))
            return replace(extras, sums=sums, solution=solution, inverse=new)
    stale = extras.stale | (examples.weights != 0).any()
    return replace(extras, sums=sums, stale=stale, inverse=None)


def _solved_afresh(extras: ClosedForm) -> ClosedForm:
    sums, rule, view = extras.sums, extras.rule, _view(extras, extras.sums)
    xp, extras = library_of(sums.means), replace(extras, stale=extras.stale & False)
    if rule.kind == "cosine":
        return replace(extras, solution=heads.cosine(sums, rule, view))
    if rule.kind == "quadratic":
        return replace(extras, solution=heads.quadratic(sums, rule, view))

    if sums.scatter is None:
        sums = sufficient.settled(sums)
        values, vectors = sufficient.spectrum_of(sums.factor)
        sums = replace(sums, factor=sufficient.factor_of(values, vectors))
    else:
        sums = sufficient.folded(sums)
        scatter = sums.scatter[0]
        if rule.marks is not None:
            scatter = scatter * xp.outer(view.units, view.units)
        values, vectors = eigen(scatter)
    ridges = PLAIN_RIDGES if extras.features.directions is None else RANDOM_RIDGES
    if extras.features.columns < held_out.FEW_COLUMNS:  # A fine boundary needs a small one.
        ridges = ridges | {"least": 1e-3}
    chosen = inverse.searched(sums, view, values, vectors, **ridges)
    penalty = inverse.penalty_of(sums, view, xp.where(rule.ridge > 0, rule.ridge, chosen))
    found = inverse.inverse_of(view, values, vectors, penalty.astype(values.dtype))
    extras = replace(extras, sums=sums, solution=heads.linear(sums, rule, view, found))
    return replace(extras, inverse=_updatable(extras)) if extras.on_host else extras


def _updatable(extras: ClosedForm) -> Inverse | None:
    """The inverse that a solved state on the host rests on, if its rule allows updates."""
    sums, rule = extras.sums, extras.rule
    if rule.kind in ("cosine", "quadratic") or np.any(rule.marks):
        return None
    if extras.features.width <= _NARROW or sums.freedom == 0:
        return None
    view = _view(extras, sums)
    return inverse.updatable(sums, view, inverse.penalty_of(sums, view, extras.solution.ridge))


def _view(extras: ClosedForm, sums: Sums) -> Centred:
    rule, features = extras.rule, extras.features
    balance, within = rule.balance & (not sums.overlapping), rule.kind == "discriminant"
    view = inverse.centred(sums, balance=balance, marks=rule.marks, within=within)
    if features.columns >= held_out.FEW_COLUMNS or rule.kind == "quadratic":
        return view
    is_lifted = features.directions is not None
    return replace(view, spread=held_out.OF_LIFTED_COLUMNS if is_lifted else held_out.OF_COLUMNS)


def _examples(extras: ClosedForm, batch: Batch, sign: int) -> tuple[Examples, Values]:
    """A batch's usable rows, and whether all are so. Labels below 0 are of retired classes."""
    xp, dtype = library_of(extras.sums.means), extras.sums.means.dtype
    x, y = _rows(extras, batch.x), batch.y
    weights = xp.ones(len(x), dtype) if batch.weights is None else batch.weights.astype(dtype)
    good = (abs(x) <= LARGEST).all(1) & (weights >= 0) & (weights <= LARGEST)
    if y.shape[1:] != ((extras.classes,) if extras.sums.overlapping else ()):
        wanted = f"[N, {extras.classes}]" if extras.sums.overlapping else "[N]"
        raise InputError(f"this learner was made for labels {wanted}, not {list(y.shape)}")
    if extras.sums.overlapping:
        good &= ((y == 0) | (y == 1)).all(1)
        members = xp.concatenate([xp.ones((len(y), 1), bool), y == 1], axis=1)
    else:
        good &= (y >= (-extras.hidden if sign < 0 else 0)) & (y < extras.classes)
        members = y[:, None] == xp.arange(-extras.hidden, extras.classes)
    counted = batch.mask & good & (weights > 0)
    return Examples(
        h=extras.features(xp.where(counted[:, None], x, 0).astype(dtype)),
        members=(members & counted[:, None]).astype(dtype),
        weights=sign * xp.where(counted, weights, 0),
        rows=sign * xp.where(counted, xp.maximum(weights, 1), 0),
    ), (good | ~batch.mask).all()


def _rows(extras: ClosedForm, x: Values) -> Values:
    columns = extras.features.columns
    if np.prod(x.shape[1:]) != columns:
        raise InputError(
            f"inputs have {np.prod(x.shape[1:])} values each, but the learner was made for "
            f"{columns}: prepare them as its training inputs were"
        )
    x = as_float(x).reshape(x.shape[0], columns)
    return x.astype(np.promote_types(x.dtype, np.float32))


def _by_blocks(function: Any, extras: ClosedForm, batch: Batch) -> tuple[ClosedForm, Values]:
    """Each block takes every so many rows, so that it meets all the classes of a sorted batch."""
    if not extras.on_host:
        return function(extras, batch)
    parts = {name: np.asarray(part) for name, part in vars(batch).items() if part is not None}
    count, usable = _blocks(extras, len(batch.y), 1), np.True_
    for first in range(count):
        block = Batch(**{name: part[first::count] for name, part in parts.items()})
        extras, is_usable = function(extras, block)
        usable &= is_usable
    return extras, usable


def _answers(of_block: Callable[[Values], Values], extras: ClosedForm, x: Values) -> Values:
    xp, dtype = library_of(extras.sums.means), extras.sums.means.dtype

    def answered(inputs: Values) -> Values:
        rows = xp.clip(_rows(extras, inputs), -LARGEST, LARGEST).astype(dtype)
        return xp.clip(of_block(extras.features(rows)), -1e38, 1e38).astype(np.float32)

    if not extras.on_host:
        return answered(x)
    each = len(extras.sums.counts) if extras.rule.kind == "quadratic" else 1
    blocks = np.array_split(np.asarray(x), max(_blocks(extras, len(x), each), 1))
    return np.concatenate([answered(block) for block in blocks])


def _blocks(extras: ClosedForm, rows: int, copies: int) -> int:
    widest = max(copies * extras.features.width, extras.features.columns, len(extras.sums.counts))
    return min(-(-rows * widest // _BLOCK), rows)
