"""The inner loop that every method with point weights shares."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from cljax.adaptation import adapt
from cljax.methods.episodic import parts
from cljax.methods.episodic.mixing import log_scatter
from cljax.types import Array, Batch, Episode, Key, Prediction, Scalar, State, Tree


@dataclass(frozen=True, kw_only=True)
class InnerLoop:
    """Gradient descent on an episode's support set, from given weights."""

    network: parts.Network
    rate: Scalar
    steps: int
    test_steps: int
    first_order: bool
    remat: bool = False

    def adapt(
        self, key: Key, params: Tree, model_state: Tree, support: Batch
    ) -> tuple[Tree, Array]:
        """The adapted weights, and the support loss before each step."""
        return adapt(
            key,
            self.network.support_loss,
            params,
            model_state,
            support,
            rate=self.rate,
            steps=self.steps,
            first_order=self.first_order,
            remat=self.remat,
        )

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

    def meta_gradient(
        self, key: Key, params: Tree, model_state: Tree, episodes: Episode, chunk_size: int
    ) -> tuple[Array, Tree]:
        """The means of `gradient` over a meta-batch."""

        def one(key: Key, episode: Episode) -> Tree:
            return self.gradient(params, key, model_state, episode)

        return parts.mean_episodes(key, one, episodes, chunk_size)

    def test(
        self, params: Tree, key: Key, model_state: Tree, support: Batch, x: Array
    ) -> tuple[Array, Array]:
        """The outputs on `x` after the test's steps, and the mean support loss after each."""
        network = replace(self.network, stochastic=False)
        testing = replace(self, network=network, steps=self.test_steps)
        params, path = testing.adapt(key, params, model_state, support)
        data = model_state, support, x, jnp.ones(len(x), bool)
        fitted, outputs = network.both_outputs(key, params, *data)
        return outputs, jnp.append(path[1:], network.mean_loss(fitted, support)).mean()

    def contend(
        self, params: Tree, key: Key, model_state: Tree, support: Batch, x: Array
    ) -> tuple[Array, Array]:
        """`test`'s outputs, and a misfit to compare components by, as `vcbml` has by default."""
        outputs, loss = self.test(params, key, model_state, support, x)
        return outputs, loss + log_scatter(self.network.model, key, params, model_state, support)

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        """A learner's `predict`, where `state.params` is the starting point."""
        outputs, _ = self.test(state.params, key, state.model_state, parts.required(support), x)
        return Prediction(outputs=outputs[None], weights=jnp.ones(1))
