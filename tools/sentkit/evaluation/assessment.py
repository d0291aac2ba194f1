"""The metrics, curves and errors that `evaluate` reports for one head."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import mean
from typing import Any

import numpy as np

from sentkit.evaluation.bootstrap import estimate_score
from sentkit.evaluation.curves import (
    ReliabilityBin,
    RocCurve,
    compute_calibration_error,
    compute_head_reliability,
    compute_roc,
    compute_score_curve,
)
from sentkit.runtime.aspects import ModelInput, get_aspect, get_text
from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import FloatArray, IntArray
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.base import Targets, Task
from sentkit.runtime.tasks.multiclass import compute_confusion_matrix
from sentkit.runtime.tasks.scores import ClassificationScores, MultilabelScores, RegressionScores

_MAX_ERRORS = 25


@dataclass(frozen=True)
class Misclassification:
    text: str
    y_true: str
    predicted: str
    confidence: float
    """For a multilabel head, that of its most confident wrong decision. For a regression head, the absolute error."""
    aspect: str | None = None


@dataclass(frozen=True)
class _Improvement:
    lead_points: float
    """The model's macro-F1 or Pearson's r minus the baseline's, times 100."""
    lead_interval: tuple[float, float]


@dataclass(frozen=True)
class BaselineScores(_Improvement, ClassificationScores):
    macro_f1_interval: tuple[float, float]


@dataclass(frozen=True)
class MultilabelBaselineScores(BaselineScores, MultilabelScores):
    pass


@dataclass(frozen=True)
class RegressionBaselineScores(_Improvement, RegressionScores):
    pearson_interval: tuple[float, float]


@dataclass(frozen=True)
class Assessment(ClassificationScores):
    """One head's scores, with 95% confidence intervals. The field names are the keys of `sentkit evaluate --json`."""

    macro_f1_interval: tuple[float, float]
    auc: float | None
    """The mean over the labels that have a ROC curve."""
    calibration_error: float
    confusion: list[list[int]] | None
    """None for a multilabel head."""
    floor: BaselineScores | None
    """The scores of the TF-IDF baseline, if the model has one."""
    rocs: dict[str, RocCurve]
    reliability: list[ReliabilityBin]
    errors: list[Misclassification]
    """In descending order of confidence."""
    task: str

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as JSON-serialisable values, without the curves and the texts."""
        fields = {name: value for name, value in asdict(self).items() if name not in ("rocs", "reliability", "errors")}
        for label, label_scores in fields["classes"].items():
            label_scores["auc"] = self.rocs[label].auc if label in self.rocs else None
        return fields


@dataclass(frozen=True)
class MultilabelAssessment(Assessment, MultilabelScores):
    jaccard_interval: tuple[float, float]


@dataclass(frozen=True)
class RegressionAssessment(RegressionScores):
    """The counterpart of `Assessment` for a regression head."""

    pearson_interval: tuple[float, float]
    floor: RegressionBaselineScores | None
    curve: list[tuple[float, float]]
    """From `compute_score_curve`."""
    errors: list[Misclassification]
    """The largest first."""
    task: str

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as JSON-serialisable values, without the curve and the texts."""
        return {name: value for name, value in asdict(self).items() if name not in ("curve", "errors")}


HeadAssessment = Assessment | RegressionAssessment

_BASELINE_TYPES: dict[str, type] = {
    "multiclass": BaselineScores,
    "multilabel": MultilabelBaselineScores,
    "regression": RegressionBaselineScores,
}


