"""The learner that every closed-form method is, and the public functions of its state."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cljax.checks import Count, InputError, rule_of
from cljax.data.limits import require_room
from cljax.methods.closed_form import fitting, heads
from cljax.methods.closed_form.feature_map import FeatureMap, Kind, feature_map
from cljax.methods.closed_form.fitting import ClosedForm, extras_of
from cljax.methods.closed_form.heads import Rule
from cljax.methods.closed_form.sufficient import Sums
from cljax.methods.closed_form.two_ways import Values, library_of
from cljax.types import EVALUATE, Array, Batch, Info, Key, Learner, Model, Prediction, Scalar, State

_WIDEST_COSINE = 2048
"""`ncm` needs its scatter only for its temperature, so it keeps none of more features than this."""


def closed_form_learner(
    classes: int,
    rule: Rule,
    kind: Kind,
    *,
    width: int = 0,
    bias: Scalar = 0.0,
    frequency: Scalar = 1.0,
) -> Learner:
    """A learner that fits `rule` to sums of the features that `feature_map` describes.

    The rule's `marks`, if it has any, are those of the inputs.
    """
    rule_of(Count).check("classes", classes)  # type: ignore[union-attr]

    def init(key: Key | int, batch: Batch) -> State:
        overlapping, columns = _has_several_labels(batch, rule), math.prod(batch.x.shape[1:])
        on_host = isinstance(key, int | np.integer)
        seed = np.asarray(key, np.uint32) if on_host else jax.random.bits(key, (), np.uint32)
        _require_room(classes, rule, columns=columns, random_features=width)
        features = feature_map(
            seed, kind, columns=columns, width=width, bias=bias, frequency=frequency
        )
        own = _settled(rule, features, overlapping, library_of(seed))
        sums = _no_sums(classes + overlapping, features, own)
        extras = ClosedForm(
            on_host=on_host,
            hidden=int(overlapping),
            features=features,
            rule=own,
            sums=sums,
            solution=heads.no_solution(sums, own),
            stale=library_of(seed).array(False),
        )
        return State(params={}, model_state={}, opt_state=(), extras=extras)

    def under_own_rule(extras: ClosedForm) -> ClosedForm:
        """A state may come from a learner with another ridge."""
        if extras.stale is None:
            return extras
        xp, stale = np if extras.on_host else jnp, extras.stale
        own = _settled(rule, extras.features, extras.sums.overlapping, xp)
        for old, new in zip(*map(jax.tree.leaves, (extras.rule, own)), strict=True):
            stale = stale | (new != old).any()
        return replace(extras, rule=own, stale=stale)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        extras = under_own_rule(extras_of(state, "a step", whole=True))
        extras, usable = fitting.learnt(extras, batch)
        loss = library_of(usable).where(usable, np.float32(0), np.float32(np.nan))
        return replace(state, extras=extras), {"loss": loss}

    def solve(key: Key, state: State) -> State:
        return replace(state, extras=fitting.solved(under_own_rule(state.extras)))

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        if support is not None:
            raise TypeError("a stream method does not adapt, so it takes no support set")
        logits = fitting.logits(under_own_rule(state.extras), x)
        return Prediction(outputs=logits[None], weights=library_of(logits).ones(1, np.float32))

    def grow(old: State, fresh: State) -> State:
        return replace(old, extras=fitting.grown(extras_of(old, "grow", whole=True), fresh.extras))

    return Learner(
        init=init,
        step=step,
        predict=predict,
        solve=solve,
        grow=grow,
        novelty=novelty,
        subtract=subtract,
    )


def subtract(state: State, batch: Batch, *, model: Model | None = None) -> State:
    """Takes examples out of a closed-form learner's state, as if it had never met them.

    That holds for the ridge and the temperature too, and the inputs may differ by rounding from
    those that were added. To correct a label, subtract the example with the wrong one, and step on
    it with the right one. The sums cannot tell whether an example was ever added.

    Args:
        state: The state of `ncm`, `slda`, `fecam`, `acil`, `ranpac`, `klda` or `ranpac_adapted`.
        batch: Examples that the state has met, with the labels and weights that they had.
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
    extras = extras_of(state, "subtract", whole=True)
    extras, usable = fitting.unlearnt(extras, replace(batch, x=inputs_of(state, batch.x, model)))
    if not isinstance(usable, jax.core.Tracer) and not usable:
        raise InputError(
            "a class has fewer examples than that, or an input is not finite: "
            "subtract only what was added, with the labels and weights that it had"
        )
    # The old solution, beside the new sums, would give the examples back.
    return replace(state, extras=fitting.solved(extras))


