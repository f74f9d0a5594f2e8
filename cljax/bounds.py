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
    """A lower bound on the chance that every environment's excess risk is at most `epsilon`.

    This is Kim and Saad's (2024) Theorem 1::

        1 - 4 M L^2 / (lambda B (epsilon - sqrt(2 L^3 d / lambda)))

    We clip it at 0, and call it vacuous where the bracket or the whole is not positive.

    Args:
        environments: The environments in the memory, M.
        batch_size: The examples from each, B.
        lipschitz: The loss's Lipschitz constant, L.
        convexity: Its strong convexity, lambda.
        epsilon: The excess risk that is tolerated.
        distance: The distance d from the weights to the empirical solution.

    Examples:
        >>> sizes = {"environments": 2, "batch_size": 64}
        >>> bound = memorisation_bound(**sizes, lipschitz=1, convexity=1, epsilon=0.5)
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
    """An upper bound on the chance that the risks' quantile is underestimated by `epsilon`.

    This is Kim and Saad's (2024) Proposition 1::

        N exp(-M epsilon^2 / 16)

    The paper states it up to a constant, which we take as 1. It is vacuous unless it is below 1.

    Args:
        environments: The environments in the memory, M.
        epsilon: The error that is tolerated.
        covering_number: The (epsilon / 16)-covering number N of the possible risk distributions.

    Examples:
        >>> bound = generalisation_bound(environments=64, epsilon=1, covering_number=10)
        >>> round(float(bound.probability), 3)
        0.183
    """
    log_value = jnp.log(covering_number) - environments * epsilon**2 / 16
    return Bound(probability=jnp.exp(jnp.minimum(log_value, 0)), vacuous=log_value >= 0)
