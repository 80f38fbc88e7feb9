"""95% confidence intervals for the difference between two models' figures on the same rows."""

import math
from typing import NamedTuple

import numpy as np

from kubetune_trainer.tasks.objective import Floats

_Z = 1.959964


class Difference(NamedTuple):
    """The model's figure less the base's. A single row gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def of_means(own: Floats, base: Floats) -> Difference:
    """Compare the means of paired scores: by Student's t, or by Bonett and Price's rule if all are 0 or 1.

    Student's t would give no width where a few rows all went from wrong to right.
    """
    gains, rows = own - base, len(own)
    if not np.isin([own, base], (0, 1)).all():
        return from_jackknife(gains.mean(), (gains.sum() - gains) / max(1, rows - 1))
    won, lost = ((np.count_nonzero(gains == sign) + 1) / (rows + 2) for sign in (1, -1))
    margin = _Z * math.sqrt((won + lost - (won - lost) ** 2) / (rows + 2))
    return Difference(float(gains.mean()), max(-1.0, float(won - lost - margin)), min(1.0, float(won - lost + margin)))


def from_jackknife(value: float, without_each: Floats) -> Difference:
    """Build an interval from the values that leave out each row, or each group of rows, in turn."""
    if (groups := len(without_each)) < 2 or not np.isfinite(without_each).all():
        return Difference(float(value))
    margin = _t_quantile(groups - 1) * math.sqrt((groups - 1) * without_each.var())
    return Difference(float(value), float(value - margin), float(value + margin))


def _t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t. The density of atan(t / sqrt(degrees)) is a power of the cosine."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
