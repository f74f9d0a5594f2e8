"""The learner that every closed-form method is, and the public functions of its state."""

import functools
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cljax.checks import Count, InputError, rule_of
from cljax.data.limits import require_room
from cljax.methods.closed_form import sufficient
from cljax.methods.closed_form.feature_map import FeatureMap, Kind, feature_map, width_of
from cljax.methods.closed_form.heads import CosineRule, QuadraticRule, Rule
from cljax.methods.closed_form.held_out import Solution, solution_of
from cljax.methods.closed_form.sufficient import Statistics
from cljax.types import (
    EVALUATE,
    Array,
    Batch,
    Info,
    Key,
    Learner,
    Model,
    Prediction,
    Scalar,
    State,
    no_hook,
    padded_state,
    record,
)
from cljax.vectors import as_rows

T = TypeVar("T")


@record
class ClosedForm:
    """The `extras` of a closed-form learner's state.

    Attributes:
        rule: The settings of the solve. The ridge is 0 if it is searched for, from `start`.
        statistics: The sums. `compact` drops them.
        stale: Whether the sums or the rule have changed since `solution` was found.
        adapting: For `ranpac_adapted`, whether its model still trains.
        marks: The inputs that a solve standardises [D].
    """

    start: float = field(metadata={"static": True})
    features: FeatureMap
    rule: Rule
    statistics: Statistics | None
    solution: Solution
    stale: Array
    adapting: Array | None = None
    marks: Array | None = None


def closed_form_learner(
    classes: int,
    rule: Callable[[], Rule],
    kind: Kind,
    *,
    start: float = 1.0,
    width: int = 0,
    bias: Scalar = 0.0,
    frequency: Scalar = 1.0,
    queue_size: int = 0,
    standardize: Array | None = None,
) -> Learner:
    """A learner that fits `rule()` to sums of the features that `feature_map` describes."""
    rule_of(Count).check("classes", classes)  # type: ignore[union-attr]

    def marks() -> Array | None:
        return None if standardize is None else jnp.array(standardize, bool)

    def init(key: Key, batch: Batch) -> State:
        columns, own = _checked_rows(batch).shape[1], rule()
        size = width_of(kind, columns=columns, width=width)
        grams = {CosineRule: 0, QuadraticRule: classes}.get(type(own), 1)
        _require_room(classes, columns=columns, width=size, grams=grams, is_random=width > 0)
        statistics = sufficient.no_statistics(
            classes, columns=columns, width=size, grams=grams, queue=queue_size
        )
        if standardize is not None:
            statistics = replace(
                statistics, squares=sufficient.Sum(parts=jnp.zeros((2, 1, size), jnp.float32))
            )
        shapes = jax.eval_shape(
            functools.partial(_solution_of, start=start), statistics, own, marks()
        )
        extras = ClosedForm(
            start=start,
            features=feature_map(
                key, kind, columns=columns, width=width, bias=bias, frequency=frequency
            ),
            rule=own,
            statistics=statistics,
            solution=jax.tree.map(jnp.zeros_like, shapes),
            stale=jnp.array(False),
            marks=marks(),
        )
        return State(params={}, model_state={}, opt_state=(), extras=extras)

    def under_own_rule(state: State) -> ClosedForm:
        """A state may come from a learner with another ridge."""
        extras, own = state.extras, rule()
        changes = jax.tree.leaves(
            jax.tree.map(jnp.not_equal, (extras.rule, extras.marks), (own, marks()))
        )
        stale = extras.stale | jnp.hstack(changes).any()
        return replace(extras, rule=own, marks=marks(), stale=stale)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        extras, usable = _counted(under_own_rule(state), batch, 1)
        return replace(state, extras=extras), {"loss": jnp.where(usable, 0, jnp.float32(jnp.nan))}

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        return replace(state, extras=_flushed(state.extras)), {}

    def solve(key: Key, state: State) -> State:
        return replace(state, extras=_solved(under_own_rule(state)))

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        if support is not None:
            raise TypeError("a stream method does not adapt, so it takes no support set")
        return Prediction(outputs=_logits(under_own_rule(state), x)[None], weights=jnp.ones(1))

    return Learner(
        init=init,
        step=step,
        predict=predict,
        end_stage=end_stage if queue_size else no_hook,
        solve=solve,
        grow=_grown,
        novelty=novelty,
        subtract=subtract,
    )


