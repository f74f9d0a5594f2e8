import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from cljax import InputError, risk
from tests.helpers import numerical_gradient

RISKS = np.random.default_rng(0).gamma(2.0, size=12).astype(np.float32)


def gaussian(risks, alpha):
    return scipy.stats.norm.ppf(alpha, np.mean(risks), np.std(risks, ddof=1))


def kde(risks, alpha):
    width = 1.06 * np.std(risks, ddof=1) * len(risks) ** -0.2
    return scipy.optimize.brentq(
        lambda q: scipy.stats.norm.sf(q, risks, width).mean() - (1 - alpha), -99, 99, xtol=1e-13
    )


BOTH = pytest.mark.parametrize(
    ("ours", "oracle"), [(risk.gaussian_quantile, gaussian), (risk.kde_quantile, kde)]
)


@BOTH
@pytest.mark.parametrize("alpha", [0.3, 0.9, 0.99999, 1 - 1e-9])
def test_value_and_gradient_match_scipy(ours, oracle, alpha):
    value, gradient = jax.jit(jax.value_and_grad(lambda r: ours(r, alpha)))(RISKS)
    assert value == pytest.approx(oracle(np.float64(RISKS), alpha), rel=1e-5)
    expected = numerical_gradient(lambda r: oracle(r, alpha), RISKS)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


@BOTH
def test_padding_changes_nothing_under_vmap_with_a_traced_tail(ours, oracle):
    padded, mask = jnp.append(RISKS, jnp.array([jnp.nan, 1e30])), jnp.arange(14) < 12
    one = jax.value_and_grad(lambda r, tail: ours(r, tail=tail, mask=mask))
    values, gradients = jax.jit(jax.vmap(one, (None, 0)))(padded, jnp.array([0.1, 1e-5]))
    np.testing.assert_allclose(values, [oracle(RISKS, 0.9), oracle(RISKS, 0.99999)], rtol=1e-5)
    assert np.isfinite(gradients).all() and not gradients[:, 12:].any()


@BOTH
@pytest.mark.parametrize("real", [0, 1, 4])
def test_no_spread_stays_finite(ours, oracle, real):
    one = jax.value_and_grad(lambda r: ours(r, 0.9999, mask=jnp.arange(4) < real))
    value, gradient = jax.jit(one)(jnp.full(4, 2.0))
    assert value == pytest.approx(2.0 * (real > 0), abs=1e-4)
    assert np.isfinite(gradient).all()


def test_the_printed_form_uses_the_variance():
    value = risk.gaussian_quantile(jnp.array([0.0, 2.0, 4.0]), 0.9, use_variance=True)
    assert value == pytest.approx(2 + 4 * scipy.stats.norm.ppf(0.9))


@pytest.mark.parametrize("level", [{"alpha": 1.0}, {}, {"alpha": 0.5, "tail": 0.5}])
def test_a_bad_level_is_refused(level):
    with pytest.raises(InputError, match="alpha"):
        risk.gaussian_quantile(RISKS, **level)
