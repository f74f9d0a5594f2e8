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
    CostlyWeight,
    Count,
    Fraction,
    Natural,
    Positive,
    Rates,
    Real,
    Speed,
    Steps,
    Vectorize,
    Weight,
    checked,
)
from cljax.gaussian import Gaussian
from cljax.losses import cross_entropy
from cljax.methods.episodic import input_model
from cljax.methods.episodic.vcbml import changes
from cljax.methods.episodic.vcbml.variational import Inner, Packing, Variational
from cljax.parts import mixture_rules
from cljax.parts.mixture_rules import SupportFit, Surprise, Terms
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

_NATS_A_QUERY = 0.5
"""What a query's log-likelihood counts for. Queries of one class are far from independent."""
_LEAST_SHARE = 0.01
"""A lower responsibility counts as none, so a CPU can skip that component's backward pass."""
_HOPELESS_IN_TRAINING, _HOPELESS_IN_TESTING = 10.0, 20.0
"""A component that is so many nats behind before it adapts is not adapted at all."""


@record
class Beliefs:
    """The rest of the mixture, whose posterior is the state's `params`.

    Attributes:
        prior, counts, is_open: As in `crp.Mixture`.
        recent: The responsibilities of the latest steps [K]. Training's prior comes from these,
            since the counts of all time would starve a new component.
        steps: The steps taken since the data last changed [].
        watch: What notices such a change.
        inputs: Each component's model of its inputs [K, ...], if it has one.
    """

    prior: Gaussian
    counts: Array
    is_open: Array
    recent: Array
    steps: Array
    watch: changes.Watch
    inputs: input_model.Posterior | None = None


