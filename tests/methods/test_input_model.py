import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.stats

from cljax.methods.episodic import input_model


def nothing(size):
    zero = jnp.zeros(())
    return input_model.Posterior(
        count=zero, mean=jnp.zeros(size), scatter=jnp.zeros((size, size)), freedom=zero
    )


@jax.jit
def route_all(episodes):
    def one(router, statistics):
        router, _ = input_model.route(router, statistics, jnp.full(len(statistics), 0.5), 1.0)
        return router, router.owners[0]

    return jax.lax.scan(one, input_model.empty(episodes[0], capacity=3, window=8), episodes)


def stream(means, seed):
    noise = np.random.default_rng(seed).normal(size=(len(means), 10, 4))
    return jnp.float32(noise + np.array(means)[:, None, None])


def test_updates_in_pieces_give_the_weighted_moments_and_scipys_t_density():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(5, 2, (30, 3)).astype("f4"), rng.uniform(0, 1, 30).astype("f4")
    found = input_model.observe(
        input_model.observe(nothing(3), x[:11], weights[:11]), x[11:], weights[11:]
    )
    count, mean = weights.sum(), np.average(x, 0, weights)
    scatter = np.cov(x.T, aweights=weights, ddof=0) * count
    np.testing.assert_allclose(found.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(found.scatter, scatter, rtol=1e-3, atol=1e-3)
    oracle = scipy.stats.multivariate_t(mean, scatter / count, df=count + 1)
    np.testing.assert_allclose(input_model.log_predictive(found, x), oracle.logpdf(x), rtol=1e-3)


def test_image_statistics_are_the_log_variances_of_cosine_coefficients():
    x = np.random.default_rng(0).random((2, 7, 9, 3), np.float32)
    bands = scipy.fft.dctn(x[:, :6].reshape(2, 2, 3, 3, 3, 3), axes=(2, 4, 5), norm="ortho")
    expected = np.hstack([np.log(bands.var((1, 3)) + 1e-5).reshape(2, -1), x.mean((1, 2))])
    np.testing.assert_allclose(input_model.statistics_of(x), expected, atol=1e-4)
    assert input_model.statistics_of(x.reshape(2, -1)).shape == (2, 32)


@pytest.mark.parametrize("seed", range(5))
def test_a_shift_opens_a_component_and_a_return_reuses_one(seed):
    truth = np.repeat([0, 1, 0, 1], 30)
    router, owners = route_all(stream(1.5 * truth, seed))
    assert router.opened == 2 and not router.overflowed and (owners == truth).mean() > 0.95
    assert router.counts.sum() == 120 and route_all(stream([0] * 120, seed))[0].opened == 1


def test_a_full_router_says_so_and_uses_the_nearest():
    router, owners = route_all(stream(np.repeat([0, 4, 8, 11], 30), 0))
    assert router.opened == 3 and router.overflowed and (owners[-30:] == 2).all()


def test_constant_inputs_stay_finite():
    router, owners = route_all(jnp.ones((120, 10, 4)))
    assert not owners.any()
    assert np.isfinite(input_model.log_likelihoods(router, jnp.ones((10, 4)), jnp.ones(10))[0])
