"""Quantile replay."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from cljax import risk
from cljax.checks import Count, Level, Weight, checked
from cljax.losses import cross_entropy, masked_mean
from cljax.methods.stream import parts
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, State

_ESTIMATORS = {
    "gaussian": partial(risk.gaussian_quantile, use_variance=False),
    "variance": partial(risk.gaussian_quantile, use_variance=True),
    "kde": partial(risk.kde_quantile),
}


@checked
def quantile(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 10_000,
    replay_size: Count = 64,
    risk_batches: Count = 3,
    alpha: Level = 0.9999,
    rho: Weight = 0.5,
    estimator: Literal["gaussian", "variance", "kde"] = "gaussian",
    risks: Literal["example", "batch"] = "example",
    loss: Loss = cross_entropy,
) -> Learner:
    """Descends rho * L_G + L_M (Kim and Saad, 2024, Algorithm 1).

    L_G is the alpha-quantile of the risks of the stream batch and some draws from the memory.
    L_M is the mean loss on one more draw. The defaults follow the authors' code where it differs
    from the paper: the standard deviation for the variance, and one risk an example.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        risk_batches: The draws from the memory that enter L_G.
        alpha: The quantile's level.
        rho: The weight of L_G.
        estimator: A Gaussian's quantile, the same with the variance for the standard deviation
            (as Algorithm 1 prints it), or a kernel density estimate's quantile.
        risks: One risk for each example, or for each batch (as the paper's text reads).
    """

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        replay = parts.recall(draw_key, state.memory, replay_size, draws=risk_batches + 1)
        masks = replay.mask.reshape(-1, replay_size)

        def objective(new: Array, old: Array) -> Array:
            fresh, replayed = loss(new, batch.y), loss(old, replay.y).reshape(masks.shape)
            if risks == "batch":
                drawn = jax.vmap(masked_mean)(replayed[1:], masks[1:])
                values = jnp.append(masked_mean(fresh, batch.mask), drawn)
                mask = jnp.append(batch.mask.any(), masks[1:].any(1))
            else:
                values, mask = jnp.append(fresh, replayed[1:]), jnp.append(batch.mask, masks[1:])
            generalisation = _ESTIMATORS[estimator](values, alpha, mask=mask)
            weight = jnp.where(masks.any(), rho, 1)  # With an empty memory the loss is L_G alone.
            return weight * generalisation + masked_mean(replayed[0], masks[0])

        state, value, _ = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )
        return parts.remember(store_key, state, batch, value), {"loss": value}

    return Learner(
        init=partial(parts.init_with_memory, model, optimizer, memory_size),
        step=step,
        predict=partial(parts.predict, model),
    )
