"""The three kinds of classifier that follow from class means and scatter.

A rule holds settings, and fits a head. A head holds weights, and scores features h [N, M].

A fit also takes and returns a `shortfall` k. A class's mean fits its own n examples better than new
ones, whose scores are lower by a factor of about n / (n + k). Given `noise`, which is drawn from
the spread of held-out examples about their class's mean, a linear rule measures k for itself.
"""

from dataclasses import field
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from cljax.methods.closed_form.sufficient import Moments
from cljax.trees import exact_product
from cljax.types import Array, record
from cljax.vectors import unit_length

_TINY = 1e-20


@record
class CosineHead:
    """Scores by the cosine to each class's mean."""

    directions: Array

    def scores(self, h: Array) -> Array:
        return exact_product(unit_length(h), self.directions.T)

    def link(self, scores: Array) -> Array:
        return scores

    def novelty(self, h: Array, seen: Array) -> Array:
        """One minus the largest cosine."""
        return jnp.maximum(1 - self.scores(h).max(1, where=seen[None], initial=-1), 0)


@record
class CosineRule:
    """The nearest class mean. It has no use for its `ridge`."""

    ridge: Array

    def fit(
        self, moments: Moments, ridge: Array, *, shortfall: Array, noise: Array | None = None
    ) -> tuple[CosineHead, Array]:
        return CosineHead(directions=unit_length(moments.means)), shortfall


@record
class LinearHead:
    """Scores by an affine function of the features.

    Attributes:
        regresses: Whether the scores estimate one-hot labels, or else log-probabilities.
        centre: The weighted mean of the class means [M].
        projection: (S + lambda I)^-1 (means - centre)', for the within-class scatter S [M, C].
        regression: Takes projected features to ridge regression's outputs, less `shares` [C, C].
        shares: The classes' weights, which sum to 1 [C].
        scale, offset: Take those outputs, or else the projected features, to scores [C].
    """

    regresses: bool = field(metadata={"static": True})
    centre: Array
    projection: Array
    regression: Array
    shares: Array
    scale: Array
    offset: Array
    nearest: CosineHead

    def projected(self, h: Array) -> Array:
        return exact_product(h - self.centre[None], self.projection)

    def regressed(self, h: Array) -> Array:
        """The outputs of ridge regression on one-hot labels [N, C]."""
        return exact_product(self.projected(h), self.regression) + self.shares[None]

    def scores(self, h: Array) -> Array:
        outputs = self.regressed(h) if self.regresses else self.projected(h)
        return outputs * self.scale[None] + self.offset[None]

    def link(self, scores: Array) -> Array:
        """A regression's scores resemble probabilities, so take a logarithm that allows s <= 0."""
        return jnp.arcsinh(4 * scores) if self.regresses else scores

    def novelty(self, h: Array, seen: Array) -> Array:
        """The regression's squared error on its best guess, times sqrt(1 - the largest cosine)."""
        outputs = self.regressed(h)
        error = (outputs**2).sum(1) - 2 * outputs.max(1, where=seen[None], initial=0) + 1
        return jnp.maximum(error, 0) * jnp.sqrt(self.nearest.novelty(h, seen))


@record
class LinearRule:
    """Ridge regression on one-hot labels, or else linear discriminant analysis.

    Both come from one solve with the within-class scatter S. For centred class means m, their
    weights w and P = (S + lambda I)^-1, Woodbury's identity gives the regression's weights as
    P m' (m P m' + diag(1 / w))^-1. So classes can be reweighted after their examples have gone.
    """

    regresses: bool = field(metadata={"static": True})
    ridge: Array
    balance: Array

    def fit(
        self, moments: Moments, ridge: Array, *, shortfall: Array, noise: Array | None = None
    ) -> tuple[LinearHead, Array]:
        assert moments.scatter is not None
        seen, counts = moments.counts > 0, jnp.maximum(moments.counts, 1)
        total, classes = jnp.maximum(moments.counts.sum(), 1), jnp.maximum(seen.sum(), 1)
        weights = jnp.where(self.balance, total / classes, counts).astype(jnp.float32)
        shares = jnp.where(seen, weights, 0) / total
        centre = exact_product(shares, moments.means)
        means = jnp.where(seen[:, None], moments.means - centre[None], 0)

        factor = _cholesky(moments.scatter[0], _penalty(moments, ridge))
        targets = means if noise is None else jnp.concatenate([means, noise])
        whitened = solve_triangular(factor, targets.T, lower=True)
        whitened, whitened_noise = jnp.split(whitened, [len(means)], axis=1)
        products = exact_product(whitened.T, whitened)
        regression, separations = _woodbury(products, weights, seen)

        separation = jnp.where(seen, moments.counts * separations, 0).sum() / total
        if noise is not None:
            shortfall = (whitened_noise**2).sum(0).mean() / jnp.maximum(separation, _TINY)
        lost = jnp.where(self.balance, shortfall / counts, 0)
        if self.regresses:
            scale, offset = 1 + lost, jnp.zeros_like(lost)
        else:
            scale = jnp.full_like(lost, total)
            offset = total * (lost * separation - jnp.diag(products)) / 2
            offset += jnp.log(weights / total)
        head = LinearHead(
            regresses=self.regresses,
            centre=centre,
            projection=solve_triangular(factor, whitened, lower=True, trans="T"),
            regression=regression,
            shares=shares,
            scale=scale,
            offset=offset,
            nearest=CosineHead(directions=unit_length(moments.means)),
        )
        return head, shortfall


