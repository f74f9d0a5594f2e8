from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.stats

from cljax import crp, gaussian
from tests.helpers import KEY

COUNTS, ALPHA = jnp.array([3.0, 0.5, 2.0]), 1.5


def normal(seed, lead=()):
    rng = np.random.default_rng(seed)

    def tree():
        return {
            "a": jnp.float32(rng.normal(size=(*lead, 2))),
            "b": jnp.float32(rng.normal(size=lead)),
        }

    return gaussian.Gaussian(mean=tree(), log_variance=tree())


def scipy_normals(q, k=...):
    flat = [np.append(tree["a"][k], tree["b"][k]) for tree in (q.mean, q.log_variance)]
    return [scipy.stats.norm(float(m), np.exp(float(v) / 2)) for m, v in zip(*flat, strict=True)]


def integrated_kl(qs, ps):
    pairs = zip(qs, ps, strict=True)
    return sum(
        scipy.integrate.fixed_quad(
            lambda x, q=q, p=p: q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), *q.interval(1 - 1e-9), n=400
        )[0]
        for q, p in pairs
    )


def test_gaussian_kl_density_and_samples_match_scipy():
    q, p = normal(0), normal(1)
    assert gaussian.kl(q, p) == pytest.approx(
        integrated_kl(scipy_normals(q), scipy_normals(p)), 1e-4
    )
    point = np.append(p.mean["a"], p.mean["b"])
    density = sum(n.logpdf(x) for n, x in zip(scipy_normals(q), point, strict=True))
    assert gaussian.log_prob(q, p.mean) == pytest.approx(density, 1e-5)
    drawn = jax.vmap(gaussian.sample, (0, None))(jax.random.split(KEY, 3000), q)
    columns = np.column_stack([drawn["a"], drawn["b"]]).T
    for column, expected in zip(columns, scipy_normals(q), strict=True):
        assert scipy.stats.kstest(column, expected.cdf).pvalue > 1e-3
    np.testing.assert_allclose(np.corrcoef(columns), np.eye(3), atol=0.06)


def test_predictive_and_sticks_by_hand():
    np.testing.assert_allclose(crp.predictive(COUNTS, ALPHA), np.array([3, 0.5, 2, 1.5]) / 7)
    np.testing.assert_allclose(crp.stick_posterior(COUNTS, ALPHA), [[4, 4], [1.5, 3.5]])
    np.testing.assert_allclose(crp.stick_weights(jnp.array([0.5, 0.2])), [0.5, 0.1, 0.4])


def expected_log_weights(gamma):
    sticks = [scipy.stats.beta(*row) for row in np.float64(gamma)]
    taken = [stick.expect(np.log) for stick in sticks] + [0]
    left = np.cumsum([0] + [stick.expect(lambda b: np.log1p(-b)) for stick in sticks])
    return taken + left


@pytest.fixture(scope="module")
def problem():
    mix = crp.Mixture(
        posterior=normal(2, (3,)), prior=normal(3, (3,)), counts=COUNTS, is_open=jnp.ones(3, bool)
    )
    return mix, normal(4, (3,)), jnp.array([-3.0, -1.0, -2.0])


@pytest.mark.parametrize("eta", [[0.2, 0.5, 0.3], [0.0, 1.0, 0.0]])
def test_each_term_of_the_elbo_matches_integration(problem, eta):
    mix, adapted, likelihood = problem
    gamma, eta = crp.stick_posterior(COUNTS, ALPHA), np.array(eta, np.float32)

    def terms(eta):
        return crp.elbo(*problem, eta, gamma=gamma, concentration=ALPHA)

    def mean_kl(q, p):
        return eta @ [integrated_kl(scipy_normals(q, k), scipy_normals(p, k)) for k in range(3)]

    sticks = [scipy.stats.beta(*row) for row in np.float64(gamma)]
    expected = crp.Elbo(
        log_likelihood=eta @ likelihood,
        kl_phi=mean_kl(adapted, mix.posterior),
        kl_theta=mean_kl(mix.posterior, mix.prior),
        kl_assignment=-scipy.stats.entropy(eta) - eta @ expected_log_weights(gamma),
        kl_sticks=integrated_kl(sticks, [scipy.stats.beta(1, ALPHA)] * 2),
    )
    chex.assert_trees_all_close(jax.jit(terms)(eta), expected, rtol=1e-3)
    assert np.isfinite(jax.jit(jax.hessian(lambda e: terms(e).total()))(eta)).all()


def test_the_updates_are_the_optima_of_the_elbo(problem):
    mix, adapted, likelihood = problem
    kl = jax.vmap(gaussian.kl)
    evidence = likelihood - kl(adapted, mix.posterior) - 0.3 * kl(mix.posterior, mix.prior)

    @jax.jit
    def total(eta, gamma):
        return crp.elbo(*problem, eta, gamma=gamma, concentration=ALPHA).total(0.3)

    gamma = crp.stick_posterior(COUNTS, ALPHA)
    eta = crp.responsibilities(gamma, evidence, mix.is_open)
    slopes = jax.grad(total)(eta, gamma)  # On the simplex, an optimum has equal slopes.
    np.testing.assert_allclose(slopes, slopes[0], atol=1e-3)
    np.testing.assert_allclose(
        jax.grad(total, 1)(eta, crp.stick_posterior(eta, ALPHA)), 0, atol=1e-4
    )


def test_a_closed_component_takes_nothing_whatever_its_evidence():
    evidence, is_open = jnp.array([-1e6, -1e6, 0.0]), jnp.array([True, True, False])
    eta = crp.responsibilities(crp.stick_posterior(COUNTS, ALPHA), evidence, is_open)
    assert eta[2] == 0 and eta.sum() == pytest.approx(1)


def test_opening_until_full_and_posterior_to_prior():
    first, second, prior = normal(0), normal(1), normal(2)
    mix = replace(crp.mixture(first, prior, capacity=2), counts=jnp.array([5.0, 0.0]))
    mix, room = jax.jit(crp.open_component)(mix, second, first)
    assert room and mix.is_open.all() and mix.counts.tolist() == [5, 0]
    assert mix.posterior.mean["b"].tolist() == [first.mean["b"], second.mean["b"]]
    assert mix.prior.mean["b"].tolist() == [prior.mean["b"], first.mean["b"]]
    same, room = crp.open_component(mix, prior, prior)
    assert not room
    chex.assert_trees_all_equal(same, mix)
    chex.assert_trees_all_equal(crp.posterior_to_prior(mix).prior, mix.posterior)


def test_the_sampler_has_the_right_moments():
    means = jnp.array([0.0, 10.0, 20.0])

    def draw(key):
        def emit(key, phi):
            return phi + 3 * jax.random.normal(key)

        components, spread = gaussian.around(means, 0.0), jnp.log(4.0)
        return crp.generate(key, components, emit, concentration=2.0, episode_log_variance=spread)

    draws = jax.jit(jax.vmap(draw))(jax.random.split(KEY, 6000))
    np.testing.assert_allclose(
        np.bincount(draws.component) / 6000, [1 / 3, 2 / 9, 4 / 9], atol=0.02
    )
    assert scipy.stats.kstest(draws.weights[:, 0], scipy.stats.beta(1, 2).cdf).pvalue > 1e-3
    chain = [means[draws.component], draws.meta_params, draws.params, draws.data]
    np.testing.assert_allclose(np.diff(chain, axis=0).std(1), [1, 2, 3], rtol=0.04)
