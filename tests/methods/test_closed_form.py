"""The closed-form learners, against scikit-learn and float64 NumPy. Most run on the host."""

import functools
import io
import pickle
import tracemalloc
from dataclasses import replace

import jax
import jax.extend
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.metrics.pairwise import cosine_similarity, euclidean_distances, rbf_kernel
from sklearn.multioutput import MultiOutputClassifier

import cljax
from cljax.methods.closed_form import editing, fitting, packing
from tests.helpers import KEY

CLASSES, WIDTH = 4, 100
METHODS = ("ncm", "slda", "fecam", "ranpac", "klda")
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


@functools.cache
def built(method, classes=CLASSES, **settings):
    if method in ("acil", "ranpac", "klda"):
        settings = {"random_features": WIDTH} | settings
    return getattr(cljax, method)(classes, **settings)


RIDGE = built("acil", ridge=0.5, balance=False)


def batch(x, y, **more):
    return cljax.Batch(x=x, y=y, mask=np.ones(len(y), bool), **more)


def trained(learner, x=X, y=Y, size=None, state=None, **more):
    """Solved after every call, as a model that is in use would be."""
    state, size = state or learner.init(0, batch(x, y)), size or len(y)
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        state, info = learner.step(None, state, batch(x[rows], y[rows], **more))
        assert info["loss"] == 0
        state = learner.solve(None, state)
    return state


def under_jit(learner, x=X, y=Y, size=200):
    state = packing.to_device(learner.init(0, batch(x, y)))
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        state, _ = compiled(learner.step)(KEY, state, batch(x[rows], y[rows]))
    return state


def scores(state, x=QUERIES):
    own = packing.to_host(cljax.compact(state)).extras
    return own.solution.scores(own.rule, own.sums.means, own.features(x))[:, own.hidden :]


def chances(learner, state, x=QUERIES):
    return softmax(learner.predict(KEY, state, x).outputs[0], 1)


def lifted(x, bias):
    z = np.c_[np.full(len(x), bias), x].astype(float)
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def ridge_scores(state, x, targets, ridge, asked=QUERIES, weights=None):
    directions = np.asarray(state.extras.features.directions, float)
    h, asked = (np.maximum(lifted(each, 0.5) @ directions, 0) for each in (x, asked))
    variance = np.trace(np.cov(h.T, aweights=weights, ddof=0))
    targets = np.eye(CLASSES)[targets] if targets.ndim == 1 else targets
    return Ridge(ridge * variance).fit(h, targets, weights).predict(asked)


def reopened(learner, state, x=X, y=Y):
    file = io.BytesIO()
    np.savez(file, **packing.to_arrays(state))
    file.seek(0)
    return packing.from_arrays(np.load(file), learner.init(7, batch(x, y)))


def test_ncm_is_the_cosine_to_each_mean_and_novelty_the_distance():
    means = [X[label == Y].mean(0) for label in range(CLASSES)]
    state = trained(built("ncm", bias=0.0))
    np.testing.assert_allclose(scores(state), cosine_similarity(QUERIES, means), atol=1e-5)
    nearest = euclidean_distances(QUERIES, means, squared=True).min(1)
    np.testing.assert_allclose(cljax.novelty(state, QUERIES), nearest / 2, rtol=1e-4)


def test_slda_with_no_ridge_to_speak_of_is_scikit_learns():
    state = trained(built("slda", ridge=1e-6, balance=False))
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, Y).predict_proba(QUERIES)
    np.testing.assert_allclose(softmax(scores(state), 1), expected, atol=1e-4)


