"""`plda` against SciPy's dense Gaussians, and on data drawn from its own model."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import scipy.special
import scipy.stats

import cljax
from cljax import data, trees
from cljax.methods.episodic import discriminant
from tests.helpers import KEY, episodes, stacked

RNG = np.random.default_rng(9)
MEAN = RNG.normal(size=4)
WITHIN, BETWEEN = (a @ a.T / 4 + 0.1 * np.eye(4) for a in RNG.normal(size=(2, 4, 4)))
SPREAD, BASIS = scipy.linalg.eigh(BETWEEN, WITHIN)
FIT = jax.tree.map(
    jnp.float32,
    discriminant.Fit(mean=MEAN, basis=BASIS, spread=SPREAD, log_scale=np.linalg.slogdet(BASIS)[1]),
)


def labelled(y, seed=0, padding=0):
    x = np.random.default_rng(seed).normal(size=(len(y), 4))
    return cljax.Batch(x=np.float32(x), y=np.array(y), mask=np.arange(len(y)) < len(y) - padding)


def dense(x, y, shared=None):
    """The joint log density of all the examples. Those that are `shared` have a common offset."""
    together = np.equal.outer(y, y) + (0 if shared is None else np.outer(shared, shared) * 1.0)
    covariance = np.kron(np.eye(len(y)), WITHIN) + np.kron(together, BETWEEN)
    return scipy.stats.multivariate_normal(np.tile(MEAN, len(y)), covariance).logpdf(x.ravel())


@pytest.mark.parametrize("y", [[0, 1, 2, 1], [3, 3, 0, 3, 0, 1, 0], [2, 0]])
def test_the_marginal_likelihood_is_that_of_one_dense_gaussian(y):
    batch = labelled(y, padding=1)
    found = discriminant.log_marginal(FIT, discriminant.classes_of(FIT, batch, 4))
    assert float(found) == pytest.approx(dense(batch.x[:-1], y[:-1]), rel=1e-5)


def test_a_class_is_as_probable_as_the_episode_with_the_input_added_to_it():
    y, x = [0, 0, 0, 2, 3, 3], labelled([0] * 3, seed=1).x
    known = labelled(y)
    learner = cljax.plda(4, components=1, scoring="gaussian")
    state = learner.init(KEY, episodes(0))
    state = replace(state, params=stacked(FIT), extras=replace(state.extras, counts=jnp.ones(1)))
    found = learner.predict(KEY, state, x, support=known).probabilities()
    joint = [[dense(np.vstack([known.x, row]), [*y, c]) for c in (0, 2, 3)] for row in x]
    expected = np.insert(scipy.special.softmax(joint, axis=1), 1, 0, axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_cosines_match_scipy_and_those_of_unrelated_inputs_have_unit_deviation():
    known, x = labelled([0, 1, 0, 1]), labelled([0] * 3, seed=1).x
    own, asked = ((a - MEAN) @ BASIS * np.sqrt(SPREAD / (SPREAD + 1 / 2)) for a in (known.x, x))
    own /= np.linalg.norm(own, axis=1, keepdims=True)
    expected = 1 - scipy.spatial.distance.cdist(asked, own[:2] + own[2:], "cosine")
    ratios = discriminant.cosines(FIT, known, x, 2) / expected
    np.testing.assert_allclose(ratios, ratios[0, 0], rtol=1e-3)

    spread = np.linspace(0.01, 3, 200, dtype="f4")
    x = np.float32(RNG.normal(size=(120, 200)) * np.sqrt(1 + spread))
    known = cljax.Batch(x=x[:60], y=np.arange(60), mask=np.ones(60, bool))
    fit = replace(discriminant.no_fit(200), spread=spread)
    assert float(discriminant.cosines(fit, known, x[60:], 60).std()) == pytest.approx(1, abs=0.05)


def test_novelty_is_a_ratio_of_dense_gaussians():
    each = [labelled([0, 1, 1], seed) for seed in range(3)]
    views = stacked(*(discriminant.classes_of(FIT, batch, 2) for batch in each))
    x, y = np.vstack([batch.x for batch in each]), np.array([0, 1, 1, 2, 3, 3, 4, 5, 5])
    expected = [dense(x, y, np.arange(9) >= first) - dense(x, y) for first in (0, 3, 6)]
    np.testing.assert_allclose(discriminant.log_novelty(FIT, views), expected, atol=1e-4)


def test_the_fit_recovers_the_model_that_drew_the_episodes():
    y = np.tile([0, 0, 0, 1, 1, 2], (20_000, 1))
    centres = RNG.multivariate_normal(MEAN, BETWEEN, (len(y), 3))
    x = centres[:, y[0]] + RNG.multivariate_normal(np.zeros(4), WITHIN, y.shape)
    drawn = cljax.Batch(x=np.float32(x), y=y, mask=np.ones(y.shape, bool))
    sums = jax.jit(discriminant.added, static_argnums=2)(discriminant.no_sums(4), drawn, 3)
    fit = jax.jit(discriminant.fitted)(sums, 0.0, 0.0)
    back = np.linalg.inv(fit.basis)
    np.testing.assert_allclose(fit.mean, MEAN, atol=0.02)
    np.testing.assert_allclose(back.T @ back, WITHIN, atol=0.03)
    np.testing.assert_allclose(back.T @ np.diag(fit.spread) @ back, BETWEEN, atol=0.03)
    assert float(fit.log_scale) == pytest.approx(np.linalg.slogdet(fit.basis)[1], abs=1e-4)


def test_a_component_does_not_depend_on_the_order_or_the_batches_of_its_episodes():
    learner, every = cljax.plda(3, components=1, refit=0.0), episodes(0, 12)

    def after(order):
        items = jax.tree.map(lambda leaf: leaf[order], every)
        state = learner.init(KEY, trees.take(items, 0))
        return jax.lax.scan(lambda s, item: learner.step(KEY, s, item), state, items)[0]

    first, second = after(np.arange(12)[None]), after(RNG.permutation(12).reshape(6, 2))
    chex.assert_trees_all_close(first.extras.sums, second.extras.sums, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(first.params.spread, second.params.spread, rtol=1e-3)


def world(name, seed):
    """Classes that differ in 4 of 24 coordinates, about a centre of the domain's own."""
    rng, y = np.random.default_rng(seed), np.arange(80).repeat(12)
    x, informative = 2 * rng.normal(size=(len(y), 24)), rng.permutation(24)[:4]
    x[:, informative] = rng.normal(size=(80, 4))[y] + 0.1 * rng.normal(size=(len(y), 4))
    return data.dataset(
        x + 2 * rng.normal(size=24), y, np.where(y < 60, "train", "test"), name=name
    )


