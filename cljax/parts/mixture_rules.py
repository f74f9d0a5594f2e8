"""The four rules of `cljax.vcbml` that a user can replace, and what each is given."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp

from cljax import crp
from cljax.types import Array, Scalar, record


@record
class Terms:
    """What one component adds to an episode's bound (eq. 12), in nats and at the bound's scales.

    Attributes:
        inputs: The log-likelihood of the support inputs, or 0 with no model of them.
        labels: The expected log-likelihood of the labels, after adapting.
        kl_phi: KL(adapted || component).
        kl_theta: KL(component || its prior).
    """

    inputs: Array
    labels: Array
    kl_phi: Array
    kl_theta: Array


@record
class Surprise:
    """The evidence, in nats, that the latest episodes come from no open component.

    Attributes:
        inputs: The log Bayes factor that their inputs have a mean of their own.
        labels: Page's (1954) cumulative sum of how far their losses exceed the usual ones.
    """

    inputs: Array
    labels: Array


@record
class SupportFit:
    """What a test episode's support set says of each component [K].

    Attributes:
        log_prior: The prior's log weight, given all training episodes.
        inputs: The log-likelihood of the inputs, times `test_input_scale`.
        loss: The mean loss after each step of adapting.
        scatter: The log share of the features' variance that lies within classes.
        kl_phi: KL(adapted || component), times `kl_phi_scale`.
    """

    log_prior: Array
    inputs: Array
    loss: Array
    scatter: Array
    kl_phi: Array


Prior: TypeAlias = Callable[[Array, Scalar], Array]
Evidence: TypeAlias = Callable[[Terms], Array]
Opening: TypeAlias = Callable[[Surprise, Array], Array]
Weighting: TypeAlias = Callable[[SupportFit], Array]


def crp_prior(counts: Array, concentration: Scalar) -> Array:
    """The log weights of K components with these counts and, last, of a new one [K + 1].

    A component has E[log pi_k] under its Beta sticks, and a new one has eq. 4's chance.

    Examples:
        >>> round(float(jnp.exp(crp_prior(jnp.array([2.0, 1.0]), 1.0)[-1])), 3)
        0.25
    """
    known = crp.expected_log_weights(crp.stick_posterior(counts, concentration))
    return jnp.append(known, jnp.log(crp.predictive(counts, concentration)[-1]))


def bound_evidence(terms: Terms) -> Array:
    """A component's log responsibility, less its log prior: the optimum of eq. 12.

    It leaves out `kl_theta`, which would favour whichever component has learnt least.
    """
    return terms.inputs + terms.labels - terms.kl_phi


def beats_the_odds(surprise: Surprise, log_odds: Array) -> Array:
    """Whether to open a component, given the prior's log odds against a new one."""
    return jnp.maximum(surprise.inputs, surprise.labels) > log_odds


def support_weighting(fit: SupportFit) -> Array:
    """The components' log weights in a prediction, up to a constant [K].

    It leaves out the prior, since a domain that trained for longer is no likelier to be asked.
    """
    return fit.inputs - fit.loss - fit.scatter
