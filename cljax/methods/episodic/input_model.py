"""Sorting episodes into CRP components by their inputs alone, with no notice of boundaries.

A component is a Gaussian over a few statistics of each input, with a normal-inverse-Wishart
posterior. The last few episodes stay in a window before their component absorbs them, so that a
run of them that proves to be new can still leave to found a component of its own.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from cljax import trees
from cljax.trees import exact_product
from cljax.types import Array, Batch, Scalar, as_float, record

_PATCH = 3
_MOST_STATISTICS = 32
_FLOOR = 1e-4
_LEAST_RECENT = 0.1


@record
class Posterior:
    """A normal-inverse-Wishart posterior over D statistics.

    Attributes:
        count: The weight of the observations behind `mean` [].
        scatter: Their summed outer deviations, plus the prior's [D, D].
        freedom: `count`, plus the prior's weight in `scatter` [].
    """

    count: Array
    mean: Array
    scatter: Array
    freedom: Array


@record
class Router:
    """K components, which open from the front, and a window of W episodes, newest first.

    Attributes:
        absorbed: What each component knows of the episodes that have left the window [K, ...].
        statistics, weights: Of the window's inputs [W, N, D] and [W, N].
        owners: The component of each episode in the window [W].
        counts: The episodes that each component has had [K].
        opened: How many components are open [].
        overflowed: Whether a new one was ever wanted when there was no room [].
    """

    absorbed: Posterior
    statistics: Array
    weights: Array
    owners: Array
    counts: Array
    opened: Array
    overflowed: Array


def statistics_of(x: Array) -> Array:
    """Up to 32 numbers for each of N float inputs [N, D].

    An image gives its mean colour, and the log variance of each cosine coefficient of its 3x3
    patches: how coarse and how colourful it is. Other inputs are used as they are, or projected.
    """
    if x.ndim == 4 and min(x.shape[1:3]) >= 2 * _PATCH and x.shape[3] <= 3:
        rows, columns, channels = x.shape[1] // _PATCH, x.shape[2] // _PATCH, x.shape[3]
        patches = x[:, : rows * _PATCH, : columns * _PATCH]
        patches = patches.reshape(len(x), rows, _PATCH, columns, _PATCH, channels).swapaxes(2, 3)
        basis = np.kron(np.kron(_cosines(_PATCH), _cosines(_PATCH)), _cosines(channels))
        bands = exact_product(patches.reshape(len(x), rows * columns, -1), basis)
        return jnp.concatenate([jnp.log(bands.var(1) + 1e-5), x.mean((1, 2))], axis=1)
    x = x.reshape(len(x), -1)
    if x.shape[1] <= _MOST_STATISTICS:
        return x
    # RandomState's stream is frozen, so a stored router reads inputs the same way in any NumPy.
    projection = np.random.RandomState(0).normal(size=(x.shape[1], _MOST_STATISTICS))
    return exact_product(x, projection / math.sqrt(x.shape[1]))


def described(support: Batch) -> tuple[Array, Array]:
    """Each input's statistics and weight. A class's examples are alike, so they share a vote."""
    if support.mask.ndim > 1:
        return jax.vmap(described)(support)
    y = support.y.reshape(len(support.mask), -1)
    alike = ((y[:, None] == y[None]).all(2) & support.mask[None]).sum(1)
    statistics = statistics_of(as_float(support.x).astype(jnp.float32))
    return jnp.where(support.mask[:, None], statistics, 0), support.mask / (alike + 1.0)


def blank(size: int, capacity: int) -> Posterior:
    """So many posteriors over `size` statistics, which have observed nothing."""
    zero, mean = jnp.zeros(capacity), jnp.zeros((capacity, size))
    return Posterior(count=zero, mean=mean, scatter=jnp.zeros((capacity, size, size)), freedom=zero)


def newcomer(parent: Posterior) -> Posterior:
    """A new component's prior. It borrows its parent's covariance, worth D observations."""
    borrowed = jnp.float32(len(parent.mean))
    scatter = parent.scatter * borrowed / jnp.maximum(parent.freedom, 1e-20)
    return replace(parent, count=jnp.float32(0), scatter=scatter, freedom=borrowed)


def log_likelihood(posterior: Posterior, statistics: Array, weights: Array) -> Array:
    """The weighted log-likelihood [...] of episodes with `statistics` [..., N, D]."""
    each = log_predictive(posterior, statistics.reshape(weights.size, -1))
    return (each.reshape(weights.shape) * weights).sum(-1)


def observe(prior: Posterior, statistics: Array, weights: Array) -> Posterior:
    """The conjugate update on `statistics` [..., D], each counting for its weight [...]."""
    weights = weights.reshape(-1)
    rows, added = statistics.reshape(len(weights), -1), weights.sum()
    mean = exact_product(weights, rows) / jnp.maximum(added, 1e-20)
    deviations, shift = rows - mean[None], mean - prior.mean
    share = added / jnp.maximum(prior.count + added, 1e-20)
    within = exact_product(deviations.T * weights[None], deviations)
    return Posterior(
        count=prior.count + added,
        mean=prior.mean + share * shift,
        scatter=prior.scatter + within + prior.count * share * jnp.outer(shift, shift),
        freedom=prior.freedom + added,
    )


def log_predictive(posterior: Posterior, statistics: Array) -> Array:
    """The posterior predictive log density, a Student's t, of each row of `statistics` [N]."""
    size, freedom = len(posterior.mean), posterior.freedom + 1
    root = _root(posterior, (1 + 1 / jnp.maximum(posterior.count, 1)) / freedom)
    distances = _distances(root, statistics - posterior.mean[None])
    gammas = jax.lax.lgamma((freedom + size) / 2) - jax.lax.lgamma(freedom / 2)
    constant = gammas - size / 2 * jnp.log(freedom * jnp.pi) - jnp.log(jnp.diag(root)).sum()
    return constant - (freedom + size) / 2 * jnp.log1p(distances / freedom)


