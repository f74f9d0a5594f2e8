"""An episode's inner loop, and a step on a meta-batch. Episodic methods are built from these."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp

from cljax import trees
from cljax.adaptation import adapt
from cljax.losses import cross_entropy, masked_mean
from cljax.parts.steps import Optimizer, descend, initial_state, mean_loss, outputs_in_chunks
from cljax.types import (
    TRAIN,
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Loss,
    Mode,
    Model,
    Predict,
    Prediction,
    State,
    Tree,
)


@dataclass(frozen=True)
class Network:
    """A model as an episode uses it. Equal ones share their traces.

    Batch norm never uses running statistics here. If `transductive`, queries are normalised by
    their own statistics, so each prediction depends on the other queries; if not, by the
    support set's.
    """

    model: Model
    loss: Loss = cross_entropy
    transductive: bool = True
    stochastic: bool = True

    def for_testing(self) -> "Network":
        """The same network, without dropout or augmentation."""
        return replace(self, stochastic=False)

    def outputs(self, key: Key, params: Tree, model_state: Tree, x: Array, mask: Array) -> Array:
        """The outputs on `x`, normalised by the statistics of the rows that `mask` selects."""
        return _outputs(self.model, self.stochastic, key, params, model_state, x, mask)

    def support_loss(self, key: Key, params: Tree, model_state: Tree, support: Batch) -> Array:
        """The mean loss on a support set."""
        outputs = self.outputs(key, params, model_state, support.x, support.mask)
        return mean_loss(self.loss, outputs, support)

    def both_outputs(
        self, key: Key, params: Tree, model_state: Tree, support: Batch, x: Array, mask: Array
    ) -> tuple[Array, Array]:
        """The outputs on the support set and on queries `x`. XLA drops a half that is unused."""
        if self.transductive:
            first, second = jax.random.split(key)
            known = self.outputs(first, params, model_state, support.x, support.mask)
            return known, self.outputs(second, params, model_state, x, mask)
        x, mask = trees.concatenate((support.x, support.mask), (x, jnp.zeros_like(mask)))
        outputs = self.outputs(key, params, model_state, x, mask)
        return outputs[: len(support.x)], outputs[len(support.x) :]

    def episode_losses(
        self, key: Key, params: Tree, model_state: Tree, episode: Episode
    ) -> tuple[Array, Array]:
        """The mean losses on the support set and on the queries."""
        support, query = episode.support, episode.query
        known, asked = self.both_outputs(key, params, model_state, support, query.x, query.mask)
        return mean_loss(self.loss, known, support), mean_loss(self.loss, asked, query)


@partial(jax.jit, static_argnums=(0, 1))  # An episode's many calls then share one trace.
def _outputs(
    model: Model, stochastic: bool, key: Key, params: Tree, state: Tree, x: Array, mask: Array
) -> Array:
    mode = Mode(stochastic=stochastic, statistics="batch")
    return model.apply(key, params, state, x, mode=mode, mask=mask)[0]


@dataclass(frozen=True)
class InnerLoop:
    """Gradient descent on an episode's support set. The fields are `cljax.maml`'s settings."""

    network: Network
    rate: Tree
    steps: int = 1
    test_steps: int = 3
    first_order: bool = False
    remat: bool = False

    def adapt(
        self, key: Key, params: Tree, model_state: Tree, support: Batch
    ) -> tuple[Tree, Array]:
        """The adapted weights, and the support loss before each step."""
        loop = partial(adapt, steps=self.steps, first_order=self.first_order, remat=self.remat)
        return loop(key, self.network.support_loss, params, model_state, support, rate=self.rate)

    def losses(
        self, params: Tree, key: Key, model_state: Tree, episode: Episode
    ) -> tuple[Array, Array]:
        """The mean losses on the queries and on the support set, after adapting."""
        inner_key, outer_key = jax.random.split(key)
        params, _ = self.adapt(inner_key, params, model_state, episode.support)
        support, query = self.network.episode_losses(outer_key, params, model_state, episode)
        return query, support

    def gradient(
        self, params: Tree, key: Key, model_state: Tree, episode: Episode
    ) -> tuple[Array, Tree]:
        """An episode's query loss, and MAML's gradient of it."""
        return jax.value_and_grad(lambda p: self.losses(p, key, model_state, episode)[0])(params)

    def test(
        self, params: Tree, key: Key, model_state: Tree, support: Batch, x: Array
    ) -> tuple[Array, Array]:
        """The outputs on `x` after the test's steps, and the mean support loss after each."""
        network = self.network.for_testing()
        testing = replace(self, network=network, steps=self.test_steps)
        params, path = testing.adapt(key, params, model_state, support)
        data = model_state, support, x, jnp.ones(len(x), bool)
        fitted, outputs = network.both_outputs(key, params, *data)
        return outputs, jnp.append(path[1:], mean_loss(network.loss, fitted, support)).mean()

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        """A learner's `predict`, where `state.params` is the starting point."""
        data = state.model_state, required(support)
        outputs, _ = self.test(state.params, key, *data, x)
        scatter = log_scatter(self.network.model, key, state.params, *data)
        return Prediction(outputs=outputs[None], weights=jnp.ones(1), scatter=scatter[None])


