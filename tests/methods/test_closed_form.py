"""The closed-form learners, against scikit-learn and float64 NumPy."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
import scipy.special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel

import cljax
from tests.helpers import KEY

CLASSES, WIDTH = 4, 60
RIDGE = cljax.acil(CLASSES, random_features=WIDTH, ridge=0.5, balance=False, queue_size=16)
compiled = functools.cache(jax.jit)


def points(count, seed=0, columns=6, shares=None):
    """Overlapping Gaussians with one correlated covariance."""
    fixed, rng = np.random.default_rng(columns), np.random.default_rng(seed)
    means, mixing = fixed.normal(size=(CLASSES, columns)), fixed.normal(size=(columns, columns))
    y = rng.choice(CLASSES, count, p=shares).astype(np.int32)
    noise = rng.normal(size=(count, columns)) @ (np.eye(columns) + 0.5 * mixing / columns**0.5)
    return np.float32(1 + means[y] * (6 / columns) ** 0.5 + noise), y


X, Y = points(400)
QUERIES = points(200, seed=1)[0]


def batch(x, y):
    return cljax.Batch(x=x, y=y, mask=np.ones(len(y), bool))


def trained(learner, x=X, y=Y, size=400):
    state = compiled(learner.init)(KEY, batch(x[:size], y[:size]))
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        state, _ = compiled(learner.step)(KEY, state, batch(x[rows], y[rows]))
    return compiled(learner.solve)(KEY, state)


def scores(state, x=QUERIES):
    return np.asarray(state.extras.solution.head.scores(state.extras.features(x)), float)


def chances(learner, state, x=QUERIES):
    return np.asarray(learner.predict(KEY, cljax.compact(state), x).probabilities())


def lifted(x, bias):
    z = np.c_[x, np.full(len(x), bias)].astype(float)
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def ridge_scores(state, x, y, ridge):
    directions = np.asarray(state.extras.features.directions, float)
    h, asked = (np.maximum(lifted(each, 0.5) @ directions, 0) for each in (x, QUERIES))
    return Ridge(ridge * h.var(0).sum()).fit(h, np.eye(CLASSES)[y]).predict(asked)


def test_ncm_is_the_cosine_to_each_mean():
    means = [X[label == Y].mean(0) for label in range(CLASSES)]
    state = trained(cljax.ncm(CLASSES, bias=0.0))
    np.testing.assert_allclose(scores(state), cosine_similarity(QUERIES, means), atol=1e-5)


def test_slda_with_no_ridge_to_speak_of_is_scikit_learns():
    state = trained(cljax.slda(CLASSES, ridge=1e-6, balance=False))
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, Y).predict_proba(QUERIES)
    np.testing.assert_allclose(scipy.special.softmax(scores(state), 1), expected, atol=1e-4)


def test_fecam_is_the_papers_distance():
    state = trained(cljax.fecam(CLASSES, ridge=1.0, off_diagonal=0.5, pooling=0.0, bias=0.0))
    z, asked, eye = lifted(X, 0)[:, :6], lifted(QUERIES, 0)[:, :6], np.eye(6)
    for label in range(CLASSES):
        covariance, gaps = np.cov(z[label == Y].T), asked - z[label == Y].mean(0)
        on, off = covariance[eye == 1].mean(), covariance[eye == 0].mean()
        shrunk = covariance + on * eye + 0.5 * off * (1 - eye)
        inverse = np.linalg.inv(shrunk / np.sqrt(np.outer(np.diag(shrunk), np.diag(shrunk))))
        expected = -np.einsum("ni,ij,nj->n", gaps, inverse, gaps)
        np.testing.assert_allclose(scores(state)[:, label], expected, rtol=1e-3)


def test_klda_is_slda_on_features_of_a_gaussian_kernel():
    wide = cljax.klda(CLASSES, random_features=1000, frequency=1.5).init(KEY, batch(X, Y))
    h = np.asarray(wide.extras.features(X[:30]))
    assert abs(h @ h.T - rbf_kernel(lifted(X[:30], 0.5), gamma=1.5**2 / 2)).mean() < 0.03
    state = trained(cljax.klda(CLASSES, random_features=WIDTH, ridge=0.5, balance=False))
    h, asked = (np.asarray(state.extras.features(each), float) for each in (X, QUERIES))
    means = np.array([h[label == Y].mean(0) for label in range(CLASSES)])
    scatter = (h - means[Y]).T @ (h - means[Y]) + 0.5 * h.var(0).sum() * np.eye(WIDTH)
    weights = len(Y) * np.linalg.solve(scatter, means.T)
    expected = asked @ weights - np.diag(means @ weights) / 2 + np.log(np.bincount(Y))
    found = scipy.special.softmax([scores(state), expected], 2)
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.parametrize(
    ("order", "size"),
    [(np.argsort(Y), 400), (np.argsort(Y), 5), (np.random.default_rng(0).permutation(400), 5)],
)
def test_any_order_and_batch_size_give_joint_ridge_regression(order, size):
    state = trained(RIDGE, X[order], Y[order], size)
    np.testing.assert_allclose(scores(state), ridge_scores(state, X, Y, 0.5), atol=2e-4)


@pytest.mark.slow
def test_that_holds_after_a_million_examples_sorted_by_class():
    x, y = points(1_000_000)
    order = np.argsort(y)
    learner = cljax.acil(CLASSES, random_features=WIDTH, ridge=0.5, balance=False)
    state = trained(learner, x[order], y[order])
    assert state.extras.statistics.counts.sum() == 1_000_000
    np.testing.assert_allclose(scores(state), ridge_scores(state, x, y, 0.5), atol=2e-3)


def test_subtracting_is_as_if_never_met():
    state = cljax.subtract(trained(RIDGE), batch(X[100:], Y[100:]))
    state = compiled(RIDGE.solve)(KEY, state)
    np.testing.assert_allclose(scores(state), ridge_scores(state, X[:100], Y[:100], 0.5), atol=5e-4)
    with pytest.raises(cljax.InputError, match="fewer examples than that"):
        cljax.subtract(state, batch(X[100:], Y[100:]))


def test_a_step_solves_nothing_and_a_prediction_is_right_without_solve():
    state = trained(RIDGE, X[:200], Y[:200], 5)
    assert "cholesky" not in str(jax.make_jaxpr(RIDGE.step)(KEY, state, batch(X[:5], Y[:5])))
    stale, _ = compiled(RIDGE.step)(KEY, state, batch(X[200:205], Y[200:205]))
    solved = compiled(RIDGE.solve)(KEY, stale)
    np.testing.assert_allclose(chances(RIDGE, stale), chances(RIDGE, solved), atol=1e-5)
    assert stale.extras.statistics.queue.x.any() and not solved.extras.statistics.queue.x.any()


SEARCHING = cljax.ranpac(CLASSES, random_features=300)


def test_the_searched_ridge_is_about_the_best_and_probabilities_are_calibrated():
    (x, y), (asked, truth) = points(800, columns=40), points(8000, seed=1, columns=40)
    state = trained(SEARCHING, x, y)
    h, tested = (np.asarray(state.extras.features(each), float) for each in (x, asked))
    fits = (
        Ridge(10.0**power * h.var(0).sum()).fit(h, np.eye(CLASSES)[y]) for power in range(-3, 4)
    )
    accuracies = [np.mean(fit.predict(tested).argmax(1) == truth) for fit in fits]
    found = chances(SEARCHING, state, asked)
    right = found.argmax(1) == truth
    assert right.mean() > max(accuracies) - 0.02 > accuracies[2]  # The search starts at 0.1.
    assert abs(found.max(1).mean() - right.mean()) < 0.05


def test_a_class_of_5_beside_classes_of_500_is_still_predicted():
    x, y = points(4000, columns=40)
    rows = np.r_[np.flatnonzero(y == 0)[:5], np.flatnonzero(y > 0)[:1595]]
    asked = points(400, seed=1, columns=40, shares=[1, 0, 0, 0])[0]
    state = trained(SEARCHING, x[rows], y[rows])
    rule = replace(state.extras.rule, balance=np.array(False))
    plain = replace(state, extras=replace(state.extras, rule=rule, stale=np.array(True)))
    recalls = [np.mean(scores(cljax.compact(s), asked).argmax(1) == 0) for s in (state, plain)]
    assert recalls[0] > 0.3 and recalls[1] < 0.02


def test_a_row_that_is_not_finite_is_reported_and_spoils_nothing():
    x = X.copy()
    x[7] = np.nan
    state, info = compiled(RIDGE.step)(KEY, trained(RIDGE), batch(x, Y))
    assert np.isnan(info["loss"]) and np.isfinite(scores(compiled(RIDGE.solve)(KEY, state))).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ncm", "slda", "fecam", "ranpac"])
def test_a_state_that_grew_columns_equals_one_that_always_had_them(name):
    settings = {"random_features": WIDTH} if name == "ranpac" else {}
    learner, x = getattr(cljax, name)(CLASSES, **settings), X.copy()
    x[:200, 4:] = 0
    fresh = compiled(learner.init)(KEY, batch(x[:200], Y[:200]))
    state = compiled(learner.grow)(trained(learner, x[:200, :4], Y[:200]), fresh)
    state, _ = compiled(learner.step)(KEY, state, batch(x[200:], Y[200:]))
    expected = chances(learner, trained(learner, x, Y, 200))
    np.testing.assert_allclose(chances(learner, state), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("factory", [cljax.ncm, cljax.slda])
def test_standardising_from_the_sums_equals_standardising_the_rows(factory):
    x, asked = (np.c_[each * np.arange(1, 7) + 3, 2 + 0 * each[:, 0]] for each in (X, QUERIES))
    settings = {"ridge": 5.0} if factory is cljax.slda else {}
    state = trained(factory(CLASSES, standardize=np.ones(7, bool), **settings), np.float32(x))
    plain = trained(factory(CLASSES, **settings), (X - X.mean(0)) / X.std(0))
    solution = state.extras.solution
    found = solution.head.scores(solution.scaled(state.extras.features(np.float32(asked))))
    np.testing.assert_allclose(found, scores(plain, (QUERIES - X.mean(0)) / X.std(0)), atol=2e-3)
