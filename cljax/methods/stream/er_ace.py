"""Experience replay with an asymmetric cross-entropy."""

from dataclasses import replace
from typing import Literal

import jax.numpy as jnp

from cljax import parts
from cljax.checks import Count, checked
from cljax.losses import FLOOR, cross_entropy
from cljax.types import Array, Batch, Info, Key, Learner, Model, State


@checked
def er_ace(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    offer: Literal["always", "once"] = "always",
) -> Learner:
    """Replay that keeps new examples from pushing down the logits of old classes.

    For a batch B and a draw R, with C the classes that are in B or have never been seen::

        L = mean_B CE(f(x) restricted to C, y) + mean_R CE(f(x), y)

    Unlike Mammoth's, it replays in the first stage too, since it is told of no boundaries.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.er_ace(model, optax.sgd(0.1))
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> state.extras["seen"].tolist()
        [False, False, False]

    References:
        Caccia et al., 2022, "New Insights on Reducing Abrupt Representation Change in Online
        Continual Learning".
    """

    def objective(state: State, batch: Batch, replay: Batch, new: Array, old: Array) -> Array:
        absent = state.extras["seen"] & ~parts.classes_in(batch, new.shape[1])
        value = parts.mean_loss(cross_entropy, jnp.where(absent[None], FLOOR, new), batch)
        return value + parts.mean_loss(cross_entropy, old, replay)

    base = parts.replay_learner(model, optimizer, objective, memory_size, replay_size, offer)

    def init(key: Key, batch: Batch) -> State:
        state = base.init(key, batch)
        classes = parts.zero_outputs(model, state, batch.x).shape[1]
        return replace(state, extras={"seen": jnp.zeros(classes, bool)})

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        (state, info), seen = base.step(key, state, batch), state.extras["seen"]
        return replace(state, extras={"seen": seen | parts.classes_in(batch, len(seen))}), info

    return replace(base, init=init, step=step)
