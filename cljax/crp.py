"""The Chinese restaurant process and its dynamic Gaussian mixture (Zhang et al., 2021).

Equation numbers are the paper's. The process is truncated at K components, so there are K - 1
sticks and the last component takes what is left.
"""

from collections.abc import Callable
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln

from cljax import gaussian, trees
from cljax.gaussian import Gaussian
from cljax.types import Array, Key, Scalar, Tree, record

__all__ = [
    "Draw",
    "Elbo",
    "Mixture",
    "elbo",
    "elbo_terms",
    "expected_log_weights",
    "generate",
    "mixture",
    "open_component",
    "posterior_to_prior",
    "predictive",
    "responsibilities",
    "stick_posterior",
    "stick_weights",
]


@record
class Mixture:
    """K Gaussian components over meta-parameters, which open from the front.

    Attributes:
        posterior: q(theta_k): each leaf is [K, ...].
        prior: p(theta_k | earlier data), likewise.
        counts: The summed responsibilities n_k [K].
        is_open: Whether each component is in use [K].
    """

    posterior: Gaussian
    prior: Gaussian
    counts: Array
    is_open: Array


@record
class Draw:
    """One pass through the generative process: pi [K], z [], theta, phi and the data."""

    weights: Array
    component: Array
    meta_params: Tree
    params: Tree
    data: Tree


@record
class Elbo:
    """The five terms of eq. 12 for one episode, each as a scalar."""

    log_likelihood: Array
    kl_phi: Array
    kl_theta: Array
    kl_assignment: Array
    kl_sticks: Array

    def total(
        self, nu: Scalar = 1.0, *, likelihood_scale: Scalar = 1.0, kl_phi_scale: Scalar = 1.0
    ) -> Array:
        """The bound, with a weight on each of its first three terms. `nu` is KL_theta's."""
        penalty = kl_phi_scale * self.kl_phi + nu * self.kl_theta
        return (
            likelihood_scale * self.log_likelihood - penalty - self.kl_assignment - self.kl_sticks
        )


def mixture(posterior: Gaussian, prior: Gaussian, *, capacity: int) -> Mixture:
    """A mixture with room for `capacity` components, of which the first is open.

    Examples:
        >>> q = gaussian.around(jnp.ones(2), 0.0)
        >>> mix = mixture(q, gaussian.around(jnp.zeros(2), 0.0), capacity=2)
        >>> mix.posterior.mean.shape, mix.is_open.tolist()
        ((2, 2), [True, False])
    """
    chex.assert_scalar_positive(capacity)
    posterior, prior = jax.tree.map(lambda x: jnp.stack([x] * capacity), (posterior, prior))
    return Mixture(
        posterior=posterior,
        prior=prior,
        counts=jnp.zeros(capacity),
        is_open=jnp.arange(capacity) == 0,
    )


def open_component(mix: Mixture, posterior: Gaussian, prior: Gaussian) -> tuple[Mixture, Array]:
    """Opens the first closed component. Returns the mixture, and whether there was room.

    Examples:
        >>> q = gaussian.around(jnp.ones(2), 0.0)
        >>> mix = mixture(q, gaussian.around(jnp.zeros(2), 0.0), capacity=2)
        >>> mix, room = jax.jit(open_component)(mix, q, q)
        >>> mix.is_open.tolist(), bool(room)
        ([True, True], True)
    """
    slot, room = jnp.argmin(mix.is_open), ~mix.is_open.all()
    new = Mixture(posterior=posterior, prior=prior, counts=jnp.zeros(()), is_open=jnp.array(True))
    return trees.where(room, trees.put(mix, slot, new), mix), room


def posterior_to_prior(mix: Mixture) -> Mixture:
    """Makes each component's posterior its prior for the data to come (eq. 14).

    Examples:
        >>> q = gaussian.around(jnp.ones(2), 0.0)
        >>> mix = mixture(q, gaussian.around(jnp.zeros(2), 0.0), capacity=2)
        >>> posterior_to_prior(mix).prior.mean[0].tolist()
        [1.0, 1.0]
    """
    return replace(mix, prior=mix.posterior)


