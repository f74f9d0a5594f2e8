"""Noticing, with no stage boundary, that the latest episodes come from no open component.

Responsibilities alone never open a component: a random newcomer loses to any trained one, and a
copy ties with its original. So two running tests look for a change. One compares the latest
inputs with those of their nearest component. The other notices domains that differ only in their
labels, by the losses that even the best component has on them.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax import trees
from cljax.methods.episodic import input_model
from cljax.methods.episodic.input_model import Posterior
from cljax.types import Array, record

_WINDOW = 16
"""The latest episodes whose inputs are tested."""
_LEAST_LOSSES, _MOST_LOSSES = 20, 100
"""The episodes that a component's usual loss needs, and those that it is a mean over."""
FIRST_EPISODES = 100
"""Before so many, the prior's odds are so short that a few hard episodes would beat them."""
_MOST_DEVIATIONS = 2.0
"""Losses have a long tail, so no one episode counts for more."""


@record
class Window:
    """The inputs of the last W episodes, newest first.

    Attributes:
        means: Each episode's mean statistics [W, D].
        weights: The observations that each mean is worth [W].
        owners: The component that was nearest to each [W].
    """

    means: Array
    weights: Array
    owners: Array


@record
class Watch:
    """All that the two tests keep. One that has seen nothing is all zeros.

    Attributes:
        window: None, if the components have no model of their inputs.
        count, mean, variance: Of each component's recent losses [K].
        surprise: The cumulative sum of unusual losses [].
        overflowed: Whether a component was ever wanted when there was no room [].
    """

    window: Window | None
    count: Array
    mean: Array
    variance: Array
    surprise: Array
    overflowed: Array


def new_watch(components: int, inputs: Posterior | None) -> Watch:
    window, zeros = None, jnp.zeros(components)
    if inputs is not None:
        means = jnp.zeros((_WINDOW, inputs.mean.shape[1]))
        window = Window(means=means, weights=jnp.zeros(_WINDOW), owners=jnp.zeros(_WINDOW, "int32"))
    nothing = {"surprise": jnp.zeros(()), "overflowed": jnp.bool(False)}
    return Watch(window=window, count=zeros, mean=zeros, variance=zeros, **nothing)


def restarted(watch: Watch, component: Array) -> Watch:
    """The watch once `component` has taken on new data, to which nothing earlier compares."""
    count, window = watch.count.at[component].set(0), trees.zeros_like(watch.window)
    return replace(watch, window=window, count=count, surprise=jnp.zeros(()))


def with_inputs(window: Window, statistics: Array, weights: Array, owners: Array) -> Window:
    """Puts a meta-batch's `statistics` [E, N, D] in the window. One of no weight is padding."""
    totals = weights.sum(1)
    means = (weights[..., None] * statistics).sum(1) / jnp.maximum(totals, 1e-20)[:, None]
    new = Window(means=means, weights=totals, owners=owners.astype("int32"))
    both = trees.concatenate(trees.take(new, slice(None, None, -1)), window)
    is_padding = jnp.append(totals[::-1] == 0, jnp.zeros(_WINDOW, bool))
    return trees.take(both, jnp.argsort(is_padding, stable=True)[:_WINDOW])


def input_surprise(window: Window, nearest: Posterior) -> tuple[Array, Posterior]:
    """The log Bayes factor that the newest episodes are new, and the input model that they found.

    Args:
        nearest: The input model of the newest episode's owner, which has observed the window.
    """
    weights = jnp.where(window.owners == window.owners[0], window.weights, 0)
    evidence = input_model.novelty(nearest, window.means[:, None], weights[:, None])
    leaving = jnp.where(jnp.arange(_WINDOW) <= evidence.argmax(), weights, 0)
    mean = trees.exact_product(leaving, window.means) / jnp.maximum(leaving.sum(), 1e-20)
    return evidence.max(), replace(input_model.newcomer(nearest), count=leaving.sum(), mean=mean)


def with_losses(watch: Watch, losses: Array, adapted: Array, eta: Array) -> Watch:
    """Takes in a meta-batch's losses [E, K], of the components that `adapted` [E, K].

    With z the least of their losses on an episode, each in its own component's deviations::

        surprise <- max(0, surprise + min(z, 2) - 1 / 2)

    That is the log-likelihood ratio for a rise of one deviation, since its likeliest start.
    """
    offsets = losses - watch.mean[None]
    deviations = offsets * jax.lax.rsqrt(watch.variance + 1e-12)[None]
    deviations = jnp.where(watch.count[None] >= _LEAST_LOSSES, deviations, 0)
    least = jnp.min(deviations, axis=1, where=adapted, initial=_MOST_DEVIATIONS)
    gains = jnp.where(eta.any(1), least - 1 / 2, 0)
    surprise, _ = jax.lax.scan(lambda s, g: (jnp.maximum(s + g, 0), None), watch.surprise, gains)

    # While a change is suspected, the usual loss stays what it was.
    weights = jnp.where(watch.surprise > 0, 0, eta)
    added = weights.sum(0)
    count = jnp.minimum(watch.count + added, jnp.maximum(_MOST_LOSSES, added))
    rates = weights / jnp.maximum(count, 1e-20)[None]
    shift = (rates * offsets).sum(0)
    earlier = (1 - rates.sum(0)) * (watch.variance + shift**2)
    variance = jnp.maximum(earlier, 0) + (rates * (offsets - shift[None]) ** 2).sum(0)
    mean = watch.mean + shift
    return replace(watch, count=count, mean=mean, variance=variance, surprise=surprise)
