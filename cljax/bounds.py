"""Kim and Saad's two bounds. In both, M counts environments, not examples."""

import jax.numpy as jnp

from cljax.checks import Positive, Weight, checked
from cljax.types import Array, record

__all__ = ["Bound", "generalisation_bound", "memorisation_bound"]


@record
class Bound:
    """A bound on a probability, clipped to 0..1, and whether it says nothing."""

    probability: Array
    vacuous: Array


@checked
def memorisation_bound(
    *,
    environments: Positive,
    batch_size: Positive,
    lipschitz: Positive,
    convexity: Positive,
    epsilon: Positive,
    distance: Weight = 0.0,
) -> Bound:
    """Theorem 1: a lower bound on the chance that every environment's excess risk is <= epsilon.

    It is 1 - 4 M L^2 / (lambda B (epsilon - sqrt(2 L^3 d / lambda))), for an L-Lipschitz and
    lambda-strongly convex loss, and weights at a distance d from the empirical solution. It is
    vacuous where the bracket or the whole is not positive.

    >>> bound = memorisation_bound(
    ...     environments=2, batch_size=64, lipschitz=1, convexity=1, epsilon=0.5
    ... )
    >>> float(bound.probability), bool(bound.vacuous)
    (0.75, False)
    """
    slack = epsilon - jnp.sqrt(2 * lipschitz**3 * distance / convexity)
    room = convexity * batch_size * jnp.where(slack > 0, slack, 1)
    value = jnp.where(slack > 0, 1 - 4 * environments * lipschitz**2 / room, 0)
    return Bound(probability=jnp.maximum(value, 0), vacuous=value <= 0)


@checked
def generalisation_bound(
    *, environments: Positive, epsilon: Positive, covering_number: Positive
) -> Bound:
    """Proposition 1: an upper bound on the chance that the quantile is underestimated by epsilon.

    It is N exp(-M epsilon^2 / 16), where N is the (epsilon / 16)-covering number of the possible
    risk distributions. The paper states it up to a constant, taken here as 1. It is vacuous
    where it is not below 1.
    """
    log_value = jnp.log(covering_number) - environments * epsilon**2 / 16
    return Bound(probability=jnp.exp(jnp.minimum(log_value, 0)), vacuous=log_value >= 0)