def predictive(counts: Array, concentration: Scalar) -> Array:
    """The chance of joining each of K clusters and, last, a new one [K + 1] (eq. 4).

    With counts n and concentration alpha::

        p(k) = n_k / (sum(n) + alpha)        p(new) = alpha / (sum(n) + alpha)

    Examples:
        >>> predictive(jnp.array([2.0, 1.0]), 1.0).tolist()
        [0.5, 0.25, 0.25]
    """
    chex.assert_rank(counts, 1)
    return jnp.append(counts, concentration) / (counts.sum() + concentration)


def stick_weights(sticks: Array) -> Array:
    """The weights [K] from the fractions v [K - 1] that are broken off a stick in turn (eq. 6).

    The paper's process is infinite. Ours ends with v_K = 1::

        pi_k = v_k * product over r < k of (1 - v_r)

    Examples:
        >>> stick_weights(jnp.array([0.5, 0.5])).tolist()
        [0.5, 0.25, 0.25]
    """
    chex.assert_rank(sticks, 1)
    return jnp.append(sticks, 1) * jnp.append(1, jnp.cumprod(1 - sticks))


def stick_posterior(counts: Array, concentration: Scalar) -> Array:
    """The parameters gamma [K - 1, 2] of the sticks' Beta posteriors (Blei and Jordan, 2006).

    With n the responsibilities summed over episodes, and concentration alpha::

        gamma_k = (1 + n_k, alpha + sum over r > k of n_r)

    Zhang et al. print this update with the latest episode's responsibilities alone.

    Examples:
        >>> stick_posterior(jnp.array([2.0, 1.0]), 0.5).tolist()
        [[3.0, 1.5]]
    """
    chex.assert_rank(counts, 1)
    later = jnp.cumsum(counts[::-1])[::-1][1:]
    return jnp.stack([1 + counts[:-1], concentration + later], axis=1)


def expected_log_weights(gamma: Array) -> Array:
    """Each E[log pi_k], where the rows of `gamma` [K - 1, 2] are the Beta sticks' (a, b).

    With psi the digamma function, and no first term for the last component::

        E[log pi_k] = psi(a_k) - psi(a_k + b_k) + sum over r < k of (psi(b_r) - psi(a_r + b_r))

    Examples:
        >>> [round(x, 3) for x in expected_log_weights(jnp.ones((1, 2))).tolist()]
        [-1.0, -1.0]
    """
    chex.assert_shape(gamma, (None, 2))
    logs = digamma(gamma) - digamma(gamma.sum(1, keepdims=True))
    return jnp.append(logs[:, 0], 0) + jnp.append(0, jnp.cumsum(logs[:, 1]))


def responsibilities(gamma: Array, evidence: Array, is_open: Array) -> Array:
    """The q(z) [K] that maximises eq. 12 for one episode. A closed component gets exactly 0.

    Over the open components::

        eta = softmax(E[log pi] + evidence)

    Args:
        gamma: The sticks' Beta parameters [K - 1, 2].
        evidence: E[log p(D | phi)] - KL_phi - nu KL_theta for each component [K]. (Eq. 13 as
            printed leaves out the likelihood.)
        is_open: The components that may take a share [K].

    Examples:
        >>> responsibilities(jnp.ones((1, 2)), jnp.zeros(2), jnp.ones(2, bool)).tolist()
        [0.5, 0.5]
    """
    chex.assert_shape([evidence, is_open], (len(gamma) + 1,))
    return jax.nn.softmax(expected_log_weights(gamma) + evidence, where=is_open)


