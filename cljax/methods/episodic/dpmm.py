"""A Dirichlet process mixture of MAML's starting points."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from cljax import trees
from cljax.checks import (
    ChunkSize,
    Count,
    Fraction,
    Natural,
    Positive,
    Speed,
    Steps,
    Weight,
    checked,
)
from cljax.losses import cross_entropy
from cljax.methods.episodic import mixing, parts
from cljax.methods.episodic.point import InnerLoop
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
    optimizer: optax.GradientTransformation,
    *,
    components: Count = 6,
    concentration: Positive = 1.0,
    base_deviation: Weight = 0.01,
    window: Count = 5,
    cool_down: Natural = 100,
    least_share: Fraction = 0.01,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Point components, which spawn with no notice of boundaries (Jerfel et al., 2019).

    Each meta-batch, the open components and one candidate adapt. Responsibilities are a softmax
    of the adapted support log-likelihood plus the log count, or log `concentration` for the
    candidate. It is kept if its total passes 0.95 * episodes / (open components + 1). This
    follows summaries of the paper. Counts have a floor, so that an old component can return, and
    predictions are weighted as `vcbml`'s are. The other arguments are `maml`'s.

    Args:
        components: The most components that may open.
        concentration: The candidate's count, zeta.
        base_deviation: The candidate's spread about the components' weighted mean.
        window: The steps that counts are taken over.
        cool_down: The steps for which a new component trains alone, and none spawns.
        least_share: A component learns nothing from an episode for which its share is lower.
    """
    inner = InnerLoop(
        network=parts.Network(model, loss, transductive, stochastic=True),
        rate=inner_rate,
        steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        remat=remat,
    )
    batched, slots = not trees.prefers_loops(), jnp.arange(components)

    def init(key: Key, episodes: Episode) -> State:
        params, model_state = model.init(key, episodes.support.x[0])
        params = jax.vmap(lambda _: params)(slots)
        kept = Clusters(
            recent=jnp.zeros((window, components)), opened=jnp.int32(1), age=jnp.int32(0)
        )
        opt_state = jax.vmap(optimizer.init)(params)
        return State(params=params, model_state=model_state, opt_state=opt_state, extras=kept)

    def candidate(key: Key, params: Tree, counts: Array) -> Tree:
        centre = jax.tree.map(lambda leaf: jnp.tensordot(counts / counts.sum(), leaf, 1), params)
        flat, unravel = ravel_pytree(centre)
        return unravel(flat + base_deviation * jax.random.normal(key, flat.shape, flat.dtype))

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        kept: Clusters = state.extras
        base_key, key = jax.random.split(key)
        counts = jnp.where(slots < kept.opened, kept.recent.sum(0) + _LEAST_COUNT, 0)
        # The candidate takes the first closed slot, if there is one.
        is_new = slots == kept.opened
        params = jax.vmap(trees.where, (0, None, 0))(
            is_new, candidate(base_key, state.params, counts), state.params
        )
        active = jnp.where(kept.age < cool_down, slots == kept.opened - 1, slots <= kept.opened)
        log_prior = jnp.log(jnp.where(slots < kept.opened, counts, concentration))

        def meet(key: Key, episode: Episode) -> Tree:
            def fit(params: Tree) -> tuple[Array, Array]:
                query, support = inner.losses(params, key, state.model_state, episode)
                return query, -support * episode.support.mask.sum()

            losses, evidence, gradients = mixing.compete(
                fit, params, log_prior, active, least_share=least_share, vectorize=batched
            )
            eta = jax.nn.softmax(log_prior + evidence, where=active)
            return mixing.gated(eta, losses, gradients, least_share)

        (totals, shares, loss, sums), episode_count = parts.sum_episodes(
            key, meet, episodes, chunk_size
        )
        spawned = totals @ is_new > 0.95 * episode_count / (kept.opened + 1)
        is_open = slots < kept.opened + spawned
        # A rejected candidate's part of the update goes to the open components.
        steps = jnp.where(
            spawned, is_new, is_open * shares / jnp.maximum(totals @ is_open, _LEAST_COUNT)
        )
        params, opt_state = mixing.learn_shares(
            optimizer, params, state.opt_state, mixing.weighted_means(sums, shares), steps
        )
        kept = Clusters(
            recent=jnp.concatenate([kept.recent[1:], (totals * is_open)[None]]),
            opened=kept.opened + spawned,
            age=jnp.where(spawned, 0, kept.age + 1),
        )
        info = {
            "loss": loss / episode_count,
            "responsibilities": totals / episode_count,
            "components": kept.opened,
        }
        return replace(state, params=params, opt_state=opt_state, extras=kept), info

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        data, is_open = (
            (key, state.model_state, parts.required(support), x),
            slots < state.extras.opened,
        )
        outputs, misfits = trees.map_over(
            lambda params: inner.contend(params, *data),
            state.params,
            vectorize=batched,
            active=is_open,
        )
        return Prediction(outputs=outputs, weights=jax.nn.softmax(-misfits, where=is_open))

    return Learner(init=init, step=step, predict=predict)
