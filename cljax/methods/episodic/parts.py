"""The parts from which episodic methods are built."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax

from cljax import trees
from cljax.losses import masked_mean
from cljax.methods.common import initial_state
from cljax.types import Array, Batch, Episode, Key, Loss, Mode, Model, State, Tree


@dataclass(frozen=True)
class Network:
    """A model as an episode uses it. Equal ones share their traces.

    Batch norm never uses running statistics here. If `transductive`, queries are normalised by
    their own statistics, so each prediction depends on the other queries; if not, by the
    support set's.
    """

    model: Model
    loss: Loss
    transductive: bool
    stochastic: bool

    def outputs(self, key: Key, params: Tree, model_state: Tree, x: Array, mask: Array) -> Array:
        return _outputs(self.model, self.stochastic, key, params, model_state, x, mask)

    def support_loss(self, key: Key, params: Tree, model_state: Tree, support: Batch) -> Array:
        return self.mean_loss(
            self.outputs(key, params, model_state, support.x, support.mask), support
        )

    def both_outputs(
        self, key: Key, params: Tree, model_state: Tree, support: Batch, x: Array, mask: Array
    ) -> tuple[Array, Array]:
        """The outputs on the support set and on queries `x`. XLA drops a half that is unused."""
        if self.transductive:
            first, second = jax.random.split(key)
            return (
                self.outputs(first, params, model_state, support.x, support.mask),
                self.outputs(second, params, model_state, x, mask),
            )
        x, mask = trees.concatenate((support.x, support.mask), (x, jnp.zeros_like(mask)))
        outputs = self.outputs(key, params, model_state, x, mask)
        return outputs[: len(support.x)], outputs[len(support.x) :]

    def episode_losses(
        self, key: Key, params: Tree, model_state: Tree, episode: Episode
    ) -> tuple[Array, Array]:
        """The mean losses on the support set and on the queries."""
        support, query = episode.support, episode.query
        outputs = self.both_outputs(key, params, model_state, support, query.x, query.mask)
        return self.mean_loss(outputs[0], support), self.mean_loss(outputs[1], query)

    def mean_loss(self, outputs: Array, batch: Batch) -> Array:
        return masked_mean(self.loss(outputs, batch.y), batch.mask)


def _apply(
    model: Model, stochastic: bool, key: Key, params: Tree, state: Tree, x: Array, mask: Array
) -> Array:
    mode = Mode(stochastic=stochastic, statistics="batch")
    return model.apply(key, params, state, x, mode=mode, mask=mask)[0]


# An episode calls the network many times. Jitted, it is traced and differentiated once.
_outputs = jax.jit(_apply, static_argnums=(0, 1))


def starter(
    model: Model, optimizer: optax.GradientTransformation
) -> Callable[[Key, Episode], State]:
    """The `init` of a learner that keeps one set of weights."""
    return lambda key, episodes: initial_state(key, model, optimizer, episodes.support.x[0])


def is_real(episodes: Episode) -> Array:
    """An episode with no query is padding."""
    return episodes.query.mask.any(-1)


def only(episodes: Episode, wanted: Array) -> Episode:
    """Turns the episodes that are not `wanted` into padding."""
    return replace(
        episodes, query=replace(episodes.query, mask=episodes.query.mask & wanted[:, None])
    )


def sum_episodes(
    key: Key, function: Callable[..., Tree], episodes: Episode, chunk_size: int, *rest: Tree
) -> tuple[Tree, Array]:
    """Sums `function(key, episode, *its rest)` over a meta-batch, and counts its real episodes."""

    def one(item: Tree) -> Tree:
        value = function(*item)
        return trees.where(is_real(item[1]), value, trees.zeros_like(value))

    items = trees.keys_for(key, trees.length(episodes)), episodes, *rest
    count = jnp.maximum(is_real(episodes).sum(), 1).astype(jnp.float32)
    return trees.sum_over(one, items, chunk_size), count


def mean_episodes(
    key: Key, function: Callable[..., Tree], episodes: Episode, chunk_size: int
) -> Tree:
    sums, count = sum_episodes(key, function, episodes, chunk_size)
    return jax.tree.map(lambda total: total / count, sums)


def required(support: Batch | None) -> Batch:
    if support is None:
        raise TypeError("an episodic method adapts before it predicts: pass support=Batch(...)")
    return support