def log_scatter(model: Model, key: Key, params: Tree, model_state: Tree, support: Batch) -> Array:
    """The log of the share of the support features' variance that lies within classes.

    Any component can fit a few examples, but only the right one starts with them in tight
    classes. With one shot, or a model that has no `features`, all components score the same.
    """
    if model.features is None:
        return jnp.zeros(())
    mode = Mode(stochastic=False, statistics="batch")
    features, _ = model.features(key, params, model_state, support.x, mode=mode, mask=support.mask)
    features, y = features.reshape(len(features), -1), support.y.reshape(len(features), -1)

    def variance(together: Array) -> Array:
        members = together & support.mask[None]
        means = trees.exact_product(members, features) / jnp.maximum(
            members.sum(1, keepdims=True), 1
        )
        return masked_mean(jnp.square(features - means).sum(1), support.mask)

    same = (y[:, None] == y[None]).all(2)
    return jnp.log(variance(same) / (variance(jnp.ones_like(same)) + 1e-12) + 1e-3)


def is_real(episodes: Episode) -> Array:
    """Whether each episode of a meta-batch is real. One with no query is padding."""
    return episodes.query.mask.any(-1)


def only(episodes: Episode, wanted: Array) -> Episode:
    """Turns the episodes that are not `wanted` into padding."""
    mask = episodes.query.mask & wanted[:, None]
    return replace(episodes, query=replace(episodes.query, mask=mask))


def required(support: Batch | None) -> Batch:
    """The support set that `predict` was given. Raises a TypeError if there is none."""
    if support is None:
        raise TypeError("an episodic method adapts before it predicts: pass support=Batch(...)")
    return support


def sum_episodes(
    key: Key, function: Callable[..., Tree], episodes: Episode, chunk_size: int, *rest: Tree
) -> tuple[Tree, Array]:
    """Sums `function(key, episode, *its rest)` over a meta-batch, and counts its real episodes."""

    def one(item: Tree) -> Tree:
        value = function(*item)
        return trees.where(is_real(item[1]), value, trees.zeros_like(value))

    items = trees.keys_for(key, trees.length(episodes)), episodes, *rest
    count = jnp.maximum(is_real(episodes).sum(), 1).astype(jnp.float32)
    return trees.sum_over_devices(one, items, chunk_size), count


def meta_gradient(
    key: Key,
    gradient: Callable[..., Tree],
    params: Tree,
    model_state: Tree,
    episodes: Episode,
    chunk_size: int = 0,
) -> tuple[Array, Tree]:
    """The means over a meta-batch of `gradient(params, key, model_state, episode)`.

    That function gives a loss and its gradient, as `InnerLoop.gradient` does.
    """
    sums, count = sum_episodes(
        key, lambda key, episode: gradient(params, key, model_state, episode), episodes, chunk_size
    )
    return jax.tree.map(lambda total: total / count, sums)


def meta_learner(
    model: Model,
    optimizer: Optimizer,
    gradient: Callable[..., Tree],
    predict: Predict,
    chunk_size: int = 0,
) -> Learner:
    """A learner that keeps one set of weights, and descends the `meta_gradient` of `gradient`."""

    def init(key: Key, episodes: Episode) -> State:
        return initial_state(model, optimizer, key, trees.take(episodes.support, 0))

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        weights = state.params, state.model_state
        value, mean = meta_gradient(key, gradient, *weights, episodes, chunk_size)
        return descend(optimizer, state, mean), {"loss": value}

    return Learner(init=init, step=step, predict=predict)


def feature_learner(
    model: Model,
    optimizer: Optimizer,
    body: Network,
    classify: Callable[[Key, State, Batch, tuple[Array, Array], bool], Array],
    chunk_size: int = 0,
    running_statistics: bool = False,
) -> Learner:
    """A learner that computes an episode's features once, and fits a classifier to them.

    Args:
        body: The network of `body_of(model)`. Its `loss` on the queries is what is descended.
        classify: (key, a state with the weights, the support set, its features and the queries',
            whether this is training) -> the queries' outputs.
        running_statistics: Keep batch norm's statistics in training, and test by those. Each
            example's features are then its own, as a stream needs, and any number of examples fit.
    """

    def query_loss(params: Tree, key: Key, model_state: Tree, episode: Episode) -> Array:
        support, query = episode.support, episode.query
        features = body.both_outputs(key, params, model_state, support, query.x, query.mask)
        weights = State(params=params, model_state=model_state, opt_state=None)
        return mean_loss(body.loss, classify(key, weights, support, features, True), query)

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        known = required(support)
        data = state.params, state.model_state, known
        if running_statistics:
            features_of = partial(outputs_in_chunks, key, body.model, state)
            features = features_of(known.x), features_of(x)
        else:
            features = body.for_testing().both_outputs(key, *data, x, jnp.ones(len(x), bool))
        found = classify(key, state, known, features, False)
        scatter = log_scatter(model, key, *data)
        return Prediction(outputs=found[None], weights=jnp.ones(1), scatter=scatter[None])

    learner = meta_learner(model, optimizer, jax.value_and_grad(query_loss), predict, chunk_size)

    def tracking(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        state, info = learner.step(key, state, episodes)
        first, weights = trees.take(episodes.query, 0), (state.params, state.model_state)
        _, model_state = model.apply(key, *weights, first.x, mode=TRAIN, mask=first.mask)
        return replace(state, model_state=model_state), info

    return replace(learner, step=tracking) if running_statistics else learner
