"""A figure's spread over repeated runs, and the paired difference between two figures."""

import math
from typing import Literal

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from cljax.experiment.results_table import cell, deviation

Spread = Literal["std", "interval"]


def summary(values: ArrayLike, spread: Spread) -> tuple[float, float]:
    """The mean, and the sample standard deviation or the half-width of the 95% t interval.

    What too few values leave undefined is NaN.
    """
    values = np.array(values, float)
    count = len(values)
    mean = float(values.mean()) if count else math.nan
    if spread == "std" or count < 2:
        return mean, deviation(values)
    return mean, float(scipy.special.stdtrit(count - 1, 0.975)) * deviation(values) / count**0.5


def difference(differences: ArrayLike, *, in_percent: bool = True) -> str:
    """The mean of paired differences and, if there are several, its 95% t interval.

    >>> difference([0.01, 0.03])
    '+2.00 [-10.71, +14.71]'
    """
    mean, half = summary(differences, "interval")
    middle, low, high = (
        cell(value, in_percent=in_percent, signed=True)
        for value in (mean, mean - half, mean + half)
    )
    return f"{middle} [{low}, {high}]" if low else middle
