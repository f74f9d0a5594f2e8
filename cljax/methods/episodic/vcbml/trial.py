"""Deciding, at a stage boundary, whether the new data need a component of their own.

Responsibilities alone never open one: a random newcomer loses to any trained component, and a
copy ties with its original. So a copy of the best-fitting component gets a short trial. A new
component opens if the copy's gain on held-out episodes outweighs the CRP's odds against it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cljax import crp, gaussian, parts, trees
from cljax.checks import InputError
from cljax.crp import Mixture
from cljax.gaussian import Gaussian
from cljax.types import Array, Episode, Info, Key, Scalar, Tree

LEAST_STEPS = 6


def hold_trial(
    key: Key,
    mix: Mixture,
    sample: Episode,
    *,
    measure: Callable[[Key, Gaussian, Episode], tuple[Array, Gaussian]],
    optimizer: parts.Optimizer,
    prior_log_variance: Scalar,
    concentration: Scalar,
    caution: Scalar,
    margin: Scalar,
) -> tuple[Mixture, Array, Info]:
    """Returns the mixture, the component that the stage should start on, and the evidence.

    The trial's weights are thrown away, so it gives the method no extra training.

    Args:
        sample: Meta-batches of the new stage. The last third is held out.
        measure: (key, q, episodes) -> the queries' log-likelihood, and the outer gradient.
        caution: How many standard errors to take off the gain.
        margin: What to take off it for each query, since more training helps on old data too.
    """
    steps = trees.length(sample)
    if steps < LEAST_STEPS:
        raise InputError(
            f"a stage's trial needs at least {LEAST_STEPS} meta-batches, to hold two out, but has "
            f"{steps}: raise trial_episodes or the episodes in a stage"
        )
    batches = trees.keys_for(key, steps), sample
    held_from = steps - steps // 3

    def rehearse(q: Gaussian, first: Array) -> Array:
        """Trains from batch `first` up to the held-out ones, and scores those."""

        def visit(index: Array, carry: tuple[Gaussian, Tree, Array]) -> Tree:
            q, opt_state, scores = carry
            key, episodes = trees.take(batches, index)
            score, gradient = measure(key, q, episodes)
            moved, opt_state = parts.update(optimizer, q, opt_state, gradient)
            q = trees.where(index < held_from, moved, q)
            return q, opt_state, scores.at[index].set(score)

        start = q, optimizer.init(q), jnp.zeros(steps)
        return jax.lax.fori_loop(first, steps, visit, start)[2][held_from:]

    capacity = len(mix.counts)

    def best_of(scores: Array) -> Array:
        return jnp.argmax(jnp.where(mix.is_open, scores[:capacity].sum(1), -jnp.inf))

    def contend(turn: Array, scores: Array) -> Array:
        # One loop scores the open components and then the copy, so the network compiles once.
        is_copy = turn == mix.is_open.sum()
        q = trees.take(mix.posterior, jnp.where(is_copy, best_of(scores), turn))
        result = rehearse(q, jnp.where(is_copy, 0, held_from))
        return scores.at[jnp.where(is_copy, capacity, turn)].set(result)

    trained = mix.counts.sum() > 0  # The first stage takes the first component with no trial.
    turns = jnp.where(trained, mix.is_open.sum() + 1, 0)
    scores = jax.lax.fori_loop(0, turns, contend, jnp.zeros((capacity + 1, steps - held_from)))
    best = best_of(scores)
    gains = scores[capacity] - scores[best]
    error = gains.std(ddof=1) * len(gains) ** 0.5
    chances = crp.predictive(mix.counts, concentration)
    odds = jnp.where(trained, jnp.log(chances[best] / chances[-1]), 0)
    doubt = caution * error + margin * sample.query.mask[held_from:].sum()
    wanted = trained & (gains.sum() - doubt > odds)

    parent = trees.take(mix.posterior, best)
    grown, room = crp.open_component(mix, parent, gaussian.around(parent.mean, prior_log_variance))
    chosen = jnp.where(wanted & room, mix.is_open.sum(), best)
    info = {
        "component": chosen,
        "opened": wanted & room,
        "mixture_full": wanted & ~room,
        "trial_gain": gains.sum(),
        "trial_error": error,
        "trial_odds": odds,
    }
    return trees.where(wanted, grown, mix), chosen, info
