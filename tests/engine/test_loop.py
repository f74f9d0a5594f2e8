from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cljax
from cljax import data, trees
from cljax.engine.devices import Layout
from cljax.engine.history import Run
from cljax.engine.loop import Group
from tests.helpers import LINEAR, SMALL, toy_images

TOY = toy_images(classes=3)


def counter(bad_step=None):
    """A learner that counts what it is given, and predicts its input as logits."""

    def add(state, **amounts):
        return replace(state, params={k: v + amounts.get(k, 0) for k, v in state.params.items()})

    def step(key, state, batch):
        state = add(state, steps=1, examples=batch.mask.sum())
        return state, {"loss": jnp.where(state.params["steps"] == (bad_step or -1), jnp.inf, 0.0)}

    zeros = {name: jnp.int32(0) for name in ("steps", "examples", "begun", "ended")}
    return cljax.Learner(
        init=lambda key, batch: cljax.State(params=zeros, model_state={}, opt_state=()),
        step=step,
        predict=lambda key, state, x, support: cljax.Prediction(
            outputs=x[None], weights=jnp.ones(1)
        ),
        begin_stage=lambda key, state, sample: (add(state, begun=1), {}),
        end_stage=lambda key, state, sample: (add(state, ended=sample.mask.sum()), {}),
        hook_size=3,
    )


def logits_data(logits, y):
    return data.dataset(np.tile(logits, (2, 1)), y * 2, np.repeat(["train", "test"], len(y)))


FIVE = data.whole(logits_data([[1.0, 0], [0, 1], [1, 0], [0, 1], [0, 1]], [0, 1, 0, 1, 0]))


@pytest.mark.parametrize("task_free", [False, True])
def test_no_example_is_dropped_and_hooks_run_once_a_stage(task_free):
    result = cljax.run(
        counter(), data.batch_stream([FIVE, FIVE], batch_size=4), task_free=task_free
    )
    hooks = {"begun": 0, "ended": 0} if task_free else {"begun": 2, "ended": 4}
    assert result.state.params == {"steps": 4, "examples": 10, **hooks}
    assert result.accuracy.tolist() == [[0.8]] * 3


@pytest.mark.parametrize(("task_incremental", "expected"), [(False, [0, 1]), (True, [1, 1])])
def test_task_incremental_tests_choose_among_their_own_classes(task_incremental, expected):
    source = logits_data(np.eye(4) + np.array([0, 0, 2, 2]), [0, 1, 2, 3])
    stream = data.batch_stream(
        data.split(source, count=2), batch_size=2, task_incremental=task_incremental
    )
    assert cljax.run(counter(), stream).accuracy[-1].tolist() == expected


def test_a_non_finite_loss_names_its_step_past_a_chunks_end():
    stream = data.batch_stream([FIVE, FIVE], batch_size=1, epochs=60)
    with pytest.raises(cljax.NonFiniteLoss, match="step 270 of stage 2"):
        cljax.run(counter(bad_step=570), stream)


def test_the_loop_equals_a_loop_by_hand():
    source = data.dataset(
        TOY.x.reshape(len(TOY.x), -1) / 255, TOY.y, np.array(["train", "val", "test"])[TOY.split]
    )
    stream = data.batch_stream(data.permuted(source, count=2), batch_size=5)
    fixed = replace(LINEAR, init=lambda key, x: (jnp.zeros((36, 3)), {}))
    learners = [cljax.sgd(fixed, optax.sgd(rate)) for rate in (0.1, 0.02)]
    result, key = cljax.run(learners, stream), jax.random.key(0)
    state = learners[0].init(key, next(stream.iterate(stream.stages[0])))
    for learner, stage in zip(learners, stream.stages, strict=True):
        for batch in stream.iterate(stage):
            state, _ = learner.step(key, state, batch)
    np.testing.assert_allclose(result.state.params, state.params, atol=1e-6)
    test = next(stream.iterate(stream.tests[1]))
    assert result.accuracy[-1, 1] == pytest.approx(
        ((test.x @ state.params).argmax(1) == test.y)[:15].mean()
    )


def er(rate, stage):
    return cljax.er(SMALL, optax.sgd(rate), memory_size=9, replay_size=3)


def vcbml(rate, stage):
    return cljax.vcbml(SMALL, optax.sgd(rate), components=2, chunk_size=4)


def ten_steps(layout, runs, build=er, pace=256):
    """Each run is a seed and a rate. There are two stages, which share their programs."""

    def stream(seed):
        if build is er:
            return data.batch_stream(
                data.permuted(TOY, count=2, seed=seed), batch_size=8, seed=seed
            )
        sizes = {"ways": 3, "shots": 2, "queries": 2, "test_queries": 2, "test_episodes": 7}
        return data.episode_stream([TOY, TOY], episodes=34, meta_batch=6, seed=seed, **sizes)

    def recipes(rate):
        return [jax.tree_util.Partial(build, np.float32(rate / n)) for n in (1, 2)]

    members = [Run(recipes=recipes(rate), stream=stream(seed), seed=seed) for seed, rate in runs]
    group = Group(members, layout, layout.share(TOY.x))
    for _ in group.advance(lambda kind: pace):
        pass
    scores = (np.array(record.matrix(group.runs[0].stream)) for record in group.records)
    return list(zip(group.to_host(group.state), scores, strict=True))


RUNS = [(0, 0.1), (1, 0.1), (1, 0.3)]


@pytest.fixture(scope="module")
def alone():
    layout = Layout()
    return layout, [ten_steps(layout, [run])[0] for run in RUNS]


def test_stages_seeds_and_rates_share_three_programs_and_the_pace_changes_no_bit(alone):
    layout, expected = alone
    chex.assert_trees_all_equal(ten_steps(layout, RUNS[:1], pace=2)[0], expected[0])
    assert layout.compilations == 3


@pytest.mark.parametrize(("devices", "runs_per_device"), [(1, 3), (4, 1), (2, 2)])
def test_a_run_among_others_equals_the_run_alone(alone, devices, runs_per_device):
    layout = Layout(jax.devices()[:devices], runs_per_device=runs_per_device)
    chex.assert_trees_all_close(ten_steps(layout, RUNS), alone[1], atol=1e-5)


@pytest.mark.slow
def test_a_meta_batch_of_six_on_four_devices_equals_one_devices():
    layout = Layout(jax.devices(), spread="episodes")
    plans = layout.stack_plans([np.zeros((1, 6))])
    assert [shard.data.shape for shard in plans.addressable_shards] == [(1, 1, 2)] * 4
    layouts = layout, Layout(jax.devices(), spread="turns"), Layout()
    *spread, single = (ten_steps(one, RUNS[:1], vcbml) for one in layouts)
    for found in spread:
        chex.assert_trees_all_close(found, single, rtol=1e-4, atol=1e-4)


def test_devices_that_take_turns_each_sum_their_own_items_once():
    def by_device(shared, items):
        own = jax.nn.one_hot(jax.lax.axis_index(trees.TURNS), 4)
        return trees.sum_over_devices(lambda item: item * own, items, 1)

    layout = Layout(jax.devices(), spread="turns")
    found = layout.call(by_device, None, layout.stack([np.float32([1, 2, 4, 8, 16, 32])]))
    assert found.tolist() == [[1 + 16, 2 + 32, 4, 8]]