def assess_head(
    head: Head,
    inputs: Sequence[ModelInput],
    y_true: Targets,
    y_pred: Targets,
    probabilities: FloatArray,
    baseline_pred: Targets | None = None,
) -> HeadAssessment | None:
    """Score `head` on the labelled `inputs`, or return None if none is labelled.

    Args:
        head: The head that made the predictions.
        inputs: The texts and any aspects, from which the errors are quoted.
        y_true: The head's targets, with those that are missing.
        y_pred: Its predictions.
        probabilities: Its [texts, labels] probabilities.
        baseline_pred: The predictions of the TF-IDF baseline.
    """
    task = create_task(head)
    rows = np.flatnonzero(task.find_labelled_rows(y_true))
    if not rows.size:
        return None
    y_true, y_pred, probabilities = y_true[rows], y_pred[rows], probabilities[rows].astype(np.float64)
    fields: dict[str, Any] = _compute_scores(task, y_true, y_pred) | {
        "task": head.task,
        "floor": None if baseline_pred is None else _score_baseline(task, y_true, y_pred, baseline_pred[rows]),
    }
    assessment: HeadAssessment
    match head.task:
        case "multiclass":
            assessment = Assessment(
                **fields,
                **_compute_curves(task, np.arange(len(head.labels)) == y_true[:, None], y_true, y_pred, probabilities),
                confusion=compute_confusion_matrix(y_true, y_pred, len(head.labels)).tolist(),
                errors=[],
            )
        case "multilabel":
            assessment = MultilabelAssessment(
                **fields,
                **_compute_curves(task, y_true == 1, y_true, y_pred, probabilities),
                jaccard_interval=estimate_score(task.name, "jaccard", y_true, y_pred).get_bounds(),
                confusion=None,
                errors=[],
            )
        case "regression":
            assessment = RegressionAssessment(**fields, curve=compute_score_curve(y_true, y_pred), errors=[])
    indices, severities = rank_errors(head, y_true, y_pred, probabilities)
    indices, severities = indices[:_MAX_ERRORS], severities[:_MAX_ERRORS]
    cells = task.format_labels(y_true[indices]), task.format_labels(y_pred[indices]), severities.tolist()
    errors = [
        Misclassification(get_text(inputs[row]), label, predicted, severity, get_aspect(inputs[row]))
        for row, label, predicted, severity in zip(rows[indices], *cells, strict=True)
    ]
    return replace(assessment, errors=errors)


def rank_errors(head: Head, y_true: Targets, y_pred: Targets, probabilities: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the rows in which `y_pred` differs from `y_true`, and their `Misclassification.confidence`, descending."""
    is_error = y_true != y_pred
    match head.task:
        case "multiclass":
            severities = probabilities[np.arange(len(y_pred)), y_pred]
        case "multilabel":
            severities, is_error = (np.abs(y_true - probabilities) * is_error).max(axis=1), is_error.any(axis=1)
        case "regression":
            severities = np.abs(y_true - y_pred)
    rows = np.flatnonzero(is_error)
    rows = rows[np.argsort(-severities[rows], kind="stable")]
    return rows, severities[rows]


def _compute_scores(task: Task, y_true: Targets, y_pred: Targets) -> dict[str, Any]:
    """Return the fields of `Task.compute_metrics`, and the interval of the primary score."""
    metric = task.gate_metrics[0]
    interval = estimate_score(task.name, metric, y_true, y_pred).get_bounds()
    return vars(task.compute_metrics(y_true, y_pred)) | {f"{metric}_interval": interval}


def _compute_curves(
    task: Task, has_label: Targets, y_true: Targets, y_pred: Targets, probabilities: FloatArray
) -> dict[str, Any]:
    """Return the fields that need `probabilities`. `has_label` is `y_true` as a [texts, labels] mask."""
    rocs = {
        label: curve
        for label_id, label in enumerate(task.head.labels)
        if (curve := compute_roc(has_label[:, label_id], probabilities[:, label_id]))
    }
    bins = compute_head_reliability(y_true, y_pred, probabilities)
    return {
        "auc": mean(curve.auc for curve in rocs.values()) if rocs else None,
        "calibration_error": compute_calibration_error(bins),
        "rocs": rocs,
        "reliability": bins,
    }


def _score_baseline(task: Task, y_true: Targets, y_pred: Targets, baseline_pred: Targets) -> Any:
    improvement = estimate_score(task.name, task.gate_metrics[0], y_true, y_pred, baseline_pred)
    return _BASELINE_TYPES[task.name](
        **_compute_scores(task, y_true, baseline_pred),
        lead_points=100 * improvement.value,
        lead_interval=improvement.get_bounds(100),
    )
