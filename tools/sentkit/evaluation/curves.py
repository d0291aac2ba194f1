"""ROC curves and reliability diagrams: the discrimination and the calibration of a head's probabilities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import auc, roc_curve

from sentkit.runtime.packing import FloatArray, IntArray

_BIN_COUNT = 10
_PLOT_DECIMALS = 3


@dataclass(frozen=True)
class RocCurve:
    auc: float
    points: list[tuple[float, float]]
    """False and true positive rates, rounded to the resolution of a plot."""


@dataclass(frozen=True)
class ReliabilityBin:
    """The predictions whose confidence is in one of ten equal intervals."""

    confidence: float
    accuracy: float
    text_count: int


def compute_roc(is_positive: NDArray[Any], probabilities: FloatArray) -> RocCurve | None:
    """Return the one-vs-rest curve of one label's `probabilities`, or None if `is_positive` is constant."""
    if is_positive.all() or not is_positive.any():
        return None
    fpr, tpr, _ = roc_curve(is_positive, probabilities)
    points = np.unique(np.stack([fpr, tpr], axis=1).round(_PLOT_DECIMALS), axis=0)
    return RocCurve(float(auc(fpr, tpr)), [(x, y) for x, y in points.tolist()])


def compute_reliability(is_correct: NDArray[Any], confidence: FloatArray) -> list[ReliabilityBin]:
    """Return the non-empty bins of `confidence`, each with the mean of `is_correct`."""
    # scikit-learn's `calibration_curve` does not return the bins' sizes.
    bin_ids = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    return [
        ReliabilityBin(float(confidence[mask].mean()), float(is_correct[mask].mean()), int(mask.sum()))
        for mask in (bin_ids == bin_id for bin_id in np.unique(bin_ids))
    ]


def compute_head_reliability(y_true: IntArray, y_pred: IntArray, probabilities: FloatArray) -> list[ReliabilityBin]:
    """Return the bins of the predicted label's probability or, for [texts, labels] targets, of every label's."""
    if y_true.ndim > 1:
        return compute_reliability(y_true.ravel(), probabilities.ravel())
    return compute_reliability(y_true == y_pred, probabilities[np.arange(len(y_pred)), y_pred])


def compute_score_curve(y_true: FloatArray, y_pred: FloatArray) -> list[tuple[float, float]]:
    """Return the mean of `y_pred` and the mean of `y_true` for each decile of the scores `y_pred`."""
    deciles = np.array_split(np.argsort(y_pred, kind="stable"), min(_BIN_COUNT, len(y_pred)))
    return [(float(y_pred[rows].mean()), float(y_true[rows].mean())) for rows in deciles]


def compute_calibration_error(bins: list[ReliabilityBin]) -> float:
    """Return the expected calibration error: the mean of |confidence - accuracy| over `bins`, weighted by size."""
    errors = [abs(bin_.confidence - bin_.accuracy) for bin_ in bins]
    # Further digits are floating-point noise, which depends on how the texts were batched.
    return round(float(np.average(errors, weights=[bin_.text_count for bin_ in bins])), 4)
