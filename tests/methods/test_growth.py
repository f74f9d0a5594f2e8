"""More classes than a learner began with, and more showings than examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cljax
from cljax import data
from cljax.methods.registry import METHODS
from tests.helpers import DISTINCT, KEY, stacked
from tests.methods.test_contract import settings_for

TRAINED = [n for n in DISTINCT if METHODS[n].family == "stream" and METHODS[n].needs.optimizer]


def points(labels):
    y = np.int32(labels)
    x = 3 * np.eye(8)[y] + 0.1 * np.random.default_rng(len(y)).normal(size=(len(y), 8))
    return cljax.Batch(x=np.float32(x), y=y, mask=np.ones(len(y), bool))


def linear(classes):
    return cljax.Model(
        init=lambda key, x: ({"kernel": 0.1 * jax.random.normal(key, (8, classes))}, {}),
        apply=lambda key, w, state, x, *, mode, mask: (x @ w["kernel"], state),
        features=lambda key, w, state, x, *, mode, mask: (x, state),
        head=(),
    )


def stage(learner, state, batch, steps):
    state, _ = jax.lax.scan(
        lambda s, key: learner.step(key, s, batch), state, jax.random.split(KEY, steps)
    )
    return learner.end_stage(KEY, state, stacked(batch))[0]


@pytest.mark.parametrize("name", TRAINED)
def test_a_stream_method_grows_from_three_classes_to_five(name):
    network = cljax.networks.mlp if name == "redo" else linear  # It needs hidden units.
    small, large = (
        METHODS[name].load()(network(n), optax.sgd(0.1), **settings_for(name)) for n in (3, 5)
    )
    old, new = points([0, 1, 2] * 2), points([3, 4] * 3)

    @jax.jit
    def course():
        first = stage(small, small.init(KEY, old), old, 10)
        grown = large.grow(first, large.init(KEY, new))
        before, after = small.predict(KEY, first, old.x), large.predict(KEY, grown, old.x)
        learnt = large.predict(KEY, stage(large, grown, new, 100), new.x)
        return before.outputs[0], after.outputs[0], learnt.outputs[0], first.memory, grown.memory

    before, after, learnt, stored, regrown = jax.device_get(course())
    np.testing.assert_allclose(after[:, :3], before, atol=1e-6)
    assert (before.argmax(1) == old.y).all() and (learnt.argmax(1) == new.y).all()
    if stored is not None and "logits" in stored.data:
        logits = stored.data["logits"]
        lowest = logits.min(1, keepdims=True)
        np.testing.assert_array_equal(regrown.data["logits"], np.hstack([logits, lowest, lowest]))


@pytest.mark.parametrize("factory", [cljax.protonet, cljax.routed])
def test_a_five_way_prototype_learner_predicts_for_eight_classes(factory):
    five = stacked(points(list(range(5)) * 2))
    learner, episodes = factory(linear(5), optax.sgd(0.1)), cljax.Episode(support=five, query=five)
    state, _ = jax.jit(learner.step)(KEY, jax.jit(learner.init)(KEY, episodes), episodes)
    predict, asked = jax.jit(factory(linear(5), optax.sgd(0.1), ways=8).predict), points(range(8))
    found = predict(KEY, state, asked.x, support=points(list(range(8)) * 2))
    assert found.probabilities().argmax(1).tolist() == list(range(8))


@pytest.mark.parametrize("name", [n for n in METHODS if "offer" in METHODS[n].settings])
def test_an_example_that_is_offered_once_is_not_offered_when_it_comes_again(name):
    learner = METHODS[name].load()(linear(3), optax.sgd(0.1), **settings_for(name), offer="once")
    batch = points([0, 1, 2, 0])
    shown = cljax.Batch(x=batch.x, y=batch.y, mask=jnp.arange(4) < 3, fresh=jnp.arange(4) > 0)
    memory = jax.jit(lambda: learner.step(KEY, learner.init(KEY, batch), shown)[0].memory)()
    assert learner.asks_fresh and memory.seen == 2 and memory.data["y"][:2].tolist() == [1, 2]


@pytest.mark.parametrize(("offer", "offers"), [("always", 50), ("once", 10)])
def test_five_epochs_offer_ten_examples_five_times_or_once(offer, offers):
    some = points([0, 1, 2] * 4)
    dataset = data.dataset(some.x, some.y, ["train"] * 10 + ["test"] * 2)
    stream = data.batch_stream([data.whole(dataset)], batch_size=4, epochs=5)
    learner = cljax.er(linear(3), optax.sgd(0.1), memory_size=20, offer=offer)
    memory = cljax.run(learner, stream).state.memory
    assert memory.seen == offers
    if offer == "once":
        assert sorted(memory.data["x"][:10].tolist()) == sorted(some.x[:10].tolist())
