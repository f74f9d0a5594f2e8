"""Chooses a ridge and calibrates probabilities on held-out training examples that are gone.

The sketches give the mean and covariance of each class's held-out scores under any head. Scores are
drawn from a Laplace distribution with those moments, and stand in for the real ones: a temperature
is fitted to them (Guo et al., 2017), and their cross-entropy at that temperature judges the ridge.
A Gaussian would have too few gross mistakes, and so give overconfident probabilities.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cljax.methods.closed_form.heads import Head, LinearRule, Rule
from cljax.methods.closed_form.sufficient import (
    SKETCHES,
    Moments,
    Statistics,
    moments_of,
    standardised,
)
from cljax.trees import exact_product
from cljax.types import Array, record

DECADES = 4
"""How many powers of ten a search may move from where it starts."""

_FEWEST_HELD_OUT = 10
_SHARPNESS = 6.0
"""The gap between the logits of a class's mean, when too few examples are held out to fit it."""


@record
class Solution:
    """All that predictions need, beside the feature map.

    Attributes:
        seen: Whether each class has an example [C].
        ridge: The ridge that `head` was fitted with.
        sharpness: One over the temperature.
        units: A centre and a weight [M] that standardise the features, if the learner does so.
    """

    head: Head
    seen: Array
    ridge: Array
    sharpness: Array
    units: tuple[Array, Array] | None = None

    def scaled(self, h: Array) -> Array:
        return h if self.units is None else (h - self.units[0][None]) * self.units[1][None]

    def logits(self, h: Array) -> Array:
        h = self.scaled(h)
        return seen_only(self.seen, self.sharpness * self.head.link(self.head.scores(h)))


@record
class _HeldOut:
    """The held-out fold, as far as its sums tell of it.

    Attributes:
        examples: Made-up features with each class's mean and covariance [C, SKETCHES, M].
        noise: Made-up deviations from a class's mean, with the pooled covariance [SKETCHES, M].
        weights: Each class's share of the loss [C].
        size: How many distinct examples it holds of the classes that can be judged.
    """

    examples: Array
    noise: Array
    weights: Array
    size: Array


def seen_only(seen: Array, logits: Array) -> Array:
    """Logits [N, C] that stay finite, but give a probability of 0 to each class not `seen` [C]."""
    kept = jax.lax.stop_gradient(logits)
    top = kept.max(1, where=seen[None], initial=-jnp.inf, keepdims=True)
    bottom = (kept - top).min(1, where=seen[None], initial=0, keepdims=True)
    return jnp.where(seen[None], logits - top, 2 * bottom - 120)


def solution_of(
    statistics: Statistics, rule: Rule, marks: Array | None, *, start: float
) -> Solution:
    """Fits `rule` to flushed statistics. If its ridge is 0, a search begins at `start`."""
    if marks is not None:
        statistics, centre, weight = standardised(statistics, marks)
        return replace(solution_of(statistics, rule, None, start=start), units=(centre, weight))
    ridge, sharpness, shortfall = _searched(statistics, rule, start)
    moments = moments_of(statistics, folds=2)

    def attempt(carry: tuple[Head, Array, Array]) -> tuple[Head, Array, Array]:
        head, _ = rule.fit(moments, ridge * 10 ** carry[1], shortfall=shortfall)
        return head, carry[1] + 1, _gap(head, moments)

    def failed(carry: tuple[Head, Array, Array]) -> Array:
        """Rounding can leave a matrix indefinite. A larger ridge mends it."""
        return ~jnp.isfinite(carry[2]) & (carry[1] <= 2 * DECADES)

    shapes = jax.eval_shape(lambda: rule.fit(moments, ridge, shortfall=shortfall)[0])
    first = jax.tree.map(jnp.zeros_like, shapes), jnp.float32(0), jnp.float32(jnp.nan)
    head, attempts, gap = jax.lax.while_loop(failed, attempt, first)
    return Solution(
        head=head,
        seen=moments.counts > 0,
        ridge=ridge * 10 ** (attempts - 1),
        sharpness=sharpness / gap,
    )


