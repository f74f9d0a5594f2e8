"""A Dirichlet process mixture of MAML's starting points."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from cljax import parts, trees
from cljax.checks import (
    ChunkSize,
    Count,
    Fraction,
    Natural,
    Positive,
    Rates,
    Speed,
    Steps,
    Weight,
    checked,
)
from cljax.losses import cross_entropy
from cljax.types import (
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Loss,
    Model,
    Prediction,
    State,
    Tree,
    record,
)

_LEAST_COUNT = 0.1


@record
class Clusters:
    """The rest of the mixture, whose starting points are the state's `params`.

    Attributes:
        recent: Each component's responsibilities in the last few steps [window, K].
        opened: How many components are open. They fill from the front [].
        age: The steps since the last one opened [].
    """

    recent: Array
    opened: Array
    age: Array


@checked
def dpmm(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    components: Count = 6,
    concentration: Positive = 1.0,
    base_deviation: Weight = 0.01,
    window: Count = 5,
    cool_down: Natural = 100,
    least_share: Fraction = 0.01,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """A Dirichlet process mixture of MAML's starting points, which needs no stage boundaries.

    In each step, the open components and one random candidate adapt to every episode. With n_k a
    component's recent count, or `concentration` for the candidate, its responsibility is::

        eta_k = softmax_k(log n_k + log p(support set | the adapted component k))

    Each component follows MAML's gradient, weighted by eta. The candidate is kept if its total
    passes 0.95 * episodes / (open components + 1).

    This follows summaries of the paper. Counts have a floor, so that an old component can return,
    and predictions are weighted as `vcbml`'s are without its input model. The other arguments are
    `maml`'s.

    Args:
        components: The most components that may open.
        concentration: The candidate's count, zeta.
        base_deviation: The candidate's spread about the components' weighted mean.
        window: The steps that counts are taken over.
        cool_down: The steps for which a new component trains alone, and none spawns.
        least_share: A component learns nothing from an episode for which its share is lower.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.dpmm(model, optax.sgd(0.1), components=2)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> state.params["head"]["bias"].shape, int(state.extras.opened)
        ((2, 3), 1)

    References:
        Jerfel et al., 2019, "Reconciling meta-learning and continual learning with online mixtures
        of tasks".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)
    batched, slots = not trees.prefers_loops(), jnp.arange(components)
    return _Dpmm(**locals()).learner()


class _Dpmm(parts.Algorithm):
    def init(self, key: Key, episodes: Episode) -> State:
        state = parts.initial_copies(self.model, self.optimizer, key, episodes, self.components)
        recent = jnp.zeros((self.window, self.components))
        return replace(state, extras=Clusters(recent=recent, opened=jnp.int32(1), age=jnp.int32(0)))

    def candidate(self, key: Key, params: Tree, counts: Array) -> Tree:
        centre = trees.combination(counts / counts.sum(), params)
        flat, unravel = ravel_pytree(centre)
        drawn = unravel(flat + self.base_deviation * jax.random.normal(key, flat.shape, flat.dtype))
        return trees.cast_like(drawn, params)

    def step(self, key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        kept, slots, least = state.extras, self.slots, self.least_share
        base_key, key = jax.random.split(key)
        counts = jnp.where(slots < kept.opened, kept.recent.sum(0) + _LEAST_COUNT, 0)
        # The candidate takes the first closed slot, if there is one.
        is_new, candidate = slots == kept.opened, self.candidate(base_key, state.params, counts)
        params = jax.vmap(trees.where, (0, None, 0))(is_new, candidate, state.params)
        active = jnp.where(
            kept.age < self.cool_down, slots == kept.opened - 1, slots <= kept.opened
        )
        log_prior = jnp.log(jnp.where(slots < kept.opened, counts, self.concentration))

        def meet(key: Key, episode: Episode) -> Tree:
            def fit(params: Tree) -> tuple[Array, Array]:
                query, support = self.inner.losses(params, key, state.model_state, episode)
                return query, -support * episode.support.mask.sum()

            losses, evidence, gradients = parts.compete(
                fit, params, log_prior, active, least_share=least, vectorize=self.batched
            )
            eta = jax.nn.softmax(log_prior + evidence, where=active)
            return parts.gated(eta, losses, gradients, least)

        (totals, shares, loss, sums), count = parts.sum_episodes(
            key, meet, episodes, self.chunk_size
        )
        spawned = totals.sum(where=is_new) > 0.95 * count / (kept.opened + 1)
        is_open = slots < kept.opened + spawned
        # A rejected candidate's part of the update goes to the open components.
        among_open = is_open * shares / jnp.maximum(totals.sum(where=is_open), _LEAST_COUNT)
        moves = parts.weighted_means(sums, shares), jnp.where(spawned, is_new, among_open)
        params, opt_state = parts.learn_shares(self.optimizer, params, state.opt_state, *moves)
        kept = Clusters(
            recent=jnp.concatenate([kept.recent[1:], (totals * is_open)[None]]),
            opened=kept.opened + spawned,
            age=jnp.where(spawned, 0, kept.age + 1),
        )
        info = {"loss": loss / count, "responsibilities": totals / count, "components": kept.opened}
        return replace(state, params=params, opt_state=opt_state, extras=kept), info

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        def one(params: Tree) -> tuple[Array, ...]:
            data = state.model_state, parts.required(support)
            scatter = parts.log_scatter(self.model, key, params, *data)
            return *parts.contend(self.inner, key, state, support, x, params), scatter

        is_open = self.slots < state.extras.opened
        found = trees.map_over(one, state.params, vectorize=self.batched, active=is_open)
        weights = jax.nn.softmax(-found[1], where=is_open)
        return Prediction(outputs=found[0], weights=weights, scatter=found[2])
