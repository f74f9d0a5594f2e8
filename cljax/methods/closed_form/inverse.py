"""The solve that the linear learners share: (S + lambda I)^-1 applied to the class means.

A full solve takes the eigenvectors of the scatter S, from which every ridge can be judged at once.
On the host, later examples then update the inverse by Woodbury's identity, at the same lambda.
A full solve follows once an eighth of the examples, or 1,024 of them, have come or gone, and with
a fixed ridge once the features' variance has moved by 0.1%. After loading, the first update finds
the inverse again by Cholesky's method.
"""

from dataclasses import field, replace

import numpy as np
import scipy

from cljax.methods.closed_form import sufficient
from cljax.methods.closed_form.held_out import Spread
from cljax.methods.closed_form.sufficient import Examples, Sums
from cljax.methods.closed_form.two_ways import Values, library_of, ratio
from cljax.types import record

_POWERS = np.arange(-3, 4.1, 0.25, dtype=np.float32)
_EXAMPLES_TO_A_NAT, _NATS_TO_A_DECADE = 32, 2
_LEAST_WITHIN, _LEAST_FREEDOM = 0.04, 10


@record
class Centred:
    """The sums as a linear learner sees them.

    Attributes:
        shares: Each slot's weight in the fit, or 0 if it is empty [K].
        centre: The mean of the class means under those weights [M].
        units: What multiplies each feature [M].
        means: (means - centre) units, or 0 for an empty slot [K, M].
        variance: The features' total variance in those units.
        spread: What takes the place of a head's own, if the inputs are few.
    """

    shares: Values
    centre: Values
    units: Values
    means: Values
    variance: Values
    spread: Spread | None = field(default=None, metadata={"static": True})


@record
class Inverse:
    """P = (S + penalty I)^-1, as far as a head needs it.

    Attributes:
        solved: The centred means times P [K, M].
        degrees: The trace of S P: how many of the degrees of freedom the fit spends.
        matrix, factor, signs: On the host, P = matrix - factor' diag(signs) factor. A `matrix`
            of None stands for I / penalty.
    """

    penalty: Values
    solved: Values
    degrees: Values
    matrix: Values = None
    factor: Values = None
    signs: Values = None


def centred(sums: Sums, *, balance: Values, marks: Values, within: bool) -> Centred:
    """With `within`, the gaps between classes count for only so much of a marked feature's scale.

    Otherwise one far class would shrink the feature until the ridge drowned it for all the others.
    """
    xp, seen = library_of(sums.means), sums.counts > 0
    weights = xp.where(balance, seen, sums.counts)
    shares = ratio(weights, weights[sums.groups].sum())
    centre, units = shares[sums.groups] @ sums.means[sums.groups], sums.units(marks)
    variance = sums.variances() @ units**2
    if within and marks is not None:
        share = ratio(sums.squares * units**2, sums.counts.sum())
        is_known = marks & (share > 1e-12) & (sums.freedom >= _LEAST_FREEDOM)
        units = units / xp.sqrt(xp.where(is_known, xp.minimum(share / _LEAST_WITHIN, 1), 1))
    means = (sums.means - centre) * units * (seen & (variance > 0))[:, None]
    return Centred(shares=shares, centre=centre, units=units, means=means, variance=variance)


def penalty_of(sums: Sums, view: Centred, ridge: Values) -> Values:
    """lambda: `ridge` times the features' total variance, but above the scatter's rounding."""
    xp = library_of(sums.means)
    penalty = xp.maximum(ridge * view.variance, 1e-7 * (sums.squares @ view.units**2))
    return xp.where(view.variance > 1e-30, penalty, 1)


