"""Bayesian online meta-learning with variational inference."""

from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import gaussian, parts, trees
from cljax.checks import ChunkSize, Count, Positive, Rates, Real, Speed, Steps, Weight, checked
from cljax.gaussian import Gaussian
from cljax.losses import cross_entropy
from cljax.types import (
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Loss,
    Model,
    Prediction,
    State,
    Tree,
)


@checked
def bomvi(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    weight_samples: Count = 1,
    nu: Weight = 0.01,
    kl_divisor: Positive = 16_000.0,
    outer_support_weight: Weight = 1.0,
    means: Literal["one", "two"] = "one",
    log_variance: Real = -5.0,
    prior_log_variance: Real = 0.0,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """BOMVI: one Gaussian over MAML's starting point, which is held near the last stage's.

    The inner loop adapts the mean of q. With q' the Gaussian that has the adapted mean and q's
    variance::

        L = one mean of E_q' loss(each query) and E_q loss(each support example)
            + nu / kl_divisor * KL(q || the last stage's q)

    It predicts with the adapted mean. As `vcbml` does, and unlike the authors' code, it samples
    weights and not activations, and starts from a broad prior. The other arguments are `maml`'s.

    Args:
        weight_samples: The draws of the weights behind each expectation.
        nu: The weight of KL(posterior || the last stage's), over kl_divisor.
        kl_divisor: What that KL is divided by.
        outer_support_weight: The weight of the support loss under the unadapted Gaussian.
        means: Take one mean over support set and queries, as the authors' code does, or add two.
        log_variance: The log-variance that the Gaussian starts with.
        prior_log_variance: The log-variance of the first stage's prior.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.bomvi(model, optax.sgd(0.1), log_variance=-8.0)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> state.params.log_variance["head"]["bias"].tolist()
        [-8.0, -8.0, -8.0]

    References:
        Yap et al., 2021, "Addressing Catastrophic Forgetting in Few-Shot Problems".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)

    def init(key: Key, episodes: Episode) -> State:
        params, model_state = model.init(key, episodes.support.x[0])
        q, prior = (gaussian.around(params, v) for v in (log_variance, prior_log_variance))
        return State(params=q, model_state=model_state, opt_state=optimizer.init(q), extras=prior)

    def expected_loss(q: Gaussian, key: Key, model_state: Tree, episode: Episode) -> Array:
        inner_key, outer_key = jax.random.split(key)
        adapted, _ = inner.adapt(inner_key, q.mean, model_state, episode.support)

        def one(keys: Key) -> Array:
            drawn = gaussian.sample(keys[0], q)
            moved = optax.tree.add(adapted, optax.tree.sub(drawn, q.mean))
            support = network.support_loss(keys[1], drawn, model_state, episode.support)
            _, query = network.episode_losses(keys[2], moved, model_state, episode)
            if means == "two":
                return outer_support_weight * support + query
            known, asked = (
                outer_support_weight * episode.support.mask.sum(),
                episode.query.mask.sum(),
            )
            return (known * support + asked * query) / jnp.maximum(known + asked, 1)

        keys = jax.random.split(outer_key, (weight_samples, 3))
        return trees.map_over(one, keys, vectorize=not trees.prefers_loops(), unroll=True).mean()

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        data = state.params, state.model_state, episodes
        fit = parts.meta_gradient(key, jax.value_and_grad(expected_loss), *data, chunk_size)
        pull = jax.value_and_grad(gaussian.kl)(state.params, state.extras)
        value, gradient = optax.tree.add_scale(fit, nu / kl_divisor, pull)
        return parts.descend(optimizer, state, gradient), {"loss": value}

    def end_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        return replace(state, opt_state=optimizer.init(state.params), extras=state.params), {}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        return inner.predict(key, replace(state, params=state.params.mean), x, support=support)

    return Learner(init=init, step=step, predict=predict, end_stage=end_stage)
