"""The statistics of a multiclass head."""

from collections.abc import Sequence

import numpy as np

from sentkit.evaluation.tasks.base import Evaluator, Outcomes, compute_balanced_distances
from sentkit.runtime.packing import FloatArray, IntArray
from sentkit.runtime.tasks.multiclass import compute_softmax

# The kernel's temperature, as a fraction of the reference's median margin. A wider kernel underestimates the rate.
_BANDWIDTH = 0.3


class MulticlassEvaluator(Evaluator):
    has_exact_outcomes = True

    @staticmethod
    def group_outcomes(targets: IntArray) -> Outcomes:
        # Resampling texts equals resampling the counts of distinct outcomes, at a cost independent of the sample size.
        observed, counts = np.unique(targets, axis=1, return_counts=True)
        classes, class_counts = np.unique(targets[0], return_counts=True)
        incorrect = np.roll(classes, 1) if len(classes) > 1 else classes + 1
        patterns = [(incorrect, classes), (classes, incorrect)]
        pseudo_texts = [np.stack([classes, *pattern[: len(targets) - 1]]) for pattern in patterns]
        pseudo_counts = np.tile(class_counts / class_counts.sum(), len(patterns))
        return Outcomes(np.hstack([observed, *pseudo_texts]), counts.astype(np.float64), pseudo_counts)

    @staticmethod
    def score_samples(outcomes: IntArray, sample_counts: FloatArray, metric: str) -> FloatArray:
        y_true, *predictions = outcomes
        one_hot = np.eye(outcomes.max() + 1)
        true_counts = sample_counts @ one_hot[y_true]
        predicted_counts = np.stack([sample_counts @ one_hot[y_pred] for y_pred in predictions])
        correct_counts = np.stack([(sample_counts * (y_pred == y_true)) @ one_hot[y_true] for y_pred in predictions])
        if metric == "accuracy":
            return np.asarray(correct_counts.sum(axis=2) / sample_counts.sum(axis=1))
        label_counts = np.count_nonzero(true_counts + predicted_counts.sum(axis=0), axis=1)
        return np.asarray(
            (2 * correct_counts / np.maximum(1, true_counts + predicted_counts)).sum(axis=2) / label_counts
        )

    def compute_label_scores(self, y_true: IntArray, predictions: Sequence[IntArray]) -> dict[str, FloatArray]:
        def count_labels(label_ids: IntArray) -> IntArray:
            return np.bincount(label_ids, minlength=len(self.head.labels))

        totals = np.stack([count_labels(y_true) + count_labels(y_pred) for y_pred in predictions], axis=1)
        correct = np.stack([count_labels(y_true[y_true == y_pred]) for y_pred in predictions], axis=1)
        f1 = 2 * correct / np.maximum(1, totals)
        return {self.head.labels[index]: f1[index] for index in np.flatnonzero(totals.any(axis=1))}

    def compute_distances(self, reference: IntArray, y_pred: IntArray) -> FloatArray:
        return np.asarray(reference != y_pred, np.float64)

    def estimate_distances(self, logits: FloatArray) -> tuple[FloatArray, FloatArray]:
        reference, engine = self.smooth_decisions(logits, _BANDWIDTH)
        return np.abs(reference - engine).sum(axis=1) / 2, compute_balanced_distances(reference, engine)

    def smooth_decisions(self, logits: FloatArray, bandwidth: float) -> FloatArray:
        """Return soft one-hot decisions for [models, texts, labels] `logits`.

        The kernel's width is `bandwidth` times the first model's median distance to a decision boundary.
        """
        scores = logits - (self.head.temperature * np.log(self.head.thresholds) if self.head.thresholds else 0.0)
        second_highest, highest = np.sort(scores[0], axis=1)[:, -2:].T
        return compute_softmax(scores, max(bandwidth * float(np.median(highest - second_highest)), 1e-6))


def compute_log_loss(logits: FloatArray, y_true: IntArray) -> float:
    """Return the summed negative log-likelihood of the label ids `y_true`."""
    return float((np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(y_true)), y_true]).sum())


def compute_soft_score(logits: FloatArray, y_true: IntArray) -> tuple[float, FloatArray]:
    """Return a differentiable form of macro-F1, and its gradient for an offset on each label's logit."""
    decisions, one_hot = compute_softmax(logits), np.eye(logits.shape[1])[y_true]
    denominators = np.maximum(1, one_hot.sum(axis=0) + decisions.sum(axis=0))
    f1 = 2 * (decisions * one_hot).sum(axis=0) / denominators
    weighted_partials = decisions * (2 * one_hot - f1) / denominators
    gradient = (weighted_partials - decisions * weighted_partials.sum(axis=1, keepdims=True)).sum(axis=0)
    label_count = np.count_nonzero(one_hot.sum(axis=0))
    return float(f1.sum() / label_count), gradient / label_count


def convert_offsets(offsets: FloatArray) -> tuple[float, ...]:
    """Return the thresholds that have the effect of adding `offsets` to the temperature-scaled logits."""
    return tuple(compute_softmax(-offsets).tolist())