def searched(
    sums: Sums, view: Centred, values: Values, vectors: Values, *, start: float, least: float
) -> Values:
    """The ridge that generalised cross-validation favours (Golub, Heath and Wahba, 1979).

    Classes are judged by the ratio of signal to noise in new examples' scores, and several labels
    by the squared error. The log of the ridge is averaged over a grid, by that evidence and a prior
    about `start`. So it moves smoothly with the data, and few examples cannot steer it far.
    """
    xp, powers = library_of(values), _POWERS[start * 10**_POWERS >= least]
    ridges = start * sums.mean_weight * 10**powers
    unit = xp.where(view.variance > 1e-30, view.variance * sums.mean_weight, 1)
    penalties, values = penalty_of(sums, view, ridges) / unit, values / unit
    inverses = 1 / (values + penalties[:, None])
    degrees = inverses @ values
    unspent = xp.maximum(sums.freedom - degrees, 1e-3)

    weights = sums.counts * view.shares if sums.overlapping else view.shares
    weights = weights * (sums.mean_weight / unit)
    along = weights @ (view.means @ vectors.T) ** 2
    beside = xp.maximum(weights @ (view.means**2).sum(1) - along.sum(), 0)
    fitted = inverses @ along + (len(vectors) < vectors.shape[1]) * beside / penalties
    noise = inverses**2 @ (values * along)
    if sums.overlapping:
        explained = (2 * fitted - noise) / sums.mean_weight
        merit = ratio(unspent**2, xp.maximum(view.shares @ (1 - view.shares) - explained, 1e-6))
    else:
        chance = ratio(view.shares * (1 - view.shares), sums.rows).sum() * degrees / unspent
        merit = ratio(xp.maximum(fitted - chance, 0) * unspent, xp.sqrt(noise)) ** 2
    logs = xp.log(xp.maximum(ratio(merit, merit.max()), 1e-30)) * sums.freedom / _EXAMPLES_TO_A_NAT
    logs -= _NATS_TO_A_DECADE * abs(powers)
    beliefs = xp.exp(logs - logs.max())
    return start * sums.mean_weight * 10 ** (beliefs @ powers / beliefs.sum())


def inverse_of(view: Centred, values: Values, vectors: Values, penalty: Values) -> Inverse:
    """From the scatter's eigenvalues, of which those that are zero may be left out."""
    rest = (len(vectors) < vectors.shape[1]) / penalty
    solved = (view.means @ vectors.T * (1 / (values + penalty) - rest)) @ vectors
    degrees = (values / (values + penalty)).sum()
    return Inverse(penalty=penalty, solved=solved + rest * view.means, degrees=degrees)


def updatable(sums: Sums, view: Centred, penalty: Values) -> Inverse | None:
    """The inverse with all that `updated` needs, unless rounding defeats Cholesky's method."""
    sums, is_dual = sufficient.settled(sums), sums.scatter is None
    square = sums.factor @ sums.factor.T if is_dual else sufficient.folded(sums).scatter[0].copy()
    square[np.diag_indices_from(square)] += penalty
    try:
        root = scipy.linalg.cholesky(square.T, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:
        return None
    if is_dual:
        factor = scipy.linalg.solve_triangular(root, sums.factor, trans="T") / np.sqrt(penalty)
        solved = view.means / penalty - view.means @ factor.T @ factor
        degrees = penalty * (factor**2).sum()
        signs = np.ones(len(factor), factor.dtype)
        return Inverse(penalty=penalty, solved=solved, degrees=degrees, factor=factor, signs=signs)
    upper, _ = scipy.linalg.get_lapack_funcs("potri", [root])(root, overwrite_c=True)
    matrix = upper.T + np.triu(upper, 1)
    return Inverse(
        penalty=penalty,
        solved=view.means @ matrix,
        degrees=(1 - penalty * np.diag(matrix)).sum(),
        matrix=matrix,
        factor=matrix[:0].copy(),
        signs=np.ones(0, matrix.dtype),
    )


def updated(
    old: Inverse, sums: Sums, examples: Examples, change: np.ndarray, view: Centred, centre: Values
) -> Inverse | None:
    """The inverse after some examples have come or gone, unless a full solve is needed.

    Args:
        sums: As they were before.
        change: F [N, M], where the scatter has gained F'F, or lost it.
        view: Of the new sums.
        centre: What the old means were centred on.
    """
    sign = -1 if examples.weights.min() < 0 else 1
    h = examples.h - centre
    solved = h / old.penalty if old.matrix is None else h @ old.matrix
    solved -= (h @ old.factor.T * old.signs) @ old.factor
    means, gains = sufficient.moved(replace(sums, means=old.solved), replace(examples, h=solved))
    means -= view.shares[sums.groups] @ means[sums.groups]
    gains *= np.sqrt(abs(examples.weights))[:, None]

    values, mixing = np.linalg.eigh(np.eye(len(h), dtype=h.dtype) + sign * change @ gains.T)
    if values.min() < 1e-2:  # Too few digits would be left.
        return None
    gains = (mixing / np.sqrt(values)).T @ gains
    means -= (sign * (view.means @ gains.T)).dot(gains)
    matrix, factor = old.matrix, np.concatenate([old.factor, gains])
    signs = np.append(old.signs, np.full(len(gains), sign, gains.dtype))
    if matrix is not None and len(factor) >= sufficient.RECENT:
        matrix, factor, signs = matrix - (factor.T * signs) @ factor, factor[:0].copy(), signs[:0]
    return Inverse(
        penalty=old.penalty,
        solved=means * (view.shares > 0)[:, None],
        degrees=old.degrees + sign * old.penalty * (gains**2).sum(),
        matrix=matrix,
        factor=factor,
        signs=signs,
    )