def elbo(
    mix: Mixture,
    adapted: Gaussian,
    log_likelihood: Array,
    eta: Array,
    *,
    gamma: Array,
    concentration: Scalar,
) -> Elbo:
    """The evidence lower bound of one episode (eq. 12), term by term.

    The terms make up::

        sum_k eta_k (E[log p(D | phi_k)] - KL(q(phi_k) || q(theta_k)) - KL(q(theta_k) || prior_k))
        - sum_k eta_k (log eta_k - E[log pi_k]) - sum_k KL(Beta(gamma_k) || Beta(1, alpha))

    As in the authors' code, p(phi | theta_k) is q(theta_k) itself. `responsibilities` and
    `stick_posterior` maximise this sum, and `cljax.vcbml` ascends it in the posteriors.

    Args:
        adapted: q(phi) after adapting each component: each leaf is [K, ...].
        log_likelihood: E[log p(D | phi)] under each of those [K].
        eta: The responsibilities q(z) [K].
        gamma: The sticks' Beta parameters [K - 1, 2].
        concentration: The CRP's alpha.

    Examples:
        >>> q = gaussian.around(jnp.ones(2), 0.0)
        >>> mix = mixture(q, gaussian.around(jnp.zeros(2), 0.0), capacity=2)
        >>> data = mix, mix.posterior, jnp.array([-3.0, -9.0]), jnp.array([1.0, 0.0])
        >>> terms = jax.jit(elbo)(*data, gamma=jnp.ones((1, 2)), concentration=1.0)
        >>> float(terms.kl_theta), round(float(terms.total()), 3)
        (1.0, -5.0)
    """
    pairs = (adapted, mix.posterior), (mix.posterior, mix.prior)
    kl_phi, kl_theta = (jax.vmap(gaussian.kl)(*pair) for pair in pairs)
    return elbo_terms(
        log_likelihood, kl_phi, kl_theta, eta, gamma=gamma, concentration=concentration
    )


def elbo_terms(
    log_likelihood: Array,
    kl_phi: Array,
    kl_theta: Array,
    eta: Array,
    *,
    gamma: Array,
    concentration: Scalar,
) -> Elbo:
    """`elbo`, from each component's two KL divergences [K] in place of its Gaussians.

    Examples:
        >>> each = jnp.array([-3.0, -9.0]), jnp.zeros(2), jnp.ones(2), jnp.array([1.0, 0.0])
        >>> round(float(elbo_terms(*each, gamma=jnp.ones((1, 2)), concentration=1.0).total()), 3)
        -5.0
    """
    chex.assert_equal_shape([log_likelihood, kl_phi, kl_theta, eta])
    log_eta = jnp.log(jnp.where(eta > 0, eta, 1))
    return Elbo(
        log_likelihood=(eta * log_likelihood).sum(),
        kl_phi=(eta * kl_phi).sum(),
        kl_theta=(eta * kl_theta).sum(),
        kl_assignment=(eta * (log_eta - expected_log_weights(gamma))).sum(),
        kl_sticks=_sticks_kl(gamma, concentration),
    )


def generate(
    key: Key,
    components: Gaussian,
    emit: Callable[[Key, Tree], Tree],
    *,
    concentration: Scalar,
    episode_log_variance: Scalar,
) -> Draw:
    """One draw from the generative process (eqs. 5 to 10).

    In turn::

        v_k ~ Beta(1, alpha)    pi = stick_weights(v)    z ~ Categorical(pi)
        theta ~ components[z]    phi ~ Normal(theta, exp(episode_log_variance))    D ~ emit(phi)

    Args:
        components: The K Gaussians over theta: each leaf is [K, ...].
        emit: (key, phi) -> a sample of p(D | phi).
        concentration: The CRP's alpha.
        episode_log_variance: The log-variance of phi around theta.

    Examples:
        >>> q, emit = gaussian.around(jnp.zeros((3, 2)), 0.0), lambda key, phi: phi.sum()
        >>> draw = lambda key: generate(key, q, emit, concentration=1.0, episode_log_variance=0.0)
        >>> found = jax.eval_shape(draw, jax.random.key(0))
        >>> found.weights.shape, found.params.shape, found.data.shape
        ((3,), (2,), ())
    """
    keys = jax.random.split(key, 5)
    sticks = jax.random.beta(keys[0], 1.0, concentration, (trees.length(components) - 1,))
    weights = stick_weights(sticks)
    component = jax.random.categorical(keys[1], jnp.log(weights))
    theta = gaussian.sample(keys[2], trees.take(components, component))
    phi = gaussian.sample(keys[3], gaussian.around(theta, episode_log_variance))
    data = emit(keys[4], phi)
    return Draw(weights=weights, component=component, meta_params=theta, params=phi, data=data)


def _sticks_kl(gamma: Array, concentration: Scalar) -> Array:
    """The sum over the sticks of KL(Beta(a, b) || Beta(1, concentration))."""
    a, b = gamma.T
    log_beta = gammaln(a) + gammaln(b) - gammaln(a + b)
    taken, left = digamma(a) - digamma(a + b), digamma(b) - digamma(a + b)
    return ((a - 1) * taken + (b - concentration) * left - log_beta - jnp.log(concentration)).sum()
