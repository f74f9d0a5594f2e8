"""This project's robust stream learner."""

from typing import Literal

import jax.numpy as jnp

from cljax import parts, risk
from cljax.checks import Count, Fraction, Level, Weight, checked
from cljax.losses import cross_entropy, masked_mean, squared_error
from cljax.methods.wrappers import averaged
from cljax.types import Array, Batch, Learner, Loss, Model, State

_MEASURES = {"gaussian": risk.gaussian_quantile, "kde": risk.kde_quantile, "cvar": risk.cvar}


@checked
def quantile_plus(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    replay_size: Count = 64,
    offer: Literal["always", "once"] = "always",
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

    For a batch B, and one draw R from a reservoir with stored logits z::

        L = mean_B loss + label_weight * mean_R loss + logit_weight * mean_R (f(x) - z)^2
            + rho * (a measure of the tail of the losses on B and R)

    A moving average of the weights predicts. The command line pairs it with `optax.contrib.muon`.
    It is cljax's own method, which combines `quantile` and `derpp`, and has no paper.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.
        label_weight: The weight of the draw's mean loss.
        logit_weight: The weight of the mean squared error on its logits.
        rho: The weight of the risk measure.
        alpha: The measure's level.
        estimator: A Gaussian's quantile, a kernel density estimate's, or the mean of the worst
            1 - alpha of the risks (CVaR).
        risks: One risk for each example, or for each environment: a window of arrival times.
        environments: The equal windows that the stream so far is cut into.
        average_decay: The decay of the weight average that predicts; 0 means the latest weights.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.quantile_plus(model, optax.sgd(0.1), estimator="kde")
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> learner.predict(key, state, batch.x).probabilities().shape
        (8, 3)
    """

    def objective(
        state: State, batch: Batch, replay: parts.Replay, new: Array, old: Array
    ) -> Array:
        current, replayed = loss(new, batch.y), loss(old, replay.y)
        values, real = jnp.append(current, replayed), jnp.append(batch.mask, replay.mask)
        if risks == "environment":
            memory = state.memory
            arrival = jnp.append(jnp.full(len(new), memory.seen), memory.arrival[replay.slots])
            values, real = risk.by_environment(values, arrival, windows=environments, mask=real)
        return (
            masked_mean(current, batch.mask)
            + label_weight * masked_mean(replayed, replay.mask)
            + logit_weight * masked_mean(squared_error(old, replay.logits), replay.mask)
            + rho * _MEASURES[estimator](values, alpha, mask=real)
        )

    sizes = memory_size, replay_size
    learner = parts.replay_learner(model, optimizer, objective, *sizes, offer, logits=True)
    return averaged(learner, decay=average_decay)
