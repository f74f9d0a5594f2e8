"""Each stream method's update on a linear model, against NumPy.

A draw as large as the memory holds all of it, so these steps do not depend on the key.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

import cljax
from cljax import trees
from tests.helpers import KEY, LINEAR, batch, gradients_of, losses_of, numerical_gradient, stacked

RATE = 0.1
OLD, NEW = batch(0, 6), batch(1, 6)
BOTH = trees.concatenate(NEW, OLD)
MEMORY = {"memory_size": 6, "replay_size": 6}


class Trained:
    def __init__(self, factory, first=OLD, **settings):
        self.learner = factory(LINEAR, optax.sgd(RATE), **settings)
        self.state, self._step = self.learner.init(KEY, first), jax.jit(self.learner.step)
        self.start = self.w

    @property
    def w(self):
        return np.float64(self.state.params)

    def step(self, data):
        """The gradient that a step follows."""
        before = self.w
        self.state, self.info = self._step(KEY, self.state, data)
        return (before - self.w) / RATE

    def end(self, data):
        self.state, _ = jax.jit(self.learner.end_stage)(KEY, self.state, stacked(data))

    def check(self, data, objective):
        expected = numerical_gradient(objective, self.w)
        np.testing.assert_allclose(self.step(data), expected, atol=2e-5, rtol=1e-4)


def mean(w, data):
    return losses_of(w, data).mean()


@pytest.mark.parametrize(
    "factory", [cljax.er, cljax.der, cljax.derpp, cljax.agem, cljax.er_ace, cljax.gss, cljax.cls_er]
)
def test_an_empty_memory_adds_nothing(factory):
    Trained(factory, **MEMORY).check(OLD, lambda w: mean(w, OLD))


def test_sgd_leaves_out_padding():
    Trained(cljax.sgd).check(batch(0, 6, real=4), lambda w: losses_of(w, OLD)[:4].mean())


@pytest.mark.parametrize(("means", "scale"), [("one", 1), ("two", 2)])
def test_er(means, scale):
    run = Trained(cljax.er, means=means, **MEMORY)
    run.step(OLD)
    run.check(NEW, lambda w: scale * mean(w, BOTH))


@pytest.mark.parametrize(
    ("settings", "power"), [({}, 1), ({"estimator": "variance"}, 2), ({"risks": "batch"}, 1)]
)
def test_quantile(settings, power):
    run = Trained(cljax.quantile, alpha=0.99, rho=0.3, risk_batches=2, **MEMORY, **settings)

    def level(w, *batches):
        risks = np.array([losses_of(w, data) for data in batches])
        risks = risks.mean(1) if "risks" in settings else risks.ravel()
        spread = risks.std(ddof=1) if len(risks) > 1 else 0
        return risks.mean() + spread**power * scipy.stats.norm.ppf(0.99)

    run.check(OLD, lambda w: level(w, OLD))
    run.check(NEW, lambda w: 0.3 * level(w, NEW, OLD, OLD) + mean(w, OLD))


def test_quantile_can_use_the_kde():
    run = Trained(cljax.quantile, estimator="kde", **MEMORY)
    run.step(OLD)
    expected = cljax.risk.kde_quantile(jnp.float32(losses_of(run.start, OLD)), 0.9999)
    assert run.info["loss"] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("factory", "labels"), [(cljax.der, {}), (cljax.derpp, {"label_weight": 0.3})]
)
def test_der_matches_the_logits_from_before_the_update(factory, labels):
    run = Trained(factory, logit_weight=0.7, **MEMORY, **labels)
    run.step(OLD)

    def objective(w):
        dark = np.square(np.float64(OLD.x) @ (w - run.start)).mean()
        return mean(w, NEW) + 0.7 * dark + labels.get("label_weight", 0) * mean(w, OLD)

    run.check(NEW, objective)


@pytest.mark.parametrize("chunk_size", [1, 2, 32])
def test_opposite_gradients_do_not_cancel_in_the_fisher(chunk_size):
    pair = cljax.Batch(
        x=jnp.array([[1.0, 2], [-1, -2]]), y=jnp.zeros(2, int), mask=jnp.ones(2, bool)
    )
    run = Trained(cljax.ewc, pair, chunk_size=chunk_size)
    run.state = replace(run.state, params=jnp.zeros((2, 3)))
    run.end(pair)
    first, second = gradients_of(run.w, pair)
    np.testing.assert_allclose(first, -second)
    np.testing.assert_allclose(run.state.extras["importance"], first**2 / 3, rtol=1e-5)


def test_ewc_with_the_exact_fisher_a_decay_and_padding():
    run = Trained(cljax.ewc, fisher="exact", decay=0.5, strength=3.0)
    run.end(OLD)
    run.end(batch(1, 6, real=4))

    def fisher(x):
        p = scipy.special.softmax(np.float64(x) @ run.start, axis=1)
        return np.float64(x).T ** 2 @ (p * (1 - p)) / len(x)

    importance = 0.5 * fisher(OLD.x) + fisher(NEW.x[:4])
    run.check(NEW, lambda w: mean(w, NEW))
    assert run.info["loss"] == pytest.approx(mean(run.start, NEW))  # No penalty at the anchor.
    run.check(NEW, lambda w: mean(w, NEW) + 3 * (importance * (w - run.start) ** 2).sum())


def test_ewc_can_take_its_fisher_over_the_whole_stage():
    x = np.random.default_rng(0).normal(size=(70, 4))
    dataset = cljax.data.dataset(x, np.arange(70) % 3, ["train"] * 60 + ["test"] * 10)
    stream = cljax.data.batch_stream([cljax.data.whole(dataset)], batch_size=8, epochs=2)
    learner = cljax.ewc(LINEAR, optax.sgd(RATE), fisher="exact", fisher_examples=0)
    state = cljax.run(learner, stream).state
    p = scipy.special.softmax(x[:60] @ np.float64(state.params), axis=1)
    expected = x[:60].T ** 2 @ (p * (1 - p)) / 60
    np.testing.assert_allclose(state.extras["importance"], expected, rtol=1e-4)
    np.testing.assert_array_equal(state.extras["anchor"], state.params)


def test_ewc_without_strength_is_sgd():
    run = Trained(cljax.ewc, strength=0.0)
    run.end(OLD)
    run.step(OLD)
    run.check(NEW, lambda w: mean(w, NEW))


def test_si():
    run = Trained(cljax.si, strength=2.0, damping=0.01)
    credit = sum(RATE * run.step(data) ** 2 for data in (OLD, NEW))
    run.end(OLD)
    anchor, importance = run.w, credit / ((run.w - run.start) ** 2 + 0.01)
    run.step(NEW)
    run.check(NEW, lambda w: mean(w, NEW) + 2 * (importance * (w - anchor) ** 2).sum())


@pytest.mark.parametrize("conflict", [False, True])
def test_agem_projects_only_a_conflicting_gradient(conflict):
    run = Trained(cljax.agem, **MEMORY)
    run.end(OLD)
    data = replace(OLD, x=-OLD.x) if conflict else batch(0, 6, real=5)
    gradient = gradients_of(run.w, data)[np.asarray(data.mask)].mean(0)
    reference = gradients_of(run.w, OLD).mean(0)
    along = (gradient * reference).sum() / (reference**2).sum()
    assert (along < 0) == conflict
    np.testing.assert_allclose(run.step(data), gradient - conflict * along * reference, atol=1e-5)


def test_er_ace_spares_a_seen_class_that_the_batch_lacks():
    old, new = replace(OLD, y=jnp.zeros(6, int)), replace(NEW, y=jnp.ones(6, int))
    run = Trained(cljax.er_ace, **MEMORY)
    run.step(old)
    run.check(new, lambda w: mean(w[:, 1:], replace(new, y=new.y - 1)) + mean(w, old))


def test_cls_er_follows_the_surer_average_and_predicts_with_the_slow_one():
    run = Trained(cljax.cls_er, fast_decay=0.25, slow_decay=0.9, memory_size=12, replay_size=12)
    path = []
    noisy = replace(NEW, y=(NEW.y + 1) % 3)  # So that the two averages disagree.
    both = trees.concatenate(OLD, noisy)
    for data in (OLD, noisy):
        run.step(data)
        path.append(run.w)
    fast, slow = 0.25 * path[0] + 0.75 * path[1], np.mean(path, 0)
    x = np.float64(both.x)
    np.testing.assert_allclose(
        run.learner.predict(KEY, run.state, both.x).outputs[0], x @ slow, atol=1e-5
    )
    surer = losses_of(slow, both) < losses_of(fast, both)
    assert 0 < surer.sum() < 12
    teacher, seen = np.where(surer[:, None], x @ slow, x @ fast), trees.concatenate(OLD, both)
    run.check(OLD, lambda w: mean(w, seen) + 0.75 * np.square(x @ w - teacher).mean())


def largest_cosine(gradient, references):
    flat = references.reshape(len(references), -1)
    return (flat @ gradient.ravel() / np.linalg.norm(flat, axis=1) / np.linalg.norm(gradient)).max()


def test_gss_scores_a_batch_by_its_largest_cosine_while_there_is_room():
    run = Trained(cljax.gss, memory_size=12, replay_size=6, comparisons=6)
    run.step(OLD)
    run.check(NEW, lambda w: mean(w, BOTH))
    score = 1 + largest_cosine(gradients_of(run.w, NEW).mean(0), gradients_of(run.w, OLD))
    np.testing.assert_allclose(run.state.memory.scores, [0.1] * 6 + [score] * 6, rtol=1e-5)


def test_a_full_gss_memory_admits_only_batches_that_oppose_it():
    old = replace(OLD, x=jnp.abs(OLD.x), y=jnp.zeros(6, int))
    run = Trained(cljax.gss, comparisons=6, **MEMORY)
    run.step(old)
    run.step(replace(old, x=2 * old.x))
    np.testing.assert_array_equal(run.state.memory.data["x"], old.x)
    opposed = replace(old, x=-old.x)
    run.step(opposed)
    memory = run.state.memory
    entered = np.flatnonzero(memory.arrival >= 12)
    assert len(entered)
    for slot in entered:
        gradient = gradients_of(run.w, opposed)[memory.arrival[slot] - 12]
        score = 1 + largest_cosine(gradient, gradients_of(run.w, old))
        assert memory.scores[slot] == pytest.approx(score, abs=1e-5)


def test_hal_learns_anchors_in_hindsight_and_holds_their_outputs():
    old, runs = replace(OLD, y=OLD.y % 2), []
    for steps in (1, 2):
        run = Trained(cljax.hal, anchor_steps=steps, strength=5.0, feature_weight=0.3, **MEMORY)
        run.step(old)
        run.end(old)
        runs.append(run)
    first, second = (np.float64(r.state.extras["anchors"].data[:2]) for r in runs)
    assert run.state.extras["anchors"].seen == 2 and not run.state.extras["features"].any()
    hindsight = run.w - RATE * gradients_of(run.w, old).mean(0)

    def anchor_loss(x):
        anchors = cljax.Batch(x=x, y=np.arange(2), mask=None)
        forgetting = losses_of(run.w, anchors) - losses_of(hindsight, anchors)
        return forgetting.sum() + 0.3 * np.square(x - 0.5 * np.float64(old.x).mean(0)).sum()

    np.testing.assert_allclose(
        second, first - 0.1 * numerical_gradient(anchor_loss, first), atol=1e-5
    )
    both = trees.concatenate(NEW, old)
    ahead = run.w - RATE * gradients_of(run.w, both).mean(0)
    run.check(NEW, lambda w: mean(w, both) + 5 * np.square(second @ (w - ahead)).mean())


def test_hal_says_that_it_needs_features():
    with pytest.raises(cljax.InputError, match="features"):
        cljax.hal(replace(LINEAR, features=None), optax.sgd(0.1))
