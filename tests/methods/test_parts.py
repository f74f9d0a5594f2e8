"""Users' methods, written from public names alone, are as short as ours and do the same."""

from dataclasses import replace
from functools import partial

import chex
import jax
import optax
import pytest

import cljax
from cljax import losses, parts, testing
from tests.helpers import KEY, LINEAR, batch, episodes


def own_der(model, optimizer, *, memory_size=12, replay_size=4, logit_weight=0.5):
    def objective(state, batch, replay, new, old):
        drift = losses.masked_mean(losses.squared_error(old, replay.logits), replay.mask)
        return parts.mean_loss(losses.cross_entropy, new, batch) + logit_weight * drift

    return parts.replay_learner(model, optimizer, objective, memory_size, replay_size, logits=True)


def own_er(model, optimizer, *, memory_size=12, replay_size=4):
    def init(key, batch):
        return parts.with_memory(
            parts.initial_state(model, optimizer, key, batch), batch, memory_size
        )

    def step(key, state, batch):
        draw_key, key, store_key = jax.random.split(key, 3)
        replay = parts.recall(draw_key, state.memory, replay_size)
        objective = partial(parts.pooled_loss, losses.cross_entropy, batch, replay)
        state, loss, _ = parts.train_on(key, model, optimizer, state, objective, batch, replay)
        return parts.remember(store_key, state, batch, loss), {"loss": loss}

    return cljax.Learner(init=init, step=step, predict=partial(parts.predict, model))


def own_maml(model, optimizer, *, inner_rate=0.1):
    inner = parts.InnerLoop(parts.Network(model), inner_rate)
    return parts.meta_learner(model, optimizer, inner.gradient, inner.predict)


SIZES = {"memory_size": 12, "replay_size": 4}


@pytest.mark.parametrize(
    ("own", "ours", "data"),
    [
        (own_der, partial(cljax.der, **SIZES), batch),
        (own_er, partial(cljax.er, **SIZES), batch),
        (own_maml, cljax.maml, episodes),
    ],
)
def test_a_users_method_equals_the_bundled_one(own, ours, data):
    def trained(factory):
        learner = factory(LINEAR, optax.sgd(0.1))
        state, step = learner.init(KEY, data(0)), jax.jit(learner.step)
        return step(KEY, step(KEY, state, data(0))[0], data(1))

    chex.assert_trees_all_equal(trained(own), trained(ours))


def test_a_states_mixture_can_be_had_through_an_average():
    learner = cljax.averaged(cljax.vcbml(LINEAR, optax.sgd(0.1), components=2, log_variance=-3.0))
    state = learner.init(KEY, testing.toy_episodes())
    mix = parts.mixture_of(state)
    assert isinstance(mix, cljax.crp.Mixture) and mix.is_open.tolist() == [True, False]
    assert (mix.posterior.log_variance == -3).all() and (mix.prior.log_variance == 0).all()
    with pytest.raises(TypeError, match="vcbml"):
        parts.mixture_of(replace(state, extras=None))
