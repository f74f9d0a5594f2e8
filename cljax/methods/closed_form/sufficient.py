"""The sufficient statistics that every closed-form learner shares.

A hash of an input's content holds out one example in five, and every sum is kept apart for the two
folds. So the statistics are a sum of one term for each example, whatever the order and the batches,
and a term can be subtracted again.
"""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cljax.methods.closed_form.feature_map import FeatureMap
from cljax.trees import exact_product
from cljax.types import Array, padded_state, record
from cljax.vectors import scrambled

SKETCHES = 32
"""The signed sums kept of each class's held-out features: one for each bit of a hash."""

_ONE_HELD_OUT_IN = 5
_CHUNK, _CLASS_CHUNK = 256, 32


@record
class Sum:
    """A compensated sum, which keeps float32's digits however many terms it has (Kahan, 1965).

    Attributes:
        parts: The rounded sum, and its rounding error [2, ...]. XLA updates one array in place,
            but would copy two that each depend on the other.
    """

    parts: Array

    def plus(self, term: Array, *index: Array) -> "Sum":
        """Adds `term` at `index`."""
        old, error = self.parts[:, *index]
        term += error
        new = old + term
        return Sum(parts=self.parts.at[:, *index].set(jnp.stack([new, term - (new - old)])))

    def over(self, *folds: int) -> Array:
        """The total of some entries of the leading axis."""
        return functools.reduce(jnp.add, (self.parts[p, fold] for p in (1, 0) for fold in folds))


@record
class Rows:
    """Examples on their way into the sums.

    Attributes:
        x: Inputs [N, D].
        y: Labels [N].
        sign: 1 to add a row, -1 to subtract it, and 0 for an empty place [N].
        code: The hash of each input [N].
    """

    x: Array
    y: Array
    sign: Array
    code: Array


@record
class Statistics:
    """Sums of features h [M] over C classes. Fold 0 is fitted, and fold 1 is held out.

    Attributes:
        counts: The examples in each fold and class [2, C].
        sums: Their sum of h [2, C, M].
        gram: Their sum of h h', as bands of rows that stop at the diagonal [2, G, rows, columns].
            G is 1 if the classes share it, or else C. It is empty if the learner needs none.
        sketches: Sums of h over the held-out examples, with hashed signs [C, SKETCHES, M]. The
            covariance of such sums is that of h (Alon, Matias and Szegedy, 1996).
        signs: The sums of those signs [C, SKETCHES].
        queue: Inputs that wait to be added together, since one update of a large Gram matrix
            costs nearly as much for one example as for a hundred.
        squares: The sum of h^2 over both folds [1, M], if the learner standardises its inputs.
    """

    counts: Array
    sums: Sum
    gram: tuple[Sum, ...]
    sketches: Array
    signs: Array
    queue: Rows | None
    squares: Sum | None = None


@record
class Moments:
    """What a classifier is fitted to.

    Attributes:
        counts: The examples in each class, as floats [C].
        means: Their mean, or zero for a class with none [C, M].
        scatter: The sum of (h - mean)(h - mean)' within classes, on and below the diagonal
            [G, M, M].
        square: The mean |h|^2.
    """

    counts: Array
    means: Array
    scatter: Array | None
    square: Array


def no_statistics(classes: int, *, columns: int, width: int, grams: int, queue: int) -> Statistics:
    """The statistics of no example, with `grams` Gram matrices and `queue` places to wait in."""

    def zeros(*shape: int) -> Sum:
        return Sum(parts=jnp.zeros((2, *shape), jnp.float32))

    waiting = Rows(
        x=jnp.zeros((queue, columns), jnp.float32),
        y=jnp.zeros(queue, jnp.int32),
        sign=jnp.zeros(queue, jnp.int32),
        code=jnp.zeros(queue, jnp.uint32),
    )
    return Statistics(
        counts=jnp.zeros((2, classes), jnp.int32),
        sums=zeros(2, classes, width),
        gram=tuple(zeros(2, grams, stop - start, stop) for start, stop in _bands(width) if grams),
        sketches=jnp.zeros((classes, SKETCHES, width), jnp.float32),
        signs=jnp.zeros((classes, SKETCHES), jnp.int32),
        queue=waiting if queue else None,
    )


def size_in_bytes(classes: int, *, width: int, grams: int) -> int:
    """The memory that the Gram matrices and the sketches take."""
    triangle = sum((stop - start) * stop for start, stop in _bands(width))
    return 4 * (4 * grams * triangle + (SKETCHES + 4) * classes * width)


