"""The class-incremental baselines on a linear model, against NumPy and SciPy."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from scipy.special import expit, log_expit, log_softmax, softmax

import cljax
from cljax import buffers, data, networks, parts, trees, vectors
from cljax.data.schema.units import Units
from cljax.methods.wrappers import in_units
from tests.helpers import KEY, SMALL, batch, numerical_gradient, stacked

RATE = 0.1
MODEL = cljax.Model(
    init=lambda key, x: ({"kernel": 0.5 * jax.random.normal(key, (x.shape[1], 5))}, {}),
    apply=lambda key, w, state, x, *, mode, mask=None: (x @ w["kernel"], state),
    features=lambda key, w, state, x, *, mode, mask=None: (x, state),
    head=(),
)


def points(seed, classes, each):
    y = np.tile(classes, each)
    x = np.random.default_rng(seed).normal(size=(len(y), 4)) + 2 * np.eye(4)[y]
    return cljax.Batch(x=np.float32(x), y=np.int32(y), mask=np.ones(len(y), bool))


OLD, NEW = points(0, [0, 1], 6), points(1, [2, 3], 6)
"""The model's fifth output is a class that never comes."""


class Course:
    """A learner that has had a stage of `OLD`, and one step of a stage of `NEW`."""

    def __init__(self, factory, **settings):
        self.learner = factory(MODEL, optax.sgd(RATE), **settings)
        self.state = self.learner.init(KEY, OLD)
        self._step, self._begin, self._end = (
            jax.jit(getattr(self.learner, name)) for name in ("step", "begin_stage", "end_stage")
        )
        self.start = self.w
        self.begin(OLD), self.step(OLD), self.end(OLD)
        self.teacher = self.w
        self.begin(NEW), self.step(NEW)

    @property
    def w(self):
        return np.float64(self.state.params["kernel"])

    @property
    def stored(self):
        found = parts.stored_examples(self.state.memory)
        return jax.tree.map(lambda leaf: np.array(leaf)[found.mask], found)

    def begin(self, some):
        self.state, _ = self._begin(KEY, self.state, stacked(some))

    def step(self, some):
        """The gradient that a step follows."""
        before = self.w
        self.state, self.info = self._step(KEY, self.state, some)
        return (before - self.w) / RATE

    def end(self, some):
        self.state, self.info = self._end(KEY, self.state, stacked(some))

    def logits(self, x):
        return np.array(self.learner.predict(KEY, self.state, x).outputs[0])

    def check(self, some, objective):
        expected = numerical_gradient(objective, self.w)
        np.testing.assert_allclose(self.step(some), expected, atol=3e-5, rtol=1e-4)


def entropies(w, some, classes=5):
    return -log_softmax(np.float64(some.x) @ w[:, :classes], axis=1)[np.arange(len(some.y)), some.y]


def distilled(w, taught, some, classes=2, temperature=2):
    targets = softmax(taught[:, :classes] / temperature, axis=1)
    return -(targets * log_softmax(some.x @ w[:, :classes] / temperature, axis=1)).sum(1)


def herded(x, count):
    x, picks = x / np.linalg.norm(x, axis=1, keepdims=True), []
    for _ in range(min(count, len(x))):
        free = [row for row in range(len(x)) if row not in picks]
        picks.append(min(free, key=lambda r: np.linalg.norm(x[[*picks, r]].mean(0) - x.mean(0))))
    return picks


def test_lwf_distils_the_old_classes_on_new_data_and_never_predicts_an_unseen_one():
    run = Course(cljax.lwf, strength=3.0, temperature=1.5)
    taught = NEW.x @ run.teacher
    run.check(NEW, lambda w: (entropies(w, NEW, 4) + 3 * distilled(w, taught, NEW, 2, 1.5)).mean())
    assert run.state.memory is None and not softmax(run.logits(NEW.x), axis=1)[:, 4].any()


