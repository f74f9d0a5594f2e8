import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cljax import metrics

IN_TURN = np.eye(2, dtype=bool)


def test_forgetting_leaves_out_the_last_stage():
    accuracy = np.array([[0.1, 0.1], [0.9, 0.95], [0.5, 0.8]])
    assert metrics.forgetting(accuracy, IN_TURN) == pytest.approx(0.4)


def test_forgetting_and_backward_transfer_differ():
    accuracy, trained = np.array([[0.0], [0.6], [0.9], [0.7]]), np.array([[1], [0], [0]], bool)
    assert metrics.forgetting(accuracy, trained) == pytest.approx(0.2)
    assert metrics.backward_transfer(accuracy, trained) == pytest.approx(0.1)


def test_forward_transfer_is_against_the_untrained_model():
    accuracy = np.array([[0.5, 0.1], [0.9, 0.3], [0.5, 0.8]])
    assert metrics.forward_transfer(accuracy, IN_TURN) == pytest.approx(0.2)


def test_means_over_sets_and_over_examples():
    accuracy = np.array([[0.3, 0.3], [1.0, 0.0]])
    assert metrics.average_accuracy(accuracy) == 0.5
    assert metrics.example_accuracy(accuracy, np.array([10, 90])) == pytest.approx(0.1)
    assert metrics.worst_accuracy(accuracy) == 0


def test_one_stage_has_a_target_but_no_transfer():
    accuracy, trained = np.array([[0.1, 0.1], [0.9, 0.6]]), np.array([[True, False]])
    assert metrics.target_accuracy(accuracy, trained) == pytest.approx(0.6)
    for metric in (metrics.forgetting, metrics.backward_transfer, metrics.forward_transfer):
        assert np.isnan(metric(accuracy, trained))


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.integers(0, 99))
def test_any_order_with_repeats_matches_a_loop(order, seed):
    accuracy = np.random.default_rng(seed).uniform(size=(5, 4))
    first = {domain: order.index(domain) + 1 for domain in order}
    old = [(d, row) for d, row in first.items() if row < 4]
    expected = {
        metrics.forgetting: [accuracy[row:4, d].max() - accuracy[4, d] for d, row in old],
        metrics.backward_transfer: [accuracy[4, d] - accuracy[row, d] for d, row in old],
        metrics.forward_transfer: [
            accuracy[row - 1, d] - accuracy[0, d] for d, row in first.items() if row > 1
        ],
    }
    for metric, values in expected.items():
        found = jax.jit(metric)(accuracy, np.eye(4, dtype=bool)[order])
        np.testing.assert_allclose(found, np.mean(values or [np.nan]), atol=1e-6)