def _grown(old: State, fresh: State) -> State:
    """Makes room for more classes, and for more columns, in which earlier rows had 0."""
    before, after = old.extras, fresh.extras
    known, columns = before.features.columns, after.features.columns
    if known == columns:
        return padded_state(old, fresh)
    features = replace(before.features, columns=columns)
    places = np.arange(before.statistics.sketches.shape[2])
    if features.directions is not None:
        new = after.features.directions[known:-1]
        directions = jnp.concatenate([features.directions[:-1], new, features.directions[-1:]])
        features = replace(features, directions=directions)
    elif features.kind != "identity":
        places[-1] = columns  # The bias stays last.
    statistics = sufficient.grown(before.statistics, after.statistics, places)
    extras = replace(after, features=features, statistics=statistics, stale=jnp.array(True))
    return replace(old, extras=extras)


def subtract(state: State, batch: Batch, *, model: Model | None = None) -> State:
    """Takes examples out of a closed-form learner's state, as if it had never met them.

    To correct a label, subtract the example with the wrong one, and step on it with the right one.
    The held-out sums are corrected too, and the next solve chooses the ridge and the temperature
    afresh. That needs the very bits that were added, because their hash names the fold. If inputs
    differ by rounding, the totals over both folds are still right, but the choice is disturbed.

    Args:
        state: The state of `ncm`, `slda`, `fecam`, `acil`, `ranpac`, `klda` or `ranpac_adapted`.
        batch: Examples that the state has met, with the labels that they had.
        model: For `ranpac_adapted`, its model.

    Examples:
        >>> import cljax
        >>> learner, key = cljax.ncm(2), jax.random.key(0)
        >>> batch = Batch(x=jnp.eye(2), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> state = subtract(state, replace(batch, mask=batch.y == 1))
        >>> learner.predict(key, state, batch.x).probabilities().tolist()
        [[1.0, 0.0], [1.0, 0.0]]
    """
    extras = _extras(state, "subtract")
    extras, usable = _counted(extras, replace(batch, x=inputs_of(state, batch.x, model)), -1)
    extras = _flushed(extras)
    assert extras.statistics is not None
    if not isinstance(usable, jax.core.Tracer):
        if not usable:
            raise InputError("cannot subtract inputs that are not finite, or labels out of range")
        if (totals := extras.statistics.counts.sum(0)).min() < 0:
            raise InputError(
                f"class {totals.argmin()} has fewer examples than that: "
                "subtract only what was added, with the labels that it had"
            )
    return replace(state, extras=extras)


def novelty(state: State, x: Array, *, model: Model | None = None) -> Array:
    """How unlike every known class each input is [N]. It is at least 0, and higher is stranger.

    With c the largest cosine between an input's features and a class's mean, it is 1 - c for `ncm`.
    For `fecam` it is the least squared Mahalanobis distance. For the others it is::

        min over classes k of |s - onehot(k)|^2 sqrt(1 - c)

    where s is the output of ridge regression on one-hot labels. To score a network's inputs, take
    any of these learners through the network's features.

    Args:
        state: The state of a closed-form learner, whole or compact. If it is stale, each call
            solves it again, so call `solve` first.
        x: Inputs [N, ...].
        model: For `ranpac_adapted`, its model.

    Examples:
        >>> import cljax
        >>> learner, key = cljax.ncm(2, bias=0.0), jax.random.key(0)
        >>> batch = Batch(x=jnp.eye(2, 3), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> novelty(state, jnp.eye(3)).tolist()
        [0.0, 0.0, 1.0]
    """
    return _novelty(_extras(state, "novelty"), inputs_of(state, x, model))


def compact(state: State) -> State:
    """Solves a closed-form learner's state, and keeps only what `predict` and `novelty` need.

    The result has no Gram matrix, and programs that predict from it contain no solver, so it is the
    state to export. It cannot learn any more.

    Examples:
        >>> import cljax
        >>> learner, key = cljax.ncm(2), jax.random.key(0)
        >>> batch = Batch(x=jnp.eye(2), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> small = compact(learner.step(key, learner.init(key, batch), batch)[0])
        >>> learner.predict(key, small, batch.x).probabilities().argmax(1).tolist()
        [0, 1]
    """
    if not is_closed_form(state):
        _extras(state, "compact")

    def small(node: Any) -> Any:
        if not isinstance(node, ClosedForm):
            return node
        solution = node.solution if _is_false(node.stale) else _current(node)
        node = replace(node, statistics=None, solution=solution, stale=jnp.array(False))
        return replace(node, adapting=None) if _is_false(node.adapting) else node

    return replace(state, opt_state=(), extras=jax.tree.map(small, state.extras, is_leaf=_is_own))


def is_closed_form(state: State) -> bool:
    """Whether `compact` takes this state: a closed-form learner's, perhaps inside a wrapper's."""
    return any(map(_is_own, jax.tree.leaves(state.extras, is_leaf=_is_own)))


def _is_own(node: Any) -> bool:
    return isinstance(node, ClosedForm)