def _searched(statistics: Statistics, rule: Rule, start: float) -> tuple[Array, Array, Array]:
    """The ridge, and the sharpness and shortfall that go with it.

    The search walks downhill through the powers of ten, so most cost nothing, and ends at the foot
    of the parabola through the best one and its neighbours. Each step from `start` must gain a nat
    over the whole fold, which keeps a small fold's noise from steering it.
    """
    moments = moments_of(statistics, folds=1)
    held_out = _held_out(statistics, rule.balance if isinstance(rule, LinearRule) else True)
    powers = jnp.arange(-DECADES - 1, DECADES + 2, dtype=jnp.float32)
    centre, around = jnp.where(rule.ridge > 0, rule.ridge, start), jnp.array([0, -1, 1])
    allowed = abs(powers) <= jnp.where(rule.ridge > 0, 0, DECADES)
    allowed &= held_out.size >= _FEWEST_HELD_OUT

    def best(trials: Array) -> Array:
        costs = trials[:, 0] + abs(powers) / jnp.maximum(held_out.size, 1)
        return jnp.where(jnp.isfinite(costs).any(), costs.argmin(), DECADES + 1)

    def remaining(carry: tuple[Array, Array]) -> Array:
        return carry[1][best(carry[0]) + around]

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        place = best(carry[0]) + around[remaining(carry).argmax()]
        head, shortfall = rule.fit(
            moments, centre * 10 ** powers[place], shortfall=jnp.float32(0), noise=held_out.noise
        )
        trial = jnp.stack([*_calibrated(head, moments, held_out), jnp.log1p(shortfall)])
        trial = jnp.where(jnp.isfinite(trial).all(), trial, carry[0][place])
        return carry[0].at[place].set(trial), carry[1].at[place].set(False)

    untried = jnp.tile(jnp.float32([np.inf, np.log(_SHARPNESS), 0]), (len(powers), 1))
    trials, _ = jax.lax.while_loop(lambda c: remaining(c).any(), advance, (untried, allowed))
    middle, below, above = trials[best(trials) + around]
    slope, bend = (above - below) / 2, above - 2 * middle + below
    refines = jnp.isfinite(bend[0]) & (bend[0] > 1e-4)
    shift = jnp.where(refines, jnp.clip(-slope[0] / bend[0], -0.5, 0.5), 0)
    _, log_sharpness, log_shortfall = middle + shift * slope + shift**2 * bend / 2
    ridge = centre * 10 ** (powers[best(trials)] + shift)
    return ridge, jnp.exp(log_sharpness), jnp.maximum(jnp.expm1(log_shortfall), 0)


def _held_out(statistics: Statistics, balance: Array | bool) -> _HeldOut:
    fitted, counts = jnp.maximum(statistics.counts, 0).astype(jnp.float32)
    signs = statistics.signs.astype(jnp.float32)
    means = statistics.sums.over(1) / jnp.maximum(counts, 1)[:, None]
    # Copies of an input share their signs. If there are many, the signs' sums show it.
    squares = (signs**2).mean(1)
    squares = jnp.maximum(jnp.where(squares > 2 * counts, squares, counts), 1)
    deviations = statistics.sketches - signs[:, :, None] * means[:, None]
    deviations /= jnp.sqrt(squares)[:, None, None]
    distinct = counts**2 / squares
    freedom = jnp.maximum(jnp.maximum(distinct - 1, 0).sum(), 1)
    judged = jnp.where(fitted > 0, distinct, 0)
    weights = jnp.where(balance, judged / (judged + 2), jnp.where(fitted > 0, counts, 0))
    return _HeldOut(
        examples=means[:, None] + deviations,
        noise=(deviations * jnp.sqrt(distinct / freedom)[:, None, None]).sum(0),
        weights=weights / jnp.maximum(weights.sum(), 1e-9),
        size=jnp.where((judged > 0).sum() > 1, judged.sum(), 0),
    )


def _calibrated(head: Head, moments: Moments, held_out: _HeldOut) -> tuple[Array, Array]:
    """The least cross-entropy of the held-out fold, and the log of the sharpness that gives it."""
    classes, seen = len(moments.counts), moments.counts[None, None] > 0
    scores = head.scores(jax.lax.collapse(held_out.examples, 0, 2)).reshape(classes, SKETCHES, -1)
    means = scores.mean(1, keepdims=True)
    draws = means + exact_product(jnp.asarray(_laplace_mixing(classes))[None], scores - means)
    logits = head.link(draws) / _gap(head, moments)
    logits -= logits.mean(2, where=seen, keepdims=True)
    # As in Platt (1999), a finite fold never justifies certainty.
    doubt = 1 / (held_out.size + 2)
    own = (1 - doubt) * jnp.diagonal(logits, axis1=0, axis2=2).T

    def loss(log_sharpness: Array) -> Array:
        sharpness = jnp.exp(log_sharpness)
        losses = jax.nn.logsumexp(sharpness * logits, 2, where=seen) - sharpness * own
        return jnp.where(held_out.weights > 0, held_out.weights * losses.mean(1), 0).sum()

    def halve(step: Array, point: Array) -> Array:
        slope = jax.jvp(loss, (point,), (jnp.ones_like(point),))[1]
        return point - jnp.sign(slope) * jnp.float32(2.5 * 0.5**step)

    found = jax.lax.fori_loop(0, 14, halve, jnp.float32(np.log(_SHARPNESS)))
    return loss(found), found


def _gap(head: Head, moments: Moments) -> Array:
    """How far a class's mean scores above the average class. Sharpness is measured against it."""
    seen, logits = moments.counts > 0, head.link(head.scores(moments.means))
    pairs, classes = jnp.outer(seen, seen), jnp.maximum(seen.sum(), 1)
    gap = jnp.where(pairs, jnp.diag(logits)[:, None] - logits, 0).sum() / classes**2
    return jnp.where(gap <= 1e-20, 1, gap)


def _laplace_mixing(classes: int) -> np.ndarray:
    """Takes a class's `SKETCHES` deviations to Laplace draws of the same covariance [K, SKETCHES].

    Such a draw is a Gaussian one whose variance is scaled by an exponential variable.
    """
    pairs = min(max(2048 // classes, 8), 256)
    variances = -np.log((np.arange(pairs) + 0.5) / pairs)
    normal = np.random.RandomState(0).standard_normal((pairs, SKETCHES))
    half = normal * np.sqrt(variances)[:, None]
    half *= np.sqrt(pairs / (half**2).sum())
    return np.concatenate([half, -half]).astype(np.float32)