def test_the_teacher_sees_the_students_crops():
    model = networks.with_augmentation(networks.mlp(3, depth=0), networks.crop_and_flip)
    x = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 1), np.uint8)
    some = replace(batch(0), x=x)

    @jax.jit
    def both():
        state = cljax.lwf(model, optax.sgd(RATE)).init(KEY, some)
        own = parts.loss_and_gradient(KEY, model, state, jnp.sum, some)[3][0]
        plain = parts.outputs_of(KEY, model, state, state.params, x)
        return parts.teacher_outputs(KEY, model, state, some), own, plain

    taught, own, plain = both()
    np.testing.assert_allclose(taught, own, atol=1e-6)
    assert not np.allclose(taught, plain, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_herding_equals_a_naive_loop(seed):
    rng = np.random.default_rng(seed)
    x, y, mask = rng.normal(size=(40, 3)), rng.integers(0, 4, 40), rng.uniform(size=40) < 0.8
    ranks = np.array(buffers.herding_ranks(parts.unit_length(x), y, mask, 7, classes=5))
    for label in range(4):
        rows = np.flatnonzero(mask & (y == label))
        picks = rows[herded(x[rows], 7)]
        assert ranks[picks].tolist() == list(range(len(picks)))
        assert (ranks[y == label] < 7).sum() == len(picks)


def test_icarl_trains_on_the_union_keeps_the_first_exemplars_and_predicts_by_their_means():
    run = Course(cljax.icarl, memory_size=8, replay_size=8)
    union = trees.concatenate(NEW, run.stored)
    x = np.float64(union.x)
    targets = np.hstack([expit(x @ run.teacher)[:, :2], np.eye(4)[union.y][:, 2:]])

    def objective(w):
        z = x @ w[:, :4]
        return -(targets * log_expit(z) + (1 - targets) * log_expit(-z)).mean()

    run.check(NEW, objective)
    np.testing.assert_allclose(run.logits(NEW.x)[:, :4], NEW.x @ run.w[:, :4], atol=1e-5)
    run.end(NEW)
    every, means = jax.tree.map(np.array, trees.concatenate(OLD, NEW)), []
    for label in range(4):
        own = every.x[every.y == label]
        exemplars = own[herded(own, 2)]
        np.testing.assert_array_equal(run.stored.x[run.stored.y == label], exemplars)
        means.append(parts.unit_length(exemplars).mean(0))
    gaps = parts.unit_length(every.x)[:, None] - parts.unit_length(np.array(means))[None]
    assert (run.logits(every.x).argmax(1) == np.linalg.norm(gaps, axis=2).argmin(1)).all()


def test_a_memory_by_class_fills_as_classes_arrive_and_a_returning_class_is_herded_again():
    run = Course(cljax.icarl, memory_size=15, memory_per_class=3, replay_size=8)
    first = run.stored
    assert np.bincount(first.y).tolist() == [3, 3]
    run.end(NEW)
    again = points(2, [0, 2], 6)
    run.begin(again), run.end(again)
    assert np.bincount(run.stored.y).tolist() == [3, 3, 3, 3]
    pool = np.vstack([first.x[first.y == 0], again.x[again.y == 0]])
    np.testing.assert_array_equal(run.stored.x[run.stored.y == 0], pool[herded(pool, 3)])
    with pytest.raises(cljax.InputError, match="cannot hold each of 5 classes"):
        Course(cljax.icarl, memory_size=4)


@pytest.mark.parametrize(("mixing", "share"), [("union", 8 / 20), ("equal", 1 / 2)])
def test_wa_balances_its_losses_and_then_the_weights_norms(mixing, share):
    run = Course(cljax.wa, memory_size=8, replay_size=8, mixing=mixing)

    def loss(w, some):
        return (entropies(w, some, 4) + distilled(w, some.x @ run.teacher, some)).mean() / 2

    stored = run.stored
    run.check(NEW, lambda w: (1 - share) * loss(w, NEW) + share * loss(w, stored))
    before, norms = run.w, np.linalg.norm(run.w, axis=0)
    run.end(NEW)
    ratio = norms[:2].mean() / norms[2:4].mean()
    assert abs(ratio - 1) > 0.05
    np.testing.assert_allclose(run.w, before * [1, 1, ratio, ratio, 1], rtol=1e-5)
    np.testing.assert_allclose(run.state.extras["teacher"][0]["kernel"], run.w)


def test_bic_holds_out_a_balanced_set_and_fits_the_line_that_scipy_does():
    run = Course(cljax.bic, memory_size=12, replay_size=12, held_out_parts=1)
    held = jax.tree.map(np.array, parts.stored_examples(run.state.extras["held_out"]))
    assert np.bincount(held.y[held.mask]).tolist() == [3, 3, 3, 3]

    def loss(w, some):
        each = (entropies(w, some, 4) + distilled(w, some.x @ run.teacher, some)) / 2
        return each[[not (held.x == row).all(1).any() for row in some.x]].mean()

    stored = run.stored
    run.check(NEW, lambda w: (loss(w, NEW) + loss(w, stored)) / 2)

    def corrected(line, x):
        z = x @ run.w[:, :4]
        return np.hstack([z[:, :2], line[0] * z[:, 2:] + line[1]])

    def objective(line):
        logs = log_softmax(corrected(line, held.x), axis=1)
        return -logs[np.arange(12), held.y].mean() + 0.05 * line[1] ** 2

    line = scipy.optimize.minimize(objective, [1, 0]).x
    run.end(NEW)
    np.testing.assert_allclose([run.info["scale"], run.info["shift"]], line, atol=2e-3)
    np.testing.assert_allclose(run.logits(OLD.x)[:, :4], corrected(line, OLD.x), atol=0.02)

    # The next stage's teacher is corrected too.
    third = points(3, [2], 12)
    taught = corrected(line, third.x)
    empty = buffers.remove(run.state.memory, jnp.ones(12, bool))
    run.state = replace(run.state, memory=empty)
    each = entropies(run.w, third, 4) / 4 + 3 * distilled(run.w, taught, third, 4) / 4
    run.step(third)
    assert run.info["loss"] == pytest.approx(each.mean(), abs=2e-3)


def test_bic_holds_out_old_and_new_classes_when_it_has_no_room_for_all():
    learner = cljax.bic(MODEL, optax.sgd(RATE), memory_size=20, memory_per_class=4)
    begin, end = jax.jit(learner.begin_stage), jax.jit(learner.end_stage)
    first, second = stacked(points(0, [0, 1, 2], 4)), stacked(points(1, [3], 12))
    state, _ = end(KEY, begin(KEY, learner.init(KEY, OLD), first)[0], first)
    for seed in range(10):
        begun, _ = begin(jax.random.key(seed), state, second)
        held = jax.tree.map(np.array, parts.stored_examples(begun.extras["held_out"]))
        assert held.mask.all() and sorted(held.y == 3) == [False, True]

    def objective(line):  # The one old example stands for three classes.
        z = held.x @ np.float64(state.params["kernel"])[:, :4]
        logs = log_softmax(np.c_[z[:, :3], line[0] * z[:, 3] + line[1]], axis=1)
        return -logs[[0, 1], held.y] @ np.where(held.y == 3, 0.25, 0.75) + 0.05 * line[1] ** 2

    info = end(KEY, begun, second)[1]
    best = scipy.optimize.minimize(objective, [1, 0]).fun
    assert objective([info["scale"], info["shift"]]) == pytest.approx(best, abs=1e-3)


def test_bic_corrects_nothing_if_no_old_exemplar_can_be_held_out():
    run = Course(cljax.bic, memory_size=12, memory_per_class=1)
    run.end(NEW)
    assert (run.info["scale"], run.info["shift"]) == (1, 0)


def test_bic_knows_its_held_out_examples_in_a_run_that_standardises_them():
    base = cljax.bic(MODEL, optax.sgd(RATE), memory_size=16, replay_size=4, held_out_parts=2)

    def step(key, state, some):
        known = jnp.isin(vectors.checksums(some.x), state.extras["held_out"].data["checksum"])
        state, info = base.step(key, state, some)
        return state, info | {"held": (known & some.mask).sum()}

    every, rows = points(0, [0, 1, 2, 3], 20), []
    stream = data.batch_stream(data.split(data.dataset(every.x, every.y), count=2), batch_size=5)
    units = Units().with_features([0.3, 0.1, 0.7, 0.9], [1.7, 3, 0.3, 7], -9, 9)
    learner = in_units(replace(base, step=step), units.scaling(), None)
    cljax.run(learner, stream, callback=rows.append)
    assert [sum(row.get("held", 0) for row in rows if row["stage"] == s) for s in (0, 1)] == [0, 4]


def test_gdumb_learns_from_its_balanced_memory_alone_whenever_it_is_tested():
    settings = {"memory_size": 8, "replay_size": 8, "fit_epochs": 6}
    run = Course(cljax.gdumb, **settings)
    np.testing.assert_array_equal(run.w, run.teacher)  # A step learnt nothing.
    run.end(NEW)
    stored, w = run.stored, run.start
    assert np.bincount(stored.y).tolist() == [2, 2, 2, 2]
    for step in range(6):
        rate = RATE * (0.01 + 0.99 * (1 + np.cos(np.pi * step / 6)) / 2)
        w = w - rate * numerical_gradient(lambda w: entropies(w, stored).mean(), w)
    np.testing.assert_allclose(run.w, w, atol=1e-5)
    chex.assert_trees_all_equal(run.learner.solve(jax.random.key(9), run.state), run.state)


def test_mir_replays_the_earlier_examples_that_a_trial_step_harms_most():
    run = Course(cljax.mir, memory_size=24, replay_size=3, oversampling=4)
    trial = run.w - RATE * numerical_gradient(lambda w: entropies(w, NEW).mean(), run.w)
    worst = np.argsort(entropies(run.w, OLD) - entropies(trial, OLD))[:3]
    run.check(NEW, lambda w: entropies(w, NEW).mean() + entropies(w, OLD)[worst].mean())
    assert run.state.memory.seen == 36


@pytest.mark.parametrize("margin", [0.0, 0.5])
def test_gem_solves_the_program_that_scipy_does(margin):
    run = Course(cljax.gem, memory_size=14, pass_size=3, margin=margin)
    run.end(NEW)
    stages = [trees.take(some, slice(7)) for some in (OLD, NEW)]
    np.testing.assert_array_equal(run.stored.x, trees.concatenate(*stages).x)

    def gradient(some):
        return numerical_gradient(lambda w: entropies(w, some).mean(), run.w).ravel()

    both = trees.concatenate(*(trees.take(some, slice(6)) for some in stages))
    wrong = replace(both, y=(both.y + 1) % 4)
    rows, own = np.array([*map(gradient, stages)]), gradient(wrong)
    gram = rows @ rows.T + 1e-3 * np.eye(2)
    found = scipy.optimize.minimize(
        lambda v: v @ gram @ v / 2 + own @ rows.T @ v,
        [1, 1],
        bounds=[(margin, None)] * 2,
        tol=1e-14,
    )
    assert (rows @ own < 0).any()
    taken = run.step(wrong).ravel()
    np.testing.assert_allclose(taken, own + found.x @ rows, atol=1e-4)
    assert (rows @ taken > -2e-3).all() and run.info["projected"] == 1
    run.check(both, lambda w: entropies(w, both).mean())  # What agrees is left alone.


def test_mas_weighs_by_each_examples_absolute_gradient_of_the_outputs_size():
    run = Course(cljax.mas, strength=0.3, chunk_size=5)

    def importance(w, some):
        return np.abs(2 * some.x[:, :, None] * (some.x @ w)[:, None]).mean(0)

    first = importance(run.teacher, OLD)
    run.check(
        NEW, lambda w: entropies(w, NEW).mean() + 0.3 * (first * (w - run.teacher) ** 2).sum()
    )
    run.end(replace(NEW, y=NEW.y * 0))
    expected = (first + importance(run.w, NEW)) / 2
    np.testing.assert_allclose(run.state.extras["importance"]["kernel"], expected, rtol=1e-5)


def test_padding_a_stages_sample_changes_nothing():
    every = trees.concatenate(OLD, NEW, trees.take(NEW, slice(3)), OLD, NEW)
    split = ["train"] * 27 + ["test"] * 24
    stream = data.batch_stream(
        data.split(data.dataset(every.x, every.y, split), count=2), batch_size=2
    )
    assert [stage.steps for stage in stream.stages] == [6, 8]
    learner = cljax.icarl(MODEL, optax.sgd(RATE), memory_size=8, replay_size=4)
    padded, exact = (cljax.run(replace(learner, hook_padding=on), stream) for on in (True, False))
    chex.assert_trees_all_close(padded.state, exact.state, atol=1e-6)


def test_separate_passes_give_the_batch_and_each_draw_their_own_statistics():
    def moved(passes):
        learner = cljax.derpp(SMALL, optax.sgd(0.0), memory_size=8, replay_size=8, passes=passes)
        states, step = [learner.init(KEY, batch(0))], jax.jit(learner.step)
        for seed in (0, 1):
            states.append(step(KEY, states[-1], batch(seed))[0])
        return states[0].params, states[-1].model_state["batch_stats"]["BatchNorm_0"]["mean"]

    for passes, turns in (("separate", [[0], [1], [0], [0]]), ("one", [[0], [1, 0, 0]])):
        (params, found), mean = moved(passes), 0
        for seeds in turns:
            inputs = np.vstack([batch(seed).x for seed in seeds])
            mean = 0.99 * mean + 0.01 * (inputs @ params["Dense_0"]["kernel"]).mean(0)
        np.testing.assert_allclose(found, mean, atol=1e-6)


def test_er_ace_can_leave_the_first_stage_plain():
    learner = cljax.er_ace(
        MODEL, optax.sgd(RATE), memory_size=24, replay_size=24, first_stage="plain"
    )
    step, state = jax.jit(learner.step), learner.init(KEY, OLD)
    state, _ = step(KEY, state, OLD)
    w = np.float64(state.params["kernel"])
    assert step(KEY, state, NEW)[1]["loss"] == pytest.approx(entropies(w, NEW).mean(), rel=1e-5)
    masked = entropies(w[:, 2:], replace(NEW, y=NEW.y - 2)).mean() + entropies(w, OLD).mean()
    later = learner.end_stage(KEY, state, None)[0]
    assert step(KEY, later, NEW)[1]["loss"] == pytest.approx(masked, rel=1e-5)
