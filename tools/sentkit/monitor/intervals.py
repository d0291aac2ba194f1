"""95% confidence intervals of shares and means. They are closed forms, since the extra `monitor` has no SciPy."""

import math
from statistics import NormalDist

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
# From this sample size on, `_approximate_t_quantile` is within 0.3% of the exact value.
MIN_SCORE_COUNT = 5


def compute_share_interval(count: int, total: int) -> Interval:
    """Return the Wilson score interval of the share `count` / `total`."""
    center = count + _Z**2 / 2
    margin = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    lower, upper = ((center + sign * margin) / (total + _Z**2) for sign in (-1, 1))
    return (lower if count else 0.0, upper if count < total else 1.0)


def compute_mean_interval(count: int, value_sum: float, square_sum: float) -> Interval | None:
    """Return Student's t interval of the mean of `count` values, or None if `count` is under `MIN_SCORE_COUNT`."""
    if count < MIN_SCORE_COUNT:
        return None
    mean = value_sum / count
    variance = max(0.0, square_sum - value_sum * mean) / (count - 1)
    margin = _approximate_t_quantile(count - 1) * math.sqrt(variance / count)
    return mean - margin, mean + margin


def _approximate_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of the t distribution, by the first terms of its Cornish-Fisher expansion."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return math.fsum(term / degrees_of_freedom**power for power, term in enumerate(terms))