@checked
def vcbml(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    components: Count = 6,
    concentration: Positive = 1.0,
    weight_samples: Natural = 1,
    test_samples: Natural = 0,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    inner_kl_weight: Weight = 8e-5,
    kl_phi_scale: Weight = 8e-5,
    outer_support_weight: CostlyWeight = 1.0,
    nu: Weight = 0.01,
    kl_divisor: Positive = 16_000.0,
    log_variance: Real = -10.0,
    learn_variance: bool = True,
    prior_log_variance: Real = 0.0,
    prior_period: Natural = 0,
    count_decay: Fraction = 0.98,
    model_inputs: bool = True,
    test_input_scale: Weight = 1.0,
    mixing: Literal["soft", "most-probable"] = "soft",
    prior: mixture_rules.Prior = mixture_rules.crp_prior,
    evidence: mixture_rules.Evidence = mixture_rules.bound_evidence,
    opening: mixture_rules.Opening = mixture_rules.beats_the_odds,
    weighting: mixture_rules.Weighting = mixture_rules.support_weighting,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    vectorize: Vectorize = "auto",
    loss: Loss = cross_entropy,
) -> Learner:
    """VC-BML: a Chinese-restaurant-process mixture of Gaussians over MAML's starting point.

    Component k is a Gaussian q_k over the weights, with a prior p_k. For an episode with inputs x
    and N queries, a step ascends the paper's bound (eq. 12), with c = N / 2::

        phi_k = a few steps from q_k on E[support loss] + inner_kl_weight * KL(phi_k || q_k)
        L_k = E[query loss + outer_support_weight * support loss, under phi_k]
        bound = sum_k eta_k (log p(x | k) - c * L_k - kl_phi_scale * KL(phi_k || q_k))
                - c * nu / kl_divisor * sum_k KL(q_k || p_k) - KL(eta || pi)

    The responsibilities eta are its optimum, and each q_k follows its gradient. The step's "loss"
    is minus the bound, without log p(x | k), over c.

    It is told no boundaries. When the latest episodes fit no component, each q_k becomes p_k
    (eq. 14) and a copy of the nearest component opens. If there is no room, the nearest itself
    learns on, held by its new prior. The paper has neither that test nor log p(x | k):
    `vcbml_printed` is its own form.

    Args:
        components: The most components that may open, K.
        concentration: The CRP's alpha. A higher one opens a component on less evidence.
        weight_samples: The draws of the weights behind each expectation in training; 0 uses the
            mean, which makes each component a point estimate.
        test_samples: The draws in testing; 0 uses the mean, which beats one or two draws.
        inner_rate: The inner loop's step size. In Python, a dict may give one for each layer.
        inner_steps: The inner loop's steps in training.
        test_steps: Its steps in testing.
        inner_kl_weight: The weight of KL(adapted || component) in the inner loop.
        kl_phi_scale: Its weight in the bound.
        outer_support_weight: The weight of the adapted support loss in the outer loss.
        nu: The weight of KL(component || prior) in the outer loss, over kl_divisor.
        kl_divisor: What that KL is divided by.
        log_variance: The log-variance that the first component starts with.
        learn_variance: Train the variances, or keep them as they start.
        prior_log_variance: The log-variance of a new component's prior.
        prior_period: Also make the posterior the prior every so many steps; 0 means only when the
            data change.
        count_decay: What each step multiplies the counts behind training's prior by.
        model_inputs: Give each component a Gaussian over a few statistics of its support inputs.
        test_input_scale: The weight of that Gaussian's log-likelihood when mixing predictions.
        mixing: Predict with all components, or with the most probable one.
        prior: (counts [K], concentration) -> the log weights of the components, and of a new one.
        evidence: `parts.Terms` -> a component's log responsibility, less its log prior. It is
            first called with the labels' terms at 0, to find the components that need not adapt.
        opening: (`parts.Surprise`, the prior's log odds against a new component) -> whether the
            data have changed.
        weighting: `parts.SupportFit` -> the components' log weights in a prediction. It too is
            first called with the labels' terms at 0.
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
    network = parts.Network(model, loss, transductive)
    training = Variational(
        network, weight_samples, learn_variance, inner_steps, first_order, remat, batched
    )
    testing = replace(
        training, network=network.for_testing(), steps=test_steps, samples=test_samples
    )
    return _Vcbml(**locals()).learner()


class _Vcbml(parts.Algorithm):
    # 1. The prior: a truncated CRP over Gaussian components (eqs. 4 to 10).

    def init(self, key: Key, episodes: Episode) -> State:
        params, model_state = self.model.init(key, episodes.support.x[0])
        start = gaussian.around(params, self.log_variance)
        broad = gaussian.around(params, self.prior_log_variance)
        mix, inputs = crp.mixture(start, broad, capacity=self.components), None
        if self.model_inputs:
            statistics, _ = input_model.described(trees.take(episodes.support, 0))
            inputs = input_model.blank(statistics.shape[1], self.components)
        kept = Beliefs(
            prior=mix.prior,
            counts=mix.counts,
            is_open=mix.is_open,
            recent=jnp.zeros(self.components),
            steps=jnp.int32(0),
            watch=changes.new_watch(self.components, inputs),
            inputs=inputs,
        )
        opt_state = jax.vmap(self.optimizer.init)(mix.posterior)
        return State(
            params=mix.posterior, model_state=model_state, opt_state=opt_state, extras=kept
        )

    def input_evidence(self, kept: Beliefs, support: Batch) -> Array:
        """Each component's log-likelihood of the inputs [K], or of a meta-batch's [E, K]."""
        if kept.inputs is None:
            return jnp.zeros((*support.mask.shape[:-1], self.components))
        each = jax.vmap(input_model.log_likelihood, (0, None, None), -1)
        found = each(kept.inputs, *input_model.described(support))
        return jnp.where(jax.lax.broadcast_to_rank(kept.is_open, found.ndim), found, 0)

    # 2. New data: the posteriors become the priors (eq. 14), and a component opens.

    def watched(self, state: State, episodes: Episode) -> State:
        """The state in which to learn a meta-batch, once that has been tested for a change."""
        kept, watch = state.extras, state.extras.watch
        nearest, surprise, founder = kept.recent.argmax(), jnp.float32(-jnp.inf), None
        if kept.inputs is not None:
            log_prior = self.prior(kept.recent, self.concentration)[:-1]
            fits = log_prior[None] + self.input_evidence(kept, episodes.support)
            owners = jnp.where(kept.is_open[None], fits, -jnp.inf).argmax(1)
            statistics, weights = input_model.described(episodes.support)
            weights = weights * parts.is_real(episodes)[:, None]
            window = changes.with_inputs(watch.window, statistics, weights, owners)
            nearest, watch = window.owners[0], replace(watch, window=window)
            own = trees.take(kept.inputs, nearest)
            own = input_model.observe(own, statistics, weights * (owners == nearest)[:, None])
            surprise, founder = changes.input_surprise(window, own)
            founder = trees.where(surprise > watch.surprise, founder, own)
        log_prior = self.prior(kept.counts, self.concentration)
        log_odds = jax.nn.logsumexp(log_prior[:-1], where=kept.is_open) - log_prior[-1]
        of_labels = jnp.where(kept.counts.sum() < changes.FIRST_EPISODES, 0, watch.surprise)
        wanted = self.opening(Surprise(inputs=surprise, labels=of_labels), log_odds)
        wanted &= (kept.counts.sum() > 0) & parts.is_real(episodes).any()
        state = replace(state, extras=replace(kept, watch=watch))
        return jax.lax.cond(wanted, self.changed, lambda same, *_: same, state, nearest, founder)

    def changed(self, state: State, nearest: Array, founder: Tree) -> State:
        """Hands the stream to a copy of the nearest component or, with no room, to that itself."""
        kept, parent = state.extras, trees.take(state.params, nearest)
        broad = gaussian.around(parent.mean, self.prior_log_variance)
        mix = crp.posterior_to_prior(parts.mixture_of(state))
        mix, room = crp.open_component(mix, parent, broad)
        heir = jnp.where(room, kept.is_open.sum(), nearest)
        watch = changes.restarted(kept.watch, heir)
        kept = Beliefs(
            prior=mix.prior,
            counts=mix.counts,
            is_open=mix.is_open,
            # The recent counts go to the heir, which keeps a copy ahead of its original.
            recent=jax.nn.one_hot(heir, self.components) * kept.recent.sum(),
            steps=jnp.int32(0),
            watch=replace(watch, overflowed=watch.overflowed | ~room),
            inputs=trees.put(kept.inputs, heir, founder),
        )
        opt_state = trees.cast_like(jax.vmap(self.optimizer.init)(mix.posterior), state.opt_state)
        return replace(state, params=mix.posterior, opt_state=opt_state, extras=kept)

    # 3. The inner loop (eq. 15), and the components' competition for an episode (eqs. 12, 13).

    def inner(self, state: State) -> Inner:
        support = self.outer_support_weight
        is_unused = not isinstance(support, jax.Array) and support == 0
        packing = Packing.of(state.params)
        rate, support = packing.spread(self.inner_rate), None if is_unused else support
        return Inner(rate, self.inner_kl_weight, support, state.model_state, packing)

    def assign(
        self,
        state: State,
        packed: Gaussian,
        kl_theta: Array,
        key: Key,
        episode: Episode,
        of_inputs: Array,
        place: Array,
    ) -> Tree:
        """What an episode adds to a step's sums.

        Args:
            of_inputs: Its `input_evidence` [K].
            place: Its place in the meta-batch, one-hot, so that a sum keeps its row apart.
        """
        kept, inner = state.extras, self.inner(state)
        nats = jnp.maximum(_NATS_A_QUERY * episode.query.mask.sum(), 1)
        zeros, paid = jnp.zeros(self.components), nats * self.nu / self.kl_divisor * kl_theta
        unadapted = Terms(inputs=of_inputs, labels=zeros, kl_phi=zeros, kl_theta=paid)
        hopes = jax.vmap(self.evidence)(unadapted)
        active = _contenders(hopes, kept.is_open, _HOPELESS_IN_TRAINING)

        # All components share a key, so sampling noise cancels when they are compared.
        def fit(component: tuple[Gaussian, Terms]) -> tuple[Array, Array]:
            q, terms = component
            loss, kl_phi = self.training.outer_loss(q, key, inner, episode)
            terms = replace(terms, labels=-nats * loss, kl_phi=self.kl_phi_scale * kl_phi)
            return loss + terms.kl_phi / nats, self.evidence(terms)

        log_prior = self.prior(kept.recent, self.concentration)[:-1]
        losses, evidence, (gradients, _) = parts.compete(
            fit,
            (packed, unadapted),
            log_prior,
            active,
            least_share=_LEAST_SHARE,
            vectorize=self.batched,
        )
        eta = jax.nn.softmax(log_prior + evidence, where=active)
        _, shares, loss, gradients = parts.gated(eta, losses, gradients, _LEAST_SHARE)
        kl_assignment = jnp.sum(eta * (jnp.log(eta) - log_prior), where=eta > 0)
        rows = [jnp.outer(place, row) for row in (eta, losses, active)]
        return rows, shares, loss + kl_assignment / nats, gradients

    # 4. The update: each posterior follows its share of the gradient.

    def step(self, key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        state = self.watched(state, episodes)
        kept, packing, kl_weight = state.extras, Packing.of(state.params), self.nu / self.kl_divisor
        packed = jax.vmap(packing.pack)(state.params)
        kl_theta, kl_gradient = trees.map_over(
            lambda pair: jax.value_and_grad(gaussian.kl)(pair[0], packing.pack(pair[1])),
            (packed, kept.prior),
            vectorize=self.batched,
            active=kept.is_open,
        )
        own = self.input_evidence(kept, episodes.support), jnp.eye(trees.length(episodes))
        ((eta, losses, adapted), shares, loss, sums), total = parts.sum_episodes(
            key, partial(self.assign, state, packed, kl_theta), episodes, self.chunk_size, *own
        )
        sums = jax.vmap(optax.tree.add_scale)(sums, kl_weight * total * (shares > 0), kl_gradient)
        gradients = jax.vmap(packing.unpack)(parts.weighted_means(sums, shares))
        posterior, opt_state = parts.learn_shares(
            self.optimizer, state.params, state.opt_state, gradients, shares / total
        )
        if not self.learn_variance:
            posterior = replace(posterior, log_variance=state.params.log_variance)
        kept = self.counted(kept, posterior, episodes.support, eta)
        kept = replace(kept, watch=changes.with_losses(kept.watch, losses, adapted > 0, eta))
        info = {
            "loss": loss / total + kl_weight * kl_theta.sum(),
            "responsibilities": eta.sum(0) / total,
            "component": kept.recent.argmax(),
            "components": kept.is_open.sum(),
            "mixture_full": kept.watch.overflowed,
        }
        return replace(state, params=posterior, opt_state=opt_state, extras=kept), info

    def counted(self, kept: Beliefs, posterior: Gaussian, support: Batch, eta: Array) -> Beliefs:
        """The conjugate updates, given each episode's responsibilities [E, K]."""
        recent = self.count_decay * kept.recent + eta.sum(0)
        kept = replace(kept, counts=kept.counts + eta.sum(0), recent=recent, steps=kept.steps + 1)
        if kept.inputs is not None:
            statistics, weights = input_model.described(support)
            shared = eta.T[..., None] * weights[None]
            inputs = jax.vmap(input_model.observe, (0, None, 0))(kept.inputs, statistics, shared)
            kept = replace(kept, inputs=inputs)
        if self.prior_period:
            prior = trees.where(kept.steps % self.prior_period == 0, posterior, kept.prior)
            kept = replace(kept, prior=prior)
        return kept

    # 5. Prediction: the components adapt, and the support set weights them.

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        kept, inner, known = state.extras, self.inner(state), parts.required(support)
        zeros = jnp.zeros(self.components)
        fit = SupportFit(
            log_prior=self.prior(kept.counts, self.concentration)[:-1],
            inputs=self.test_input_scale * self.input_evidence(kept, known),
            loss=zeros,
            scatter=zeros,
            kl_phi=zeros,
        )
        active = _contenders(self.weighting(fit), kept.is_open, _HOPELESS_IN_TESTING)

        def one(q: Gaussian) -> tuple[Array, ...]:
            found = self.testing.predict(inner.packing.pack(q), key, inner, known, x)
            return *found, parts.log_scatter(self.model, key, q.mean, state.model_state, known)

        outputs, loss, kl_phi, scatter = trees.map_over(
            one, state.params, vectorize=self.batched, active=active
        )
        fit = replace(fit, loss=loss, scatter=scatter, kl_phi=self.kl_phi_scale * kl_phi)
        weights = jax.nn.softmax(self.weighting(fit), where=active)
        if self.mixing == "most-probable":
            weights = jax.nn.one_hot(weights.argmax(), self.components)
        return Prediction(outputs=outputs, weights=weights, scatter=scatter)


def _contenders(scores: Array, is_open: Array, margin: float) -> Array:
    return is_open & (scores >= jnp.max(scores, where=is_open, initial=-jnp.inf) - margin)
