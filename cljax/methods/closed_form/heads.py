"""The classifiers that follow from class means and scatter.

Each also works out how it would score new examples, which `held_out` turns into a temperature. Two
things make them score worse than the examples that were learnt. A mean of n examples is off by
1 / n of their covariance. And a fit that spends d of the scatter's f degrees of freedom meets
deviations f / (f - d) times as large as those that it was fitted to.
"""

from dataclasses import field, replace
from typing import Literal

import jax
import numpy as np

from cljax.methods.closed_form import held_out
from cljax.methods.closed_form.feature_map import on_sphere
from cljax.methods.closed_form.held_out import OF_DISTANCES, OF_QUADRATICS, OF_REGRESSIONS, Margins
from cljax.methods.closed_form.inverse import Centred, Inverse
from cljax.methods.closed_form.sufficient import Sums
from cljax.methods.closed_form.two_ways import Values, inverse_root, library_of, mapped, ratio
from cljax.types import record

_USUAL_DIMENSIONS = 50
"""How many directions the examples are taken to vary in, when no scatter is kept."""

_BLEND, _FEW_EXAMPLES = 2 / 3, 200
"""The class means' part in a balanced regression, and the examples in a class past which it fades.
Both were chosen on validation data."""

_MOST_UPDATES = 1024
"""Beyond this many examples a full solve is no slower, and it clears the updates' rounding."""

_STEEPNESS = 10
"""For several labels: the logits between a score of 0 and the mean score of a label's examples."""


@record
class Rule:
    """The settings of a solve. The learners' docstrings describe them.

    Attributes:
        kind: "labels" is "regression" with several labels an example.
        ridge: 0 if it is to be chosen.
        marks: The features to standardise [M], for a learner that can.
    """

    kind: Literal["cosine", "discriminant", "regression", "labels", "quadratic"] = field(
        metadata={"static": True}
    )
    ridge: Values = 0.0
    balance: Values = True
    off_diagonal: Values = 0.0
    pooling: Values = 0.0
    marks: Values = None

    def link(self, scores: Values) -> Values:
        """A regression's scores resemble probabilities, so take a logarithm that allows s <= 0."""
        return library_of(scores).arcsinh(4 * scores) if self.kind == "regression" else scores


@record
class Solution:
    """All that predictions need, beside the feature map and the means.

    Attributes:
        seen: Whether each slot has an example [K].
        centre, units: Features are scored as (h - centre) units [M].
        weights: A row for each slot [K, M], or for "quadratic" a whitening [K, M, M].
        offset: What is added to the scores [K].
        ridge: The ridge that they were fitted with.
        sharpness: One over the temperature.
        updates: How many more examples may come or go before the next full solve.
    """

    seen: Values
    centre: Values
    units: Values
    weights: Values
    offset: Values
    ridge: Values
    sharpness: Values
    updates: Values
    margins: Margins

    def scores(self, rule: Rule, means: Values, h: Values) -> Values:
        """For features [N, M], a score for each slot [N, K]."""
        if rule.kind == "quadratic":
            whitened = h @ self.weights - means[:, None] @ self.weights
            return -(whitened * whitened).sum(2).T
        h = (h - self.centre) * self.units
        return (on_sphere(h) if rule.kind == "cosine" else h) @ self.weights.T + self.offset


def no_solution(sums: Sums, rule: Rule) -> Solution:
    """That of no example."""
    xp, (slots, width), dtype = library_of(sums.means), sums.means.shape, sums.means.dtype
    return Solution(
        seen=xp.zeros(slots, bool),
        centre=xp.zeros(width, dtype),
        units=xp.zeros(width, dtype),
        weights=xp.zeros(
            (slots, width, width) if rule.kind == "quadratic" else (slots, width), dtype
        ),
        offset=xp.zeros(slots, dtype),
        ridge=xp.zeros((), dtype),
        sharpness=xp.zeros((), dtype),
        updates=xp.zeros((), dtype),
        margins=held_out.no_margins(xp.zeros(slots, dtype)),
    )


