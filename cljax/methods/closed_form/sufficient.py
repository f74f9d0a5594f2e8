"""The sums that every closed-form learner keeps, and how examples enter and leave them.

Means and scatter are updated about the running means (Chan et al., 1979), so no digits are lost to
a large offset. They are the same for any order and any batches, and a weight may be negative.
"""

from dataclasses import field, replace

import numpy as np

from cljax.methods.closed_form.two_ways import Values, eigen, library_of, mapped, ratio, when
from cljax.types import record

RECENT = 256
"""How many rows the host adds to a large matrix at once, since each addition copies it."""


@record
class Sums:
    """Sums of features h [M] in K slots. A slot is a class.

    Attributes:
        overlapping: Whether an example may have several labels. Slot 0 then holds every example,
            and the scatter is about that slot's mean.
        counts: The weight of the examples in each slot [K].
        rows: How many examples they count as: a weight above 1 stands for so many copies [K].
        means: Their mean, or zero [K, M].
        scatter: The sum of (h - mean)(h - mean)' [G, M, M], where G is 1 if the classes share it,
            or else K. It is None if it is all in `factor`, or is not kept.
        factor: On the host, for random features: F [R, M], where F'F is a further part of the
            scatter. Until it has M rows, it is the only part.
        lost: Rows L that have been subtracted while `factor` was the only part, which is then
            F'F - L'L. Taking them out costs a full solve, so it waits for one, or for a save.
        squares: The diagonal of the whole scatter [M].
        distances: How far examples lay from the means when they arrived, each left out of its own:
            their number, the sum of squared distances to their own class, and the sums of the
            distances to the nearest class and of their squares [K, 4].
    """

    overlapping: bool = field(metadata={"static": True})
    counts: Values
    rows: Values
    means: Values
    scatter: Values
    factor: Values
    squares: Values
    distances: Values
    lost: Values = None

    @property
    def groups(self) -> slice:
        """The slots among which each example is counted once."""
        return slice(1 if self.overlapping else None)

    @property
    def freedom(self) -> Values:
        """The scatter's degrees of freedom, which bound its rank."""
        return library_of(self.rows).maximum(self.rows[self.groups] - 1, 0).sum()

    @property
    def mean_weight(self) -> Values:
        return ratio(self.counts[self.groups].sum(), self.rows[self.groups].sum())

    @property
    def mean(self) -> Values:
        counts = self.counts[self.groups]
        return ratio(counts @ self.means[self.groups], counts.sum())

    def variances(self) -> Values:
        """Each feature's variance over all examples, or 0 where it is only rounding [M]."""
        xp, counts, mean = library_of(self.means), self.counts[self.groups], self.mean
        between = counts @ (self.means[self.groups] - mean) ** 2
        variances = ratio(self.squares + between, counts.sum())
        return xp.where(variances > (30 * np.finfo(mean.dtype).eps * mean) ** 2, variances, 0)

    def units(self, marks: Values) -> Values:
        """What gives each marked feature a deviation of 1, or 0 if it is constant [M]."""
        xp = library_of(self.means)
        if marks is None:
            return xp.ones_like(self.squares)
        return xp.where(marks, ratio(1, xp.sqrt(self.variances())), 1)

    def squared_distances(self, h: Values, marks: Values) -> Values:
        """From features [N, M] to each slot's mean [N, K]."""
        mean, units = self.mean, self.units(marks)
        h, means = (h - mean) * units, (self.means - mean) * units
        squares = (h * h).sum(1)[:, None] - 2 * (h @ means.T) + (means * means).sum(1)
        return library_of(h).maximum(squares, 0)


@record
class Examples:
    """Examples on their way into the sums, or out of them.

    Attributes:
        h: Features [N, M].
        members: 1 where an example belongs to a slot [N, K].
        weights: All negative to take the examples out [N].
        rows: What each adds to its slots' `rows` [N].
    """

    h: Values
    members: Values
    weights: Values
    rows: Values


