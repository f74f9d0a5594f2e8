"""Bayesian online meta-learning with variational inference."""

from dataclasses import replace
from functools import partial

import jax
import optax

from cljax import gaussian, trees
from cljax.checks import ChunkSize, Count, Positive, Real, Speed, Steps, Weight, checked
from cljax.gaussian import Gaussian
from cljax.losses import cross_entropy
from cljax.methods.common import descend
from cljax.methods.episodic import parts
from cljax.methods.episodic.point import InnerLoop
from cljax.types import Array, Batch, Episode, Info, Key, Learner, Loss, Model, Prediction, State


@checked
def bomvi(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    weight_samples: Count = 1,
    nu: Weight = 0.01,
    kl_divisor: Positive = 16_000.0,
    outer_support_weight: Weight = 1.0,
    log_variance: Real = -5.0,
    prior_log_variance: Real = 0.0,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """One Gaussian over MAML's starting point, held near the last stage's (Yap et al., 2021).

    The inner loop adapts the mean. The loss is the query loss under the adapted mean with the
    Gaussian's variance, the support loss under the unadapted Gaussian, and the KL. It predicts
    with the adapted mean. As `vcbml` does, and unlike the authors' code, this samples weights, not
    activations, and starts from a broad prior. The other arguments are `maml`'s.

    Args:
        weight_samples: The draws of the weights behind each expectation.
        nu: The weight of KL(posterior || the last stage's), over kl_divisor.
        kl_divisor: What that KL is divided by.
        outer_support_weight: The weight of the support loss under the unadapted Gaussian.
        log_variance: The log-variance that the Gaussian starts with.
        prior_log_variance: The log-variance of the first stage's prior.
    """
    inner = InnerLoop(
        network=parts.Network(model, loss, transductive, stochastic=True),
        rate=inner_rate,
        steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        remat=remat,
    )

    def init(key: Key, episodes: Episode) -> State:
        params, model_state = model.init(key, episodes.support.x[0])
        q, prior = (gaussian.around(params, v) for v in (log_variance, prior_log_variance))
        return State(params=q, model_state=model_state, opt_state=optimizer.init(q), extras=prior)

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        def expected_loss(q: Gaussian, key: Key, episode: Episode) -> Array:
            inner_key, outer_key = jax.random.split(key)
            adapted, _ = inner.adapt(inner_key, q.mean, state.model_state, episode.support)

            def one(keys: Key) -> Array:
                drawn = gaussian.sample(keys[0], q)
                moved = optax.tree.add(adapted, optax.tree.sub(drawn, q.mean))
                support = inner.network.support_loss(
                    keys[1], drawn, state.model_state, episode.support
                )
                _, query = inner.network.episode_losses(keys[2], moved, state.model_state, episode)
                return outer_support_weight * support + query

            keys = jax.random.split(outer_key, (weight_samples, 3))
            return trees.map_over(
                one, keys, vectorize=not trees.prefers_loops(), unroll=True
            ).mean()

        one = partial(jax.value_and_grad(expected_loss), state.params)
        fit = parts.mean_episodes(key, one, episodes, chunk_size)
        pull = jax.value_and_grad(gaussian.kl)(state.params, state.extras)
        value, gradient = optax.tree.add_scale(fit, nu / kl_divisor, pull)
        return descend(optimizer, state, gradient), {"loss": value}

    def end_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        return replace(state, opt_state=optimizer.init(state.params), extras=state.params), {}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        return inner.predict(key, replace(state, params=state.params.mean), x, support=support)

    return Learner(init=init, step=step, predict=predict, end_stage=end_stage)
