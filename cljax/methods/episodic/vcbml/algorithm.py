"""Variational continual Bayesian meta-learning, in the order of its paper."""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import crp, gaussian, parts, trees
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
from cljax.methods.episodic.vcbml.trial import hold_trial
from cljax.methods.episodic.vcbml.variational import Inner, Packing, Variational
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


@checked
def vcbml(
    model: Model,
    optimizer: parts.Optimizer,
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
    """VC-BML: a Chinese-restaurant-process mixture of Gaussians over MAML's starting point.

    Component k is a Gaussian q_k over the weights, with a prior p_k. For each episode::

        phi_k = a few steps from q_k on E[support loss] + inner_kl_weight * KL(phi_k || q_k)
        eta = softmax_k(E[log pi_k] + E[log p(episode | phi_k)] - KL(phi_k || q_k)
                        - nu KL(q_k || p_k))
        L_k = E[support loss + query loss under phi_k] + nu / kl_divisor * KL(q_k || p_k)

    The responsibilities eta are the optimum of the paper's eq. 12, but each term has a scale that
    is a setting. A component descends L_k, and eta scales its update. At a stage's start, a short
    trial decides whether a new component opens. At its end, each q_k becomes p_k (eq. 14).

    Unlike the authors' code, this weights test predictions by the support set alone, infers the
    sticks behind pi from the responsibilities, opens components as they are needed, and samples
    weights and not activations.

    Args:
        components: The most components that may open, K.
        concentration: The CRP's alpha.
        weight_samples: The draws of the weights behind each expectation in training; 0 uses the
            mean, which makes each component a point estimate.
        test_samples: The draws in testing; 0 uses the mean, which beats one or two draws.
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
        support_scale: The weight of the mean support loss when mixing predictions.
        scatter_scale: The weight, when mixing predictions, of the log share of the support
            features' variance that lies within classes.
        stick_scale: The weight of E[log pi] when mixing predictions. At 1, a component that
            trained for longer is taken to be likelier; at 0, all open ones start level.
        mixing: Predict with all components, or with the most probable one.
        trial_episodes: The episodes in a new stage's trial, of which a third are held out.
        trial_caution: The standard errors taken off a trial's gain.
        trial_margin: The nats that are taken off that gain for each query, since more training
            helps on old data too.
        first_order: Leave second derivatives out of the meta-gradient.
        transductive: Normalise queries by their own statistics, not the support set's.
        remat: Save memory by recomputing each inner step in the backward pass.
        chunk_size: The episodes computed at once; 0 means one on a CPU, and all elsewhere.
        vectorize: Whether components and samples run under vmap, or in a loop that skips closed
            components. By default a CPU loops.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.vcbml(model, optax.sgd(0.1), components=2)
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, episodes), episodes)
        >>> info["responsibilities"].tolist()
        [1.0, 0.0]
        >>> cljax.parts.mixture_of(state).counts.tolist()
        [2.0, 0.0]

    References:
        Zhang et al., 2021, "Variational Continual Bayesian Meta-Learning".
    """
    batched = not trees.prefers_loops() if vectorize == "auto" else vectorize == "always"
    each, network = (
        partial(trees.map_over, vectorize=batched),
        parts.Network(model, loss, transductive),
    )
    training = Variational(
        network, weight_samples, learn_variance, inner_steps, first_order, remat, batched
    )
    testing = replace(
        training, network=network.for_testing(), steps=test_steps, samples=test_samples
    )
    return _Vcbml(**locals()).learner(hook_size=trial_episodes)


class _Vcbml(parts.Algorithm):
    # 1. The prior: a truncated CRP over Gaussian components (eqs. 4 to 10).

    def init(self, key: Key, episodes: Episode) -> State:
        params, model_state = self.model.init(key, episodes.support.x[0])
        start, prior = (
            gaussian.around(params, v) for v in (self.log_variance, self.prior_log_variance)
        )
        mix = crp.mixture(start, prior, capacity=self.components)
        return self.restarted(mix, model_state, jnp.zeros(self.components))

    def restarted(self, mix: crp.Mixture, model_state: Tree, recent: Array) -> State:
        """The state with which a mixture starts a stage. Its optimiser starts afresh."""
        kept = Beliefs(
            prior=mix.prior,
            counts=mix.counts,
            is_open=mix.is_open,
            recent=recent,
            steps=jnp.int32(0),
        )
        opt_state = jax.vmap(self.optimizer.init)(mix.posterior)
        return State(
            params=mix.posterior, model_state=model_state, opt_state=opt_state, extras=kept
        )

    # 2. The inner loop: a component adapts to an episode (eq. 15).

    def inner(self, state: State) -> Inner:
        weights = self.inner_rate, self.inner_kl_weight, self.outer_support_weight
        return Inner(*weights, state.model_state, Packing.of(state.params))

    def fit(self, key: Key, inner: Inner, episode: Episode, q: Gaussian) -> tuple[Array, Array]:
        """The outer loss after adapting, and the terms of eq. 12 that depend on the episode."""
        loss, found = self.training.outer_loss(q, key, inner, episode)
        likelihood = self.likelihood_scale * (found.support + found.query)
        return loss, likelihood - self.kl_phi_scale * found.kl_phi

    # 3. The responsibilities: the components compete for an episode (eqs. 12 and 13).

    def assign(
        self, state: State, packed: Gaussian, kl_theta: Array, key: Key, episode: Episode
    ) -> Tree:
        """The episode's responsibilities, and its loss and gradients as they weight them."""
        is_open, least = state.extras.is_open, self.least_share
        gamma = crp.stick_posterior(state.extras.recent, self.concentration)
        penalty = self.kl_theta_scale * self.nu * kl_theta
        log_prior = crp.expected_log_weights(gamma) - penalty
        # All components share a key, so sampling noise cancels when they are compared.
        fit = partial(self.fit, key, self.inner(state), episode)
        losses, evidence, gradients = parts.compete(
            fit, packed, log_prior, is_open, least_share=least, vectorize=self.batched
        )
        eta = crp.responsibilities(gamma, evidence - penalty, is_open)
        return parts.gated(eta, losses, gradients, least)

    # 4. The update: each posterior follows its share of the gradient, and then becomes the prior.

    def step(self, key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        kept, packing, kl_weight = state.extras, Packing.of(state.params), self.nu / self.kl_divisor
        packed = jax.vmap(packing.pack)(state.params)
        kl_theta, kl_gradient = self.each(
            lambda pair: jax.value_and_grad(gaussian.kl)(pair[0], packing.pack(pair[1])),
            (packed, kept.prior),
            active=kept.is_open,
        )
        assign = partial(self.assign, state, packed, kl_theta)
        (counts, shares, loss, sums), total = parts.sum_episodes(
            key, assign, episodes, self.chunk_size
        )
        gradients = optax.tree.add_scale(parts.weighted_means(sums, shares), kl_weight, kl_gradient)
        moves = jax.vmap(packing.unpack)(gradients), shares / total
        posterior, opt_state = parts.learn_shares(
            self.optimizer, state.params, state.opt_state, *moves
        )
        if not self.learn_variance:
            posterior = replace(posterior, log_variance=state.params.log_variance)
        recent = self.count_decay * kept.recent + counts
        kept = replace(kept, counts=kept.counts + counts, recent=recent, steps=kept.steps + 1)
        if self.prior_period:
            prior = trees.where(kept.steps % self.prior_period == 0, posterior, kept.prior)
            kept = replace(kept, prior=prior)
        info = {
            "loss": (loss + kl_weight * counts @ kl_theta) / total,
            "responsibilities": counts / total,
            "components": kept.is_open.sum(),
        }
        return replace(state, params=posterior, opt_state=opt_state, extras=kept), info

    def end_stage(self, key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        mix = crp.posterior_to_prior(parts.mixture_of(state))
        return self.restarted(mix, state.model_state, jnp.zeros(self.components)), {}

    # 5. New data: a trial decides whether they open a component.

    def measure(self, inner: Inner, key: Key, q: Gaussian, episodes: Episode) -> Tree:
        """The queries' log-likelihood under one component, and the outer loss's gradient."""
        packed = inner.packing.pack(q)

        def one(key: Key, episode: Episode) -> Tree:
            (_, fit), gradient = self.training.gradient(packed, key, inner, episode)
            return fit.query, gradient

        (score, gradient), total = parts.sum_episodes(key, one, episodes, self.chunk_size)
        return score, inner.packing.unpack(optax.tree.scale(1 / total, gradient))

    def begin_stage(self, key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        mix, chosen, info = hold_trial(
            key,
            parts.mixture_of(state),
            sample,
            measure=partial(self.measure, self.inner(state)),
            optimizer=self.optimizer,
            prior_log_variance=self.prior_log_variance,
            concentration=self.concentration,
            caution=self.trial_caution,
            margin=self.trial_margin,
        )
        # The trial's episodes count for its winner, which keeps a copy ahead of its original.
        recent = jax.nn.one_hot(chosen, self.components) * parts.is_real(sample).sum()
        return self.restarted(mix, state.model_state, recent), info

    # 6. Prediction: every open component adapts, and the support set weights them.

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        kept, inner, known = state.extras, self.inner(state), parts.required(support)

        def one(q: Gaussian) -> tuple[Array, Array]:
            outputs, loss = self.testing.predict(inner.packing.pack(q), key, inner, known, x)
            scatter = parts.log_scatter(self.model, key, q.mean, state.model_state, known)
            return outputs, self.support_scale * loss + self.scatter_scale * scatter

        outputs, misfits = self.each(one, state.params, active=kept.is_open)
        log_pi = crp.expected_log_weights(crp.stick_posterior(kept.counts, self.concentration))
        weights = jax.nn.softmax(self.stick_scale * log_pi - misfits, where=kept.is_open)
        if self.mixing == "most-probable":
            weights = jax.nn.one_hot(weights.argmax(), self.components)
        return Prediction(outputs=outputs, weights=weights)
