"""Weight averaging, as a wrapper for any learner."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cljax.checks import Fraction, checked
from cljax.types import Array, Batch, Info, Key, Learner, Prediction, Scalar, State, Tree, no_hook

Update = Callable[[Key, State, Any], tuple[State, Info]]


@checked
def averaged(learner: Learner, *, decay: Fraction = 0.97) -> Learner:
    """A learner that trains as `learner` does, and predicts with a moving average of its weights.

    The average covers `params` and `model_state`. Until the decay's horizon has passed, it is the
    plain mean of the steps so far.

    Args:
        decay: What each step keeps of the average.
    """

    def init(key: Key, data: Any) -> State:
        state = learner.init(key, data)
        average = jax.tree.map(jnp.copy, (state.params, state.model_state))
        return replace(
            state, extras={"own": state.extras, "average": average, "steps": jnp.int32(0)}
        )

    def lifted(update: Update) -> Update:
        def call(key: Key, state: State, data: Any) -> tuple[State, Info]:
            new, info = update(key, replace(state, extras=state.extras["own"]), data)
            return replace(new, extras=state.extras | {"own": new.extras}), info

        return no_hook if update is no_hook else call

    def step(key: Key, state: State, data: Any) -> tuple[State, Info]:
        state, info = lifted(learner.step)(key, state, data)
        steps = state.extras["steps"] + 1
        average = follow(state.extras["average"], (state.params, state.model_state), decay, steps)
        return replace(state, extras=state.extras | {"average": average, "steps": steps}), info

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        params, model_state = state.extras["average"]
        state = replace(state, params=params, model_state=model_state, extras=state.extras["own"])
        return learner.predict(key, state, x, support=support)

    hooks = {name: lifted(getattr(learner, name)) for name in ("begin_stage", "end_stage")}
    return replace(learner, init=init, step=step, predict=predict, **hooks)  # type: ignore[arg-type]


def follow(average: Tree, latest: Tree, decay: Scalar, steps: Array) -> Tree:
    """A moving average after its `steps`-th value. Counters and other integers are just copied."""
    rate = jnp.maximum(1 - decay, 1 / steps)

    def move(old: Array, new: Array) -> Array:
        is_float = jnp.issubdtype(old.dtype, jnp.floating)
        return (old + rate * (new - old)).astype(old.dtype) if is_float else new

    return jax.tree.map(move, average, latest)
