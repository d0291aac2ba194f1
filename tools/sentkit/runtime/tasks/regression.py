"""A number for each text, in the units of its column."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..packing import FloatArray, IntArray, compute_offsets
from .base import Targets, Task
from .scores import METRIC_NAMES, RegressionScores

# In units of `score_scale` around `score_offset`, which puts about a quarter of the scores in each interval.
_INTERVAL_BOUNDS = np.array([-0.6, 0.0, 0.6])


class RegressionTask(Task):
    """A head with one logit. Its score takes the place of a probability, and a missing target is NaN."""

    name = "regression"
    gate_metrics = ("pearson", "mae")
    score_name = METRIC_NAMES["pearson"]
    output_name = "score"

    def convert_columns(self, columns: Targets) -> Targets:
        return columns[:, 0].astype(np.float64)

    def find_labelled_rows(self, targets: Targets) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(targets))

    def parse_labels(self, cells: Sequence[str]) -> Targets:
        return np.array([float(cell or "nan") for cell in cells], np.float64)

    def format_labels(self, y_pred: Targets) -> list[str]:
        return [f"{score:.6g}" for score in y_pred.tolist()]

    def pool_logits(self, logits: FloatArray, window_counts: IntArray) -> FloatArray:
        return np.asarray(np.add.reduceat(logits, compute_offsets(window_counts)) / window_counts[:, None])

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return logits * self.head.score_scale + self.head.score_offset

    def predict_targets(self, probabilities: FloatArray) -> Targets:
        return probabilities[..., 0]

    def compute_log_odds(self, probabilities: FloatArray, label_id: int) -> FloatArray:
        return probabilities[:, label_id]

    def compute_confidences(self, probabilities: FloatArray, y_pred: Targets) -> None:
        return None

    def count_labels(self, y_pred: Targets) -> dict[str, int]:
        bounds = self.head.score_offset + abs(self.head.score_scale) * _INTERVAL_BOUNDS
        digits = next((count for count in range(3, 17) if len({f"{x:.{count}g}" for x in bounds}) == len(bounds)), 17)
        names = [f"{low:.{digits}g} to {high:.{digits}g}" for low, high in pairwise([-np.inf, *bounds, np.inf])]
        return dict(zip(names, np.bincount(bounds.searchsorted(y_pred), minlength=len(names)).tolist(), strict=True))

    def compute_metrics(self, y_true: Targets, y_pred: Targets) -> RegressionScores:
        pearson = float(np.corrcoef(y_true, y_pred)[0, 1]) if np.ptp(y_true) and np.ptp(y_pred) else 0.0
        return RegressionScores(pearson, float(np.abs(y_true - y_pred).mean()), len(y_true))
