"""One Gaussian component meeting one episode: adaptation, the outer loss, and prediction.

Here a Gaussian is over one flat vector of weights. Its arithmetic is then a few large operations,
not some for each leaf, which halves the time to compile.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cljax import gaussian, trees
from cljax.adaptation import adapt_variational
from cljax.gaussian import Gaussian
from cljax.parts import Network, mean_loss
from cljax.types import Array, Batch, Episode, Key, Scalar, Tree


@dataclass(frozen=True)
class Packing:
    """Turns a component's parameter trees into vectors, and back."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, components: Gaussian) -> "Packing":
        leaves, structure = jax.tree.flatten(components.mean)
        return cls(structure, tuple(leaf.shape[1:] for leaf in leaves))

    def unflatten(self, vector: Array) -> Tree:
        pieces = jax.lax.split(vector, [math.prod(shape) for shape in self.shapes])
        return jax.tree.unflatten(self.structure, map(jnp.reshape, pieces, self.shapes))

    def unpack(self, q: Gaussian) -> Gaussian:
        return jax.tree.map(self.unflatten, q)

    def spread(self, rates: Tree) -> Scalar:
        """A rate for each weight, from one for each layer. A single rate stays as it is."""
        if not isinstance(rates, Mapping):
            return rates
        ones = jax.tree.unflatten(self.structure, map(jnp.ones, self.shapes))
        each = jax.tree.map(jnp.multiply, trees.for_each_leaf("rate", rates, ones), ones)
        return ravel_pytree(each)[0]

    def pack(self, q: Gaussian) -> Gaussian:
        mean, log_variance = ravel_pytree(q.mean)[0], ravel_pytree(q.log_variance)[0]
        return Gaussian(mean=mean, log_variance=log_variance)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inner:
    """What the inner loop takes from the learner's settings and state."""

    rate: Scalar
    kl_weight: Scalar
    support_weight: Scalar | None
    model_state: Tree
    packing: Packing = field(metadata={"static": True})


@dataclass(frozen=True)
class Variational:
    """The inner loop's static settings. Equal ones share their traces. 0 samples is the mean."""

    network: Network
    samples: int
    learn_variance: bool
    steps: int
    first_order: bool
    remat: bool
    vectorize: bool

    def adapt(self, key: Key, q: Gaussian, inner: Inner, support: Batch) -> tuple[Gaussian, Array]:
        return adapt_variational(
            key,
            self._support_loss,
            q,
            inner,
            support,
            rate=inner.rate,
            kl_weight=inner.kl_weight,
            steps=self.steps,
            first_order=self.first_order,
            remat=self.remat,
        )

    def outer_loss(
        self, q: Gaussian, key: Key, inner: Inner, episode: Episode
    ) -> tuple[Array, Array]:
        """The weighted mean support loss plus the mean query loss, and KL(adapted || q)."""
        inner_key, outer_key = jax.random.split(key)
        adapted, _ = self.adapt(inner_key, q, inner, episode.support)
        losses = self._sampled(outer_key, self.network.episode_losses, adapted, inner, episode)
        loss = losses[1].mean()
        if inner.support_weight is not None:  # Or else XLA drops the pass over the support set.
            loss += inner.support_weight * losses[0].mean()
        return loss, gaussian.kl(adapted, q)

    def predict(
        self, q: Gaussian, key: Key, inner: Inner, support: Batch, x: Array
    ) -> tuple[Array, Array, Array]:
        """Log-probabilities or outputs [N, D], the support loss, and KL(adapted || q).

        That loss is the mean of those after each step. The last alone is near zero for any
        component, whereas the right one also gets there sooner.
        """
        inner_key, outer_key = jax.random.split(key)
        adapted, path = self.adapt(inner_key, q, inner, support)
        data = inner, support, x, jnp.ones(len(x), bool)
        fitted, outputs = self._sampled(outer_key, self.network.both_outputs, adapted, *data)
        loss = jax.vmap(lambda each: mean_loss(self.network.loss, each, support))(fitted).mean()
        if jnp.issubdtype(support.y.dtype, jnp.floating):
            mixed = outputs.mean(0)
        else:
            mixed = jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0) - jnp.log(len(outputs))
        return mixed, jnp.append(path[1:], loss).mean(), gaussian.kl(adapted, q)

    def _support_loss(self, key: Key, q: Gaussian, inner: Inner, support: Batch) -> Array:
        return self._sampled(key, self.network.support_loss, q, inner, support).mean()

    def _sampled(
        self, key: Key, function: Callable[..., Tree], q: Gaussian, inner: Inner, *data: Tree
    ) -> Tree:
        """`function(key, params, model_state, *data)` for each draw of the weights from `q`."""
        if not self.learn_variance:
            q = replace(q, log_variance=jax.lax.stop_gradient(q.log_variance))

        def one(keys: Key) -> Tree:
            weights = gaussian.sample(keys[1], q) if self.samples else q.mean
            return function(keys[0], inner.packing.unflatten(weights), inner.model_state, *data)

        keys = jax.random.split(key, (max(self.samples, 1), 2))
        return trees.map_over(one, keys, vectorize=self.vectorize, unroll=True)