def test_fecam_is_the_papers_distance():
    state = trained(built("fecam", ridge=1.0, off_diagonal=0.5, pooling=0.0, bias=0.0))
    z, asked, eye = lifted(X, 0)[:, 1:], lifted(QUERIES, 0)[:, 1:], np.eye(6)
    for label in range(CLASSES):
        covariance, gaps = np.cov(z[label == Y].T), asked - z[label == Y].mean(0)
        on, off = covariance[eye == 1].mean(), covariance[eye == 0].mean()
        shrunk = covariance + on * eye + 0.5 * off * (1 - eye)
        inverse = np.linalg.inv(shrunk / np.sqrt(np.outer(np.diag(shrunk), np.diag(shrunk))))
        expected = -np.einsum("ni,ij,nj->n", gaps, inverse, gaps)
        np.testing.assert_allclose(scores(state)[:, label], expected, rtol=1e-3)


def test_klda_is_slda_on_features_of_a_gaussian_kernel():
    wide = built("klda", random_features=1000, frequency=1.5).init(0, batch(X, Y))
    h = wide.extras.features(X[:30])
    assert abs(h @ h.T - rbf_kernel(lifted(X[:30], 0.5), gamma=1.5**2 / 2)).mean() < 0.03
    state = trained(built("klda", ridge=0.5, balance=False))
    h, asked = (np.float64(state.extras.features(each)) for each in (X, QUERIES))
    means = np.array([h[label == Y].mean(0) for label in range(CLASSES)])
    scatter = (h - means[Y]).T @ (h - means[Y]) + 0.5 * h.var(0).sum() * np.eye(WIDTH)
    weights = len(Y) * np.linalg.solve(scatter, means.T)
    expected = asked @ weights - np.diag(means @ weights) / 2 + np.log(np.bincount(Y))
    np.testing.assert_allclose(*softmax([scores(state), expected], 2), atol=1e-3)


@pytest.mark.parametrize(("count", "size"), [(400, 400), (400, 5), (60, 60), (60, 1)])
def test_examples_sorted_by_class_in_any_batches_give_joint_ridge_regression(count, size):
    order = np.argsort(Y[:count])
    state = trained(RIDGE, X[order], Y[order], size)
    expected = ridge_scores(state, X[:count], Y[:count], 0.5)
    np.testing.assert_allclose(scores(state), expected, atol=2e-4)


@pytest.mark.slow
def test_that_holds_under_jit_after_a_million_examples():
    x, y = points(1_000_000)
    order = np.argsort(y)
    state = under_jit(RIDGE, x[order], y[order], 400)
    assert state.extras.sums.counts.sum() == 1_000_000
    np.testing.assert_allclose(scores(state), ridge_scores(state, x, y, 0.5), atol=2e-3)


def test_a_balanced_regression_is_blended_with_the_whitened_means():
    rows = np.concatenate([np.flatnonzero(label == Y)[:5] for label in range(CLASSES)])
    x, y = X[rows], Y[rows]
    state = trained(built("acil", ridge=0.5), x, y)
    h, asked = (np.float64(state.extras.features(each)) for each in (x, QUERIES))
    h, asked = h - h.mean(0), asked - h.mean(0)
    means = h.reshape(CLASSES, 5, WIDTH).mean(1)
    scatter = (h - means[y]).T @ (h - means[y]) + 0.5 * h.var(0).sum() * np.eye(WIDTH)
    whitened = np.linalg.solve(scatter, means.T)
    squares = np.diag(means @ whitened) + 1 / 5
    evened = asked @ whitened / np.sqrt(squares * squares.mean()) + 1 / CLASSES
    expected = (ridge_scores(state, x, y, 0.5) + 2 * evened) / 3
    found = scores(state)
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=2e-3)