def _is_false(switch: Array | None) -> bool:
    return not isinstance(switch, jax.core.Tracer) and not switch


def inputs_of(state: State, x: Array, model: Model | None) -> Array:
    """What the sums are of: `x`, or the features that a model gives it."""
    if model is None:
        if jax.tree.leaves(state.params):
            raise InputError("this state's sums are of a model's features: pass model= too")
        return x
    assert model.features is not None
    key, mask = jax.random.key(0), jnp.ones(x.shape[0], bool)
    return model.features(key, state.params, state.model_state, x, mode=EVALUATE, mask=mask)[0]


def when(condition: Array, work: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """A `cond` that skips `work` under `vmap` too, if no run needs it."""
    return jax.lax.cond(
        _anywhere(condition),
        lambda: jax.lax.cond(condition, work, otherwise),
        otherwise,
    )


@jax.custom_batching.custom_vmap
def _anywhere(condition: Array) -> Array:
    return condition


@_anywhere.def_vmap
def _anywhere_in_a_batch(size: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return _anywhere(condition.any()), False


_solution_of = jax.jit(solution_of, static_argnames="start")


@functools.partial(jax.jit, static_argnums=2)
def _counted(extras: ClosedForm, batch: Batch, sign: int) -> tuple[ClosedForm, Array]:
    """Adds or subtracts a batch, but for any rows that are unusable, and says if there are none."""
    if extras.statistics is None:
        raise InputError("a compact state cannot learn: go on from the state that it was made of")
    x, classes = _fitting(extras, _checked_rows(batch)), len(extras.solution.seen)
    good = jnp.isfinite((x**2).sum(1)) & (batch.y >= 0) & (batch.y < classes)
    counted = batch.mask & good
    statistics = sufficient.added(
        extras.statistics, extras.features, x, jnp.where(counted, batch.y, 0), sign * counted
    )
    extras = replace(extras, statistics=statistics, stale=extras.stale | counted.any())
    return extras, (counted == batch.mask).all()


@jax.jit
def _flushed(extras: ClosedForm) -> ClosedForm:
    if extras.statistics is None:
        return extras
    return replace(extras, statistics=sufficient.flushed(extras.statistics, extras.features))


@jax.jit
def _current(extras: ClosedForm) -> Solution:
    if extras.statistics is None:
        return extras.solution
    return when(
        extras.stale,
        lambda: _solution_of(
            _flushed(extras).statistics, extras.rule, extras.marks, start=extras.start
        ),
        lambda: extras.solution,
    )


@jax.jit
def _solved(extras: ClosedForm) -> ClosedForm:
    if extras.statistics is None:
        return extras
    extras = _flushed(extras)
    assert extras.statistics is not None
    sums = replace(extras, statistics=replace(extras.statistics, queue=None))
    return replace(extras, solution=_current(sums), stale=jnp.array(False))


@jax.jit
def _logits(extras: ClosedForm, x: Array) -> Array:
    return _current(extras).logits(extras.features(_fitting(extras, as_rows(x))))


@jax.jit
def _novelty(extras: ClosedForm, x: Array) -> Array:
    solution = _current(extras)
    h = solution.scaled(extras.features(_fitting(extras, as_rows(x))))
    return solution.head.novelty(h, solution.seen)


def _extras(state: State, function: str) -> ClosedForm:
    if not _is_own(state.extras):
        raise InputError(f"{function} needs the state of a closed-form learner, such as ranpac")
    return state.extras


def _fitting(extras: ClosedForm, rows: Array) -> Array:
    if rows.shape[1] != extras.features.columns:
        raise InputError(
            f"inputs have {rows.shape[1]} values each, but the learner was made for "
            f"{extras.features.columns}: prepare them as its training inputs were"
        )
    return rows


def _checked_rows(batch: Batch) -> Array:
    if not isinstance(batch, Batch):
        raise InputError("a closed-form learner takes batches: for episodes, use protonet")
    if batch.y.ndim != 1 or not jnp.issubdtype(batch.y.dtype, jnp.integer):
        raise InputError("a closed-form learner needs class numbers: for a regression, use er")
    return as_rows(batch.x)


def _require_room(classes: int, *, columns: int, width: int, grams: int, is_random: bool) -> None:
    """A solve holds a second copy of the sums, and three full squares for each Gram matrix."""
    needed = 2 * sufficient.size_in_bytes(classes, width=width, grams=grams)
    needed += 12 * grams * width**2 + 5 * is_random * columns * width
    remedy = "lower random_features, or use" if is_random else "use ranpac, ncm or"
    what = f"a solve for {width:,} features"
    require_room(needed, what, f"{remedy} an encoder that gives fewer features")