A, B = world("a", 0), world("b", 1)
LEARNER = cljax.plda(5)


@pytest.mark.parametrize("shots", [1, 4])
def test_it_finds_its_domains_untold_and_forgets_nothing(shots):
    sizes = {"shots": shots, "queries": 3, "test_queries": 3, "test_episodes": 40}
    stream = data.episode_stream([A, B, A], episodes=200, **sizes)
    result = cljax.run(LEARNER, stream, task_free=True)
    assert result.stages[2]["episodes"] == [400, 200, 0, 0, 0, 0]
    _, first, second, third = result.accuracy
    assert second[0] == first[0] > first[1] + 0.2 and third[1] == second[1] > first[1] + 0.2


def test_a_full_mixture_says_so_and_a_state_serves_any_number_of_ways():
    stream = data.episode_stream([A, B], episodes=40, shots=2, queries=2, test_queries=2)
    result = cljax.run(cljax.plda(5, components=1), stream)
    assert [stage["mixture_full"] for stage in result.stages] == [False, True]
    x, y = A.x[: 9 * 12].reshape(9, 12, 24), np.arange(9)
    support = cljax.Batch(x=x[:, 0], y=y, mask=np.ones(9, bool))
    found = cljax.plda(5, components=1, ways=9).predict(KEY, result.state, x[:, 0], support=support)
    np.testing.assert_array_equal(found.probabilities().argmax(1), y)


@pytest.mark.parametrize("fault", ["one example a class", "a constant input"])
def test_data_with_no_spread_give_finite_predictions(fault):
    batch = episodes(0, 2)
    if fault == "a constant input":
        batch = jax.tree.map(lambda a: a * 0 + 1 if a.ndim == 3 else a, batch)
    else:
        y = jnp.tile(jnp.arange(6), (2, 1))
        batch = cljax.Episode(
            support=replace(batch.support, y=y), query=replace(batch.query, y=y + 6)
        )
    learner = cljax.plda(12)
    state, _ = jax.jit(learner.step)(KEY, learner.init(KEY, batch), batch)
    found = learner.predict(KEY, state, batch.query.x[0], support=trees.take(batch.support, 0))
    np.testing.assert_allclose(found.probabilities().sum(1), 1, rtol=1e-5)