def empty(statistics: Array, *, capacity: int, window: int) -> Router:
    """A router with one open component, for episodes with `statistics` [N, D]."""
    return Router(
        absorbed=blank(statistics.shape[1], capacity),
        statistics=jnp.zeros((window, *statistics.shape)),
        weights=jnp.zeros((window, len(statistics))),
        owners=jnp.full(window, -1, jnp.int32),
        counts=jnp.zeros(capacity, jnp.int32),
        opened=jnp.int32(1),
        overflowed=jnp.bool(False),
    )


def log_likelihoods(router: Router, statistics: Array, weights: Array) -> Array:
    """Each component's weighted log-likelihood of an episode [K]. A closed one's is -inf."""
    slots = jnp.arange(len(router.counts))
    each = jax.vmap(lambda k: log_likelihood(_current(router, k), statistics, weights))
    return jnp.where(slots < router.opened, each(slots), -jnp.inf)


def route(
    router: Router, statistics: Array, weights: Array, concentration: Scalar
) -> tuple[Router, Array]:
    """Takes in one episode, whose component is then `router.owners[0]`.

    Also returns the nearest component that was open before. In a full mixture, that takes it.
    """
    slots = jnp.arange(len(router.counts))
    recent = (router.owners[None] == slots[:, None]).sum(1) + _LEAST_RECENT
    nearest = jnp.argmax(jnp.log(recent) + log_likelihoods(router, statistics, weights))
    router = _pushed(router, statistics, weights, nearest)
    parent = _current(router, nearest)
    members = router.owners == nearest
    evidence = novelty(parent, router.statistics, router.weights * members[:, None])
    odds = jnp.log(router.counts[nearest] / concentration)
    wanted = evidence.max() > jnp.maximum(odds, 0)
    leaving = members & (jnp.arange(len(members)) <= evidence.argmax())
    grown = replace(
        router,
        absorbed=trees.put(router.absorbed, router.opened, newcomer(parent)),
        owners=jnp.where(leaving, router.opened, router.owners),
        counts=router.counts.at[nearest].add(-leaving.sum()).at[router.opened].set(leaving.sum()),
        opened=router.opened + 1,
    )
    kept = replace(router, overflowed=router.overflowed | wanted)
    return trees.where(wanted & (router.opened < len(slots)), grown, kept), nearest


def _current(router: Router, component: Array) -> Posterior:
    weights = router.weights * (router.owners == component)[:, None]
    return observe(trees.take(router.absorbed, component), router.statistics, weights)


def _pushed(router: Router, statistics: Array, weights: Array, owner: Array) -> Router:
    """Puts an episode in the window, and has the oldest absorbed. An empty place has no weight."""
    last = router.owners[-1]
    grown = observe(trees.take(router.absorbed, last), router.statistics[-1], router.weights[-1])
    window = router.statistics, router.weights, router.owners
    statistics, weights, owners = jax.tree.map(
        lambda new, old: jnp.concatenate([new[None], old[:-1]]),
        (statistics, weights, owner),
        window,
    )
    return replace(
        router,
        absorbed=trees.put(router.absorbed, last, grown),
        statistics=statistics,
        weights=weights,
        owners=owners,
        counts=router.counts.at[owner].add(1),
    )


def novelty(whole: Posterior, statistics: Array, weights: Array) -> Array:
    """The log Bayes factor that the newest 1, 2, ... W episodes have a mean of their own [W].

    This is the two-sample test with a shared covariance, under Zellner's prior on the difference
    in means, whose spread is that of one observation.
    """
    counts = jnp.cumsum(weights.sum(1))
    sums = jnp.cumsum((weights[..., None] * (statistics - whole.mean[None, None])).sum(1), axis=0)
    g = jnp.maximum(counts * (whole.count - counts) / whole.count, 0)
    explained = jnp.minimum(_distances(_root(whole, 1.0), sums) / jnp.maximum(g, 1e-6), 1)
    fit = -(whole.count - 1) / 2 * jnp.log1p(-g / (1 + g) * explained)
    return fit - len(whole.mean) / 2 * jnp.log1p(g)


# On a CPU, a batched LAPACK call waits for the thread pool that it runs in, so two at once can
# deadlock. Under `vmap`, these two functions therefore loop.
@sequential_vmap
def _root(posterior: Posterior, scale: Scalar) -> Array:
    """The Cholesky factor of the scaled scatter, kept regular where a statistic never varies."""
    diagonal = jnp.diag(posterior.scatter)
    floor = _FLOOR * (diagonal + diagonal.mean()) + 1e-12
    return jnp.linalg.cholesky(scale * (posterior.scatter + jnp.diag(floor)))


@sequential_vmap
def _distances(root: Array, deviations: Array) -> Array:
    return jnp.square(solve_triangular(root, deviations.T, lower=True)).sum(0)


def _cosines(size: int) -> np.ndarray:
    return scipy.fft.dct(np.eye(size), norm="ortho")
