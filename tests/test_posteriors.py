"""Our closed forms against distrax's."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cljax import crp, gaussian, posteriors, trees
from tests.helpers import KEY, finish, start
from tests.test_crp import ALPHA, COUNTS, normal


def test_the_density_the_divergence_and_the_samples_of_the_weights():
    q, p = normal(0, (3,)), normal(1, (3,))
    own, other = (posteriors.over_weights(each, 1) for each in (q, p))
    q, p = trees.take((q, p), 1)
    drawn = own.sample(seed=KEY)
    assert jax.tree.structure(drawn) == jax.tree.structure(q.mean)
    np.testing.assert_allclose(gaussian.log_prob(q, drawn), own.log_prob(drawn), rtol=1e-5)
    np.testing.assert_allclose(gaussian.kl(q, p), own.kl_divergence(other), rtol=1e-5)
    ours = jax.vmap(lambda key: gaussian.sample(key, q))(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(
        -posteriors.over_weights(q).log_prob(ours).mean(), own.entropy(), atol=0.1
    )


def test_the_bounds_terms_for_the_sticks_and_the_assignment():
    sticks, eta = posteriors.over_sticks(COUNTS, ALPHA), jnp.array([0.7, 0.0, 0.3])
    gamma, zeros = crp.stick_posterior(COUNTS, ALPHA), jnp.zeros(3)
    terms = crp.elbo_terms(zeros, zeros, zeros, eta, gamma=gamma, concentration=ALPHA)
    prior = distrax.Beta(jnp.ones(2), jnp.full(2, ALPHA))
    np.testing.assert_allclose(terms.kl_sticks, sticks.kl_divergence(prior).sum(), rtol=1e-4)
    logs = jnp.log(jax.vmap(crp.stick_weights)(sticks.sample(seed=KEY, sample_shape=20_000)))
    np.testing.assert_allclose(crp.expected_log_weights(gamma), logs.mean(0), atol=0.02)
    expected = -posteriors.over_components(eta).entropy() - eta @ logs.mean(0)
    np.testing.assert_allclose(terms.kl_assignment, expected, atol=0.02)


@pytest.mark.slow
def test_training_works_where_distrax_cannot_be_imported(tmp_path):
    code = (
        "import sys; sys.modules['distrax'] = sys.modules['tensorflow_probability'] = None\n"
        "from cljax.train import main; sys.exit(main(sys.argv[1:]))"
    )
    flags = "--method vcbml --budget smoke --network linear --domains palettes --components 2"
    assert "wrote" in finish(start("-c", code, *flags.split(), "--out", tmp_path, module=None))
