"""What methods of both families share."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import optax

from cljax.types import Array, Key, Model, State, Tree


def initial_state(
    key: Key, model: Model, optimizer: optax.GradientTransformation, x: Array, **rest: Any
) -> State:
    params, model_state = model.init(key, x)
    return State(params=params, model_state=model_state, opt_state=optimizer.init(params), **rest)


def descend(
    optimizer: optax.GradientTransformation, state: State, gradient: Tree, **changes: Any
) -> State:
    """One optimiser step, with any other `changes` to the state."""
    updates, opt_state = optimizer.update(gradient, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    return replace(state, params=params, opt_state=opt_state, **changes)


def once(after: Array, mask: Array) -> Array:
    """`mask`, made to depend on `after`; it is all false if that is NaN, which ends the run.

    Unless a write to the memory depends on the step's reads, XLA copies the whole memory.
    """
    return mask & ~jnp.isnan(after)
