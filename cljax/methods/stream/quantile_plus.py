"""This project's robust stream learner."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from cljax import buffers, risk
from cljax.checks import Count, Fraction, Level, Weight, checked
from cljax.losses import cross_entropy, masked_mean, squared_error
from cljax.methods.stream import parts
from cljax.methods.wrappers import averaged
from cljax.types import Array, Batch, Info, Key, Learner, Loss, Model, State

_MEASURES = {"gaussian": risk.gaussian_quantile, "kde": risk.kde_quantile, "cvar": risk.cvar}


@checked
def quantile_plus(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    label_weight: Weight = 1.0,
    logit_weight: Weight = 0.1,
    rho: Weight = 0.5,
    alpha: Level = 0.9,
    estimator: Literal["gaussian", "kde", "cvar"] = "cvar",
    risks: Literal["example", "environment"] = "example",
    environments: Count = 8,
    average_decay: Fraction = 0.99,
    loss: Loss = cross_entropy,
) -> Learner:
    """Replay of labels and logits, a penalty on the tail of the risks, and weight averaging.

    The loss is the batch's mean loss, plus three weighted terms on one draw from a reservoir: its
    mean loss, the squared error to its stored logits, and a risk measure over it and the batch.
    The command line pairs it with `optax.contrib.muon`. It is cljax's own, not from a paper.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        label_weight: The weight of the draw's mean loss.
        logit_weight: The weight of the mean squared error on its logits.
        rho: The weight of the risk measure.
        alpha: The measure's level.
        estimator: A Gaussian's quantile, a kernel density estimate's, or the mean of the worst
            1 - alpha of the risks (CVaR).
        risks: One risk for each example, or for each environment: a window of arrival times.
        environments: The equal windows that the stream so far is cut into.
        average_decay: The decay of the weight average that predicts; 0 means the latest weights.
    """

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        draw_key, model_key, store_key = jax.random.split(key, 3)
        memory = state.memory
        timed = replace(memory, data=memory.data | {"arrival": memory.arrival})
        drawn, mask = buffers.sample(draw_key, timed, size=replay_size)
        replay = Batch(x=drawn["x"], y=drawn["y"], mask=mask)
        arrival = jnp.append(jnp.full(len(batch.mask), memory.seen), drawn["arrival"])

        def objective(new: Array, old: Array) -> Array:
            fresh, replayed = loss(new, batch.y), loss(old, replay.y)
            values, real = jnp.append(fresh, replayed), jnp.append(batch.mask, mask)
            if risks == "environment":
                values, real = risk.by_environment(values, arrival, windows=environments, mask=real)
            return (
                masked_mean(fresh, batch.mask)
                + label_weight * masked_mean(replayed, mask)
                + logit_weight * masked_mean(squared_error(old, drawn["logits"]), mask)
                + rho * _MEASURES[estimator](values, alpha, mask=real)
            )

        state, value, (logits, _) = parts.train_on(
            model_key, model, optimizer, state, objective, batch, replay
        )
        return parts.remember(store_key, state, batch, value, logits=logits), {"loss": value}

    init = partial(parts.init_with_logits, model, optimizer, memory_size)
    learner = Learner(init=init, step=step, predict=partial(parts.predict, model))
    return averaged(learner, decay=average_decay)