def seen_only(seen: Values, logits: Values) -> Values:
    """Logits [N, C] that stay finite, but give a probability of 0 to each class not `seen` [C]."""
    xp = library_of(logits)
    kept = logits if xp is np else jax.lax.stop_gradient(logits)
    top = xp.where(seen[None], kept, kept.min(1, keepdims=True)).max(1, keepdims=True)
    bottom = xp.where(seen[None], kept - top, 0).min(1, keepdims=True)
    return xp.where(seen[None], logits - top, 2 * bottom - 120)


def linear(sums: Sums, rule: Rule, view: Centred, inverse: Inverse) -> Solution:
    """The solution of a discriminant or a regression, from their shared solve."""
    xp = library_of(sums.means)
    fit = {"discriminant": _discriminant, "regression": _regression, "labels": _labels}[rule.kind]
    unspent = xp.maximum(sums.freedom - inverse.degrees, 1e-3)
    # With the examples' covariance V: the trace of P V, and what takes P S P to P V P.
    trace = ratio(inverse.degrees / unspent, sums.mean_weight)
    growth = ratio(sums.freedom / unspent**2, sums.mean_weight)
    weights, offset, margins = fit(sums, rule, view, inverse, trace, growth)
    ridge = ratio(inverse.penalty, view.variance)
    return _solution(sums, rule, view, weights, offset, margins, ridge)


def cosine(sums: Sums, rule: Rule, view: Centred) -> Solution:
    """The nearest class mean, by angle."""
    xp = library_of(sums.means)
    view = replace(view, centre=xp.where(rule.marks, sums.mean, 0))
    means = (sums.means - view.centre) * view.units * (sums.counts > 0)[:, None]
    lengths = xp.sqrt((means * means).sum(1))
    weights = ratio(means, lengths[:, None])
    per_example = ratio(1, sums.freedom * sums.mean_weight)
    trace = sums.squares @ view.units**2 * per_example
    if sums.scatter is None:
        spread = weights * ratio(trace, xp.minimum((sums.squares > 0).sum(), _USUAL_DIMENSIONS))
    else:
        spread = (weights * view.units) @ sums.scatter[0] * view.units * per_example

    probes, errors = held_out.probes_of(sums.counts > 0), ratio(trace, sums.rows)
    is_own = probes[:, None] == xp.arange(len(means))
    scores = means[probes] @ weights.T - is_own * ratio(errors, lengths)
    squares = (lengths**2 - errors + trace)[probes, None]
    variances = ratio(_variances(weights, spread, probes), squares)
    margins = held_out.margins_of(
        ratio(scores, xp.sqrt(abs(squares))), variances, view.shares, view.spread or OF_DISTANCES
    )
    return _solution(sums, rule, view, weights, xp.zeros_like(lengths), margins, rule.ridge)


