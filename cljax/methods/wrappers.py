"""Wrappers, which make a learner from any other: weight averaging, and changes to its data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cljax import frozen
from cljax.checks import Fraction, checked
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
    no_hook,
)


def lifted(
    learner: Learner,
    *,
    inner: Callable[[State], State] = lambda state: state,
    outer: Callable[[State, State], State] = lambda state, new: new,
    view: Callable[[State, Tree], Tree] = lambda state, data: data,
) -> Learner:
    """Carries a learner's step, hooks, review and solve over to a wrapper's state and data.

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


def weights_of(state: State) -> tuple[Tree, Tree]:
    return state.params, state.model_state


def widened(tree: Tree) -> Tree:
    """A copy whose floats are at least float32, so that small changes to it add up."""

    def widen(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.array(leaf, jnp.promote_types(leaf.dtype, jnp.float32) if is_float else None)

    return _beside_frozen(jax.tree.map(widen, frozen.stripped(tree)), tree)


def cast_like(tree: Tree, model: Tree) -> Tree:
    """`tree` in the dtypes of `model`. This undoes `widened`."""
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), tree, model)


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
