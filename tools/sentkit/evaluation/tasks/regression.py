"""The statistics of a regression head. None depends on the units of its column."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sentkit.evaluation.tasks.base import Evaluator, Outcomes, group_statistics
from sentkit.runtime.manifest import SCORE_RANGE_STDS
from sentkit.runtime.packing import FloatArray

_MIN_LISTED_CHANGE = 0.25  # in standard deviations
_MIN_RELATIVE_VARIANCE = 1e-12


def _compute_statistics(y_true: FloatArray, y_pred: FloatArray) -> FloatArray:
    """Return each text's terms of the moments of Pearson's r, its absolute error, and 1."""
    return np.column_stack(
        [y_true, y_pred, y_true**2, y_pred**2, y_true * y_pred, np.abs(y_true - y_pred), np.ones_like(y_true)]
    )


class RegressionEvaluator(Evaluator):
    """One point is 0.01 of Pearson's r, or a mean absolute error of 1% of the true scores' standard deviation."""

    @staticmethod
    def group_outcomes(targets: FloatArray) -> Outcomes:
        unit = targets[0].std() if np.ptp(targets[0]) else targets.std() or 1.0
        y_true, *predictions = (targets - targets[0].mean()) / unit
        observed = np.stack([_compute_statistics(y_true, y_pred) for y_pred in predictions])
        # Pseudo-texts have a variance of 1 too. The incorrect one has an error of one standard deviation.
        pseudo_true = np.array([-1.0, 1.0])
        correct, incorrect = (_compute_statistics(pseudo_true, y_pred) for y_pred in (pseudo_true, 0 * pseudo_true))
        return group_statistics(observed, correct.mean(axis=0), incorrect.mean(axis=0))

    @staticmethod
    def score_samples(outcomes: FloatArray, sample_counts: FloatArray, metric: str) -> FloatArray:
        sums = np.moveaxis(sample_counts @ outcomes, 2, 0)
        true, predicted, true_square, predicted_square, product, error = sums[:-1] / sums[-1]
        if metric == "mae":
            return np.asarray(-error)
        squares = np.stack([true_square, predicted_square])
        variances = squares - np.stack([true, predicted]) ** 2
        variances[variances <= _MIN_RELATIVE_VARIANCE * squares] = np.inf  # a constant has no correlation
        return np.asarray(np.clip((product - true * predicted) / np.sqrt(variances.prod(axis=0)), -1, 1))

    def compute_label_scores(self, y_true: FloatArray, predictions: Sequence[FloatArray]) -> dict[str, FloatArray]:
        return {}

    def compute_distances(self, reference: FloatArray, y_pred: FloatArray) -> FloatArray:
        return np.minimum(self._standardize_changes(reference, y_pred) / SCORE_RANGE_STDS, 1.0)

    def estimate_distances(self, logits: FloatArray) -> tuple[FloatArray, FloatArray]:
        reference, engine = self.task.predict_from_logits(logits)
        distances = self.compute_distances(reference, engine)
        # Independent changes lower r by up to half their mean square, which a few large ones dominate.
        return distances, np.maximum(distances, self._standardize_changes(reference, engine) ** 2)

    def find_changed_rows(self, reference: FloatArray, y_pred: FloatArray) -> NDArray[np.bool_]:
        return self._standardize_changes(reference, y_pred) > _MIN_LISTED_CHANGE

    def _standardize_changes(self, reference: FloatArray, y_pred: FloatArray) -> FloatArray:
        """Return the absolute changes in standard deviations of `reference`."""
        # A few texts can have almost equal scores by chance, so the head's own scale is a floor for them.
        min_std = abs(self.head.score_scale) / len(reference) ** 2
        return np.asarray(np.abs(reference - y_pred) / (max(float(reference.std()), min_std) or 1.0))
