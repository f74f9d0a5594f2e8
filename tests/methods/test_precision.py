"""Weights in bfloat16 train with every method, and only the network ever computes in it."""

import functools
from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params

import cljax
from cljax import adaptation, trees
from cljax.methods.registry import METHODS
from tests.helpers import DISTINCT, KEY, batch, episodes, stacked
from tests.methods.test_contract import settings_for

DENSE = functools.partial(nn.Dense, param_dtype=jnp.bfloat16, precision="highest")
LAYERS = [DENSE(4), nn.tanh, DENSE(3)]
NARROW = cljax.networks.from_linen(nn.Sequential(LAYERS), head=("layers_2",))


def rounded_products(jaxpr):
    """Where the products are that an accelerator would round."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general" and equation.params["precision"] is None:
            yield str(equation.source_info.traceback)[:1000]
        for inner in jaxprs_in_params(equation.params):
            yield from rounded_products(inner)


@pytest.mark.parametrize("name", [n for n in DISTINCT if METHODS[n].needs.optimizer])
def test_a_stage_keeps_every_dtype_and_only_the_network_rounds(name):
    method = METHODS[name]
    data = batch(0) if method.family == "stream" else episodes(0)
    sample = stacked(*[data] * 6)
    floats = {n: s.default for n, s in method.settings.items() if isinstance(s.default, float)}

    def stage(rate, floats):
        learner = method.load()(NARROW, optax.adam(rate, b1=rate), **floats | settings_for(name))
        first = learner.init(KEY, data)
        stepped, _ = learner.step(KEY, learner.begin_stage(KEY, first, sample)[0], data)
        support = trees.take(data.support, 0) if method.family == "episodic" else None
        found = learner.predict(KEY, stepped, batch(0).x, support=support)
        ended = learner.end_stage(KEY, stepped, sample)[0]
        return (first, stepped, ended), found.probabilities(), found.mean()

    with jax.default_matmul_precision(None):
        traced = jax.jit(stage).trace(*jax.tree.map(np.float32, (0.1, floats)))
    assert not list(rounded_products(traced.jaxpr))
    states = traced.out_info[0]
    chex.assert_trees_all_equal_shapes_and_dtypes(*states)
    for path, leaf in jax.tree.leaves_with_path(states[0].extras):
        assert leaf.dtype != jnp.bfloat16 or "anchor" in jax.tree_util.keystr(path)  # A copy.


def test_agem_trains_with_adam():
    learner = cljax.agem(NARROW, optax.adam(0.05), memory_size=8, replay_size=8)
    state, _ = learner.end_stage(KEY, learner.init(KEY, batch(0)), stacked(batch(1)))
    _, info = jax.lax.scan(lambda s, _: learner.step(KEY, s, batch(0)), state, length=30)
    assert info["loss"][-1] < info["loss"][0] / 2


def test_sums_of_narrow_floats_lose_nothing():
    ones = jnp.ones(1001, jnp.bfloat16)  # bfloat16 cannot add 1 to 256, nor hold 1001.
    assert trees.sum_over(lambda x: x, ones, 1) == trees.sum_over(lambda x: x, ones, 7) == 1001
    assert trees.dot(ones, ones) == 1001


def test_an_inner_loop_adds_up_steps_that_bfloat16_would_round_away():
    adapted, _ = adaptation.adapt(KEY, lambda key, w: w, jnp.bfloat16(1), rate=1e-3, steps=100)
    assert adapted == pytest.approx(0.9, rel=1e-5)


def test_the_fisher_of_many_equal_examples_is_that_of_one():
    learner, one = cljax.ewc(NARROW, optax.sgd(0.1), chunk_size=1), batch(0, 1)
    state = learner.init(KEY, one)
    many = jax.tree.map(lambda leaf: jnp.repeat(leaf, 600, 0), stacked(one))
    first = replace(many, mask=jnp.arange(600)[:, None] < 1)
    end = jax.jit(learner.end_stage)
    found = (end(KEY, state, sample)[0].extras["importance"] for sample in (many, first))
    chex.assert_trees_all_close(*found, rtol=1e-4)
