"""Users' own NNX modules."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cljax
from cljax import networks, trees
from cljax.methods.registry import METHODS
from cljax.types import EVALUATE, TRAIN
from tests.helpers import DISTINCT, KEY, batch, episodes, stacked
from tests.methods.test_contract import settings_for

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 2, (2,), rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.drop = nnx.Dropout(0.3, rngs=rngs)
        self.tail = nnx.Sequential(nnx.Dropout(0.1), nnx.Linear(8, 3, rngs=rngs))

    def __call__(self, x):
        return self.tail(
            self.drop(nnx.tanh(self.norm(self.conv(x[..., None])))).reshape(len(x), -1)
        )


def two_layers(rngs):
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.relu, nnx.Linear(5, 3, rngs=rngs))


X = batch(0).x
MODEL = networks.as_model(Net, X)


def test_an_nnx_module_gives_its_own_outputs_and_is_left_unchanged():
    module = Net(nnx.Rngs(3))
    model = networks.as_model(module, X)
    params, state = model.init(KEY, X)
    _, moved = jax.jit(lambda x: model.apply(KEY, params, state, x, mode=TRAIN))(X)
    assert moved["norm"]["mean"].any() and not module.norm.mean[...].any()
    assert model.head == ("tail", "layers", 1) and type(module.norm) is nnx.BatchNorm
    outputs = model.apply(KEY, params, state, X, mode=EVALUATE)[0]
    module.eval()
    np.testing.assert_allclose(outputs, module(X), atol=1e-6)
    features = model.features(KEY, params, state, X, mode=EVALUATE)[0]
    np.testing.assert_allclose(module.tail.layers[1](features), outputs, atol=1e-6)


def test_nnx_weights_and_dropout_follow_the_key_and_padding_enters_no_statistic():
    params, state = MODEL.init(KEY, X)
    assert (MODEL.init(jax.random.key(1), X)[0]["conv"]["kernel"] != params["conv"]["kernel"]).all()
    a, b, c = (MODEL.apply(jax.random.key(k), params, state, X, mode=TRAIN)[0] for k in (1, 1, 2))
    assert (a == b).all() and (a != c).any()
    padded = MODEL.apply(KEY, params, state, X.at[7].set(99), mode=TRAIN, mask=jnp.arange(8) < 7)
    chex.assert_trees_all_close(padded[1], MODEL.apply(KEY, params, state, X[:7], mode=TRAIN)[1])


def test_the_meta_gradient_through_an_nnx_module_equals_finite_differences():
    learner = cljax.maml(MODEL, optax.sgd(1.0), inner_rate=0.5)
    state, step = learner.init(KEY, episodes(0)), jax.jit(learner.step)
    gradient = optax.tree.sub(state.params, step(KEY, state, episodes(0))[0].params)

    def loss(by):
        moved = optax.tree.add_scale(state.params, by, gradient)
        return step(KEY, cljax.State(**vars(state) | {"params": moved}), episodes(0))[1]["loss"]

    slope = (loss(1e-3) - loss(-1e-3)) / 2e-3
    assert float(slope) == pytest.approx(float(trees.dot(gradient, gradient)), rel=0.02)


@pytest.mark.parametrize(
    "name", [n for n in DISTINCT if METHODS[n].needs.optimizer and "vcbml-" not in n]
)
def test_every_method_traces_with_an_nnx_module_and_a_chained_optimiser(name):
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(1, 0, 9))
    )
    model = networks.as_model(two_layers, X) if name == "redo" else MODEL  # It needs hidden units.
    learner = METHODS[name].load()(model, optimizer, **settings_for(name))
    data = batch(0) if METHODS[name].family == "stream" else episodes(0)

    def stage(key):
        first, sample = learner.init(key, data), stacked(*[data] * 6)
        state, _ = learner.step(key, learner.begin_stage(key, first, sample)[0], data)
        return first, learner.end_stage(key, state, sample)[0]

    chex.assert_trees_all_equal_shapes_and_dtypes(*jax.eval_shape(stage, KEY))


def test_an_nnx_convolution_is_steered_too():
    forward = jax.jit(lambda x: MODEL.apply(KEY, *MODEL.init(KEY, x), x, mode=TRAIN))
    text = forward.trace(X).lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.convolution" not in text


def test_redo_finds_the_dormant_units_of_an_nnx_module():
    learner = cljax.redo(networks.as_model(two_layers, X), optax.adam(1e-3), period=1)
    state = jax.tree.map(np.array, learner.init(KEY, batch(0)))
    state.params["layers"][0]["bias"][:] = 9, 9, -99, 9, 9
    layers = jax.jit(learner.step)(KEY, state, batch(0))[0].params["layers"]
    assert layers[2]["kernel"].any(1).tolist() == [True, True, False, True, True]
    assert layers[0]["bias"][2] == 0
