"""Episodes as streams of classes, and the learners for them."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

import cljax
from cljax import data, trees
from cljax.data.datasets import with_validation_classes
from tests.helpers import KEY, LINEAR, SMALL, batch, episodes, results, train
from tests.methods.episodic_helpers import A

EPISODES, SUPPORT, QUERIES = episodes(0), batch(1, 14, real=12), batch(2).x


def outputs(learner, state, support=SUPPORT, x=QUERIES):
    return np.array(jax.jit(learner.predict)(KEY, state, x, support=support).outputs[0])


def test_classes_come_in_turn_and_tests_have_their_own_sizes():
    sizes = {"ways": 3, "shots": 2, "test_ways": 7, "test_shots": 4, "test_queries": 1}
    stream = data.episode_stream([A], episodes=4, **sizes)
    for feed, ways, shots in ((stream.stages[0], 3, 2), (stream.tests[0], 7, 4)):
        support = trees.take(feed.plan(0, 1).support, (0, 0))
        assert support.y.tolist() == np.arange(ways).repeat(shots).tolist()
        classes = A.y[support.x[:, 0]].reshape(ways, shots)
        assert (classes == classes[:, :1]).all() and len(set(classes[:, 0])) == ways
    with pytest.raises(cljax.InputError, match="15 test classes, too few for 600-way"):
        data.episode_stream([A], episodes=4, test_ways=600)


def test_gemcl_is_scipys_student_t_and_learns_its_prior():
    learner = cljax.gemcl(LINEAR, optax.sgd(0.1), prior_shape=2.0, prior_variance=1.5, ways=5)
    state = learner.init(KEY, EPISODES)
    found = outputs(learner, state)
    for label in range(3):
        own = np.float64(SUPPORT.x[(SUPPORT.y == label) & SUPPORT.mask])
        n = len(own)
        shape, rate = 2 + n / 2, 3 + n * own.var(0) / 2
        t = scipy.stats.t(2 * shape, own.mean(0), np.sqrt(rate / shape * (n + 1) / n))
        np.testing.assert_allclose(found[:, label], t.logpdf(QUERIES).sum(1), rtol=1e-4)
    assert found[:, 3:].max() < -1e8
    moved = jax.jit(learner.step)(KEY, state, EPISODES)[0].params["own"]
    assert (moved != state.params["own"]).all()


def test_a_later_class_changes_nothing_of_an_earlier_one_even_with_batch_norm():
    learner = cljax.gemcl(SMALL, optax.sgd(0.1))
    fresh = learner.init(KEY, EPISODES)
    state, _ = jax.jit(learner.step)(KEY, fresh, EPISODES)
    assert not np.array_equal(*(jax.tree.leaves(s.model_state)[0] for s in (fresh, state)))
    earlier = replace(SUPPORT, mask=SUPPORT.mask & (SUPPORT.y < 2))
    found = outputs(learner, state)
    np.testing.assert_allclose(outputs(learner, state, earlier)[:, :2], found[:, :2], rtol=1e-5)
    np.testing.assert_allclose(outputs(learner, state, x=QUERIES[:1]), found[:1], rtol=1e-5)


def test_omls_head_takes_one_step_an_example_in_their_order():
    learner = cljax.oml(LINEAR, optax.sgd(0.1), inner_rate=0.2, representation=6, ways=4)
    state = learner.init(KEY, EPISODES)
    known, asked = (np.maximum(x @ state.params["own"]["kernel"], 0) for x in (SUPPORT.x, QUERIES))
    head = np.zeros((6, 4))
    for x, y in zip(known[:12], SUPPORT.y[:12], strict=True):
        head -= 0.2 * np.outer(x, scipy.special.softmax(x @ head) - np.eye(4)[y])
    np.testing.assert_allclose(outputs(learner, state), asked @ head, atol=1e-4)


def test_a_run_tests_on_more_ways_than_it_trains_on_and_reports_each_place(tmp_path):
    flags = "--budget", "smoke", "--network", "mlp", "--domains", "palettes", "--online"
    assert train(tmp_path, "--method", "gemcl", *flags, "--test-ways", 12, "--test-shots", 9) == 0
    found = results(tmp_path)
    [[places]], accuracy = found["accuracy_by_place"], found["accuracy"][0][-1][0]
    assert len(places) == 12 and np.mean(places) == pytest.approx(accuracy) and accuracy > 2 / 12
    assert found["metrics"]["online_accuracy"]["mean"] > 1 / 5


def test_validation_takes_whole_training_classes():
    moved = with_validation_classes(A)
    assert np.unique(moved.y[moved.split == 1]).tolist() == list(range(38, 45))
    np.testing.assert_array_equal(moved.split == 2, A.split == 2)


def test_omniglots_background_characters_train_in_four_turns(data_dir):
    found, pack = data.load("omniglot_rotated", data_dir), np.load(f"{data_dir}/omniglot.npz")
    names = np.array(found.class_names)
    assert [len(np.unique(found.y[found.split == s])) for s in range(3)] == [4 * 964, 0, 659]
    if "class_is_background" in pack:
        evaluation = pack["class_names"][~pack["class_is_background"]]
        assert set(names[found.y[found.split == 2]]) == set(evaluation)
    np.testing.assert_array_equal(found.x[found.y == 2], found.x[found.y == 0][:, ::-1, ::-1])
