"""Deciding, at a stage boundary, whether the new data need a component of their own.

Responsibilities alone never open one: a random newcomer loses to any trained component, and a
copy ties with its original. So a copy of the best-fitting component gets a short trial. A new
component opens if the copy's gain on held-out episodes outweighs the CRP's odds against it.
The gain is in the likelihood of their inputs and of their labels. More training helps with the
labels of old data too, so that part must pass a margin.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cljax import crp, gaussian, parts, trees
from cljax.checks import InputError
from cljax.crp import Mixture
from cljax.gaussian import Gaussian
from cljax.methods.episodic import input_model
from cljax.types import Array, Episode, Info, Key, Scalar, Tree

LEAST_STEPS = 6


def hold_trial(
    key: Key,
    mix: Mixture,
    inputs: input_model.Posterior | None,
    sample: Episode,
    *,
    measure: Callable[[Key, Gaussian, Episode], tuple[Array, Gaussian]],
    optimizer: parts.Optimizer,
    prior_log_variance: Scalar,
    concentration: Scalar,
    input_scale: Scalar,
    caution: Scalar,
    margin: Scalar,
) -> tuple[Mixture, Tree, Array, Info]:
    """Returns the mixture, its input models, the component to start the stage on, and the evidence.

    The trial's weights are thrown away, so it gives the method no extra training.

    Args:
        sample: Meta-batches of the new stage. The last third is held out.
        measure: (key, q, episodes) -> the queries' log-likelihood, and the outer gradient.
        caution: How many standard errors to take off the gain.
        margin: What to take off the labels' gain for each query.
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

    capacity, trained = len(mix.counts), mix.counts.sum() > 0
    fits, founders = _input_fits(inputs, sample, held_from, capacity)
    fits = input_scale * fits
    chances = crp.predictive(mix.counts, concentration)

    def best_of(scores: Array) -> Array:
        return jnp.argmax(jnp.where(mix.is_open, (scores[:capacity] + fits[0]).sum(1), -jnp.inf))

    def odds_of(best: Array) -> Array:
        return jnp.where(trained, jnp.log(chances[best] / chances[-1]), 0)

    def is_clear(gains: Array, best: Array, less: Scalar = 0) -> Array:
        return gains.sum() - caution * _error(gains) - less > odds_of(best)

    def by_inputs(best: Array) -> Array:
        gains = fits[1, best] - fits[0, best]
        return (gains.sum() > 0) & is_clear(gains, best)

    def contend(turn: Array, scores: Array) -> Array:
        # One loop scores the open components and then the copy, so the network compiles once.
        is_copy, best = turn == mix.is_open.sum(), best_of(scores)
        q = trees.take(mix.posterior, jnp.where(is_copy, best, turn))
        decided = by_inputs(best)  # Then the copy need not train.
        result = rehearse(q, jnp.where(is_copy, jnp.where(decided, steps, 0), held_from))
        result = jnp.where(is_copy & decided, scores[best], result)
        return scores.at[jnp.where(is_copy, capacity, turn)].set(result)

    turns = jnp.where(trained, mix.is_open.sum() + 1, 0)  # The first stage needs no trial.
    scores = jax.lax.fori_loop(0, turns, contend, jnp.zeros((capacity + 1, steps - held_from)))
    best = best_of(scores)
    of_inputs = jnp.where(trained, fits[1, best] - fits[0, best], 0)
    gains = scores[capacity] - scores[best] + of_inputs
    expected = margin * sample.query.mask[held_from:].sum()
    wanted = trained & (by_inputs(best) | is_clear(gains, best, expected))

    parent, slot = trees.take(mix.posterior, best), mix.is_open.sum()
    grown, room = crp.open_component(mix, parent, gaussian.around(parent.mean, prior_log_variance))
    inputs = trees.where(wanted & room, trees.put(inputs, slot, trees.take(founders, best)), inputs)
    chosen = jnp.where(wanted & room, slot, best)
    info = {
        "component": chosen,
        "opened": wanted & room,
        "mixture_full": wanted & ~room,
        "trial_gain": gains.sum(),
        "trial_error": _error(gains),
        "trial_odds": odds_of(best),
    }
    return trees.where(wanted, grown, mix), inputs, chosen, info


def _error(gains: Array) -> Array:
    return gains.std(ddof=1) * len(gains) ** 0.5


def _input_fits(inputs: Tree, sample: Episode, held_from: int, capacity: int) -> tuple[Array, Tree]:
    """The input models' log-likelihoods of each held-out meta-batch, and newcomers' models.

    The first [2, K, held] has the components, and then a newcomer from each that saw the rest.
    """
    if inputs is None:
        return jnp.zeros((2, capacity, trees.length(sample) - held_from)), None
    statistics, weights = input_model.described(sample.support)
    data = statistics, weights * parts.is_real(sample)[..., None]
    seen, held = trees.take(data, slice(held_from)), trees.take(data, slice(held_from, None))
    founders = jax.vmap(lambda p: input_model.observe(input_model.newcomer(p), *seen))(inputs)
    score = jax.vmap(lambda posterior: input_model.log_likelihood(posterior, *held).sum(1))
    return jnp.stack([score(inputs), score(founders)]), founders