def moved(sums: Sums, examples: Examples) -> tuple[Values, Values]:
    """The new means [K, M], and deviations d [N, M] such that the scatter gains sum weight d d'.

    Both are linear in the old means and the features. For a single example, NumPy's `dot` is
    several times faster than its `@`.
    """
    xp, weighted = library_of(sums.means), examples.members.T * examples.weights
    gained = weighted.sum(1)
    pulls = weighted.dot(examples.h) - gained[:, None] * sums.means
    counts = xp.maximum(sums.counts + gained, 0)
    counts = xp.where(_is_rounding(counts, sums.counts), 0, counts)
    own = examples.members[:, sums.groups]
    reach = ratio(own, (counts + xp.sqrt(counts * sums.counts))[sums.groups])
    deviations = examples.h - own @ sums.means[sums.groups] - reach @ pulls[sums.groups]
    return sums.means + ratio(pulls, counts[:, None]), deviations


def added(sums: Sums, examples: Examples) -> tuple[Sums, Values]:
    """The sums with more examples, and rows F [N, M] such that their scatter has gained F'F."""
    sums, factor = _counted(sums, examples)
    if sums.factor is None:
        return _with_scatter(sums, factor, examples.members, 1), factor
    sums = replace(sums, factor=np.concatenate([sums.factor, factor]))
    room = factor.shape[1] if sums.scatter is None else RECENT
    return (sums if len(sums.factor) < room else folded(sums)), factor


def with_distances(sums: Sums, examples: Examples, marks: Values) -> Sums:
    """Notes how far from the means lie examples that have just been added."""
    xp, members = library_of(sums.means), examples.members
    has_others = sums.rows > members
    # A mean of n examples is off by 1 / n of their variance: towards them, and away from others.
    squares = sums.squared_distances(examples.h, marks) * sums.rows
    squares = ratio(squares, sums.rows + 1 - 2 * members)
    nearest = squares.min(1, where=has_others, initial=np.inf)
    nearest = xp.where(has_others.any(1), nearest, 0)
    judged = members * has_others * examples.rows[:, None]
    terms = judged.sum(0), (judged * squares).sum(0), xp.sqrt(nearest) @ judged, nearest @ judged
    return replace(sums, distances=sums.distances + xp.stack(terms, axis=1))


def removed(old: Sums, examples: Examples) -> tuple[Sums, Values]:
    """The sums less some examples, and rows F [N, M] such that their scatter has lost F'F.

    What rounding leaves of the examples is cleared wherever nothing else would hide it.
    """
    xp = library_of(old.means)
    sums, factor = _counted(old, examples)
    if sums.scatter is None and sums.factor is not None:
        sums = replace(sums, lost=factor if sums.lost is None else np.vstack([sums.lost, factor]))
    elif sums.scatter is not None:
        sums = _with_scatter(folded(sums), factor, examples.members, -1)
        sums = replace(sums, scatter=_truncated(sums, changed=sums.counts != old.counts))
    is_left = ~_is_rounding(sums.counts, old.counts) & (sums.rows > 0)
    is_mean_left = is_left[:, None] & ~_is_rounding(abs(sums.means), abs(old.means))
    varies = ~_is_rounding(sums.squares, old.squares) & (sums.freedom > 0)
    if (scatter := sums.scatter) is not None:
        is_cleared = (~varies & (old.squares > 0)).any()
        cleared = when(is_cleared, lambda: scatter * xp.outer(varies, varies), lambda: scatter)
        sums = replace(sums, scatter=cleared)
    return replace(
        sums,
        counts=xp.where(is_left, sums.counts, 0),
        rows=xp.where(is_left, sums.rows, 0),
        means=xp.where(is_mean_left, sums.means, 0),
        squares=xp.where(varies, sums.squares, 0),
        distances=sums.distances * ratio(is_left * sums.rows, old.rows)[:, None],
    ), factor


