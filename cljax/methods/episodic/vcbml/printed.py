"""VC-BML as its paper prints it, with nothing that cljax added."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax import crp, gaussian, parts
from cljax.checks import ChunkSize, Count, Natural, Positive, Rates, Speed, Steps, Weight, checked
from cljax.losses import cross_entropy
from cljax.methods.episodic.vcbml.algorithm import vcbml
from cljax.types import Array, Episode, Key, Learner, Loss, Model, Scalar, State

_KL_PHI_SCALE = 8e-5
_LOG_VARIANCE = -10.0


@checked
def vcbml_printed(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    components: Count = 6,
    concentration: Positive = 1.0,
    weight_samples: Natural = 1,
    test_samples: Natural = 0,
    nu: Weight = 0.01,
    prior_period: Count = 1,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """VC-BML as printed: K random components from the start, and no model of their inputs.

    Each step ascends eq. 12. The sticks come from the last step's responsibilities alone, and
    those from eq. 13, which has no likelihood::

        log eta_k = E[pi_k] - KL(q_k || p_k) - KL(phi_k || q_k) + a constant

    The most probable component by that rule predicts (Figure 1). The paper leaves its variances
    and the inner loop's weights to an appendix, so these are its authors' code's. The other
    arguments are `maml`'s.

    Args:
        components: The components, K.
        concentration: The CRP's alpha.
        weight_samples: The draws of the weights behind each expectation in training.
        test_samples: The draws in testing; 0 uses the mean.
        nu: The weight of KL(component || prior) in the outer loss, over 16,000.
        prior_period: The steps after which the posterior becomes the prior. At the paper's 1,
            each step starts where that KL has no gradient, so nu has no effect.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.vcbml_printed(model, optax.sgd(0.1), components=2)
        >>> cljax.parts.mixture_of(learner.init(jax.random.key(0), episodes)).is_open.tolist()
        [True, True]

    References:
        Zhang et al., 2021, "Variational Continual Bayesian Meta-Learning".
    """
    learner = vcbml(
        **locals(),
        inner_kl_weight=_KL_PHI_SCALE,
        kl_phi_scale=_KL_PHI_SCALE,
        count_decay=0.0,
        model_inputs=False,
        mixing="most-probable",
        prior=_expected_weights,
        evidence=lambda terms: -terms.kl_theta - terms.kl_phi / _KL_PHI_SCALE,
        opening=lambda surprise, log_odds: jnp.bool(False),
        weighting=lambda fit: fit.log_prior - fit.kl_phi / _KL_PHI_SCALE,
    )

    def init(key: Key, episodes: Episode) -> State:
        def drawn(key: Key) -> gaussian.Gaussian:
            return gaussian.around(model.init(key, episodes.support.x[0])[0], _LOG_VARIANCE)

        state = learner.init(key, episodes)
        posterior = jax.vmap(drawn)(jax.random.split(key, components))
        kept = replace(state.extras, prior=posterior, is_open=jnp.ones(components, bool))
        opt_state = jax.vmap(optimizer.init)(posterior)
        return replace(state, params=posterior, opt_state=opt_state, extras=kept)

    return replace(learner, init=init)


def _expected_weights(counts: Array, concentration: Scalar) -> Array:
    """Each E[pi_k], where eq. 12's optimum would have E[log pi_k]. No component is ever new."""
    gamma = crp.stick_posterior(counts, concentration)
    return jnp.append(crp.stick_weights(gamma[:, 0] / gamma.sum(1)), -jnp.inf)
