"""Holds Kim and Saad's bounds against frequencies observed on a strongly convex problem.

The loss is (theta - z)^2 / 2 with theta and z in [-1/2, 1/2], so it is 1-strongly convex and
1-Lipschitz. An environment draws z uniformly within 0.1 of its own mean, and the means are
uniform on [-0.4, 0.4]. Every risk has a closed form.
"""

import numpy as np

from cljax import bounds

TRIALS = 1000
BATCH_SIZE = 1024
MEMORISATION_EPSILON = 0.05
GENERALISATION_EPSILON = 0.1
ALPHA = 0.9
_REACH, _NOISE = 0.4, 0.1
_WEIGHTS = np.linspace(-0.5, 0.5, 11)


def memorisation(environments: int, trials: int = TRIALS) -> dict[str, float]:
    """Theorem 1, at the empirical solution for one batch from a memory of `environments`."""
    rng = np.random.default_rng([1, environments])
    means = rng.uniform(-_REACH, _REACH, (trials, environments))
    drawn = np.take_along_axis(means, rng.integers(environments, size=(trials, BATCH_SIZE)), 1)
    fitted = (drawn + rng.uniform(-_NOISE, _NOISE, drawn.shape)).mean(1, keepdims=True)
    excess = ((fitted - means) ** 2 - (means.mean(1, keepdims=True) - means) ** 2).max(1) / 2
    bound = bounds.memorisation_bound(
        environments=environments,
        batch_size=BATCH_SIZE,
        lipschitz=1,
        convexity=1,
        epsilon=MEMORISATION_EPSILON,
    )
    return {
        "observed": float(np.mean(excess <= MEMORISATION_EPSILON)),
        "bound": float(bound.probability),
        "vacuous": bool(bound.vacuous),
        "error": float(np.quantile(excess, 0.95)),
    }


def generalisation(environments: int, trials: int = TRIALS) -> dict[str, float]:
    """Proposition 1, with the empirical quantile, whose distribution function has no bias.

    Theta ranges over 11 values, and that count stands for the covering number. The noise adds
    one constant to every risk, so it is left out.
    """
    rng = np.random.default_rng([2, environments])

    def quantiles(means: np.ndarray) -> np.ndarray:
        risks = (_WEIGHTS[:, None] - means) ** 2 / 2
        return np.quantile(risks, ALPHA, axis=1, method="inverted_cdf")

    true = quantiles(np.linspace(-_REACH, _REACH, 100_001))
    shortfall = np.array(
        [
            (true - quantiles(rng.uniform(-_REACH, _REACH, environments))).max()
            for _ in range(trials)
        ]
    )
    bound = bounds.generalisation_bound(
        environments=environments, epsilon=GENERALISATION_EPSILON, covering_number=len(_WEIGHTS)
    )
    return {
        "observed": float(np.mean(shortfall > GENERALISATION_EPSILON)),
        "bound": float(bound.probability),
        "vacuous": bool(bound.vacuous),
        "error": float(np.quantile(shortfall, 0.95)),
    }
