"""Student's t distribution, for whole degrees of freedom."""

import math
from functools import cache

from evals_core.statistics.intervals import SIGNIFICANCE_LEVEL

_BISECTION_STEPS = 50
_MAX_CRITICAL_T = 16.0


def compute_upper_tail(t: float, degrees_of_freedom: int) -> float:
    """Return the probability of a value above `t`, by the distribution's finite series."""
    angle = math.atan(t / math.sqrt(degrees_of_freedom))
    is_odd, cosine = degrees_of_freedom % 2, math.cos(angle)
    series, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, degrees_of_freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    central = series * math.sin(angle)
    return min(1.0, max(0.0, (1 - (2 / math.pi * (angle + central) if is_odd else central)) / 2))


@cache
def compute_critical_t(degrees_of_freedom: int) -> float:
    """Return the half-width of a 95% interval, in standard errors."""
    low, high = 0.0, _MAX_CRITICAL_T
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_inside = compute_upper_tail(middle, degrees_of_freedom) > SIGNIFICANCE_LEVEL / 2
        low, high = (middle, high) if is_inside else (low, middle)
    return high
