"""What the mixtures share: components that compete for an episode, in training and in testing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from cljax import crp, trees
from cljax.parts.meta_learning import InnerLoop, log_scatter, required
from cljax.parts.steps import Optimizer, update
from cljax.types import Array, Batch, Episode, Key, Model, Scalar, State, Tree


def initial_copies(
    model: Model, optimizer: Optimizer, key: Key, episodes: Episode, count: int
) -> State:
    """A state of `count` equal components, each with an optimiser state, along a leading axis."""
    params, model_state = model.init(key, episodes.support.x[0])
    params = jax.vmap(lambda _: params)(jnp.arange(count))
    return State(params=params, model_state=model_state, opt_state=jax.vmap(optimizer.init)(params))


def mixture_of(state: State) -> crp.Mixture:
    """The mixture in a state of `cljax.vcbml`, which may be inside `cljax.averaged`."""
    kept = state.extras
    while isinstance(kept, dict) and "own" in kept:
        kept = kept["own"]
    if not hasattr(kept, "is_open"):
        raise TypeError("only a state of vcbml holds a crp.Mixture")
    return crp.Mixture(
        posterior=state.params, prior=kept.prior, counts=kept.counts, is_open=kept.is_open
    )


def compete(
    fit: Callable[[Tree], tuple[Array, Array]],
    components: Tree,
    log_prior: Array,
    is_open: Array,
    *,
    least_share: Scalar,
    vectorize: bool,
) -> tuple[Array, Array, Tree]:
    """Each component's loss [K], its evidence [K], and its gradient. Closed ones give zeros.

    A loop takes the likeliest components first. One whose responsibility can no longer reach
    `least_share` gets a zero gradient, without the backward pass that is most of its cost.

    Args:
        fit: component -> (loss, evidence), where log responsibility is log_prior + evidence.
    """
    if vectorize:
        both = jax.value_and_grad(fit, has_aux=True)
        found, gradients = trees.map_over(both, components, vectorize=True, active=is_open)
        return *found, gradients
    order = jnp.argsort(jnp.where(is_open, -log_prior, jnp.inf))

    def visit(turn: Array, carry: Tree) -> Tree:
        (best, found), index = carry, order[turn]
        component = trees.take(components, index)
        loss, backward, evidence = jax.vjp(fit, component, has_aux=True)
        score = log_prior[index] + evidence
        gradient = jax.lax.cond(
            jnp.exp(score - best) < least_share,
            lambda: trees.zeros_like(component),
            lambda: backward(jnp.ones_like(loss))[0],
        )
        return jnp.maximum(best, score), trees.put(found, index, (loss, evidence, gradient))

    nothing = jnp.zeros(len(order)), jnp.zeros(len(order)), trees.zeros_like(components)
    return jax.lax.fori_loop(0, is_open.sum(), visit, (-jnp.inf, nothing))[1]


def gated(
    eta: Array, losses: Array, gradients: Tree, least_share: Scalar
) -> tuple[Array, Array, Array, Tree]:
    """An episode's responsibilities, those that count for learning, its loss and its gradients."""
    shares = jnp.where(eta < least_share, 0, eta)
    return eta, shares, (eta * losses).sum(), jax.vmap(optax.tree.scale)(shares, gradients)


def learn_shares(
    optimizer: Optimizer, components: Tree, opt_states: Tree, gradients: Tree, shares: Array
) -> tuple[Tree, Tree]:
    """Steps each component by its share [K] of an update. One with none stays exactly as it was."""

    def one(component: Tree, opt_state: Tree, gradient: Tree, share: Array) -> Tree:
        moved = update(optimizer, component, opt_state, gradient, share)
        return trees.where(share > 0, moved, (component, opt_state))

    return jax.vmap(one)(components, opt_states, gradients, shares)


def weighted_means(sums: Tree, weights: Array) -> Tree:
    """Each component's weighted sum over its total weight [K], and zero where that is zero."""
    return jax.vmap(optax.tree.scale)(1 / jnp.maximum(weights, 1e-20), sums)


def contend(
    inner: InnerLoop, key: Key, state: State, support: Batch | None, x: Array, params: Tree
) -> tuple[Array, Array]:
    """A component's outputs on `x`, and its misfit: its mean support loss plus `log_scatter`."""
    data = state.model_state, required(support)
    outputs, loss = inner.test(params, key, *data, x)
    return outputs, loss + log_scatter(inner.network.model, key, params, *data)