def quadratic(sums: Sums, rule: Rule, view: Centred) -> Solution:
    """A shrunken correlation matrix for each class. `fecam` describes the settings."""
    xp, probes = library_of(sums.means), held_out.probes_of(sums.counts > 0)
    freedoms, eye = xp.maximum(sums.rows - 1, 0), xp.diag(xp.ones_like(sums.squares))
    scatters = ratio(sums.scatter, ratio(sums.counts, sums.rows)[:, None, None])
    pooled = ratio(scatters.sum(0), sums.freedom)
    live = (sums.means != 0).any(0) | (sums.squares > 0)
    size = xp.maximum(live.sum(dtype=eye.dtype), 1)
    usual = ratio(sums.freedom, (sums.counts > 0).sum(dtype=eye.dtype)) + rule.pooling
    ridge = xp.where(rule.ridge > 0, rule.ridge, size / xp.maximum(usual, 1))

    def shrunk(scatter: Values, freedom: Values) -> Values:
        covariance = (scatter + rule.pooling * pooled) / xp.maximum(freedom + rule.pooling, 1)
        trace = xp.trace(covariance)
        off = rule.off_diagonal * ratio(covariance.sum() - trace, size * (size - 1))
        on = xp.maximum(ridge / size, 1e-6) * trace + 1e-12
        return covariance + on * eye + off * xp.outer(live, live) * (1 - eye)

    def whitening(scatter: Values, freedom: Values) -> Values:
        covariance = shrunk(scatter, freedom)
        deviations = xp.sqrt(xp.diag(covariance))
        return inverse_root(covariance / xp.outer(deviations, deviations))

    weights = mapped(whitening, scatters, freedoms)
    precisions = weights @ weights.mT

    def of_class(slot: Values) -> Values:
        freedom, is_own = freedoms[slot], xp.arange(len(freedoms)) == slot
        covariance = (scatters[slot] + pooled) / (freedom + 1)
        gaps = view.means[slot] - view.means
        slopes = (gaps[:, None] @ precisions)[:, 0]
        spreads = precisions.reshape(len(gaps), -1) @ covariance.ravel()
        errors = ratio(1, sums.rows[slot])
        diagonal = xp.diag(shrunk(scatters[slot], freedom))
        spent = (precisions[slot] * scatters[slot]).sum(1) @ (1 / diagonal)
        leverage = xp.minimum(ratio(spent, freedom * (freedom + rule.pooling)), 0.9)
        spreads *= xp.where(is_own, (1 + errors) / (1 - leverage), 1 - errors)
        variances = 4 * (slopes @ covariance * slopes).sum(1)
        return xp.stack([-(slopes * gaps).sum(1) - spreads, variances])

    found = mapped(of_class, probes)
    margins = held_out.margins_of(
        found[:, 0], found[:, 1], view.shares, view.spread or OF_QUADRATICS
    )
    return _solution(sums, rule, view, weights, xp.zeros_like(freedoms), margins, ridge)


def _discriminant(
    sums: Sums, rule: Rule, view: Centred, inverse: Inverse, trace: Values, growth: Values
) -> tuple[Values, Values, Margins]:
    xp, total, errors = library_of(trace), sums.counts.sum(), ratio(trace, sums.rows)
    weights = total * inverse.solved
    offset = (total * rule.balance * errors - (weights * view.means).sum(1)) / 2
    offset += xp.log(xp.where(view.shares > 0, view.shares, 1))

    probes = held_out.probes_of(sums.counts > 0)
    is_own = probes[:, None] == xp.arange(len(errors))
    scores = view.means[probes] @ weights.T + offset - is_own * total * errors
    spread = total * growth * (view.means - inverse.penalty * inverse.solved)
    variances = _variances(weights, spread, probes)
    return (
        weights,
        offset,
        held_out.margins_of(scores, variances, view.shares, view.spread or OF_DISTANCES),
    )


def _regression(
    sums: Sums, rule: Rule, view: Centred, inverse: Inverse, trace: Values, growth: Values
) -> tuple[Values, Values, Margins]:
    """Ridge regression on one-hot labels.

    For centred class means m and their weights w, Woodbury's identity gives the regression's
    weights as P m' (m P m' + diag(1 / w))^-1. So classes can be reweighted without their examples.

    That inverse amplifies the errors of means of few examples. So under `balance`, it is blended
    with a diagonal that only brings the whitened means to one length.
    """
    xp, seen, total = library_of(trace), sums.counts > 0, sums.counts.sum()
    products = view.means @ inverse.solved.T
    mixing, separations = _woodbury(products, total * view.shares, seen)
    # A rare class's new examples fall further short of its mean's score, which `scale` makes up.
    shortfall = ratio(trace * total, sums.counts @ separations)
    scale = 1 + rule.balance * ratio(shortfall, sums.rows)
    offset = view.shares * scale

    noise = growth * (products - inverse.penalty * (inverse.solved @ inverse.solved.T))
    errors = ratio(xp.maximum(trace - (noise * mixing).sum(), 0), sums.rows)
    squares = seen * xp.diag(products) + ratio(1, total * view.shares)
    evening = xp.diag(ratio(1, xp.sqrt(abs(squares * (view.shares @ squares)))))
    fading = ratio(_FEW_EXAMPLES * seen.sum(dtype=total.dtype), sums.rows.sum())
    blend = rule.balance * np.float32(_BLEND) * xp.minimum(fading, 1)
    mixing = scale[:, None] * ((1 - blend) * mixing + blend * evening)
    probes = held_out.probes_of(seen)
    scores = (products - xp.diag(errors))[probes] @ mixing.T + offset
    variances = _variances(mixing, mixing @ noise, probes)
    margins = held_out.margins_of(scores, variances, view.shares, view.spread or OF_REGRESSIONS)
    return mixing @ inverse.solved, offset, margins


