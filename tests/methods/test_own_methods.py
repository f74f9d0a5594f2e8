"""`routed`, `quantile_plus` and weight averaging, against naive loops."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import cljax
from cljax import data, risk, trees
from cljax.methods.episodic import prototypes
from tests.helpers import KEY, LINEAR, SMALL, batch, episodes, losses_of, numerical_gradient


@pytest.mark.parametrize("alpha", [0.05, 0.5, 0.83, 0.999])
def test_cvar_is_rockafellar_and_uryasevs_minimum_and_ignores_padding(alpha):
    risks = np.random.default_rng(0).exponential(size=20).astype("f4")
    expected = min(t + np.maximum(risks - t, 0).mean() / (1 - alpha) for t in risks)
    padded, mask = jnp.append(jnp.nan, risks), np.arange(21) > 0
    assert risk.cvar(padded, alpha, mask=mask) == pytest.approx(expected, rel=1e-5)
    slopes = jax.grad(risk.cvar)(padded, alpha, mask=mask)
    assert slopes.sum() == pytest.approx(1) and slopes[0] == 0


def test_an_average_is_a_plain_mean_and_then_a_moving_one_and_leaves_training_alone():
    plain = cljax.sgd(LINEAR, optax.sgd(0.3))
    learner = cljax.averaged(plain, decay=0.75)
    state, bare, path = learner.init(KEY, batch(0)), plain.init(KEY, batch(0)), []
    for seed in range(6):
        state, bare = (
            learner.step(KEY, state, batch(seed))[0],
            plain.step(KEY, bare, batch(seed))[0],
        )
        path.append(np.array(bare.params))
    np.testing.assert_array_equal(state.params, bare.params)
    expected = 0.75 * (0.75 * np.mean(path[:4], 0) + 0.25 * path[4]) + 0.25 * path[5]
    outputs = learner.predict(KEY, state, batch(9).x).outputs[0]
    np.testing.assert_allclose(outputs, np.array(batch(9).x) @ expected, atol=1e-5)


@pytest.mark.parametrize("risks", ["example", "environment"])
def test_quantile_plus_descends_its_four_terms(risks):
    settings = {"label_weight": 0.7, "logit_weight": 0.2, "rho": 0.3, "alpha": 0.5}
    sizes = {"memory_size": 16, "replay_size": 16, "environments": 3}
    learner = cljax.quantile_plus(
        LINEAR, optax.sgd(0.1), estimator="cvar", risks=risks, **settings, **sizes
    )
    state, stored = learner.init(KEY, batch(0)), []
    for seed in range(2):
        stored.append(np.array(batch(seed).x @ state.params))
        state, _ = learner.step(KEY, state, batch(seed))
    old, new = trees.concatenate(batch(0), batch(1)), batch(2)

    def objective(w):
        fresh, replayed = losses_of(w, new), losses_of(w, old)
        values = np.append(replayed, fresh)
        if risks == "environment":  # Arrivals 0 to 16, in windows of 6.
            values = np.array([values[:6].mean(), values[6:12].mean(), values[12:].mean()])
        tail = min(t + 2 * np.maximum(values - t, 0).mean() for t in values)
        drift = np.square(np.float64(old.x) @ w - np.concatenate(stored)).mean()
        return fresh.mean() + 0.7 * replayed.mean() + 0.2 * drift + 0.3 * tail

    moved = state.params - learner.step(KEY, state, new)[0].params
    np.testing.assert_allclose(moved / 0.1, numerical_gradient(objective, state.params), atol=1e-4)


def test_left_out_losses_equal_a_naive_loop():
    known = batch(3, size=9, real=8)
    x, y = np.float64(known.x[:8] - known.x[:8].mean(0)), np.array(known.y[:8])
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    expected = []
    for row in range(8):
        others = np.arange(8) != row
        sums = {c: x[others & (y == c)].sum(0) for c in set(y[others])}
        logits = {c: 4 * x[row] @ s / np.linalg.norm(s) for c, s in sums.items()}
        total = scipy.special.logsumexp(list(logits.values()))
        expected.append(total - logits[y[row]] if y[row] in logits else 0)
    np.testing.assert_allclose(prototypes.left_out_losses(known, 4, 4.0), [*expected, 0], atol=1e-4)


def shifted(seed, by):
    drawn = episodes(seed, count=4)
    return cljax.types.map_batches(lambda half: replace(half, x=half.x + by), drawn)


@pytest.fixture(scope="module")
def two_domains():
    learner = cljax.routed(SMALL, optax.adam(0.01), components=3, window=6)
    step, states = jax.jit(learner.step), [learner.init(KEY, shifted(0, 0))]
    for seed, by in enumerate([0] * 8 + [10] * 8 + [0] * 2):
        states.append(step(KEY, states[-1], shifted(seed, by))[0])
    return learner, step, states


def test_routed_opens_a_copy_trains_it_alone_and_returns_to_the_old_one(two_domains):
    _, _, states = two_domains
    assert [int(states[i].extras.opened) for i in (8, 9, 18)] == [1, 2, 2]
    first, second = ([trees.take(state.params, k) for state in states] for k in (0, 1))
    chex.assert_trees_all_close(second[9], first[8], atol=0.02)  # One step of Adam away.
    chex.assert_trees_all_equal(first[8], first[16])
    chex.assert_trees_all_equal(second[16], second[18])
    assert states[18].extras.counts.tolist() == [40, 32, 0]


def test_a_mixed_meta_batch_trains_each_component_on_its_own_episodes(two_domains):
    _, step, states = two_domains
    halves = trees.take(shifted(30, 0), slice(2)), trees.take(shifted(31, 10), slice(2))
    state, info = step(KEY, states[-1], trees.concatenate(*halves))
    assert info["responsibilities"].tolist() == [0.5, 0.5, 0]
    other = trees.concatenate(halves[0], trees.take(shifted(32, 10), slice(2)))
    changed = step(KEY, states[-1], other)[0].params["Dense_0"]["kernel"]
    same = (changed == state.params["Dense_0"]["kernel"]).all((1, 2))
    assert same.tolist() == [True, False, True]


@pytest.mark.parametrize("component", [0, 1])
def test_routed_gives_a_test_episode_to_its_own_component(two_domains, component):
    learner, _, states = two_domains
    episode = trees.take(shifted(50, 10 * component), 0)
    found = learner.predict(KEY, states[-1], episode.query.x, support=episode.support)
    assert found.weights.argmax() == component and found.weights[2] == 0


def test_a_switching_stream_dwells_returns_and_can_be_planned_in_pieces():
    def domain(value):
        x = np.full((40, 1), value, np.float32)
        return data.dataset(x, np.arange(40) // 4, name=str(value), split_by="class", ways=2)

    sizes = {"ways": 2, "shots": 1, "queries": 1, "test_queries": 1}
    stream = data.episode_stream(
        list(map(domain, range(3))), episodes=400, switch_every=10, **sizes
    )
    (feed,) = stream.stages
    course = feed.plan(0, feed.steps).support.x[..., 0, 0].ravel() // 40
    assert len(course) == 1200 and 90 < np.count_nonzero(np.diff(course)) < 150
    assert np.bincount(course).min() > 250
    assert (feed.plan(7, 9).support.x[..., 0, 0].ravel() // 40 == course[28:36]).all()


def test_online_accuracy_is_of_predictions_made_before_each_step():
    x = np.random.default_rng(0).normal(size=(90, 4))
    stream = data.batch_stream([data.whole(data.dataset(x, x[:, :3].argmax(1)))], batch_size=16)
    learner = cljax.sgd(LINEAR, optax.sgd(1.0))
    start = state = learner.init(KEY, batch(0))
    right = []
    for step in stream.iterate(stream.stages[0]):
        right += list(((step.x @ state.params).argmax(1) == step.y)[step.mask])
        state, _ = learner.step(KEY, state, step)
    assert cljax.run(learner, stream, state=start, online=True).online == pytest.approx(
        np.mean(right)
    )
