from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cljax import gaussian, trees
from cljax.adaptation import adapt, adapt_variational
from cljax.losses import FLOOR, cross_entropy
from tests.helpers import KEY, batch, gradients_of, losses_of, numerical_gradient


def half_square(key, w):
    return w**2 / 2


def linear_loss(key, w, data):
    return cross_entropy(data.x @ w, data.y).mean()


@pytest.mark.parametrize(("first_order", "expected"), [(False, 0.81), (True, 0.9)])
def test_the_meta_gradient_of_a_parabola(first_order, expected):
    inner = partial(adapt, KEY, half_square, rate=0.1, steps=1, first_order=first_order)
    assert jax.grad(lambda w: half_square(KEY, inner(w)[0]))(1.0) == pytest.approx(expected)

    def mean_only(key, q):
        return half_square(key, q.mean)

    def variational(w):
        options = {"rate": 0.1, "kl_weight": 1e-3, "steps": 1, "first_order": first_order}
        return mean_only(
            KEY, adapt_variational(KEY, mean_only, gaussian.around(w, 0.0), **options)[0]
        )

    assert jax.grad(variational)(jnp.float32(1)) == pytest.approx(expected)


def test_the_meta_gradient_matches_finite_differences():
    support, query, start = batch(0), batch(1), jax.random.normal(KEY, (4, 3))

    def by_hand(w):
        for _ in range(3):
            w = w - 0.2 * gradients_of(w, support).mean(0)
        return losses_of(w, query).mean()

    def ours(w):
        return linear_loss(KEY, adapt(KEY, linear_loss, w, support, rate=0.2, steps=3)[0], query)

    np.testing.assert_allclose(jax.grad(ours)(start), numerical_gradient(by_hand, start), atol=1e-5)


def test_the_variational_step_descends_the_loss_plus_the_kl():
    start = gaussian.Gaussian(mean=jnp.array([1.0, -2.0]), log_variance=jnp.array([0.0, -1.0]))

    def expected_loss(key, q):
        return (q.mean**2 + jnp.exp(q.log_variance)).sum()

    q = start
    for _ in range(3):
        slope = jax.grad(lambda q: expected_loss(KEY, q) + 0.7 * gaussian.kl(q, start))(q)
        q = jax.tree.map(lambda a, b: a - 0.1 * b, q, slope)
    found, losses = adapt_variational(KEY, expected_loss, start, rate=0.1, kl_weight=0.7, steps=3)
    chex.assert_trees_all_close(found, q, rtol=1e-5)
    assert losses.shape == (3,) and losses[0] == pytest.approx(6 + np.exp(-1))


@pytest.mark.parametrize("log_variance", [-14.0, -200.0])
def test_a_tiny_variance_does_not_blow_up(log_variance):
    def moved(start):
        options = {"rate": 0.1, "kl_weight": 8e-5, "steps": 30}
        return adapt_variational(KEY, lambda key, q: q.mean, start, **options)[0].mean

    value, slope = jax.value_and_grad(moved)(gaussian.around(jnp.float32(1), log_variance))
    assert value == pytest.approx(0.9)
    chex.assert_tree_all_finite(slope)


def test_remat_bounds_the_memory_of_50_steps_with_equal_gradients():
    data, w = batch(0, 2000), jax.random.normal(KEY, (4, 3))

    def compiled(remat):
        def outer(w):
            adapted, _ = adapt(KEY, linear_loss, w, data, rate=0.01, steps=50, remat=remat)
            return linear_loss(KEY, adapted, data)

        return jax.jit(jax.grad(outer)).lower(w).compile()

    plain, lean = compiled(False), compiled(True)
    np.testing.assert_allclose(lean(w), plain(w), atol=1e-6)
    assert (
        lean.memory_analysis().temp_size_in_bytes < plain.memory_analysis().temp_size_in_bytes / 10
    )


@pytest.mark.parametrize("chunk_size", [0, 2, 5, 9])
def test_a_chunked_sum_is_the_sum(chunk_size):
    assert trees.sum_over(jnp.exp2, jnp.arange(5.0), chunk_size) == pytest.approx(31)


@pytest.mark.parametrize("vectorize, unroll", [(False, False), (False, True), (True, True)])
def test_inactive_items_give_zeros(vectorize, unroll):
    active, items = jnp.array([True, False, True]), jnp.array([4.0, -1, 9])
    found = trees.map_over(jnp.sqrt, items, vectorize=vectorize, active=active, unroll=unroll)
    assert found.tolist() == [2, 0, 3]


def test_a_masked_logit_has_finite_second_derivatives_and_a_bad_label_shows():
    logits = jnp.array([[1.0, FLOOR, 0.0]])
    assert np.isfinite(jax.hessian(lambda z: cross_entropy(z, jnp.array([0]))[0])(logits)).all()
    assert np.isnan(cross_entropy(logits, jnp.array([3]))[0])


def test_the_arguments_may_be_keywords_and_each_layer_may_have_its_own_rate():
    params = {"body": {"w": jnp.ones(2), "b": jnp.ones(())}, "head": jnp.ones(3)}
    rates = {"body": 0.0, "head": 0.25}
    loss = lambda key, p: trees.dot(p, p) / 2  # noqa: E731
    plain, _ = adapt(KEY, loss=loss, params=params, rate=rates, steps=2)
    q, _ = adapt_variational(
        KEY,
        expected_loss=lambda key, q: loss(key, q.mean),
        start=gaussian.around(params, 0.0),
        rate=rates,
        kl_weight=0.0,
        steps=2,
    )
    chex.assert_trees_all_close(plain, q.mean, params | {"head": jnp.full(3, 0.75**2)})
    with pytest.raises(ValueError, match="one for each layer: body, head"):
        adapt(KEY, loss, params, rate={"head": 0.1}, steps=1)
