"""The parts from which episodic methods are built."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cljax import trees
from cljax.losses import masked_mean
from cljax.types import Array, Batch, Episode, Key, Loss, Mode, Model, Tree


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


def sum_episodes(
    key: Key, function: Callable[[Key, Episode], Tree], episodes: Episode, chunk_size: int
) -> tuple[Tree, Array]:
    """Sums `function` over a meta-batch, and counts its episodes. One with no query is padding."""

    def one(item: tuple[Key, Episode]) -> Tree:
        value = function(*item)
        return trees.where(item[1].query.mask.any(), value, trees.zeros_like(value))

    items = trees.keys_for(key, trees.length(episodes)), episodes
    count = episodes.query.mask.any(1).sum()
    return trees.sum_over(one, items, chunk_size), jnp.maximum(count, 1).astype(jnp.float32)


def required(support: Batch | None) -> Batch:
    if support is None:
        raise TypeError("an episodic method adapts before it predicts: pass support=Batch(...)")
    return support
