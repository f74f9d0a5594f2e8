"""How well a final state is calibrated as it is, and with each of two remedies.

A remedy has one number, which the likelihood of validation episodes chooses.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cljax.losses import cross_entropy
from cljax.methods.episodic.sharpening import sharpen
from cljax.types import Array, Episode, Prediction
from cljax.uncertainty import calibration_bins, calibration_error

Domains = Sequence[tuple[Prediction, Episode]]
"""Each domain's episodes and their predictions, along a leading axis."""
_FACTORS = np.geomspace(1 / 8, 8, 49).round(2).tolist()


def study(validation: Domains, tests: Domains) -> dict[str, dict[str, float]]:
    """For each remedy, its factor, and the means over the domains of the tests' figures."""

    def plain(domains: Domains) -> Domains:
        return [(replace(found, scatter=None), episodes) for found, episodes in domains]

    def tuned(validation: Domains, tests: Domains) -> dict[str, float]:
        return _figures(tests, min(_FACTORS, key=lambda f: _figures(validation, f)["loss"]))

    return {
        "none": _figures(plain(tests), 1.0),
        "temperature": tuned(plain(validation), plain(tests)),
        "sharpened": tuned(validation, tests),
    }


def _figures(domains: Domains, factor: float) -> dict[str, float]:
    loss, error = np.mean([_judged(*domain, factor) for domain in domains], 0).tolist()
    return {"factor": factor, "loss": loss, "calibration_error": error}


@jax.jit
def _judged(predictions: Prediction, episodes: Episode, factor: float) -> Array:
    each = jax.vmap(lambda p, support: sharpen(p, support, factor).probabilities())
    chances = jax.lax.collapse(each(predictions, episodes.support), 0, 2)
    y, mask = episodes.query.y.ravel(), episodes.query.mask.ravel()
    bins = calibration_bins(chances.max(1), chances.argmax(1) == y, mask)
    loss = cross_entropy(jnp.log(chances + 1e-30), y).mean(where=mask)
    return jnp.stack([loss, calibration_error(bins)])
