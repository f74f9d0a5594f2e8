"""Quantile replay."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from cljax import parts, risk
from cljax.checks import Count, Level, Weight, checked
from cljax.losses import cross_entropy, masked_mean
from cljax.types import Array, Batch, Learner, Loss, Model, State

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
    offer: Literal["always", "once"] = "always",
    risk_batches: Count = 3,
    alpha: Level = 0.9999,
    rho: Weight = 0.5,
    estimator: Literal["gaussian", "variance", "kde"] = "gaussian",
    risks: Literal["example", "batch"] = "example",
    loss: Loss = cross_entropy,
) -> Learner:
    """Quantile replay: descends a high quantile of the risks, to be robust to unseen domains.

    The risks are the losses on the stream batch and on `risk_batches` draws from a reservoir.
    With L_M the mean loss on one more draw, the paper's Algorithm 1 is::

        L_G = mean(risks) + std(risks) * Phi^-1(alpha)
        L = rho * L_G + L_M

    While the memory is empty, L is L_G alone. The defaults follow the authors' code where it
    differs from the paper: it has the standard deviation where the paper prints the variance, and
    one risk for each example where the paper has one for each batch.

    Args:
        memory_size: The examples that the memory holds.
        replay_size: The examples in one draw from the memory.
        offer: Offer an example to the memory in every epoch, which can store copies of it, or
            only when it is first shown.
        risk_batches: The draws from the memory that enter L_G.
        alpha: The quantile's level.
        rho: The weight of L_G.
        estimator: A Gaussian's quantile, the same with the variance for the standard deviation
            (as Algorithm 1 prints it), or a kernel density estimate's quantile.
        risks: One risk for each example, or for each batch (as the paper's text reads).
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.quantile(model, optax.sgd(0.1), memory_size=20, alpha=0.99)
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, batch), batch)
        >>> int(state.memory.size)
        8

    References:
        Kim and Saad, 2024, "Analysis of the Memorization and Generalization Capabilities of AI
        Agents: Are Continual Learners Robust?".
    """

    def objective(state: State, batch: Batch, replay: Batch, new: Array, old: Array) -> Array:
        masks = replay.mask.reshape(-1, replay_size)
        current, replayed = loss(new, batch.y), loss(old, replay.y).reshape(masks.shape)
        if risks == "batch":
            drawn = jax.vmap(masked_mean)(replayed[1:], masks[1:])
            values = jnp.append(masked_mean(current, batch.mask), drawn)
            mask = jnp.append(batch.mask.any(), masks[1:].any(1))
        else:
            values, mask = jnp.append(current, replayed[1:]), jnp.append(batch.mask, masks[1:])
        generalisation = _ESTIMATORS[estimator](values, alpha, mask=mask)
        return jnp.where(masks.any(), rho, 1) * generalisation + masked_mean(replayed[0], masks[0])

    sizes = memory_size, replay_size
    return parts.replay_learner(model, optimizer, objective, *sizes, offer, draws=risk_batches + 1)