def novelty(state: State, x: Array, *, model: Model | None = None) -> Array:
    """How unlike every known class each input is [N]. It is at least 0, and higher is stranger.

    With h an input's features, and mu_c their mean in class c, it is::

        min over classes c of |h - mu_c|^2 / 2

    `cljax.novelty_threshold` says how high known inputs go. To score a network's inputs, take any
    of these learners through the network's features.

    Args:
        state: The state of a closed-form learner, whole or compact.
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
    return fitting.novelty(extras_of(state, "novelty"), inputs_of(state, x, model))


def compact(state: State) -> State:
    """Solves a closed-form learner's state, and keeps only what predicting and abstaining need.

    The result has no scatter matrix, and programs that predict from it contain no solver, so it is
    the state to export. It cannot learn any more.

    Examples:
        >>> import cljax
        >>> learner, key = cljax.ncm(2), jax.random.key(0)
        >>> batch = Batch(x=jnp.eye(2), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> small = compact(learner.step(key, learner.init(key, batch), batch)[0])
        >>> learner.predict(key, small, batch.x).probabilities().argmax(1).tolist()
        [0, 1]
    """
    if not is_closed_form(state):
        extras_of(state, "compact")

    def small(node: Any) -> Any:
        if not isinstance(node, ClosedForm):
            return node
        node = node if _is_false(node.stale) else fitting.solved(node)
        sums = replace(node.sums, scatter=None, factor=None, lost=None)
        adapting = None if _is_false(node.adapting) else node.adapting
        return replace(node, sums=sums, stale=None, inverse=None, adapting=adapting)

    return replace(state, opt_state=(), extras=jax.tree.map(small, state.extras, is_leaf=_is_own))


def is_closed_form(state: State) -> bool:
    """Whether `compact` takes this state: a closed-form learner's, perhaps inside a wrapper's."""
    return any(map(_is_own, jax.tree.leaves(state.extras, is_leaf=_is_own)))


def inputs_of(state: State, x: Array, model: Model | None) -> Array:
    """What the sums are of: `x`, or the features that a model gives it."""
    if model is None:
        if jax.tree.leaves(state.params):
            raise InputError("this state's sums are of a model's features: pass model= too")
        return x
    assert model.features is not None
    key, mask = jax.random.key(0), jnp.ones(x.shape[0], bool)
    return model.features(key, state.params, state.model_state, x, mode=EVALUATE, mask=mask)[0]


def _is_own(node: Any) -> bool:
    return isinstance(node, ClosedForm)


def _is_false(switch: Values) -> bool:
    return not isinstance(switch, jax.core.Tracer) and not switch


def _has_several_labels(batch: Batch, rule: Rule) -> bool:
    if not isinstance(batch, Batch):
        raise InputError("a closed-form learner takes batches: for episodes, use protonet")
    is_matrix = batch.y.ndim == 2 and batch.y.dtype.kind in "biu"
    if is_matrix and rule.kind != "regression":
        raise InputError("this method takes one label an example: for several, use ranpac or acil")
    if not is_matrix and (batch.y.ndim != 1 or batch.y.dtype.kind not in "iu"):
        raise InputError("a closed-form learner needs class numbers: for a regression, use er")
    return is_matrix


def _settled(rule: Rule, features: FeatureMap, overlapping: bool, xp: Any) -> Rule:
    """A learner's rule as a state holds it: of arrays, and with a mark for each feature."""
    marks = None
    if features.kind in ("identity", "affine"):
        marks = xp.zeros(features.columns, bool) if rule.marks is None else xp.asarray(rule.marks)
        if marks.shape != (features.columns,) or marks.dtype != bool:
            raise InputError(f"standardize must be {features.columns} booleans, one for each input")
        marks = xp.concatenate([xp.zeros(features.width - features.columns, bool), marks])
    return Rule(
        kind="labels" if overlapping else rule.kind,
        ridge=xp.array(rule.ridge, np.float32),
        balance=xp.array(rule.balance, bool),
        off_diagonal=xp.array(rule.off_diagonal, np.float32),
        pooling=xp.array(rule.pooling, np.float32),
        marks=marks,
    )


def _no_sums(slots: int, features: FeatureMap, rule: Rule) -> Sums:
    """The host keeps inputs in their own units in float64, and all else in float32."""
    xp, width = library_of(features.seed), features.width
    dtype = np.float64 if xp is np and rule.marks is not None else np.float32
    is_factored = xp is np and features.directions is not None
    matrices = 0 if is_factored else _matrices(slots, rule, width)
    return Sums(
        overlapping=rule.kind == "labels",
        counts=xp.zeros(slots, dtype),
        rows=xp.zeros(slots, dtype),
        means=xp.zeros((slots, width), dtype),
        scatter=xp.zeros((matrices, width, width), dtype) if matrices else None,
        factor=xp.zeros((0, width), dtype) if is_factored else None,
        squares=xp.zeros(width, dtype),
        distances=xp.zeros((slots, 4), dtype),
    )


def _matrices(classes: int, rule: Rule, width: int) -> int:
    if rule.kind == "cosine" and width > _WIDEST_COSINE:
        return 0
    return classes if rule.kind == "quadratic" else 1


def _require_room(classes: int, rule: Rule, *, columns: int, random_features: int) -> None:
    """A solve holds about six copies of the scatter and the means."""
    width = random_features or columns + 1
    numbers = 6 * (_matrices(classes, rule, width) * width + classes) * width
    numbers += 3 * columns * random_features
    if rule.kind == "regression":
        numbers += 8 * classes**2
    remedy = "lower random_features, or use" if random_features else "use ranpac, ncm or"
    what = f"a solve for {width:,} features"
    require_room(4 * numbers, what, f"{remedy} an encoder that gives fewer features")
