"""Calibrates probabilities on examples that were never held out, from the sums alone.

A head works out the mean scores that new examples of each class would get, and the pooled variance
of each difference of scores. An example is taken to lie a normally distributed way along the line
from its class to that class's nearest rival, and a temperature is fitted to such examples (Guo et
al., 2017). So it is the same for any order and any batches, and subtraction undoes it too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cljax.methods.closed_form.two_ways import Values, library_of, ratio, repeated
from cljax.types import record

PROBES = 256
"""The most classes whose margins are worked out, which keeps memory linear in the classes."""

_NODES = np.linspace(4, -4, 25, dtype=np.float32)
CHANCES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
"""How likely an example is to lie at each of T places, from the worst to the best."""

_WIDEST_UNIT = 30
"""One far class must not set the scale on which the temperature is sought."""

_DOUBT = 0.05
"""As in Platt (1999), few examples never prove certainty."""


@dataclass(frozen=True)
class Spread:
    """How far real examples stray, beyond what the pooled variance says.

    The values were chosen on validation data of texts, images and tables.

    Attributes:
        crowding: The pooled variance along a line is an average over C classes, and most of it is
            due to the two at its ends. So theirs is larger, by `crowding` (C / 2 - 1) times it.
        widest: The most that this adds to a deviation, in units of the mean gap between classes.
        lift: What is added to the other classes' scores, in their own deviations.
        skew: What multiplies the pooled variance.
    """

    crowding: float
    widest: float
    lift: float
    skew: float = 1.0


OF_REGRESSIONS = Spread(crowding=1.5, widest=0.9, lift=0.8)
OF_DISTANCES = Spread(crowding=1.0, widest=0.5, lift=1.7)
OF_QUADRATICS = Spread(crowding=0.25, widest=0.35, lift=1.3)


FEW_COLUMNS = 32
"""So few leave a class no directions of its own, so it strays as the pooled variance says. But on
random features, most of its examples then score nearly alike, and a few far worse."""
OF_COLUMNS = Spread(crowding=0.3, widest=0.5, lift=0.0)
OF_LIFTED_COLUMNS = Spread(crowding=1.0, widest=0.9, lift=0.0, skew=1.9)


@record
class Margins:
    """How new examples of P classes would score.

    Attributes:
        share: The class's share of the examples, or 0 for an empty place [P].
        own, rival: The mean scores for their own class, and for its nearest rival [P].
        deviation: The standard deviation of the difference [P].
        scores: The scores for every slot [P, K].
        is_other: Which of those are of neither class [P, K].
    """

    share: Values
    own: Values
    rival: Values
    deviation: Values
    scores: Values
    is_other: Values


def no_margins(like: Values) -> Margins:
    """Those of no example, given any floats [K]."""
    xp, empty = library_of(like), library_of(like).zeros_like(like[:PROBES])
    scores = xp.outer(empty, like)
    return Margins(
        share=empty,
        own=xp.zeros_like(empty),
        rival=xp.zeros_like(empty),
        deviation=xp.zeros_like(empty),
        scores=scores,
        is_other=scores > 0,
    )


def probes_of(seen: Values) -> Values:
    """The slots whose margins are worked out [P]."""
    return library_of(seen).argsort(~seen, stable=True)[:PROBES]


def margins_of(means: Values, variances: Values, shares: Values, spread: Spread) -> Margins:
    """Finds each probed class's nearest rival, and how far its examples stray towards it.

    Args:
        means: The mean scores of new examples of the classes that `probes_of` gives [P, K].
        variances: The pooled variance of such a class's score less each slot's [P, K].
        shares: Each slot's share of the examples [K].
    """
    xp, seen, dtype = library_of(means), shares > 0, shares.dtype
    probes, each, slots = probes_of(seen), xp.arange(len(means)), xp.arange(len(seen))
    means, variances = means.astype(dtype), xp.maximum(variances, 0).astype(dtype)
    is_pair = seen & seen[probes, None] & (probes[:, None] != slots)
    own, rivals = means[each, probes], xp.where(is_pair, means, -np.inf).argmax(1)
    gap = ratio((is_pair * abs(own[:, None] - means)).sum(), is_pair.sum(dtype=dtype))

    pooled, widest = spread.skew * variances[each, rivals], (spread.widest * gap) ** 2
    crowded = pooled * spread.crowding * xp.maximum(seen.sum(dtype=dtype) / 2 - 1, 0)
    return Margins(
        share=is_pair.any(1) * ratio(shares[probes], shares[probes].sum()),
        own=own,
        rival=means[each, rivals],
        deviation=xp.sqrt(pooled + widest * ratio(crowded, crowded + widest)),
        scores=means + spread.lift * xp.sqrt(variances),
        is_other=is_pair & (slots != rivals[:, None]),
    )


def outcomes_of(
    margins: Margins, link: Callable[[Values], Values]
) -> Callable[[Values], tuple[Values, Values]]:
    """Takes a sharpness to the true class's probability [P, T], and the slope of its logarithm."""
    xp, swings = library_of(margins.own), margins.deviation[:, None] * _NODES / 2
    own, rival = link(margins.own[:, None] - swings), link(margins.rival[:, None] + swings)
    others = xp.where(margins.is_other, link(margins.scores), own.min(1, keepdims=True))
    best = others.max(1, keepdims=True)
    logits = xp.stack([own, rival, xp.broadcast_to(best, own.shape)])
    others, logits = others - best, logits - logits.max(0)

    def outcomes(sharpness: Values) -> tuple[Values, Values]:
        of_own, of_rival, of_best = xp.exp(sharpness * logits)
        relative = margins.is_other * xp.exp(sharpness * others)
        of_others = of_best * relative.sum(1, keepdims=True)
        total = of_own + of_rival + of_others
        slope = of_rival * (logits[0] - logits[1]) + of_others * (logits[0] - logits[2])
        slope -= of_best * (relative * others).sum(1, keepdims=True)
        return of_own / total, slope / total

    return outcomes


def sharpness_of(margins: Margins, link: Callable[[Values], Values], examples: Values) -> Values:
    """One over the temperature with the least cross-entropy."""
    xp, outcomes = library_of(margins.own), outcomes_of(margins, link)
    gaps = link(margins.own + margins.deviation) - link(margins.rival)
    narrowest = gaps.min(where=(gaps > 0) & (margins.share > 0), initial=np.inf)
    unit = xp.minimum(margins.share @ gaps, _WIDEST_UNIT * narrowest)
    unit = xp.where(unit > 1e-20, unit, 1)
    doubt = unit * _DOUBT / (examples + 2)

    def halve(turn: Values, log: Values) -> Values:
        slope = margins.share @ outcomes(xp.exp(log) / unit)[1] @ CHANCES
        return log + xp.sign(slope - doubt) * 2 * 0.5**turn

    return xp.exp(repeated(12, halve, xp.ones_like(unit))) / unit
