"""The statistics of a multilabel head."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from sentkit.evaluation.tasks.base import Evaluator, Outcomes, compute_balanced_distances, group_statistics
from sentkit.runtime.packing import FloatArray, IntArray
from sentkit.runtime.tasks.multilabel import DEFAULT_THRESHOLD, compute_jaccard

_BANDWIDTH = 0.2  # as a fraction of the standard deviation of each label's logits


def _compute_statistics(y_true: IntArray, y_pred: IntArray) -> FloatArray:
    """Return for each text: each label's true positives, each label's true plus predicted, the Jaccard, and 1."""
    columns = [y_true & y_pred, y_true + y_pred, compute_jaccard(y_true, y_pred)[:, None], np.ones((len(y_true), 1))]
    return np.concatenate(columns, axis=1, dtype=np.float32)


class MultilabelEvaluator(Evaluator):
    drop_weight = 0.5

    @staticmethod
    def group_outcomes(targets: IntArray) -> Outcomes:
        y_true, *predictions = targets.astype(np.int8)
        one_error = np.eye(y_true.shape[1], dtype=np.int8)[np.arange(len(y_true)) % y_true.shape[1]]
        return group_statistics(
            np.stack([_compute_statistics(y_true, y_pred) for y_pred in predictions]),
            *(_compute_statistics(y_true, y_pred).mean(axis=0) for y_pred in (y_true, y_true ^ one_error)),
        )

    @staticmethod
    def score_samples(outcomes: FloatArray, sample_counts: FloatArray, metric: str) -> FloatArray:
        if metric == "jaccard":
            sums = sample_counts @ outcomes[..., -2:]
            return np.asarray(sums[..., 0] / sums[..., 1])
        correct, totals = np.split(sample_counts @ outcomes[..., :-2], 2, axis=2)
        occurs = (totals >= 1).any(axis=0)  # a pseudo-text has a fraction of every label
        f1_sums = (occurs * 2 * correct / np.maximum(1, totals)).sum(axis=2)
        return np.where(occurs.any(axis=1), f1_sums / np.maximum(1, occurs.sum(axis=1)), 1.0)

    def compute_label_scores(self, y_true: IntArray, predictions: Sequence[IntArray]) -> dict[str, FloatArray]:
        totals = np.stack([(y_true + y_pred).sum(axis=0) for y_pred in predictions], axis=1)
        correct = np.stack([(y_true & y_pred).sum(axis=0) for y_pred in predictions], axis=1)
        f1 = 2 * correct / np.maximum(1, totals)
        return {self.head.labels[index]: f1[index] for index in np.flatnonzero(totals.any(axis=1))}

    def compute_distances(self, reference: IntArray | FloatArray, y_pred: IntArray | FloatArray) -> FloatArray:
        # The Dice distance. An exact match of sets would get rarer with every further label.
        return np.asarray(np.abs(reference - y_pred).sum(axis=1) / np.maximum(1, (reference + y_pred).sum(axis=1)))

    def estimate_distances(self, logits: FloatArray) -> tuple[FloatArray, FloatArray]:
        thresholds = np.minimum(self.head.thresholds or DEFAULT_THRESHOLD, 1.0)
        margins = logits - self.head.temperature * logit(thresholds)
        reference, engine = expit(margins / np.maximum(_BANDWIDTH * logits[0].std(axis=0), 1e-6))
        return self.compute_distances(reference, engine), compute_balanced_distances(reference, engine)


def compute_log_loss(logits: FloatArray, y_true: IntArray) -> float:
    """Return the summed negative log-likelihood of the [texts, labels] indicators `y_true`."""
    return float(np.logaddexp(0, (1 - 2 * y_true) * logits).sum())
