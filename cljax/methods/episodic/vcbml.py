"""Variational continual Bayesian meta-learning."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import crp, gaussian, trees
from cljax.checks import (
    ChunkSize,
    Count,
    Fraction,
    Natural,
    Positive,
    Real,
    Speed,
    Steps,
    Vectorize,
    Weight,
    checked,
)
from cljax.gaussian import Gaussian
from cljax.losses import cross_entropy
from cljax.methods.episodic import parts
from cljax.methods.episodic.mixing import compete, gated, learn_shares, log_scatter, weighted_means
from cljax.methods.episodic.opening import hold_trial
from cljax.methods.episodic.variational import Inner, Packing, Variational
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
    record,
)


@record
class Beliefs:
    """The rest of the mixture, whose posterior is the state's `params`.

    Attributes:
        prior, counts, is_open: As in `crp.Mixture`.
        recent: The responsibilities summed since the stage began [K]. Training's sticks come
            from these, since the counts of earlier stages would starve a new component.
        steps: The steps taken in this stage [].
    """

    prior: Gaussian
    counts: Array
    is_open: Array
    recent: Array
    steps: Array


def mixture_of(state: State) -> crp.Mixture:
    """The mixture in a VC-BML state."""
    kept = state.extras
    return crp.Mixture(
        posterior=state.params, prior=kept.prior, counts=kept.counts, is_open=kept.is_open
    )


@checked
def vcbml(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    components: Count = 6,
    concentration: Positive = 1.0,
    weight_samples: Natural = 1,
    test_samples: Natural = 0,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    inner_kl_weight: Weight = 8e-5,
    outer_support_weight: Weight = 1.0,
    nu: Weight = 0.01,
    kl_divisor: Positive = 16_000.0,
    log_variance: Real = -10.0,
    learn_variance: bool = True,
    prior_log_variance: Real = 0.0,
    prior_period: Natural = 0,
    count_decay: Fraction = 1.0,
    least_share: Fraction = 0.01,
    likelihood_scale: Weight = 0.5,
    kl_phi_scale: Weight = 8e-5,
    kl_theta_scale: Weight = 0.0,
    support_scale: Weight = 1.0,
    scatter_scale: Weight = 1.0,
    stick_scale: Weight = 0.0,
    mixing: Literal["soft", "most-probable"] = "soft",
    trial_episodes: Count = 192,
    trial_caution: Weight = 2.0,
    trial_margin: Weight = 0.03,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    vectorize: Vectorize = "auto",
    loss: Loss = cross_entropy,
) -> Learner:
    """A CRP mixture of Gaussians over MAML's starting point (Zhang et al., 2021).

    Every open component adapts to every episode. Its responsibility eta is the softmax of
    E[log pi] plus the scaled terms of eq. 12, and gates its optimiser update. Unlike the
    authors' code, this weights test predictions by the support set alone, infers the sticks from
    the responsibilities, opens components as needed, and samples weights, not activations.

    Args:
        components: The most components that may open, K.
        concentration: The CRP's alpha.
        weight_samples: The draws of the weights behind each expectation in training; 0 uses the
            mean, which makes each component a point estimate.
        test_samples: The same in testing. The mean beats one or two draws.
        inner_rate: The inner loop's step size.
        inner_steps: The inner loop's steps in training.
        test_steps: Its steps in testing.
        inner_kl_weight: The weight of KL(adapted || component) in the inner loop.
        outer_support_weight: The weight of the adapted support loss in the outer loss.
        nu: The weight of KL(component || prior) in the outer loss, over kl_divisor.
        kl_divisor: What that KL is divided by.
        log_variance: The log-variance that the first component starts with.
        learn_variance: Train the variances, or keep them as they start.
        prior_log_variance: The log-variance of a new component's prior.
        prior_period: Make the posterior the prior every so many steps; 0 means at stage ends only.
        count_decay: What each step multiplies the counts behind training's sticks by.
        least_share: A component learns nothing from an episode for which its eta is lower.
        likelihood_scale: The scale of the episode's summed log-likelihood in log eta.
        kl_phi_scale: The scale of KL(adapted || component) in log eta.
        kl_theta_scale: The scale of nu KL(component || prior) in log eta. Summed over every
            weight, this KL hands each episode to whichever component has moved least.
        support_scale: The scale of the mean support loss in a prediction's log weights.
        scatter_scale: The scale there of the log share of the support features' variance that
            lies within classes.
        stick_scale: The scale of E[log pi] there. At 1, a component that trained for longer
            is taken to be likelier; at 0, all open ones start level.
        mixing: Predict with all components, or with the most probable one.
        trial_episodes: The episodes in a new stage's trial, of which a third are held out.
        trial_caution: The standard errors taken off a trial's gain.
        trial_margin: The nats a query taken off it too, since more training helps on old data.
        first_order: Leave second derivatives out of the meta-gradient.
        transductive: Normalise queries by their own statistics, not the support set's.
        remat: Save memory by recomputing each inner step in the backward pass.
        chunk_size: The episodes computed at once; 0 means one on a CPU, and all elsewhere.
        vectorize: Whether components and samples run under vmap, or in a loop that skips closed
            components. By default a CPU loops.
    """
    batched = not trees.prefers_loops() if vectorize == "auto" else vectorize == "always"
    each = partial(trees.map_over, vectorize=batched)
    network = parts.Network(model, loss, transductive, stochastic=True)
    training = Variational(
        network, weight_samples, learn_variance, inner_steps, first_order, remat, batched
    )
    testing = replace(
        training, network=replace(network, stochastic=False), steps=test_steps, samples=test_samples
    )

    def inner_of(state: State) -> Inner:
        return Inner(
            rate=inner_rate,
            kl_weight=inner_kl_weight,
            support_weight=outer_support_weight,
            model_state=state.model_state,
            packing=Packing.of(state.params),
        )

    def with_mixture(state: State, mix: crp.Mixture, recent: Array) -> State:
        kept = Beliefs(
            prior=mix.prior,
            counts=mix.counts,
            is_open=mix.is_open,
            recent=recent,
            steps=jnp.int32(0),
        )
        opt_state = jax.vmap(optimizer.init)(mix.posterior)
        return replace(state, params=mix.posterior, opt_state=opt_state, extras=kept)

    def init(key: Key, episodes: Episode) -> State:
        params, model_state = model.init(key, episodes.support.x[0])
        start, prior = (gaussian.around(params, v) for v in (log_variance, prior_log_variance))
        state = State(params=None, model_state=model_state, opt_state=None)
        mix = crp.mixture(start, prior, capacity=components)
        return with_mixture(state, mix, jnp.zeros(components))

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        kept: Beliefs = state.extras
        gamma = crp.stick_posterior(kept.recent, concentration)
        inner = inner_of(state)
        packed = jax.vmap(inner.packing.pack)(state.params)
        kl_theta, kl_gradient = each(
            lambda pair: jax.value_and_grad(gaussian.kl)(pair[0], inner.packing.pack(pair[1])),
            (packed, kept.prior),
            active=kept.is_open,
        )

        penalty = kl_theta_scale * nu * kl_theta

        def meet(key: Key, episode: Episode) -> Tree:
            def fit(q: Gaussian) -> tuple[Array, Array]:
                # All components share a key, so sampling noise cancels when they are compared.
                loss, found = training.outer_loss(q, key, inner, episode)
                likelihood = likelihood_scale * (found.support + found.query)
                return loss, likelihood - kl_phi_scale * found.kl_phi

            prior = crp.expected_log_weights(gamma) - penalty
            losses, evidence, gradients = compete(
                fit, packed, prior, kept.is_open, least_share=least_share, vectorize=batched
            )
            eta = crp.responsibilities(gamma, evidence - penalty, kept.is_open)
            return gated(eta, losses, gradients, least_share)

        (counts, shares, loss, sums), total = parts.sum_episodes(key, meet, episodes, chunk_size)
        gradients = optax.tree.add_scale(weighted_means(sums, shares), nu / kl_divisor, kl_gradient)
        gradients = jax.vmap(inner.packing.unpack)(gradients)
        posterior, opt_state = learn_shares(
            optimizer, state.params, state.opt_state, gradients, shares / total
        )
        if not learn_variance:
            posterior = replace(posterior, log_variance=state.params.log_variance)
        kept = replace(
            kept,
            counts=kept.counts + counts,
            recent=count_decay * kept.recent + counts,
            steps=kept.steps + 1,
        )
        if prior_period:
            prior = trees.where(kept.steps % prior_period == 0, posterior, kept.prior)
            kept = replace(kept, prior=prior)
        info = {
            "loss": (loss + nu / kl_divisor * counts @ kl_theta) / total,
            "responsibilities": counts / total,
            "components": kept.is_open.sum(),
        }
        return replace(state, params=posterior, opt_state=opt_state, extras=kept), info

    def begin_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        inner = inner_of(state)

        def measure(key: Key, q: Gaussian, episodes: Episode) -> tuple[Array, Gaussian]:
            packed = inner.packing.pack(q)

            def one(key: Key, episode: Episode) -> Tree:
                (_, fit), gradient = training.gradient(
                    packed, key=key, inner=inner, episode=episode
                )
                return fit.query, gradient

            (score, gradient), total = parts.sum_episodes(key, one, episodes, chunk_size)
            return score, inner.packing.unpack(optax.tree.scale(1 / total, gradient))

        mix, chosen, info = hold_trial(
            key,
            mixture_of(state),
            sample,
            measure=measure,
            optimizer=optimizer,
            fresh_prior=gaussian.around(trees.take(state.params.mean, 0), prior_log_variance),
            concentration=concentration,
            caution=trial_caution,
            margin=trial_margin,
        )
        # The trial's episodes count for its winner, which keeps a copy ahead of its original.
        recent = jax.nn.one_hot(chosen, components) * parts.is_real(sample).sum()
        return with_mixture(state, mix, recent), info

    def end_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        mix = crp.posterior_to_prior(mixture_of(state))
        return with_mixture(state, mix, jnp.zeros(components)), {}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        kept: Beliefs = state.extras
        inner = inner_of(state)
        known = parts.required(support)

        def one(q: Gaussian) -> tuple[Array, Array]:
            outputs, loss = testing.predict(inner.packing.pack(q), key, inner, known, x)
            scatter = log_scatter(model, key, q.mean, state.model_state, known)
            return outputs, support_scale * loss + scatter_scale * scatter

        outputs, misfits = each(one, state.params, active=kept.is_open)
        log_pi = crp.expected_log_weights(crp.stick_posterior(kept.counts, concentration))
        weights = jax.nn.softmax(stick_scale * log_pi - misfits, where=kept.is_open)
        if mixing == "most-probable":
            weights = jax.nn.one_hot(weights.argmax(), components)
        return Prediction(outputs=outputs, weights=weights)

    return Learner(
        init=init,
        step=step,
        predict=predict,
        begin_stage=begin_stage,
        end_stage=end_stage,
        hook_size=trial_episodes,
    )
