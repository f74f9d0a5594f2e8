"""Every registered method goes through the same checks, with batch norm and dropout."""

import functools
import inspect
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cljax
from cljax import trees
from cljax.methods.registry import METHODS
from tests.helpers import DISTINCT, KEY, SMALL, batch, episodes, stacked

SIZES = {"memory_size": 12, "replay_size": 4, "components": 2, "anchors": 4, "anchor_steps": 2}
SIZES |= {"comparisons": 2, "fisher_examples": 8, "trial_episodes": 12, "pathways": 2}
SIZES |= {"cool_down": 1, "pretraining": 1}
KEYS = jax.random.split(KEY, 4)
every_method = pytest.mark.parametrize("name", DISTINCT)


def build(name, **settings):
    method = METHODS[name]
    sizes = {key: value for key, value in SIZES.items() if key in method.settings}
    return method.load()(SMALL, optax.sgd(0.05, momentum=0.5), **sizes | method.variant | settings)


def data_for(name, seed):
    return batch(seed, real=7) if METHODS[name].family == "stream" else episodes(seed)


def predict(name, learner, state):
    data = data_for(name, 9)
    if METHODS[name].family == "stream":
        return learner.predict(KEY, state, data.x)
    return learner.predict(KEY, state, data.query.x[0], support=trees.take(data.support, 0))


@functools.cache
def history(name):
    """The states through two stages, the jitted step, and how often that was traced."""
    learner, traces = build(name), []

    @jax.jit
    def step(*arguments):
        traces.append(None)
        return learner.step(*arguments)

    begin, end = jax.jit(learner.begin_stage), jax.jit(learner.end_stage)
    sample = stacked(*(data_for(name, seed) for seed in range(6)))
    states, infos = [jax.jit(learner.init)(KEY, data_for(name, 0))], []
    for stage in range(2):
        calls = [
            (begin, sample),
            *((step, data_for(name, 2 * stage + i)) for i in (0, 1)),
            (end, sample),
        ]
        for function, data in calls:
            state, info = function(jax.random.key(len(states)), states[-1], data)
            states.append(state)
            infos.append(info)
    return learner, step, states, infos, len(traces)


@every_method
def test_state_types_are_stable_values_are_finite_and_nothing_retraces(name):
    learner, _, states, infos, traces = history(name)
    types = [jax.tree.map(lambda leaf: str(jax.typeof(leaf)), state) for state in states]
    assert all(later == types[0] for later in types) and traces == 1
    prediction = jax.jit(functools.partial(predict, name, learner))(states[-1])
    chex.assert_tree_all_finite((states, infos, prediction))
    np.testing.assert_allclose(prediction.probabilities().sum(1), 1, rtol=1e-5)
    assert trees.dot(*[optax.tree.sub(states[-1].params, states[0].params)] * 2) > 0


@every_method
def test_jit_equals_eager(name):
    learner, step, states, _, _ = history(name)
    arguments = KEY, states[-2], data_for(name, 5)
    with jax.numpy_rank_promotion("raise"):
        eager = learner.step(*arguments)
    chex.assert_trees_all_close(eager, step(*arguments), rtol=1e-4, atol=1e-5)


@every_method
def test_a_scan_under_a_vmap_of_float_settings_equals_a_loop(name):
    _, step, states, _, _ = history(name)
    floats = {n: s.default for n, s in METHODS[name].settings.items() if s.rule.kind is float}
    floats |= {n: value for n, value in METHODS[name].variant.items() if n in floats}
    data, state = [data_for(name, seed) for seed in range(4)], states[5]

    def scanned(keys, values):
        learner = build(name, **values)
        return jax.lax.scan(
            lambda s, x: learner.step(x[0], s, x[1]), state, (keys, stacked(*data))
        )[0]

    values = {n: jnp.array([0.9 * value, value]) for n, value in floats.items()}
    found = jax.jit(jax.vmap(scanned))(stacked(KEYS[::-1], KEYS), values)
    for key, item in zip(KEYS, data, strict=True):
        state, _ = step(key, state, item)
    chex.assert_trees_all_close(trees.take(jax.device_get(found), 1), state, rtol=1e-3, atol=1e-5)


@every_method
def test_padding_has_no_effect(name):
    _, step, states, _, _ = history(name)
    data = data_for(name, 5)
    if METHODS[name].family == "stream":
        other = replace(data, x=data.x.at[7].set(50.0), y=data.y.at[7].set((data.y[7] + 1) % 3))
    else:
        data = replace(data, query=replace(data.query, mask=data.query.mask.at[1].set(False)))
        other = replace(data, support=replace(data.support, x=data.support.x.at[1].mul(-3)))
    chex.assert_trees_all_close(step(KEY, states[6], data), step(KEY, states[6], other), atol=1e-6)


@every_method
def test_everything_lowers_for_accelerators(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    learner, data = build(name), data_for(name, 0)

    def whole_stage(seed):
        key, sample = jax.random.key(seed), stacked(*[data] * 6)
        state, _ = learner.begin_stage(key, learner.init(key, data), sample)
        state, _ = learner.end_stage(key, learner.step(key, state, data)[0], sample)
        return predict(name, learner, state).outputs

    exported = jax.export.export(jax.jit(whole_stage), platforms=["tpu", "cuda"])(0)
    assert exported.platforms == ("tpu", "cuda") and "callback" not in exported.mlir_module()


@pytest.mark.parametrize("name", METHODS)
def test_the_registry_reads_the_factorys_true_settings(name):
    method = METHODS[name]
    parameters = inspect.signature(method.load()).parameters.values()
    keywords = {
        p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "loss"
    }
    assert {key: setting.default for key, setting in method.settings.items()} == keywords
    assert getattr(cljax, method.factory.split(":")[1]) is method.load()
    for key in keywords:
        with pytest.raises(cljax.InputError, match=key):
            build(name, **{key: "nonsense"})
    with pytest.raises(TypeError, match="misspelt"):
        build(name, misspelt=1)
