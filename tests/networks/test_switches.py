"""What a user's module chooses for itself is left alone, in Linen and in NNX."""

from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cljax
from cljax import networks, trees
from cljax.methods.registry import METHODS
from cljax.types import EVALUATE, TRAIN
from tests.helpers import DISTINCT, KEY, LINEAR, batch, episodes, stacked
from tests.methods.test_contract import settings_for

X = 5 + batch(0).x
EPISODE_TEST = cljax.Mode(stochastic=False, statistics="batch")
both = pytest.mark.parametrize("library", ["linen", "nnx"])


def adapted(library, layers, forward):
    """A model that computes `forward(x, train, *layers)`, and its `apply` on X.

    `layers` takes the library, and the arguments with which it builds a layer for four features.
    """

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            self.param("unused", nn.initializers.zeros, ())
            return forward(x, train, *layers(nn, lambda name: {}))

    module = Linen()
    if library == "nnx":
        nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

        class Nnx(nnx.Module):
            def __init__(self):
                self.layers = nnx.List(layers(nnx, lambda name: {name: 4, "rngs": nnx.Rngs(0)}))

            def __call__(self, x, train):
                return forward(x, train, *self.layers)

        module = Nnx()
    model = networks.from_linen(module) if library == "linen" else networks.from_nnx(module)
    params, state = jax.jit(model.init)(KEY, X)
    apply = jax.jit(model.apply, static_argnames="mode")
    return state, lambda mode, key=KEY: apply(key, params, state, X, mode=mode)


@both
@pytest.mark.parametrize("where", ["built", "called"])
def test_a_frozen_batch_norm_keeps_its_statistics_beside_one_that_trains(library, where):
    frozen = {"use_running_average": True}

    def layers(flax, sized):
        first = flax.BatchNorm(**sized("num_features"), **frozen if where == "built" else {})
        return [first, flax.BatchNorm(**sized("num_features"))]

    def forward(x, train, first, second):
        kept = first(x, **frozen if where == "called" else {})
        return jnp.concatenate([kept, second(x, use_running_average=not train)], 1)

    state, apply = adapted(library, layers, forward)
    for mode in (TRAIN, EPISODE_TEST):
        outputs, new = apply(mode)
        np.testing.assert_allclose(outputs[:, :4], X, rtol=1e-4)
        np.testing.assert_allclose(outputs[:, 4:], (X - X.mean(0)) / X.std(0), atol=1e-3)
        stayed = jax.tree.leaves(jax.tree.map(np.array_equal, state, new))
        assert stayed == [True, True, False, False]
    np.testing.assert_allclose(apply(EVALUATE)[0], np.tile(X, 2), rtol=1e-4)


@both
def test_dropout_that_is_turned_off_stays_off_for_that_call_alone(library):
    def forward(x, train, dropout):
        return jnp.concatenate([dropout(x, deterministic=True), dropout(x)], 1)

    _, apply = adapted(library, lambda flax, sized: [flax.Dropout(0.5)], forward)
    outputs = np.array(apply(TRAIN)[0])
    assert (outputs[:, :4] == X).all() and (outputs[:, 4:] == 0).any()


@both
@pytest.mark.parametrize("built", [{}, {"deterministic": False}])
def test_attention_has_dropout_in_training_only(library, built):
    def layers(flax, sized):
        return [flax.MultiHeadAttention(1, dropout_rate=0.5, **sized("in_features"), **built)]

    _, apply = adapted(library, layers, lambda x, train, attend: attend(x[None])[0])
    for mode in (TRAIN, EVALUATE):
        first, second = (apply(mode, jax.random.key(seed))[0] for seed in (1, 2))
        assert np.array_equal(first, second) == (mode is EVALUATE)


def _counted(module, x, mask):
    """The number of rows that the mask selects, or -1 without one."""
    return module.param("one", nn.initializers.ones, (1, 1)) * (-1 if mask is None else mask.sum())


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda self, x, mask=None: _counted(self, x, mask), -1),
        (lambda self, x, mask: _counted(self, x, mask), 3),
        (lambda self, x, mode=None, mask=None: _counted(self, x, mask), 3),
        (lambda self, x, row_mask=None: _counted(self, x, row_mask), 3),
    ],
)
def test_a_module_gets_the_row_mask_only_if_it_asks(call, expected):
    call.__name__ = "__call__"
    model = networks.from_linen(type("Counting", (nn.Module,), {"__call__": nn.compact(call)})())
    outputs, _ = model.apply(KEY, *model.init(KEY, X), X, mode=TRAIN, mask=jnp.arange(8) < 3)
    assert outputs.item() == expected


@pytest.mark.parametrize(
    "name", [n for n in DISTINCT if METHODS[n].needs.optimizer and "vcbml-" not in n]
)
def test_every_method_gives_a_models_apply_its_mode_and_mask(name):
    def features(key, params, state, x, *, mode, mask):
        chex.assert_shape(mask, (len(x),))
        return x, state

    def apply(key, params, state, x, *, mode, mask):
        return features(key, params, state, x, mode=mode, mask=mask)[0] @ params["head"][
            "kernel"
        ], state

    def init(key, x):
        return {"head": {"kernel": LINEAR.init(key, x)[0]}}, {}

    model = cljax.Model(init=init, apply=apply, features=features, head=("head",))
    if name == "redo":  # It needs hidden units.
        model = networks.mlp(3)

        def checked(*arguments, inner=model.dense_inputs, **options):
            features(*arguments, **options)
            return inner(*arguments, **options)

        model = replace(model, dense_inputs=checked)
    learner = METHODS[name].load()(model, optax.sgd(0.1), **settings_for(name))
    episodic = METHODS[name].family == "episodic"
    data = episodes(0) if episodic else batch(0)
    sample, support = stacked(*[data] * 6), trees.take(data.support, 0) if episodic else None

    def stage():
        state, _ = learner.step(KEY, learner.init(KEY, data), data)
        return learner.predict(KEY, learner.end_stage(KEY, state, sample)[0], X, support=support)

    assert jax.eval_shape(stage).outputs.shape[1:] == (8, 3)