@record
class QuadraticHead:
    """Scores by minus |(h - mean) whitening|^2, with a whitening [M, M] for each class."""

    means: Array
    whitening: Array

    def scores(self, h: Array) -> Array:
        def score(own: tuple[Array, Array]) -> Array:
            return -(exact_product(h - own[0][None], own[1]) ** 2).sum(1)

        return jax.lax.map(score, (self.means, self.whitening)).T

    def link(self, scores: Array) -> Array:
        return scores

    def novelty(self, h: Array, seen: Array) -> Array:
        """The least squared distance."""
        return jnp.where(seen.any(), -self.scores(h).max(1, where=seen[None], initial=-jnp.inf), 1)


@record
class QuadraticRule:
    """A shrunken correlation matrix for each class. `fecam` describes the settings."""

    ridge: Array
    off_diagonal: Array
    pooling: Array

    def fit(
        self, moments: Moments, ridge: Array, *, shortfall: Array, noise: Array | None = None
    ) -> tuple[QuadraticHead, Array]:
        assert moments.scatter is not None
        width, freedom = moments.means.shape[1], jnp.maximum(moments.counts - 1, 0)
        eye = jnp.eye(width, dtype=jnp.float32)
        pooled = moments.scatter.sum(0) / jnp.maximum(freedom.sum(), 1)
        floor = _rounding(moments) / jnp.maximum(moments.counts.sum(), 1)

        live = (jnp.diag(pooled) != 0) | (moments.means != 0).any(0)
        size, pairs = jnp.maximum(live.sum(), 1), jnp.outer(live, live)

        def whitening(own: tuple[Array, Array]) -> Array:
            covariance = (own[0] + self.pooling * pooled) / jnp.maximum(own[1] + self.pooling, 1)
            on = jnp.maximum(ridge * jnp.trace(covariance) / size, floor)
            off = 2 * jnp.tril(covariance, -1).sum() / jnp.maximum(size * (size - 1), 1)
            shrunk = covariance + on * eye + self.off_diagonal * off * pairs * (1 - eye)
            deviations = jnp.sqrt(jnp.diag(shrunk))
            factor = _cholesky(shrunk / jnp.outer(deviations, deviations), jnp.float32(0))
            return solve_triangular(factor, eye, lower=True).T

        matrices = jax.lax.map(whitening, (moments.scatter, freedom))
        return QuadraticHead(means=moments.means, whitening=matrices), shortfall


Head: TypeAlias = CosineHead | LinearHead | QuadraticHead
Rule: TypeAlias = CosineRule | LinearRule | QuadraticRule


def _woodbury(products: Array, weights: Array, seen: Array) -> tuple[Array, Array]:
    """The inverse of `products` + diag(1 / weights), on vectors whose weighted sum is zero.

    Also each class's separation: the squared whitened distance from its mean to the span of the
    others. Centred means are linearly dependent, so a constant is added to every product. That
    keeps the matrix well conditioned, and changes neither result.
    """
    pairs, size = jnp.outer(seen, seen), jnp.trace(products) / jnp.maximum(seen.sum(), 1)
    inverse = jnp.linalg.inv(products + size * pairs + jnp.diag(1 / weights + 1e-6 * size))
    inverse = jnp.where(pairs, inverse, 0)
    totals = inverse.sum(1)
    inverse -= jnp.outer(totals, totals) / jnp.maximum(totals.sum(), _TINY)
    return inverse, jnp.where(seen.sum() > 1, 1 / jnp.maximum(jnp.diag(inverse), _TINY), 1)


def _penalty(moments: Moments, ridge: Array) -> Array:
    """lambda: `ridge` times the features' total variance, but above the scatter's rounding."""
    mean = exact_product(moments.counts, moments.means) / jnp.maximum(moments.counts.sum(), 1)
    return jnp.maximum(ridge * (moments.square - (mean**2).sum()), _rounding(moments))


def _rounding(moments: Moments) -> Array:
    """About the largest eigenvalue of the error in a float32 Gram matrix."""
    trace = moments.square * moments.counts.sum()
    live = jnp.maximum((moments.means != 0).any(0).sum(), 1)
    return jnp.where(trace > _TINY, 4e-7 * trace / jnp.sqrt(live), 1)


def _cholesky(lower: Array, penalty: Array) -> Array:
    """The factor of a symmetric matrix plus `penalty` times I, from its lower triangle."""
    shifted = jnp.where(jnp.eye(len(lower), dtype=bool), lower + penalty, lower)
    return jax.lax.linalg.cholesky(shifted, symmetrize_input=False)
