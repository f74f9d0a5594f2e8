"""The behaviour that defines each episodic baseline."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.spatial
import scipy.special

import cljax
from cljax import gaussian, trees
from cljax.experiment import build_data
from cljax.experiment import config as configs
from tests.helpers import KEY, LINEAR, episodes, losses_of, numerical_gradient, stacked
from tests.methods.episodic_helpers import A, B, adapted, continual

EPISODES = episodes(0, 3)
EACH = [trees.take(EPISODES, index) for index in range(3)]
SGD = optax.sgd(1.0)
TWO_LAYERS = cljax.Model(
    init=lambda key, x: (
        {"body": jax.random.normal(key, (4, 4)) / 2, "head": {"kernel": jnp.eye(4, 3)}},
        {},
    ),
    apply=lambda key, p, state, x, *, mode, mask=None: (x @ p["body"] @ p["head"]["kernel"], state),
    features=lambda key, p, state, x, *, mode, mask=None: (x @ p["body"], state),
    head=("head",),
)


def maml_gradient(w, each=EACH):
    def loss(w):
        return np.mean([losses_of(adapted(w, e.support, 1), e.query).mean() for e in each])

    return numerical_gradient(loss, w)


def stepped(learner, data=EPISODES):
    state = learner.init(KEY, data)
    return state, *jax.jit(learner.step)(KEY, state, data)


def test_tfs_restarts_whatever_it_had_learnt():
    learner = cljax.tfs(LINEAR, optax.adam(0.1))
    state, moved, _ = stepped(learner)
    assert (moved.params != state.params).all()
    chex.assert_trees_all_equal(learner.begin_stage(KEY, moved, stacked(EPISODES))[0], state)


@pytest.mark.parametrize(("method", "shares"), [("toe", [1 / 3] * 3), ("tfs", [0, 0, 1])])
def test_toe_draws_each_episode_from_one_of_the_domains_so_far(method, shares):
    config = configs.resolve(method)
    stream = build_data.stream_of(config, build_data.datasets_of(config, None), 0)
    views = stream.stages[2].plan(0, 100).support.x[..., 1].reshape(400, -1)
    assert (views == views[:, :1]).all() and stream.trained[0].tolist() == [True, False, False]
    np.testing.assert_allclose(np.bincount(views[:, 0]) / 400, shares, atol=0.07)


def test_ftml_revisits_old_episodes_uniformly():
    learner = cljax.ftml(LINEAR, SGD, memory_size=5)
    old, new = stacked(EACH[0]), stacked(EACH[1])
    _, state, _ = stepped(learner, old)
    moved, _ = jax.jit(jax.vmap(learner.step, (0, None, None)))(
        jax.random.split(KEY, 200), state, new
    )
    steps = np.asarray(state.params[None] - moved.params)
    used = [
        np.isclose(steps, maml_gradient(state.params, [e]), atol=1e-4).all((1, 2)) for e in EACH[:2]
    ]
    assert (used[0] ^ used[1]).all() and 0.4 < used[0].mean() < 0.6


def test_reptile_with_unit_rate_lands_on_the_mean_of_the_adapted_weights():
    state, moved, _ = stepped(cljax.reptile(LINEAR, SGD))
    ends = [
        adapted(np.float64(state.params), trees.concatenate(e.support, e.query), 3) for e in EACH
    ]
    np.testing.assert_allclose(moved.params, np.mean(ends, 0), atol=1e-5)


def test_anil_adapts_the_head_alone_and_trains_the_body_through_it():
    state, moved, _ = stepped(cljax.anil(TWO_LAYERS, SGD, inner_steps=2))

    def loss(body):
        seen = [[replace(b, x=np.float64(b.x) @ body) for b in (e.support, e.query)] for e in EACH]
        return np.mean([losses_of(adapted(np.eye(4, 3), s), q).mean() for s, q in seen])

    body = state.params["body"]
    np.testing.assert_allclose(
        body - moved.params["body"], numerical_gradient(loss, body), atol=1e-5
    )


def test_protonet_is_a_softmax_of_distances_to_class_means_and_ignores_absent_classes():
    learner = cljax.protonet(LINEAR, SGD, scale=0.3)
    support = replace(EACH[0].support, y=jnp.array([0, 0, 2, 2, 2, 1]), mask=jnp.arange(6) < 5)
    x, known = np.float64(EACH[0].query.x), np.float64(support.x)
    found = learner.predict(KEY, learner.init(KEY, EPISODES), EACH[0].query.x, support=support)
    distances = scipy.spatial.distance.cdist(x, [known[:2].mean(0), known[2:5].mean(0)]) ** 2
    expected = np.insert(scipy.special.softmax(-0.3 * distances, axis=1), 1, 0, axis=1)
    np.testing.assert_allclose(found.probabilities(), expected, atol=1e-5)


def test_protonets_cosines_are_taken_about_the_support_sets_mean():
    learner = cljax.protonet(LINEAR, SGD, scale=3.0, metric="cosine")
    support = replace(EACH[0].support, y=jnp.array([0, 0, 1, 1, 2, 2]))
    found = learner.predict(KEY, learner.init(KEY, EPISODES), EACH[0].query.x, support=support)
    x, known = (np.float64(b.x) - np.float64(support.x).mean(0) for b in (EACH[0].query, support))
    means = (known / np.linalg.norm(known, axis=1, keepdims=True)).reshape(3, 2, 4).mean(1)
    expected = scipy.special.softmax(-3 * scipy.spatial.distance.cdist(x, means, "cosine"), axis=1)
    np.testing.assert_allclose(found.probabilities(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("factory", "model", "message"),
    [
        (cljax.protonet, replace(LINEAR, features=None), "needs a model with features"),
        (cljax.anil, LINEAR, "needs a dense last layer"),
        (cljax.osml, LINEAR, "a dict of layers"),
    ],
)
def test_a_model_that_a_method_cannot_use_is_refused(factory, model, message):
    with pytest.raises(cljax.InputError, match=message):
        stepped(factory(model, SGD))


@pytest.mark.parametrize(("weight", "means"), [(1.0, "one"), (0.3, "one"), (0.3, "two")])
def test_bomvi_matches_numpy_as_the_variance_vanishes(weight, means):
    options = {"log_variance": -40.0, "weight_samples": 2, "outer_support_weight": weight}
    state, moved, _ = stepped(cljax.bomvi(LINEAR, SGD, means=means, **options))
    w = state.params.mean
    unadapted = numerical_gradient(lambda w: np.mean([losses_of(w, e.support) for e in EACH]), w)
    expected = (maml_gradient(w) + weight * unadapted) / (1 + weight if means == "one" else 1)
    np.testing.assert_allclose(w - moved.params.mean, expected, atol=1e-5)


def test_bomvis_kl_holds_the_last_stages_solution():
    @jax.jit
    def drift(nu):
        learner = cljax.bomvi(LINEAR, optax.adam(0.01), nu=nu, kl_divisor=1.0)
        state, _ = learner.end_stage(KEY, stepped(learner)[1], stacked(EPISODES))
        later, _ = jax.lax.scan(
            lambda s, key: learner.step(key, s, EPISODES), state, jax.random.split(KEY, 100)
        )
        return gaussian.kl(later.params, state.params)

    assert drift(1.0) < 0.01 * drift(0.0)


def test_osaka_detects_a_shift_and_only_then_moves_its_slow_weights():
    options = {"threshold": 1.0, "pretraining": 0, "inner_rate": 0.1, "first_order": False}
    learner = cljax.osaka(LINEAR, SGD, compare="slow", **options)
    start = state = learner.init(KEY, EPISODES)
    step, losses = jax.jit(learner.step), []
    for _ in range(9):
        state, info = step(KEY, state, EPISODES)
        losses.append(info["loss"])
        assert info["shifts"] == 0 and (state.params == start.params).all()
    assert (
        losses_of(state.extras.fast, EACH[0].query).mean()
        < losses_of(start.params, EACH[0].query).mean() / 2
    )
    relabelled = cljax.Episode(
        **{n: replace(b, y=(b.y + 1) % 3) for n, b in vars(EPISODES).items()}
    )
    state, info = step(KEY, state, relabelled)
    assert info["shifts"] == 1 and state.extras.buffered == 0
    others = [trees.take(relabelled, index) for index in range(3)]
    gradient = 0.9 * maml_gradient(start.params) + 0.1 * maml_gradient(start.params, others)
    weight = 1 - np.exp(-0.25 * np.mean([*losses, info["loss"]]))
    np.testing.assert_allclose(start.params - state.params, weight * gradient, atol=1e-5)


def test_osaka_also_learns_when_its_buffer_fills_and_scales_the_loss_not_the_update():
    def walk(optimizer, **options):
        options |= {"buffer_size": 6, "pretraining": 0, "first_order": False}
        learner = cljax.osaka(LINEAR, optimizer, **options)
        start, once, info = stepped(learner)
        assert (once.params == start.params).all() and info["shifts"] == 0
        twice, _ = jax.jit(learner.step)(KEY, once, EPISODES)
        return start.params, start.params - twice.params, 1 - np.exp(-0.25 * info["loss"])

    start, move, weight = walk(SGD)
    np.testing.assert_allclose(move, weight * maml_gradient(start), atol=1e-5)
    # Adam's first step has the size of its rate, whatever the gradient's.
    np.testing.assert_allclose(abs(walk(optax.adam(0.1))[1]), 0.1, rtol=1e-3)
    np.testing.assert_allclose(
        abs(walk(optax.adam(0.1), modulate="update")[1]), 0.1 * weight, rtol=1e-3
    )


@pytest.mark.parametrize("margin", [-0.01, 0.01])
def test_osaka_tests_for_a_shift_by_what_adapting_gains_the_fast_weights(margin):
    fast, support = -np.eye(4, 3), EACH[0].support
    gain = losses_of(fast, support).mean() - losses_of(adapted(fast, support, 1), support).mean()
    learner = cljax.osaka(LINEAR, SGD, threshold=float(gain + margin))
    state = learner.init(KEY, EPISODES)
    state = replace(state, extras=replace(state.extras, fast=jnp.float32(fast)))
    assert jax.jit(learner.step)(KEY, state, stacked(EACH[0]))[1]["shifts"] == (margin < 0)


def test_dpmm_spawns_for_a_new_domain_with_no_boundary_and_freezes_the_old_component():
    learner = cljax.dpmm(LINEAR, optax.adam(0.05), components=3, cool_down=40, base_deviation=1.0)
    step, state = jax.jit(learner.step), learner.init(KEY, EPISODES)
    history = []
    for index in range(120):
        data = episodes(index, 3)
        if index >= 90:
            data = cljax.Episode(**{n: replace(b, x=-b.x) for n, b in vars(data).items()})
        state, info = step(jax.random.key(index), state, data)
        history.append((int(info["components"]), state.params[0]))
    counts = [count for count, _ in history]
    assert counts[89] == 1 and counts[-1] == 2
    np.testing.assert_array_equal(history[counts.index(2) - 1][1], history[-1][1])


def test_osml_grows_blocks_for_a_new_domain_and_reuses_them_when_an_old_one_returns():
    result = continual(cljax.osml, [A, B, A], pathways=3, search_episodes=600)
    first, second, third = (np.array(stage["pathway"]) for stage in result.stages)
    assert first.tolist() == [0, 0, 0] and second[0] == 1 and third[0] == 0
    assert result.stages[1]["components"] == 2 and result.accuracy[2].min() > 0.7