@pytest.mark.parametrize("count", [60, 700])
@pytest.mark.parametrize("is_reopened", [False, True])
def test_a_row_updates_the_solution_without_a_full_solve(count, is_reopened, monkeypatch):
    (x, y), learner = points(count + count // 9), built("ranpac", 5, balance=False)
    y[-3:] = 4
    state = trained(built("ranpac", balance=False), x[:count], y[:count])
    monkeypatch.setattr(fitting, "_solved_afresh", None)
    state = reopened(built("ranpac", balance=False), state) if is_reopened else state
    state = learner.grow(state, learner.init(0, batch(x, y)))
    state = trained(learner, x[count:], y[count:], 1, state)
    expected = ridge_scores(state, x, np.eye(5)[y], float(state.extras.solution.ridge))
    np.testing.assert_allclose(scores(state), expected, atol=5e-4)
    state = cljax.subtract(state, batch(x[:1], y[:1]))
    expected = ridge_scores(state, x[1:], np.eye(5)[y[1:]], float(state.extras.solution.ridge))
    np.testing.assert_allclose(scores(state), expected, atol=5e-4)
    np.testing.assert_allclose(scores(reopened(learner, state)), expected, atol=5e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [60, 400])
def test_nothing_writes_into_the_state_that_it_is_given(method, count):
    learner, row = built(method), batch(X[:1], Y[:1])
    solved = trained(learner, X[:count], Y[:count])
    for state in (solved, trained(learner, X[-2:], Y[-2:], 1, solved), reopened(learner, solved)):
        before = pickle.dumps(state)
        learner.solve(None, learner.step(None, state, row)[0])
        cljax.subtract(state, row)
        editing.merge_classes(state, [2, 0])
        editing.drop_class(state, 1)
        packing.to_arrays(state)
        assert pickle.dumps(state) == before


def test_the_host_runs_no_jax_and_changes_no_argument(monkeypatch):
    learner = built("ranpac")
    state, more = trained(learner), batch(X[:3], Y[:3])
    before = pickle.dumps((state, more))
    monkeypatch.setattr(jax.extend.core.Primitive, "bind", None)
    with jax.disable_jit():
        later = learner.grow(learner.step(None, state, more)[0], learner.init(0, more))
        for each in (later, cljax.subtract(state, more), reopened(learner, state)):
            found = learner.predict(None, each, X).outputs, cljax.novelty(each, X)
            assert all(isinstance(array, np.ndarray) for array in found)
        assert cljax.novelty_threshold(state) > 0 < cljax.probability_cut(state)
        editing.drop_class(editing.merge_classes(state, [0, 1]), 0)
    assert pickle.dumps((state, more)) == before


@pytest.mark.parametrize(
    "method", ["slda", *(pytest.param(m, marks=pytest.mark.slow) for m in METHODS if m != "slda")]
)
def test_jit_and_the_host_agree_at_the_defaults_and_a_state_passes_between_them(method):
    learner, order = built(method), np.argsort(Y)
    host, device = trained(learner, X[order], Y[order], 150), under_jit(learner)
    expected = chances(learner, host)
    np.testing.assert_allclose(chances(learner, device), expected, atol=2e-3)
    np.testing.assert_allclose(chances(learner, packing.to_device(host)), expected, atol=1e-4)
    np.testing.assert_allclose(chances(learner, reopened(learner, device)), expected, atol=2e-3)
    assert "eigh" not in str(jax.make_jaxpr(learner.step)(KEY, device, batch(X[:5], Y[:5])))
    small = packing.to_device(cljax.compact(host))
    program = str(jax.make_jaxpr(learner.predict)(KEY, small, X))
    assert not any(word in program for word in ("cond", "while", "scan", "eigh", "sort"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ncm", "fecam", "ranpac"])
def test_subtracting_works_under_jit(method):
    learner = built(method)
    state = compiled(learner.subtract)(under_jit(learner), batch(X[20:], Y[20:]))
    expected = chances(learner, trained(learner, X[:20], Y[:20]))
    np.testing.assert_allclose(chances(learner, state), expected, atol=5e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_state_that_grew_equals_one_that_always_had_the_room(method):
    learner, order, x = built(method), np.argsort(Y), X.copy()
    first, later = order[:150], order[150:]
    x[first, 4:] = 0
    state = trained(built(method, 2), x[first, :4], Y[first])
    state = learner.grow(state, learner.init(1, batch(x, Y)))
    found = chances(learner, trained(learner, x[later], Y[later], state=state))
    spare, asked = (np.pad(each, ((0, 0), (0, 3))) for each in (x, QUERIES))
    expected = chances(built(method, 7), trained(built(method, 7), spare), asked)
    np.testing.assert_allclose(found, expected[:, :CLASSES], atol=1e-3)


@pytest.mark.parametrize("factory", [cljax.ncm, cljax.slda])
def test_standardising_from_the_sums_equals_standardising_the_rows(factory):
    x, y = load_digits(return_X_y=True)
    standard = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)
    expected = chances(factory(10), trained(factory(10), standard, y), standard)
    learner, order = factory(10, standardize=np.ones(64, bool)), np.argsort(y)
    x = x * np.logspace(-6, 6, 64) + 0.3
    state = trained(learner, x[order], y[order], 180)
    np.testing.assert_allclose(chances(learner, state, x), expected, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [60, 400])
def test_subtracting_rounded_inputs_is_as_if_they_were_never_met(method, count):
    learner, is_kept = built(method), (np.arange(count) % 3 > 0) & (Y[:count] != 1)
    x, y = X[:count], Y[:count]
    rounded = np.nextafter(x[~is_kept], np.inf)
    state = cljax.subtract(trained(learner, x, y), batch(rounded, y[~is_kept]))
    never = trained(learner, x[is_kept], y[is_kept])
    np.testing.assert_allclose(chances(learner, state), chances(learner, never), atol=1e-3)
    assert not state.extras.sums.means[1].any() and not state.extras.sums.distances[1].any()
    with pytest.raises(cljax.InputError, match="fewer examples than that"):
        cljax.subtract(state, batch(rounded, y[~is_kept]))


@pytest.mark.parametrize("method", ["slda", "ranpac"])
def test_the_stored_scatter_has_no_direction_of_a_subtracted_row(method):
    (x, y), learner = points(20, columns=40), built(method)
    state = cljax.subtract(trained(learner, x, y), batch(x[:1] + 1e-4, y[:1]))
    sums = reopened(learner, state, x, y).extras.sums
    values = np.linalg.svd(sums.factor if sums.scatter is None else sums.scatter[0])[1]
    assert np.count_nonzero(values > 1e-12 * values[0]) == 19 - CLASSES


def test_a_column_that_only_a_subtracted_row_had_is_left_empty():
    x, learner = np.c_[X, np.arange(400) == 7], cljax.slda(CLASSES, standardize=np.ones(7, bool))
    state = cljax.subtract(trained(learner, x, size=30), batch(x[7:8], Y[7:8]))
    sums = state.extras.sums
    assert not (sums.means[:, 6].any() or sums.scatter[0, 6].any() or sums.squares[6])


def test_a_file_grows_with_the_examples_and_does_not_tell_their_order():
    learner, (x, y) = cljax.ranpac(CLASSES), points(50, columns=384)
    forward, backward = (
        packing.to_arrays(trained(learner, x[::way], y[::way], 1)) for way in (1, -1)
    )
    assert sum(array.nbytes for array in forward.values()) < 1e6
    name = "extras.sums.factor"
    np.testing.assert_allclose(forward[name], backward[name], atol=1e-4)
    del forward[name]
    with pytest.raises(cljax.InputError, match="factor is missing"):
        packing.from_arrays(forward, learner.init(0, batch(x, y)))


def test_weights_are_scikit_learns_and_equal_repeats():
    weights = np.random.default_rng(0).integers(0, 4, len(Y))
    state = trained(RIDGE, weights=weights)
    expected = ridge_scores(state, X, Y, 0.5, weights=weights)
    np.testing.assert_allclose(scores(state), expected, atol=2e-4)
    learner, rows = built("ranpac"), np.repeat(np.arange(len(Y)), weights)
    repeated = trained(learner, X[rows], Y[rows])
    weighted = trained(learner, weights=weights)
    np.testing.assert_allclose(chances(learner, repeated), chances(learner, weighted), atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_merging_classes_equals_learning_them_as_one(method):
    merged, learner = editing.merge_classes(trained(built(method)), [3, 1]), built(method, 3)
    expected = chances(learner, trained(learner, X, np.array([0, 2, 1, 2])[Y]))
    np.testing.assert_allclose(chances(learner, reopened(learner, merged)), expected, atol=1e-3)


def test_fecam_drops_a_class_as_if_it_had_never_met_it():
    learner, state = built("fecam", 3), editing.drop_class(trained(built("fecam")), 0)
    expected = chances(learner, trained(learner, X[Y > 0], Y[Y > 0] - 1))
    np.testing.assert_allclose(chances(learner, state), expected, atol=1e-4)


@pytest.mark.parametrize("method", ["ncm", "ranpac"])
def test_a_retired_class_changes_no_other_and_can_still_be_subtracted(method):
    whole, learner = trained(built(method)), built(method, 2)
    state = reopened(learner, editing.drop_class(editing.drop_class(whole, 2), 0))
    others = chances(built(method), whole)[:, [1, 3]]
    np.testing.assert_allclose(chances(learner, state), others / others.sum(1)[:, None], atol=1e-4)
    gone = Y % 2 == 0
    state = cljax.subtract(state, batch(X[gone], np.where(Y[gone] == 2, -1, -2)))
    expected = chances(learner, trained(learner, X[~gone], Y[~gone] // 2))
    np.testing.assert_allclose(chances(learner, state), expected, atol=1e-3)


def tagged(count, seed):
    x = points(count, seed)[0]
    return x, x[:, :3] > [1.5, 2, 3]


def test_several_labels_are_a_ridge_regression_each_and_may_arrive_later():
    (x, y), learner = tagged(400, 0), built("acil", 3, ridge=0.5)
    y[:100, 2] = False
    state = trained(built("acil", 2, ridge=0.5), x[:100], y[:100, :2])
    state = learner.grow(state, learner.init(0, batch(x, y)))
    state = reopened(learner, trained(learner, x[100:], y[100:], 7, state), x, y)
    found, expected = (
        learner.predict(None, state, QUERIES).outputs[0],
        ridge_scores(state, x, y, 0.5),
    )
    assert np.diag(np.corrcoef(found.T, expected.T), 3).min() > 0.99999
    np.testing.assert_allclose(scores(editing.drop_class(state, 1)), found[:, [0, 2]], atol=0.02)
    with pytest.raises(cljax.InputError, match="cannot be merged"):
        editing.merge_classes(state, [0, 1])
    with pytest.raises(cljax.InputError, match="use ranpac or acil"):
        built("slda").init(0, batch(x, y))


def test_the_labels_thresholds_do_about_as_well_as_logistic_regressions():
    (x, y), (asked, truth), learner = tagged(400, 0), tagged(1000, 1), built("ranpac", 3)
    found = learner.predict(None, trained(learner, x, y), asked).outputs[0] > 0
    peer = MultiOutputClassifier(LogisticRegression()).fit(x, y).predict(asked)
    assert f1_score(truth, found, average="micro") > f1_score(truth, peer, average="micro") - 0.1


SEARCHING = built("ranpac", random_features=300)


def test_the_searched_ridge_is_about_the_best_and_probabilities_are_calibrated():
    (x, y), (asked, truth) = points(800, columns=40), points(8000, seed=1, columns=40)
    state = trained(SEARCHING, x, y)
    fits = (ridge_scores(state, x, y, 10.0**power, asked) for power in range(-3, 4))
    accuracies = [np.mean(fit.argmax(1) == truth) for fit in fits]
    found = chances(SEARCHING, state, asked)
    right = found.argmax(1) == truth
    assert right.mean() > max(accuracies) - 0.02 > accuracies[2]  # The search starts at 0.1.
    assert abs(found.max(1).mean() - right.mean()) < 0.05


@pytest.mark.parametrize("method", ["ranpac", "slda"])
@pytest.mark.parametrize("size", [1, 20, 200])
def test_abstaining_has_its_rates_however_the_examples_came(method, size):
    (x, y), learner = load_digits(return_X_y=True), built(method, 10)
    shuffled = np.random.default_rng(0).permutation(len(y))
    x, y = x[shuffled] / 16, y[shuffled]
    order = np.argsort(y[:200])
    state, asked, truth = trained(learner, x[order], y[order], size), x[200:], y[200:]
    assert 0.03 < np.mean(cljax.novelty(state, asked) > cljax.novelty_threshold(state)) < 0.08
    found = chances(learner, state, asked)
    sets = (found >= cljax.probability_cut(state)) | (found == found.max(1, keepdims=True))
    assert 0.93 < sets[np.arange(len(truth)), truth].mean() < 0.98


def test_a_threshold_from_5_examples_a_class_flags_few_known_inputs():
    (x, y), learner, flagged = load_digits(return_X_y=True), built("ranpac", 2), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        pair = [rng.permutation(x[y == digit])[:50] / 16 for digit in rng.permutation(10)[:2]]
        learnt, asked = np.split(np.stack(pair, 1).reshape(100, 64), [10])
        state = trained(learner, learnt, np.arange(10) % 2)
        flagged.append(np.mean(cljax.novelty(state, asked) > cljax.novelty_threshold(state)))
    assert 0.03 < np.mean(flagged) < 0.08


def test_one_example_a_class_gives_wide_sets_and_calls_nothing_novel():
    (x, y), learner = load_digits(return_X_y=True), built("ranpac", 10)
    state = trained(learner, x[:10] / 16, y[:10])
    found = chances(learner, state, x[10:] / 16)[np.arange(len(y) - 10), y[10:]]
    assert np.mean(found >= cljax.probability_cut(state)) > 0.85
    assert cljax.novelty_threshold(state) == np.inf


def test_a_class_of_5_beside_classes_of_500_is_still_predicted():
    x, y = points(4000, columns=40)
    rows = np.r_[np.flatnonzero(y == 0)[:5], np.flatnonzero(y > 0)[:1595]]
    asked = points(400, seed=1, columns=40, shares=[1, 0, 0, 0])[0]
    state = trained(SEARCHING, x[rows], y[rows])
    plain = built("ranpac", random_features=300, balance=False)
    recalls = [np.mean(chances(each, state, asked).argmax(1) == 0) for each in (SEARCHING, plain)]
    assert recalls[0] > 0.3 and recalls[1] < 0.02


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [0, 1e-25, 1e14])
@pytest.mark.parametrize("count", [1, 4, 400])
def test_constant_tiny_and_huge_inputs_give_finite_answers(method, scale, count):
    x, learner = X[:count] * np.float32(scale) + np.float32(0.3 * (scale == 0)), built(method)
    state, asked = trained(learner, x, Y[:count]), np.r_[x, QUERIES * np.float32(1e30)]
    assert np.isfinite(chances(learner, state, asked)).all()
    assert not np.isnan(cljax.novelty(state, asked)).any()


@pytest.mark.parametrize("bad", [np.nan, 1e20])
def test_an_unusable_row_is_reported_and_spoils_nothing(bad):
    x, usable = X.copy(), batch(X, Y)
    x[7] = bad
    state, info = RIDGE.step(None, trained(RIDGE), batch(x, Y))
    expected = RIDGE.step(None, trained(RIDGE), replace(usable, mask=np.arange(400) != 7))[0]
    assert np.isnan(info["loss"])
    np.testing.assert_array_equal(scores(state), scores(expected))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ncm", "slda"])
def test_memory_is_linear_in_the_classes(method):
    means, learner = np.random.default_rng(0).normal(size=(8000, 4)), built(method, 8000)
    tracemalloc.start()
    state = trained(learner, np.r_[means - 1e-3, means + 1e-3], np.arange(16000) % 8000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 8000**2
    assert np.mean(chances(learner, state, means[:100]).argmax(1) == np.arange(100)) > 0.9
