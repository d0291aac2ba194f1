"""One label for each text: a softmax, an argmax and macro-F1."""

from collections.abc import Sequence

import numpy as np

from ..packing import FloatArray, IntArray
from .base import Task
from .labels import NO_LABEL, UNKNOWN_LABEL, make_label_key
from .scores import ClassificationScores, score_label_counts

_MIN_PROBABILITY = 1e-30


def compute_confusion_matrix(y_true: IntArray, y_pred: IntArray, label_count: int) -> IntArray:
    """Return counts, with a row for each true label and a column for each predicted one."""
    return np.bincount(y_true * label_count + y_pred, minlength=label_count**2).reshape(label_count, label_count)


def compute_softmax(logits: FloatArray, temperature: float = 1.0) -> FloatArray:
    """Return the softmax of `logits / temperature` over the last axis."""
    exponentials = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


class MulticlassTask(Task):
    """A head that predicts exactly one of its labels."""

    name = "multiclass"
    gate_metrics = ("macro_f1", "accuracy")

    def parse_labels(self, cells: Sequence[str]) -> IntArray:
        ids_by_key = {make_label_key(label): index for index, label in enumerate(self.head.labels)} | {"": NO_LABEL}
        ids_by_cell = {cell: ids_by_key.get(make_label_key(cell), UNKNOWN_LABEL) for cell in set(cells)}
        return np.array([ids_by_cell[cell] for cell in cells], int)

    def format_labels(self, y_pred: IntArray) -> list[str]:
        return [self.head.labels[label_id] for label_id in y_pred.tolist()]

    def pool_logits(self, logits: FloatArray, window_counts: IntArray) -> FloatArray:
        # The log of the mean probability. A mean of logits stays confident although a window disagrees.
        log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        log_sums = np.logaddexp.reduceat(log_probabilities, window_counts.cumsum() - window_counts)
        return np.asarray(log_sums - np.log(window_counts)[:, None])

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return compute_softmax(logits, self.head.temperature)

    def predict_targets(self, probabilities: FloatArray) -> IntArray:
        scores = probabilities / self.head.thresholds if self.head.thresholds else probabilities
        return np.asarray(scores.argmax(axis=-1))

    def compute_log_odds(self, probabilities: FloatArray, label_id: int) -> FloatArray:
        # The other labels are summed, because 1 - p rounds to 0 for a confident prediction.
        odds = np.maximum([probabilities[:, label_id], np.delete(probabilities, label_id, 1).sum(1)], _MIN_PROBABILITY)
        return np.asarray(np.log(odds[0] / odds[1]))

    def compute_confidences(self, probabilities: FloatArray, y_pred: IntArray) -> FloatArray:
        return np.asarray(probabilities[np.arange(len(y_pred)), y_pred])

    def count_labels(self, y_pred: IntArray) -> dict[str, int]:
        return dict(zip(self.head.labels, np.bincount(y_pred, minlength=len(self.head.labels)).tolist(), strict=True))

    def compute_metrics(self, y_true: IntArray, y_pred: IntArray) -> ClassificationScores:
        matrix = compute_confusion_matrix(y_true, y_pred, len(self.head.labels))
        counts = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
        return score_label_counts(self.head.labels, *counts, float(matrix.trace() / len(y_true)), len(y_true))
