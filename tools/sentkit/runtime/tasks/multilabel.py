"""Any number of labels for each text: a sigmoid and a threshold for each label."""

import json
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ..manifest import Head
from ..packing import FloatArray, IntArray, compute_offsets
from .base import Targets, Task
from .labels import NO_LABEL, UNKNOWN_LABEL, format_label_set, make_label_key
from .scores import MultilabelScores, score_label_counts
from .thresholds import compute_sigmoid, fit_logit_thresholds

DEFAULT_THRESHOLD = 0.5
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-30, 1 - 2**-24  # the largest FP32 value under 1


def compute_jaccard(y_true: IntArray, y_pred: IntArray) -> FloatArray:
    """Return each text's intersection over union, for two [texts, labels] arrays. Two empty sets score 1."""
    unions = (y_true | y_pred).sum(axis=1)
    return np.where(unions, (y_true & y_pred).sum(axis=1) / np.maximum(1, unions), 1.0)


class MultilabelTask(Task):
    """A head that predicts a subset of its labels, which may be empty. A missing target is a row of NO_LABEL."""

    name = "multilabel"
    gate_metrics = ("macro_f1", "jaccard")

    @property
    def target_size(self) -> int:
        return len(self.head.labels)

    def convert_columns(self, columns: Targets) -> Targets:
        return columns.astype(int)

    def find_labelled_rows(self, targets: Targets) -> NDArray[np.bool_]:
        return np.asarray(targets[:, 0] != NO_LABEL)

    def parse_labels(self, cells: Sequence[str]) -> Targets:
        keys, row_indices = list(map(make_label_key, self.head.labels)), dict.fromkeys(cells, 0)
        rows = np.full((len(row_indices), len(keys)), NO_LABEL)
        for index, cell in enumerate(row_indices):
            row_indices[cell] = index
            if cell:
                cell_keys = set(map(make_label_key, json.loads(cell)))
                rows[index] = [key in cell_keys for key in keys] if cell_keys.issubset(keys) else UNKNOWN_LABEL
        return rows[[row_indices[cell] for cell in cells]]

    def format_labels(self, y_pred: Targets) -> list[str]:
        return [format_label_set(compress(self.head.labels, row)) for row in y_pred.tolist()]

    def pool_logits(self, logits: FloatArray, window_counts: IntArray) -> FloatArray:
        # A text has a label if any part of it does.
        return np.maximum.reduceat(logits, compute_offsets(window_counts))

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return compute_sigmoid(logits / self.head.temperature)

    def predict_targets(self, probabilities: FloatArray) -> Targets:
        return np.asarray(probabilities >= (self.head.thresholds or DEFAULT_THRESHOLD), int)

    def compute_log_odds(self, probabilities: FloatArray, label_id: int) -> FloatArray:
        clipped = np.clip(probabilities[:, label_id].astype(np.float64), _MIN_PROBABILITY, _MAX_PROBABILITY)
        return np.asarray(np.log(clipped / (1 - clipped)))

    def compute_confidences(self, probabilities: FloatArray, y_pred: Targets) -> FloatArray:
        return np.asarray(np.where(y_pred, probabilities, 1 - probabilities).min(axis=1))

    def count_labels(self, y_pred: Targets) -> dict[str, int]:
        return dict(zip(self.head.labels, y_pred.sum(axis=0).tolist(), strict=True))

    def compute_metrics(self, y_true: Targets, y_pred: Targets) -> MultilabelScores:
        jaccard = compute_jaccard(y_true, y_pred)
        counts = (y_true & y_pred).sum(axis=0), y_true.sum(axis=0), y_pred.sum(axis=0)
        scores = score_label_counts(self.head.labels, *counts, float((jaccard == 1).mean()), len(y_true))
        return MultilabelScores(**vars(scores), jaccard=float(jaccard.mean()))

    def fit_thresholds(self, logits: FloatArray, y_true: Targets) -> Head:
        if not len(y_true):
            return self.head
        boundaries = fit_logit_thresholds(logits.astype(np.float64) / self.head.temperature, y_true)
        thresholds = np.clip(compute_sigmoid(boundaries), _MIN_PROBABILITY, _MAX_PROBABILITY)
        return self.head.model_copy(update={"thresholds": tuple(thresholds.tolist())})
