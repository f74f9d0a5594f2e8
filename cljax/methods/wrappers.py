"""Wrappers, which make a learner from any other: weight averaging, and changes to its data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cljax import frozen
from cljax.checks import Fraction, checked
from cljax.data.schema.units import KNEE, SETTLED, UNBOUNDED, Scaling
from cljax.trees import cast_like, widened
from cljax.types import (
    Array,
    Batch,
    Fold,
    Info,
    Key,
    Learner,
    Prediction,
    Scalar,
    State,
    Tree,
    map_batches,
    no_hook,
    padded_state,
)

_LIMIT = 10.0
"""The most deviations from a running mean that a value counts for."""


def lifted(
    learner: Learner,
    *,
    inner: Callable[[State], State] = lambda state: state,
    outer: Callable[[State, State], State] = lambda state, new: new,
    view: Callable[[State, Tree], Tree] = lambda state, data: data,
) -> Learner:
    """Carries a learner's step, hooks and optional functions over to a wrapper's state and data.

    The wrapper then replaces `init` and `predict`, and `grow` if it has a state of its own.

    Args:
        learner: What is wrapped.
        inner: The wrapper's state -> the learner's.
        outer: (the wrapper's state, the learner's new state) -> the wrapper's new state.
        view: (the wrapper's state, data) -> the data that the learner gets.
    """

    def update(function: Any, view: Any = view) -> Any:
        def call(key: Key, state: State, data: Tree) -> tuple[State, Info]:
            new, info = function(key, inner(state), view(state, data))
            return outer(state, new), info

        return no_hook if function is no_hook else call

    def novelty(state: State, x: Array) -> Array:
        seen = view(state, Batch(x=x, y=None, mask=None)).x
        return learner.novelty(inner(state), seen)  # type: ignore[misc]

    def subtract(state: State, batch: Batch) -> State:
        return outer(state, learner.subtract(inner(state), view(state, batch)))  # type: ignore[misc]

    fold, solve = learner.review, learner.solve
    return replace(
        learner,
        step=update(learner.step),
        begin_stage=update(learner.begin_stage),
        end_stage=update(learner.end_stage),
        review=fold
        and Fold(
            start=lambda key, state: fold.start(key, inner(state)),
            add=lambda key, s, total, data: fold.add(key, inner(s), total, view(s, data)),
            finish=update(fold.finish, lambda state, total: total),
        ),
        solve=solve and (lambda key, state: outer(state, solve(key, inner(state)))),
        novelty=learner.novelty and novelty,
        subtract=learner.subtract and subtract,
    )


@checked
def averaged(learner: Learner, *, decay: Fraction = 0.97) -> Learner:
    """A learner that trains as `learner` does, and predicts with a moving average of its weights.

    After step t, with weights w (Polyak and Juditsky, 1992)::

        average <- average + max(1 - decay, 1 / t) (w - average)

    So until the decay's horizon has passed, it is the plain mean of the steps so far. It covers
    `params` and `model_state`, and is kept in at least float32. A weight that a hook changes
    takes its new value in the average too, since the earlier steps say nothing about it.

    Args:
        learner: Any learner.
        decay: What each step keeps of the average.

    Examples:
        >>> import cljax, optax
        >>> learner = averaged(cljax.sgd(cljax.networks.mlp(2), optax.sgd(0.1)), decay=0.9)
        >>> batch = Batch(x=jnp.eye(2), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> sorted(learner.init(jax.random.key(0), batch).extras)
        ['average', 'own', 'steps']
    """

    def own(state: State) -> State:
        return replace(state, extras=state.extras["own"])

    def as_averaged(state: State) -> State:
        params, model_state = cast_like(state.extras["average"], weights_of(state))
        return replace(own(state), params=params, model_state=model_state)

    def wrapped(state: State, average: Tree, steps: Array) -> State:
        return replace(state, extras={"own": state.extras, "average": average, "steps": steps})

    def init(key: Key, data: Any) -> State:
        state = learner.init(key, data)
        return wrapped(state, widened(weights_of(state)), jnp.int32(0))

    def step(key: Key, state: State, data: Any) -> tuple[State, Info]:
        new, info = learner.step(key, own(state), data)
        info.pop("online_outputs", None)  # They are not the average's.
        steps = state.extras["steps"] + 1
        return wrapped(
            new, follow(state.extras["average"], weights_of(new), decay, steps), steps
        ), info

    def after_hook(state: State, new: State) -> State:
        average = jax.tree.map(
            lambda kept, before, after: jnp.where(before == after, kept, after),
            *map(frozen.stripped, (state.extras["average"], weights_of(state), weights_of(new))),
        )
        return wrapped(new, _beside_frozen(average, weights_of(new)), state.extras["steps"])

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        return learner.predict(key, as_averaged(state), x, support=support)

    def grow(old: State, fresh: State) -> State:
        average = weights_of(learner.grow(as_averaged(old), own(fresh)))
        return wrapped(learner.grow(own(old), own(fresh)), widened(average), old.extras["steps"])

    hooks = lifted(learner, inner=own, outer=after_hook)
    return replace(hooks, init=init, step=step, predict=predict, grow=grow)


def in_units(learner: Learner, inputs: Scaling | None, targets: Scaling | None) -> Learner:
    """A learner that sees scaled data, and predicts in the data's own units.

    Where `inputs` has more features than the data, as room for later ones, those are 0. The learner
    never sees how far outside its range a value lay, so that is added to its novelty.
    """
    if inputs is None and targets is None:
        return learner

    def padded(x: Array) -> Array:
        spare = len(inputs.centre) - x.shape[-1] if inputs else 0
        widths = [(0, 0)] * (x.ndim - 1) + [(0, spare)]
        return x.__array_namespace__().pad(x, widths) if spare > 0 else x

    def scaled_inputs(x: Array) -> Array:
        return inputs(padded(x)) if inputs else x

    def novelty(state: State, x: Array) -> Array:
        own = learner.novelty(state, scaled_inputs(x))  # type: ignore[misc]
        return own + inputs.excess(padded(x)) / 2 if inputs else own

    def scaled_batch(batch: Batch) -> Batch:
        y = batch.y if targets is None or batch.y is None else targets(batch.y)
        return replace(batch, x=scaled_inputs(batch.x), y=y)

    def scaled(data: Tree) -> Tree:
        return map_batches(scaled_batch, data)

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        found = learner.predict(key, state, scaled_inputs(x), support=scaled(support))
        return found if targets is None else _unscaled(found, targets)

    wrapped = lifted(learner, view=lambda state, data: scaled(data))
    return replace(
        wrapped,
        init=lambda key, data: learner.init(key, scaled(data)),
        predict=predict,
        novelty=learner.novelty and novelty,
    )


def in_running_units(
    learner: Learner, *, features: Any = None, targets: bool = False, knee: float = KNEE
) -> Learner:
    """A stream learner whose units are the mean and deviation of the examples so far.

    A step first adds its batch to each feature's running moments (Chan et al., 1979), so a
    prediction never depends on a later example. The rule is that of `cljax.data.schema.units`, with
    a range of 10 deviations. What the learner stores keeps the scale that it came with.

    Args:
        learner: Any learner of batches.
        features: Which entries of the inputs' last axis to scale, as booleans [D]. None is none.
        targets: Whether to scale a regression's targets too. It predicts in their own units.
        knee: The deviations past which an input grows only logarithmically.

    Examples:
        >>> import cljax, optax
        >>> plain = cljax.sgd(cljax.networks.mlp(2), optax.sgd(0.1))
        >>> learner = in_running_units(plain, features=jnp.ones(1, bool))
        >>> batch = Batch(x=jnp.array([[1.0], [5.0]]), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> key = jax.random.key(0)
        >>> moments = learner.step(key, learner.init(key, batch), batch)[0].extras["moments"]["x"]
        >>> moments["mean"].item(), moments["variance"].item()
        (3.0, 4.0)
    """
    marks = {} if features is None else {"x": features}
    if targets:
        marks["y"] = jnp.ones(1, bool)
    if not marks:
        return learner

    def own(state: State) -> State:
        return replace(state, extras=state.extras["own"])

    def wrapped(state: State, moments: Tree) -> State:
        return replace(state, extras={"own": state.extras, "moments": moments})

    def scaling(moments: Tree, name: str) -> Scaling:
        is_marked, variance = marks[name], moments[name]["variance"]
        centre = jnp.where(is_marked, moments[name]["mean"], 0)
        scale = jnp.sqrt(jnp.where(is_marked & (variance > 0), variance, 1))
        reach = jnp.where(is_marked, _LIMIT * scale, UNBOUNDED)
        knees = jnp.where(is_marked, knee if name == "x" else UNBOUNDED, UNBOUNDED)
        return Scaling(centre, scale, centre - reach, centre + reach, knees, jnp.ones(1))

    def view(moments: Tree, batch: Batch) -> Batch:
        given = {name: getattr(batch, name) for name in marks}
        scaled = {n: scaling(moments, n)(jnp.asarray(v)) for n, v in given.items() if v is not None}
        return replace(batch, **scaled)

    def merged(moments: Tree, name: str, batch: Batch) -> Tree:
        """A wild input is drawn in first, or it would leave its feature's scale too wide."""
        before, values, rule = moments[name], getattr(batch, name), scaling(moments, name)
        if name == "x":
            is_settled = (before["count"] >= SETTLED) & (before["variance"] > 0)
            low = jnp.where(is_settled, rule.low, -UNBOUNDED)
            high = jnp.where(is_settled, rule.high, UNBOUNDED)
            values = jnp.clip(values, _like(low, values), _like(high, values))
        after = _merged(before, values, batch.mask)
        return jax.tree.map(lambda new, old: jnp.where(marks[name], new, old), after, before)

    def init(key: Key, batch: Batch) -> State:
        widths = {name: getattr(batch, name).shape[-1] for name in marks}
        moments = {
            name: {part: jnp.zeros(width, "float32") for part in ("count", "mean", "variance")}
            for name, width in widths.items()
        }
        return wrapped(learner.init(key, view(moments, batch)), moments)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        moments = {name: merged(state.extras["moments"], name, batch) for name in marks}
        new, info = learner.step(key, own(state), view(moments, batch))
        return wrapped(new, moments), info

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        moments = state.extras["moments"]
        seen = view(moments, Batch(x=x, y=None, mask=None)).x
        found = learner.predict(key, own(state), seen, support=support)
        return _unscaled(found, scaling(moments, "y")) if targets else found

    def grow(old: State, fresh: State) -> State:
        moments = padded_state(old.extras["moments"], fresh.extras["moments"])
        return wrapped(learner.grow(own(old), own(fresh)), moments)

    hooks = lifted(
        learner,
        inner=own,
        outer=lambda state, new: wrapped(new, state.extras["moments"]),
        view=lambda state, batch: view(state.extras["moments"], batch),
    )
    # An example cannot be subtracted, since the scale that it was added at is gone.
    return replace(hooks, init=init, step=step, predict=predict, grow=grow, subtract=None)


def _unscaled(found: Prediction, targets: Scaling) -> Prediction:
    outputs = found.outputs * targets.scale[None, None] + targets.centre[None, None]
    return replace(found, outputs=outputs)


def _like(values: Any, other: Array) -> Array:
    return jax.lax.broadcast_to_rank(values, other.ndim)


def _merged(moments: Tree, values: Array, mask: Array) -> Tree:
    """The count, mean and variance along the last axis, with a batch's real rows added."""
    real = jnp.broadcast_to(mask.reshape(-1, *[1] * (values.ndim - 1)), values.shape)
    real, values = (each.reshape(-1, values.shape[-1]) for each in (real, values))
    # Offsets from a value that was seen are exactly 0 for a constant feature.
    start = jnp.where(moments["count"] > 0, moments["mean"], values[jnp.argmax(real[:, 0])])
    offsets, count = jnp.where(real, values - start[None], 0), moments["count"] + real.sum(0)
    shift = offsets.sum(0) / jnp.maximum(count, 1)
    squares = jnp.where(real, offsets - shift[None], 0) ** 2
    spread = moments["count"] * (moments["variance"] + shift**2) + squares.sum(0)
    return {"count": count, "mean": start + shift, "variance": spread / jnp.maximum(count, 1)}


def weights_of(state: State) -> tuple[Tree, Tree]:
    return state.params, state.model_state


def follow(average: Tree, latest: Tree, decay: Scalar, steps: Array) -> Tree:
    """A moving average after its `steps`-th value. Counters and other integers are just copied."""
    rate = jnp.maximum(1 - decay, 1 / steps)

    def move(old: Array, new: Array) -> Array:
        is_float = not frozen.is_frozen(old) and jnp.issubdtype(old.dtype, jnp.floating)
        return (old + rate * (new - old)).astype(old.dtype) if is_float else new

    return jax.tree.map(move, average, latest, is_leaf=frozen.is_frozen)


def _beside_frozen(tree: Tree, source: Tree) -> Tree:
    """A stripped tree, with the frozen weights of `source` put back."""
    return jax.tree.map(
        lambda own, other: other if frozen.is_frozen(own) else own,
        tree,
        source,
        is_leaf=frozen.is_frozen,
    )
