"""One head's scores on labelled texts. The field names are JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..packing import IntArray

METRIC_NAMES = {
    "macro_f1": "macro-F1",
    "accuracy": "accuracy",
    "jaccard": "Jaccard",
    "pearson": "Pearson's r",
    "mae": "MAE",
}
"""How messages spell the fields that a gate compares. A student's manifest stores its drops by these names."""


@dataclass(frozen=True)
class ClassScores:
    precision: float
    recall: float
    f1: float
    support: int


@dataclass(frozen=True)
class ClassificationScores:
    macro_f1: float
    accuracy: float
    micro_f1: float
    weighted_f1: float
    texts: int
    classes: dict[str, ClassScores]

    @property
    def primary_score(self) -> float:
        return self.macro_f1


@dataclass(frozen=True)
class MultilabelScores(ClassificationScores):
    """`accuracy` is the fraction of texts whose whole set is correct."""

    jaccard: float
    """The mean over the texts of intersection over union. Two empty sets score 1."""


@dataclass(frozen=True)
class RegressionScores:
    pearson: float
    """0 if the true or the predicted scores are constant."""
    mae: float
    texts: int

    @property
    def primary_score(self) -> float:
        return self.pearson


HeadScores = ClassificationScores | RegressionScores


def score_label_counts(
    labels: Sequence[str], correct: IntArray, true: IntArray, predicted: IntArray, accuracy: float, text_count: int
) -> ClassificationScores:
    """Return the scores for the number of texts in which each of `labels` is `true`, `predicted`, and both."""
    totals = true + predicted
    precision, recall, f1 = np.stack([correct, correct, 2 * correct]) / np.maximum(1, [predicted, true, totals])
    has_labels = totals.any()  # if not, every set is empty and is predicted so
    return ClassificationScores(
        macro_f1=float(f1[totals > 0].mean()) if has_labels else 1.0,
        accuracy=accuracy,
        micro_f1=float(2 * correct.sum() / totals.sum()) if has_labels else 1.0,
        weighted_f1=float((f1 * true).sum() / max(1, true.sum())) if has_labels else 1.0,
        texts=text_count,
        classes={
            label: ClassScores(*row)
            for label, *row in zip(labels, *(array.tolist() for array in (precision, recall, f1, true)), strict=True)
        },
    )
