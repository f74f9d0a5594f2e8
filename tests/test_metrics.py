from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cljax
from cljax import data, metrics
from cljax.engine.api import recipe_of
from cljax.engine.devices import Layout
from cljax.engine.history import Run
from cljax.engine.loop import Group
from cljax.experiment.results import metrics_of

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


# A first stage with 60 test examples, then two with 20 each. Worked out on paper:
#   after each stage   0.9   (48 + 18) / 80 = 0.825   (36 + 14 + 20) / 100 = 0.7
#   earlier stages     in the second, 0.5 and 0.7 from 0.9
#                      in the third, (24 + 12) / 80 = 0.45 and (39 + 15) / 80 = 0.675 from 0.825
MATRIX = np.array([[0.1, 0.0, 0.0], [0.9, 0.0, 0.0], [0.8, 0.9, 0.0], [0.6, 0.7, 1.0]])
SIZES, STAGES = np.array([60, 20, 20]), np.array([0, 1, 1, 2, 2])
CHECKS = [[0.2, None, None], [0.5, 0.3, None], [0.7, 0.9, None], [0.4, 0.6, 0.1], [0.65, 0.75, 1]]


def test_the_class_incremental_metrics_of_a_matrix_worked_out_on_paper():
    shared, within = (MATRIX, np.eye(3, dtype=bool), SIZES), (np.array(CHECKS, float), STAGES)
    assert metrics.average_incremental_accuracy(*shared) == pytest.approx((0.9 + 0.825 + 0.7) / 3)
    assert metrics.minimum_accuracy(*shared, *within) == pytest.approx(0.45)
    assert metrics.stability_gap(*shared, *within) == pytest.approx(0.4)
    assert np.isnan(metrics.stability_gap(*shared, within[0][:1], STAGES[:1]))
    assert metrics.stability_gap(*shared, np.ones((5, 3)), STAGES) == 0  # It never falls.


def test_a_run_reports_them_and_both_kinds_of_accuracy_from_one_model():
    """After step t, the learner ranks the classes by row t of a table, whatever the input."""
    ranks = np.float32([[0, 0, 0, 0], [4, 3, 2, 1], [3, 4, 1, 2], [1, 2, 4, 3], [2, 4, 3, 1]])
    learner = cljax.Learner(
        init=lambda key, _: cljax.State(params=jnp.int32(0), model_state={}, opt_state=()),
        step=lambda key, state, _: (replace(state, params=state.params + 1), {"loss": 0.0}),
        predict=lambda key, state, x, support=None: cljax.Prediction(
            outputs=jnp.tile(jnp.asarray(ranks)[state.params], (1, len(x), 1)), weights=jnp.ones(1)
        ),
    )
    y = [0, 1, 2, 3] + [0] * 1 + [1] * 3 + [2] * 4 + [3] * 2
    toy = data.dataset(np.zeros((14, 1)), y, ["train"] * 4 + ["test"] * 10)
    stream = data.batch_stream(data.split(toy, count=2), batch_size=1)
    run = Run(recipes=[recipe_of(learner)] * 2, stream=stream, seed=0, test_every=1)
    group = Group([run], Layout(), stream.inputs())
    list(group.advance())
    expected = {
        "average_accuracy": (3 / 4 + 0) / 2,
        "example_accuracy": 3 / 10,
        "average_incremental_accuracy": (3 / 4 + 3 / 10) / 2,
        "task_incremental_accuracy": (3 / 4 + 4 / 6) / 2,
        "anytime_accuracy": (1 / 4 + 3 / 4 + 4 / 10 + 3 / 10) / 4,
        "minimum_accuracy": 0,
        "stability_gap": 3 / 4,
    }
    found = metrics_of(group.records[0], stream)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