def folded(sums: Sums) -> Sums:
    """The sums with all their scatter in a square matrix."""
    if sums.factor is None or (sums.scatter is not None and not len(sums.factor)):
        return sums
    sums = settled(sums)
    scatter = (sums.factor.T @ sums.factor)[None]
    if sums.scatter is not None:
        scatter += sums.scatter
    return replace(sums, scatter=scatter, factor=sums.factor[:0].copy())


def settled(sums: Sums) -> Sums:
    """The sums with a factor that holds no trace of the rows that were `lost`."""
    if sums.lost is None:
        return sums
    values, vectors = spectrum_of(sums.factor)
    within = (sums.lost @ vectors.T).astype(np.float64)
    left, mixing = np.linalg.eigh(np.diag(values) - within.T @ within)
    kept = np.arange(len(left)) >= len(left) - sums.freedom
    kept &= left > 1e-5 * (sums.lost**2).sum(1).max()
    factor = factor_of(left[kept], mixing[:, kept].T @ vectors)
    return replace(sums, factor=factor.astype(sums.lost.dtype), lost=None)


def spectrum_of(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues [R] of F'F that are not zero, and their eigenvectors as rows [R, M]."""
    wide = factor.astype(np.float64)
    gram = wide @ wide.T
    lengths = np.sqrt(np.diag(gram))
    if (np.triu(abs(gram), 1) <= 1e-5 * np.outer(lengths, lengths)).all():  # As `factor_of` gives.
        order = np.argsort(lengths)
        values, rows = lengths[order] ** 2, wide[order]
    else:
        values, mixing = np.linalg.eigh(gram)
        rows = mixing.T @ wide
    kept = values > 1e-10 * values.max(initial=0)
    vectors = rows[kept] / np.sqrt(values[kept, None])
    return values[kept].astype(factor.dtype), vectors.astype(factor.dtype)


def factor_of(values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The factor that the scatter alone decides, and so tells nothing more of the examples."""
    leading = vectors[np.arange(len(vectors)), abs(vectors).argmax(1)]
    return np.copysign(np.sqrt(values), leading)[:, None] * vectors


def _counted(sums: Sums, examples: Examples) -> tuple[Sums, Values]:
    """Updates all but the scatter and the distances."""
    means, deviations = moved(sums, examples)
    return replace(
        sums,
        counts=sums.counts + examples.weights @ examples.members,
        rows=sums.rows + examples.rows @ examples.members,
        means=means,
        squares=sums.squares + examples.weights @ deviations**2,
    ), library_of(means).sqrt(abs(examples.weights))[:, None] * deviations


def _with_scatter(sums: Sums, factor: Values, members: Values, sign: int) -> Sums:
    if sums.scatter is None:
        return sums
    if len(sums.scatter) == 1:
        return replace(sums, scatter=sums.scatter + (sign * factor.T).dot(factor))

    def of_class(scatter: Values, own: Values) -> Values:
        return when(own.any(), lambda: scatter + sign * own * factor.T @ factor, lambda: scatter)

    return replace(sums, scatter=mapped(of_class, sums.scatter, members.T))


def _truncated(sums: Sums, changed: Values) -> Values:
    """Cuts each scatter matrix to the rank that its examples allow. The rest is of lost ones."""
    xp, width = library_of(sums.means), sums.means.shape[1]

    def truncated(scatter: Values, rank: Values, has_changed: Values) -> Values:
        def cut() -> Values:
            values, vectors = eigen(scatter)
            return vectors.T * xp.where(xp.arange(width) >= width - rank, values, 0) @ vectors

        return when(has_changed & (rank < width), cut, lambda: scatter)

    if len(sums.scatter) == 1:
        return truncated(sums.scatter[0], sums.freedom, changed.any())[None]
    return mapped(truncated, sums.scatter, sums.rows - 1, changed)


def _is_rounding(new: Values, old: Values) -> Values:
    """Where a subtraction has left no digit that can be trusted."""
    return new <= np.finfo(new.dtype).eps ** 0.7 * old
