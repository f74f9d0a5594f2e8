"""Thresholds for saying "none of these" and "one of these", with no example withheld.

Novelty is half the squared distance to the nearest class's mean, and its threshold is a prediction
limit, from the scatter and from the distances at which examples arrived. A prediction set's cut is
the probability that the true class reaches for the chosen share of `held_out`'s examples.
"""

import math

import jax
import numpy as np
import scipy

from cljax.checks import InputError, Probability, rule_of
from cljax.methods.closed_form.analytic import compact
from cljax.methods.closed_form.fitting import ClosedForm, extras_of
from cljax.methods.closed_form.held_out import CHANCES, FEW_COLUMNS, outcomes_of
from cljax.methods.closed_form.two_ways import ratio
from cljax.types import State

_PRIOR_EXAMPLES = 5
_PRIOR_MOMENTS = np.array([0.98, 1.0])
"""The mean distance and squared distance, over the class's own, that few examples lean on."""


def novelty_threshold(state: State, share: float = 0.95) -> float:
    """The novelty that `share` of new inputs of the known classes stay below.

    The sums give the mean squared distance from a new input to its class's mean. How the distance
    to the nearest class is spread about that was measured as each example arrived, and gives a
    prediction limit by Student's t. It is infinite until some class has two examples.

    Examples:
        >>> import cljax
        >>> learner, batch = cljax.slda(3), cljax.testing.toy_batch(0, (500,))
        >>> state, _ = learner.step(None, learner.init(0, batch), batch)
        >>> novelty = cljax.novelty(state, cljax.testing.toy_batch(1, (2000,)).x)
        >>> bool(0.03 < np.mean(novelty > novelty_threshold(state)) < 0.08)
        True
    """
    rule_of(Probability).check("share", share)  # type: ignore[union-attr]
    extras = extras_of(state, "novelty_threshold")
    sums, marks = jax.device_get((extras.sums, extras.rule.marks))
    if sums.freedom == 0:
        return math.inf
    rows = sums.rows[sums.groups]
    square = sums.squares @ sums.units(marks) ** 2 / (sums.freedom * sums.mean_weight)
    square *= 1 + np.count_nonzero(rows) / rows.sum()

    count, own, nearest, nearest_square = sums.distances[sums.groups].sum(0, np.float64)
    moments = _PRIOR_MOMENTS
    if own > 0:
        measured = np.array([nearest * math.sqrt(count / own), nearest_square * count / own])
        moments = (measured + _PRIOR_EXAMPLES * moments) / (count + _PRIOR_EXAMPLES)
    deviation = math.sqrt(max(moments[1] - moments[0] ** 2, 0) * (1 + 1 / sums.freedom))
    distance = max(moments[0] + scipy.special.stdtrit(sums.freedom, share) * deviation, 0)
    return float(square * distance**2 / 2)


def probability_cut(state: State, coverage: float = 0.95) -> float:
    """The probability that the true class reaches for `coverage` of new inputs, but at most 1/2.

    The classes whose probability reaches it, with the likeliest one, make a prediction set
    (Sadinle, Lei and Wasserman, 2019). It is read from the margins that the temperature was fitted
    to, so it is an estimate, and not the guarantee that examples held out would give.

    Examples:
        >>> import cljax
        >>> learner, batch = cljax.slda(3), cljax.testing.toy_batch(0, (500,))
        >>> state, _ = learner.step(None, learner.init(0, batch), batch)
        >>> 0 < probability_cut(state, 0.99) < probability_cut(state, 0.9) <= 0.5
        True
    """
    rule_of(Probability).check("coverage", coverage)  # type: ignore[union-attr]
    if extras_of(state, "probability_cut").sums.overlapping:
        raise InputError("a prediction set holds one true label, and these examples have several")
    extras: ClosedForm = compact(state).extras
    rule, margins = jax.device_get((extras.rule, extras.solution.margins))
    if not margins.share.any() or extras.sums.freedom == 0:
        # Nothing is known of the spread. Calibrated probabilities fall below this at most so often.
        return (1 - coverage) / max(extras.classes - 1, 2)
    reached, _ = outcomes_of(margins, rule.link)(np.asarray(extras.solution.sharpness))
    logs, cuts = np.log(np.maximum(reached, 1e-30)), np.linspace(-14, math.log(0.5), 57)
    below = CHANCES.cumsum() - CHANCES / 2
    shares = margins.share
    if extras.features.columns < FEW_COLUMNS:  # Examples may also stray towards other near rivals.
        behind = ratio(margins.rival[:, None] - margins.scores, margins.deviation[:, None])
        shares = shares * np.sqrt(1 + (margins.is_other * np.exp(-2 * behind.clip(0))).sum(1))
    missed = shares @ [np.interp(cuts, row, below) for row in logs]
    return math.exp(np.interp(1 - coverage, missed, cuts))