def added(statistics: Statistics, lift: FeatureMap, x: Array, y: Array, sign: Array) -> Statistics:
    """The statistics with each row of `x` counted `sign` more times: 1, 0 or -1."""
    x = jnp.where(sign[:, None] != 0, x, 0)
    rows = Rows(x=x, y=y.astype(jnp.int32), sign=sign.astype(jnp.int32), code=_codes(x))
    if statistics.queue is None:
        return _drained(statistics, lift, rows, leave=0)[0]
    capacity = len(statistics.queue.sign)
    size = min(len(x), max(capacity // 2, 1))

    def in_pieces(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -len(leaf) % size)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(-1, size, *leaf.shape[1:])

    def enqueue(statistics: Statistics, piece: Rows) -> tuple[Statistics, None]:
        assert statistics.queue is not None
        real = piece.sign != 0
        statistics, queue = _drained(
            statistics, lift, statistics.queue, leave=capacity - real.sum()
        )
        (free,) = jnp.nonzero(queue.sign == 0, size=size)
        places = jnp.where(real, free[jnp.cumsum(real) - 1], capacity)
        queue = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), queue, piece)
        return replace(statistics, queue=queue), None

    return jax.lax.scan(enqueue, statistics, jax.tree.map(in_pieces, rows))[0]


def flushed(statistics: Statistics, lift: FeatureMap) -> Statistics:
    """The statistics with their queue added and erased."""
    if statistics.queue is None:
        return statistics
    statistics, queue = _drained(statistics, lift, statistics.queue, leave=0)
    return replace(statistics, queue=queue)


def moments_of(statistics: Statistics, *, folds: int) -> Moments:
    """The moments of flushed statistics: of the fitted fold alone if `folds` is 1, or of both."""
    counts = jnp.maximum(statistics.counts[:folds].sum(0), 0).astype(jnp.float32)
    sums = jnp.where(counts[:, None] > 0, statistics.sums.over(*range(folds)), 0)
    means, total = sums / jnp.maximum(counts, 1)[:, None], jnp.maximum(counts.sum(), 1)
    if not statistics.gram:
        return Moments(counts=counts, means=means, scatter=None, square=jnp.float32(0))
    bands, trace, width = [], jnp.float32(0), means.shape[1]
    for (start, stop), band in zip(_bands(width), statistics.gram, strict=True):
        gram = band.over(*range(folds))
        trace += jnp.trace(gram[:, :, start:], axis1=1, axis2=2).sum()
        if len(gram) == 1:
            between = exact_product(sums[:, start:stop].T, means[:, :stop])[None]
        else:
            between = sums[:, start:stop, None] * means[:, None, :stop]
        bands.append(jnp.pad(gram - between, ((0, 0), (0, 0), (0, width - stop))))
    scatter = jnp.concatenate(bands, axis=1)
    return Moments(counts=counts, means=means, scatter=scatter, square=trace / total)


def grown(old: Statistics, fresh: Statistics, places: np.ndarray) -> Statistics:
    """`old` in the shapes of `fresh`, where its features take the given `places`."""
    width = fresh.sketches.shape[2]

    def spread(values: Array) -> Array:
        return jnp.zeros((*values.shape[:-1], width), values.dtype).at[..., places].set(values)

    if width > len(places):
        gram = old.gram and _in_bands(spread(spread(_square(old.gram)).mT).mT)
        sums, sketches, squares = jax.tree.map(spread, (old.sums, old.sketches, old.squares))
        old = replace(old, gram=gram, sums=sums, sketches=sketches, squares=squares)
    return padded_state(old, fresh)


def standardised(statistics: Statistics, marks: Array) -> tuple[Statistics, Array, Array]:
    """The statistics of (h - centre) * weight, then that centre and weight [M].

    Marked features get a mean of 0 and a variance of 1, or a weight of 0 if they are constant.
    """
    assert statistics.squares is not None
    marks = jnp.pad(marks, (0, statistics.sketches.shape[2] - len(marks)))
    total = jnp.maximum(statistics.counts.sum(), 1)
    mean, square = statistics.sums.over(0, 1).sum(0) / total, statistics.squares.over(0) / total
    variance = square - mean**2
    centre = jnp.where(marks, mean, 0)
    weight = jnp.where(marks, jnp.where(variance > 1e-6 * square, variance**-0.5, 0), 1)

    def moved(sums: Array, counts: Array) -> Array:
        return sums - counts[..., None] * centre[None, None]

    def as_sum(values: Array) -> Array:
        return jnp.stack([values, jnp.zeros_like(values)])

    before = statistics.sums.parts.sum(0)
    after, gram = moved(before, statistics.counts), statistics.gram
    if gram:
        full = _square(gram).sum(0)[:, 0] - before.sum(1)[:, :, None] * centre[None, None]
        full -= centre[None, :, None] * after.sum(1)[:, None]
        gram = _in_bands(as_sum((full * jnp.outer(weight, weight)[None])[:, None]))
    sums = Sum(parts=as_sum(after * weight[None, None]))
    sketches = moved(statistics.sketches, statistics.signs) * weight[None, None]
    return replace(statistics, sums=sums, gram=gram, sketches=sketches), centre, weight