def _labels(
    sums: Sums, rule: Rule, view: Centred, inverse: Inverse, trace: Values, growth: Values
) -> tuple[Values, Values, None]:
    """Ridge regression on each label's indicator, less a threshold.

    With p the mean score of new examples that have the label, the threshold is sqrt(p) / 2. So it
    is lower for a label that is hard to tell. That form had the best F1 on validation texts.
    """
    xp, shares = library_of(trace), view.shares
    weights = sums.counts[:, None] * inverse.solved
    missed = 1 - shares - (weights * view.means).sum(1)
    present = 1 - xp.minimum(missed * (1 + trace * sums.mean_weight), 0.8 * (1 - shares))
    slope = _STEEPNESS / present
    return slope[:, None] * weights, slope * (shares - xp.sqrt(present) / 2), None


def _solution(
    sums: Sums,
    rule: Rule,
    view: Centred,
    weights: Values,
    offset: Values,
    margins: Margins | None,
    ridge: Values,
) -> Solution:
    """Fits the temperature, if there are margins to fit it to."""
    xp, dtype = library_of(weights), sums.means.dtype
    if margins is None:
        margins, sharpness = held_out.no_margins(sums.counts), 1
    else:
        sharpness = held_out.sharpness_of(margins, rule.link, sums.rows.sum())
    return Solution(
        seen=sums.counts > 0,
        centre=view.centre,
        units=view.units,
        weights=xp.asarray(weights, dtype),
        offset=xp.asarray(offset, dtype),
        ridge=xp.asarray(ridge, dtype),
        sharpness=xp.asarray(sharpness, dtype),
        updates=xp.asarray(xp.minimum(sums.rows[sums.groups].sum() // 8, _MOST_UPDATES), dtype),
        margins=margins,
    )


def _variances(weights: Values, spread: Values, probes: Values) -> Values:
    """The variance of a probed slot's score less each slot's [P, K], if `spread` is weights V."""
    own = (weights * spread).sum(1)
    return own[probes, None] + own - 2 * (weights[probes] @ spread.T)


def _woodbury(products: Values, weights: Values, seen: Values) -> tuple[Values, Values]:
    """The inverse of `products` + diag(1 / weights), on vectors whose weighted sum is zero.

    Also each class's separation: the squared whitened distance from its mean to the span of the
    others. Centred means are linearly dependent, so a constant is added to every product. That
    keeps the matrix well conditioned, and changes neither result.
    """
    xp = library_of(products)
    pairs, size = xp.outer(seen, seen), ratio(xp.trace(products), seen.sum(dtype=products.dtype))
    diagonal = 1 / xp.where(seen, weights, 1) + 1e-6 * size
    inverse = pairs * xp.linalg.inv(products + size * pairs + xp.diag(diagonal))
    totals = inverse.sum(1)
    inverse -= ratio(xp.outer(totals, totals), totals.sum())
    return inverse, (seen.sum() > 1) * ratio(1, xp.diag(inverse))
