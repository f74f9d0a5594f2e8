"""This project's task-free mixture."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

from cljax import routing, trees
from cljax.checks import ChunkSize, Count, Natural, Positive, Weight, checked
from cljax.losses import cross_entropy, masked_mean
from cljax.methods.episodic import parts, prototypes
from cljax.methods.episodic.features import body_of, ways_of
from cljax.types import (
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Model,
    Prediction,
    State,
    Tree,
    as_float,
)


@checked
def routed(
    model: Model,
    optimizer: optax.GradientTransformation,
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
) -> Learner:
    """A CRP mixture of prototype learners, whose components also model their inputs.

    Each episode is routed by its support set's inputs, and only that component trains. When the
    latest episodes fit none, a copy of the nearest opens. There are no hooks. To predict, the best
    few components are weighted by p(inputs | z) p(labels | inputs, z), the second by leaving out
    each support example in turn. The model's last layer only gives the number of classes. It is
    cljax's own, not from a paper. The other arguments are `maml`'s.

    Args:
        components: The most components that may open, K.
        concentration: The CRP's alpha.
        window: The latest episodes that are tested for being new.
        scale: What the cosine between an example and a class's prototype is multiplied by.
        mixed: The components that predict.
        input_scale: The scale of the inputs' log-likelihood in a prediction's log weights.
        support_scale: The scale there of the mean leave-one-out support loss.
        refinements: In testing, how often to move the prototypes towards the unlabelled queries
            that they attract. Each prediction then depends on the other queries' inputs.
    """
    training = parts.Network(body_of(model, "routed"), cross_entropy, transductive, stochastic=True)
    testing = replace(training, stochastic=False)

    def init(key: Key, episodes: Episode) -> State:
        support = trees.take(episodes.support, 0)
        params, model_state = model.init(key, support.x)
        params = jax.vmap(lambda _: params)(jnp.arange(components))
        router = routing.empty(_described(support)[0], capacity=components, window=window)
        opt_state = jax.vmap(optimizer.init)(params)
        return State(params=params, model_state=model_state, opt_state=opt_state, extras=router)

    def assign(state: State, episodes: Episode) -> tuple[State, Array]:
        def one(router: routing.Router, item: Tree) -> Tree:
            statistics, weights, real = item
            new, nearest = routing.route(router, statistics, weights, concentration)
            opened = real & (new.opened > router.opened)
            found = jnp.where(real, new.owners[0], -1), nearest, opened
            return trees.where(real, new, router), found

        items = *jax.vmap(_described)(episodes.support), parts.is_real(episodes)
        router, (owners, parents, opened) = jax.lax.scan(one, state.extras, items)
        founders = jnp.argsort(~opened, stable=True)

        def copy(turn: Array, both: Tree) -> Tree:
            episode = founders[turn]
            return trees.put(both, owners[episode], trees.take(both, parents[episode]))

        params, opt_state = jax.lax.fori_loop(
            0, opened.sum(), copy, (state.params, state.opt_state)
        )
        return replace(state, params=params, opt_state=opt_state, extras=router), owners

    def episode_loss(params: Tree, key: Key, model_state: Tree, episode: Episode) -> Array:
        support, query = episode.support, episode.query
        features = training.both_outputs(key, params, model_state, support, query.x, query.mask)
        both = replace(trees.concatenate(support, query), x=jnp.concatenate(features))
        ways = ways_of(model, params, model_state, support)
        return masked_mean(prototypes.left_out_losses(both, ways, scale), both.mask)

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        state, owners = assign(state, episodes)
        taken = (owners[None] == jnp.arange(components)[:, None]).sum(1)
        shares, busiest = taken / jnp.maximum(taken.sum(), 1), jnp.argsort(-taken)

        def train(turn: Array, carry: Tree) -> Tree:
            (both, total), index = carry, busiest[turn]
            params, opt_state = trees.take(both, index)

            def one(key: Key, episode: Episode) -> Tree:
                return jax.lax.cond(
                    parts.is_real(episode),
                    lambda: jax.value_and_grad(episode_loss)(
                        params, key, state.model_state, episode
                    ),
                    lambda: (jnp.float32(0), trees.zeros_like(params)),
                )

            own = parts.only(episodes, owners == index)
            value, gradient = parts.mean_episodes(key, one, own, chunk_size)
            updates, opt_state = optimizer.update(gradient, opt_state, params)
            params = optax.tree.add_scale(params, shares[index], updates)
            return trees.put(both, index, (params, opt_state)), total + shares[index] * value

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

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        known = parts.required(support)
        fits = routing.log_likelihoods(state.extras, *_described(known))
        fits, best = jax.lax.top_k(fits - fits.max(), min(mixed, components))
        active = jnp.zeros(components, bool).at[best].set(jnp.isfinite(fits))

        def one(params: Tree) -> tuple[Array, Array]:
            data = state.model_state, known, x, jnp.ones(len(x), bool)
            features, asked = testing.both_outputs(key, params, *data)
            embedded = replace(known, x=features)
            ways = ways_of(model, params, state.model_state, known)
            misfit = masked_mean(prototypes.left_out_losses(embedded, ways, scale), known.mask)
            return prototypes.logits(embedded, asked, ways, scale, refinements), misfit

        outputs, misfits = trees.map_over(one, state.params, vectorize=False, active=active)
        scores = (-support_scale * misfits).at[best].add(input_scale * jnp.nan_to_num(fits))
        return Prediction(outputs=outputs, weights=jax.nn.softmax(scores, where=active))

    return Learner(init=init, step=step, predict=predict)


def _described(support: Batch) -> tuple[Array, Array]:
    """Each input's statistics and weight. A class's examples are alike, so they share a vote."""
    alike = ((support.y[:, None] == support.y[None]) & support.mask[None]).sum(1)
    statistics = routing.statistics_of(as_float(support.x))
    return jnp.where(support.mask[:, None], statistics, 0), support.mask / (alike + 1.0)
