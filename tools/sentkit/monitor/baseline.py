"""A robust random-effects model of each topic's earlier windows.

A window's value is its topic's center, plus sampling noise, plus variation between windows (overdispersion). Arrays
have a row for each topic. A row without data gives NaN, so the caller suppresses numpy's warnings.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
ResidualFunction = Callable[[Floats, Floats], Floats]
"""Returns the differences of values from their centers, on the scale of the variances."""

_PRIOR_WINDOWS = 3  # the weight of the prior, in windows without sampling noise
_OUTLIER_Z_SCORE = 3
_MIN_WINDOWS_FOR_OUTLIERS = 4
_CHI_SQUARED_MEDIAN = 0.455
_ITERATIONS = 8


@dataclass(frozen=True)
class Baseline:
    """`is_inlier` has a column for each window, and the other fields have one column."""

    center: Floats
    center_variance: Floats
    between_variance: Floats
    degrees_of_freedom: Floats
    """Of the estimate `between_variance`."""
    is_inlier: Mask

    def compute_z_scores(self, residuals: Floats, sampling_variances: Floats) -> Floats:
        """Return the standard normal scores of new windows with `residuals` and `sampling_variances`."""
        variances = sampling_variances + self.between_variance + self.center_variance
        estimated_variance = self.between_variance * (1 + 1 / sum_rows(self.is_inlier))
        # Satterthwaite's degrees of freedom, and Wallace's approximation of Student's t by a normal score.
        degrees = self.degrees_of_freedom * (variances / estimated_variance) ** 2
        z_scores: Floats = np.sign(residuals) * np.sqrt((degrees - 0.5) * np.log1p(residuals**2 / variances / degrees))
        return z_scores


def sum_rows(values: Floats | Mask) -> Floats:
    """Return the sum of each row of `values`, as a column."""
    sums: Floats = values.sum(axis=1, keepdims=True, dtype=np.float64)
    return sums


def compute_weighted_median(values: Floats, weights: Floats) -> Floats:
    """Return the median of each row of `values` under `weights`, as a column."""
    order = np.argsort(values, axis=1)
    cumulative_weights = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
    indices = (cumulative_weights < cumulative_weights[:, -1:] / 2).sum(axis=1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, indices, axis=1), axis=1)


def fit_baseline(
    values: Floats, variances: Floats, is_valid: Mask, prior_deviation: float, compute_residuals: ResidualFunction
) -> Baseline:
    """Estimate each row's baseline without its outliers, so that an earlier incident does not mask the next one.

    Args:
        values: The value of each window.
        variances: Their sampling variances, which must be finite.
        is_valid: The windows to use.
        prior_deviation: The standard deviation between windows that is assumed without data.
        compute_residuals: Maps `values` to the scale of `variances` and `prior_deviation`.
    """
    prior_variance = prior_deviation**2
    weights = is_valid / (variances + prior_variance)
    residuals = compute_residuals(values, compute_weighted_median(values, weights))
    robust_variance = compute_weighted_median(residuals**2 / _CHI_SQUARED_MEDIAN - variances, weights)
    between_variance = np.maximum(robust_variance, prior_variance)
    is_short = sum_rows(is_valid) < _MIN_WINDOWS_FOR_OUTLIERS
    for _ in range(_ITERATIONS):
        is_inlier = is_valid & (is_short | (residuals**2 <= _OUTLIER_Z_SCORE**2 * (variances + between_variance)))
        weights = is_inlier / (variances + between_variance)
        center_variance = 1 / sum_rows(weights)
        center = sum_rows(weights * values) * center_variance
        residuals = compute_residuals(values, center)
        # A window with few posts is mostly sampling noise, and has little weight in the variance between windows.
        reliabilities = (between_variance * weights) ** 2
        excess = sum_rows(reliabilities * (residuals**2 + center_variance - variances))
        estimate = (excess + _PRIOR_WINDOWS * prior_variance) / (sum_rows(reliabilities) + _PRIOR_WINDOWS)
        between_variance = np.maximum(estimate, prior_variance / 4)
    degrees_of_freedom = _PRIOR_WINDOWS + sum_rows(reliabilities) * (1 - 1 / sum_rows(is_inlier))
    return Baseline(center, center_variance, between_variance, degrees_of_freedom, is_inlier)