def _square(bands: tuple[Sum, ...]) -> Array:
    """The bands of a Gram matrix as one array, which is right on and below its diagonal."""
    width = bands[-1].parts.shape[-1]
    padding = ([(0, 0)] * 4 + [(0, width - band.parts.shape[-1])] for band in bands)
    return jnp.concatenate([*map(jnp.pad, (band.parts for band in bands), padding)], axis=-2)


def _in_bands(square: Array) -> tuple[Sum, ...]:
    bands = _bands(square.shape[-1])
    return tuple(Sum(parts=square[..., start:stop, :stop]) for start, stop in bands)


def _codes(rows: Array) -> Array:
    """A hash of each row, which columns of zeros do not change."""
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint32)
    salts = scrambled(jnp.arange(1, rows.shape[1] + 1, dtype=jnp.uint32))
    return scrambled(scrambled(bits ^ salts[None]).sum(1, dtype=jnp.uint32, where=rows != 0))


def _drained(
    statistics: Statistics, lift: FeatureMap, rows: Rows, *, leave: Array | int
) -> tuple[Statistics, Rows]:
    """Moves rows into the sums, fullest Gram matrix first, until at most `leave` remain."""
    groups = statistics.gram[0].parts.shape[2] if statistics.gram else 1
    capacity = len(rows.sign)
    size = min(capacity, _CHUNK if groups == 1 else _CLASS_CHUNK)
    is_held_out = rows.code % _ONE_HELD_OUT_IN == 0
    cells = is_held_out * groups + (rows.y if groups > 1 else 0)

    def move(carry: tuple[Statistics, Rows]) -> tuple[Statistics, Rows]:
        statistics, rows = carry
        cell = jnp.zeros(2 * groups, jnp.int32).at[cells].add(abs(rows.sign)).argmax()
        (places,) = jnp.nonzero((rows.sign != 0) & (cells == cell), size=size, fill_value=capacity)
        chunk = jax.tree.map(lambda leaf: leaf.at[places].get(mode="fill", fill_value=0), rows)
        rest = jax.tree.map(lambda leaf: leaf.at[places].set(0, mode="drop"), rows)
        return _with_chunk(statistics, lift(chunk.x), chunk, cell // groups, cell % groups), rest

    return jax.lax.while_loop(lambda c: abs(c[1].sign).sum() > leave, move, (statistics, rows))


def _with_chunk(old: Statistics, h: Array, rows: Rows, fold: Array, group: Array) -> Statistics:
    """Adds rows that share a fold and a Gram matrix. Their empty places come last."""
    signed = rows.sign.astype(jnp.float32)[:, None] * h
    members = jax.nn.one_hot(rows.y, old.counts.shape[1], dtype=jnp.float32, axis=0)
    gram = tuple(
        band.plus(exact_product(signed[:, start:stop].T, h[:, :stop]), fold, group)
        for (start, stop), band in zip(_bands(h.shape[1]), old.gram, strict=False)
    )
    bits = scrambled(~rows.code)[:, None] >> jnp.arange(SKETCHES, dtype=jnp.uint32)[None] & 1
    signs = fold * (2 * bits.astype(jnp.int32) - 1)

    def sketch(row: Array, sketches: Array) -> Array:
        term = jnp.outer(signs[row].astype(jnp.float32), signed[row])
        return sketches.at[rows.y[row]].set(sketches[rows.y[row]] + term)

    return replace(
        old,
        counts=old.counts.at[fold, rows.y].add(rows.sign),
        sums=old.sums.plus(exact_product(members, signed), fold),
        gram=gram,
        sketches=jax.lax.fori_loop(0, fold * abs(rows.sign).sum(), sketch, old.sketches),
        squares=old.squares and old.squares.plus((signed * h).sum(0)[None]),
        signs=old.signs.at[rows.y].add((rows.sign[:, None] * signs).astype(jnp.int32)),
    )


def _bands(width: int) -> list[tuple[int, int]]:
    """Where the bands of a Gram matrix start and stop. Eight hold 9/16 of the whole square."""
    count = min(max(width // 512, 1), 8)
    return list(itertools.pairwise(width * band // count for band in range(count + 1)))
