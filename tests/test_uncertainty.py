import jax
import numpy as np
import optax
import pytest
import scipy.stats

import cljax
from cljax import data, trees, uncertainty
from cljax.engine import history
from cljax.engine.devices import Layout
from cljax.engine.loop import Group
from tests.helpers import KEY, LINEAR
from tests.methods.episodic_helpers import SIZES, A


def naive_error(confidence, correct):
    ranges = np.ceil(confidence * 15)
    gaps = [abs(np.sum((confidence - correct)[ranges == r])) for r in np.unique(ranges)]
    return sum(gaps) / len(correct)


def test_calibration_error_matches_a_loop_and_ignores_padding():
    rng = np.random.default_rng(0)
    confidence, correct = np.append(rng.uniform(size=299), 1.0), rng.uniform(size=300) < 0.6
    mask = np.arange(300) >= 50
    bins = uncertainty.calibration_bins(np.where(mask, confidence, np.nan), correct, mask)
    expected = naive_error(confidence[50:], correct[50:])
    assert uncertainty.calibration_error(bins) == pytest.approx(expected, abs=1e-6)


def test_the_interval_of_a_mean_is_the_usual_one():
    values = np.random.default_rng(0).normal(size=30)
    half = uncertainty.jackknife_interval(np.divide, values, np.ones(30))
    assert half == pytest.approx(scipy.stats.norm.ppf(0.975) * scipy.stats.sem(values))
    assert np.isnan(uncertainty.jackknife_interval(np.divide, values[:1], np.ones(1)))


@pytest.mark.parametrize("devices", [1, 3])
def test_a_runs_scores_and_intervals_match_predicting_one_episode_at_a_time(devices):
    learner = cljax.maml(LINEAR, optax.sgd(0.1))
    stream = data.episode_stream([A], episodes=4, **SIZES | {"test_episodes": 10})
    layout = Layout(jax.devices()[:devices], spread="episodes")
    run = history.Run(
        recipes=[jax.tree_util.Partial(lambda stage: learner)],
        stream=stream,
        seed=0,
        every_stage=False,
    )
    group = Group([run], layout, layout.share(stream.inputs()))
    list(group.advance())
    state, record = group.to_host(group.state)[0], group.records[0]
    every = trees.concatenate(*stream.iterate(stream.tests[0]))
    predict = jax.jit(lambda e: learner.predict(KEY, state, e.query.x, support=e.support))
    p = np.array([predict(trees.take(every, index)).probabilities() for index in range(10)])
    y = np.asarray(every.query.y[:10])
    correct, nll = p.argmax(2) == y, -np.log(np.take_along_axis(p, y[..., None], 2)[..., 0])
    intervals = record.tests[0][0]["intervals"]
    for name, values in (("accuracy", correct), ("negative_log_likelihood", nll)):
        assert history.measured(name, record.tests[0])[0] == pytest.approx(values.mean(), rel=1e-4)
        assert intervals[name] == pytest.approx(1.96 * scipy.stats.sem(values.mean(1)), rel=1e-3)
    error = naive_error(p.max(2).ravel(), correct.ravel())
    assert history.measured("calibration_error", record.tests[0])[0] == pytest.approx(
        error, abs=1e-5
    )
