"""This project's task-free mixture."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax import parts, trees
from cljax.checks import ChunkSize, Count, Natural, Positive, Weight, checked
from cljax.losses import cross_entropy, masked_mean
from cljax.methods.episodic import input_model, prototypes
from cljax.types import Array, Batch, Episode, Info, Key, Learner, Model, Prediction, State, Tree


@checked
def routed(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    components: Count = 6,
    concentration: Positive = 1.0,
    window: Count = 16,
    scale: Positive = 4.0,
    mixed: Count = 3,
    input_scale: Weight = 0.02,
    support_scale: Weight = 1.0,
    refinements: Natural = 0,
    transductive: bool = True,
    chunk_size: ChunkSize = 0,
    ways: int | None = None,
) -> Learner:
    """A CRP mixture of prototype learners, whose components also model their inputs.

    Each episode goes to the component z that best explains its support set's inputs, and only that
    component trains. When the latest episodes fit none, a copy of the nearest opens, so no stage
    boundaries are needed. To predict, the best few components are weighted by::

        log weight_z = input_scale * log p(inputs | z) - support_scale * L_z

    L_z is the mean loss on the support set, when each example in turn is left out and classified
    by its cosines to the prototypes of the others. Training descends that loss on whole episodes.
    A component's model of its inputs is `input_model`'s Gaussian. The Bayes factor that the latest
    episodes have a mean of their own must beat the CRP's odds for one to open. With no room, the
    nearest takes the new domain, and `info["mixture_full"]` says so.

    It is cljax's own method, and has no paper. The other arguments are `maml`'s.

    Args:
        components: The most components that may open, K.
        concentration: The CRP's alpha.
        window: The latest episodes that are tested for being new.
        scale: What the cosine between an example and a class's prototype is multiplied by.
        mixed: The components that predict.
        input_scale: The weight of the inputs' log-likelihood when mixing predictions.
        support_scale: The weight of the mean leave-one-out support loss when mixing predictions.
        refinements: In testing, how often to move the prototypes towards the unlabelled queries
            that they attract. Each prediction then depends on the other queries' inputs.
        ways: The number of classes, which is by default the width of the model's last layer.
            The state does not depend on it, so a trained state can predict for any number.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.routed(model, optax.sgd(0.1), components=2)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> int(state.extras.opened), state.extras.counts.tolist()
        (1, [0, 0])
    """
    network = parts.Network(parts.body_of(model, "routed"), cross_entropy, transductive)
    return _Routed(**locals()).learner()


class _Routed(parts.Algorithm):
    def init(self, key: Key, episodes: Episode) -> State:
        state = parts.initial_copies(self.model, self.optimizer, key, episodes, self.components)
        statistics, _ = input_model.described(trees.take(episodes.support, 0))
        router = input_model.empty(statistics, capacity=self.components, window=self.window)
        return replace(state, extras=router)

    def assign(self, state: State, episodes: Episode) -> tuple[State, Array]:
        """Each episode's component, and the state with any new ones copied from their parents."""

        def one(router: input_model.Router, item: Tree) -> Tree:
            statistics, weights, real = item
            new, nearest = input_model.route(router, statistics, weights, self.concentration)
            opened = real & (new.opened > router.opened)
            found = jnp.where(real, new.owners[0], -1), nearest, opened
            return trees.where(real, new, router), found

        items = *input_model.described(episodes.support), parts.is_real(episodes)
        router, (owners, parents, opened) = jax.lax.scan(one, state.extras, items)
        founders = jnp.argsort(~opened, stable=True)

        def copy(turn: Array, both: Tree) -> Tree:
            episode = founders[turn]
            return trees.put(both, owners[episode], trees.take(both, parents[episode]))

        both = jax.lax.fori_loop(0, opened.sum(), copy, (state.params, state.opt_state))
        return replace(state, params=both[0], opt_state=both[1], extras=router), owners

    def classes(self, params: Tree, model_state: Tree, support: Batch) -> int:
        state = State(params=params, model_state=model_state, opt_state=None)
        return self.ways or parts.zero_outputs(self.model, state, support.x).shape[1]

    def episode_loss(self, params: Tree, key: Key, model_state: Tree, episode: Episode) -> Array:
        support, query = episode.support, episode.query
        features = self.network.both_outputs(key, params, model_state, support, query.x, query.mask)
        both = replace(parts.joined(support, query), x=jnp.concatenate(features))
        ways = self.classes(params, model_state, support)
        return masked_mean(prototypes.left_out_losses(both, ways, self.scale), both.mask)

    def gradient(self, params: Tree, key: Key, model_state: Tree, episode: Episode) -> Tree:
        """The episode's loss and its gradient. Another component's episode costs nothing."""
        return jax.lax.cond(
            parts.is_real(episode),
            lambda: jax.value_and_grad(self.episode_loss)(params, key, model_state, episode),
            lambda: (jnp.float32(0), trees.zeros_like(params)),
        )

    def step(self, key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        state, owners = self.assign(state, episodes)
        taken = (owners[None] == jnp.arange(self.components)[:, None]).sum(1)
        shares, busiest = taken / jnp.maximum(taken.sum(), 1), jnp.argsort(-taken)

        def train(turn: Array, carry: Tree) -> Tree:
            (both, total), index = carry, busiest[turn]
            params, opt_state = trees.take(both, index)
            data = params, state.model_state, parts.only(episodes, owners == index)
            value, gradient = parts.meta_gradient(key, self.gradient, *data, self.chunk_size)
            moved = parts.update(self.optimizer, params, opt_state, gradient, shares[index])
            return trees.put(both, index, moved), total + shares[index] * value

        start = (state.params, state.opt_state), jnp.float32(0)
        (params, opt_state), loss = jax.lax.fori_loop(0, (taken > 0).sum(), train, start)
        info = {
            "loss": loss,
            "responsibilities": shares,
            "components": state.extras.opened,
            "episodes": state.extras.counts,
            "mixture_full": state.extras.overflowed,
        }
        return replace(state, params=params, opt_state=opt_state), info

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        known = parts.required(support)
        fits = input_model.log_likelihoods(state.extras, *input_model.described(known))
        fits, best = jax.lax.top_k(fits - fits.max(), min(self.mixed, self.components))
        active = jnp.zeros(self.components, bool).at[best].set(jnp.isfinite(fits))

        def one(params: Tree) -> tuple[Array, Array]:
            data = state.model_state, known, x, jnp.ones(len(x), bool)
            features, asked = self.network.for_testing().both_outputs(key, params, *data)
            embedded, ways = (
                replace(known, x=features),
                self.classes(params, state.model_state, known),
            )
            misfit = masked_mean(prototypes.left_out_losses(embedded, ways, self.scale), known.mask)
            return prototypes.logits(embedded, asked, ways, self.scale, self.refinements), misfit

        outputs, misfits = trees.map_over(one, state.params, vectorize=False, active=active)
        scores = (
            (-self.support_scale * misfits).at[best].add(self.input_scale * jnp.nan_to_num(fits))
        )
        return Prediction(outputs=outputs, weights=jax.nn.softmax(scores, where=active))
