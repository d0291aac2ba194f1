"""The tables and figures in which the terminal and the HTML page show the result of `evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sentkit.data.label_files import LabelFile
from sentkit.evaluation.assessment import Assessment, HeadAssessment, RegressionAssessment
from sentkit.reporting.figures import Curves, Line, Matrix
from sentkit.reporting.page import Page, Section, Table
from sentkit.reporting.report import Report
from sentkit.runtime.tasks import TASKS
from sentkit.runtime.tasks.scores import METRIC_NAMES

_MAX_CURVES = 10
_MAX_TEXT_LENGTH = 400
_SUMMARY_ROWS = {
    "macro_f1": "Macro-F1",
    "jaccard": "Jaccard",
    "pearson": "Pearson's r",
    "mae": "Mean absolute error",
    "accuracy": "Accuracy",
    "micro_f1": "Micro-F1",
    "weighted_f1": "Weighted F1",
    "auc": "AUC",
    "calibration_error": "Calibration error",
}


@dataclass(frozen=True, repr=False)
class EvaluationReport(Report):
    """A model's scores on labelled posts. Each score property is that of the first head that has it."""

    model: str
    source: str
    runner: str
    heads: Mapping[str, HeadAssessment]
    error_file: LabelFile | None = None
    """Describes the file of errors, if one was written."""

    @property
    def macro_f1(self) -> float:
        return self._get_first_score("macro_f1")

    @property
    def accuracy(self) -> float:
        return self._get_first_score("accuracy")

    @property
    def jaccard(self) -> float:
        return self._get_first_score("jaccard")

    @property
    def pearson(self) -> float:
        return self._get_first_score("pearson")

    @property
    def mae(self) -> float:
        return self._get_first_score("mae")

    def _get_first_score(self, metric: str) -> float:
        for head in self.heads.values():
            if hasattr(head, metric):
                return float(getattr(head, metric))
        tasks = ", ".join(f"{name} is {head.task}" for name, head in self.heads.items())
        raise AttributeError(f"No head has the score {metric}: {tasks}.")

    def __repr__(self) -> str:
        scores = ", ".join(
            f"{name}: {TASKS[head.task].score_name} {head.primary_score:.4f}" for name, head in self.heads.items()
        )
        return f"<EvaluationReport with {self.runner}, {scores}>"

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as plain values, as `sentkit evaluate --json` prints them."""
        return {"runner": self.runner, "heads": {name: head.to_dict() for name, head in self.heads.items()}}

    def to_page(self) -> Page:
        sections = [
            Section(
                f"Head: {name}",
                tables=make_score_tables(f"On {head.texts} posts", head),
                matrices=_make_confusion_figures(head),
                curves=[curves for curves in _make_curve_figures(head) if curves.lines],
                details=[_make_error_table(head)] if head.errors else [],
            )
            for name, head in self.heads.items()
        ]
        lines = [f"Posts: {self.source}", f"Runner: {self.runner}"]
        return Page(f"Evaluation of {self.model}", lines, [], sections=sections)


def truncate_text(text: str) -> str:
    """Return `text` as a table quotes it."""
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def format_headline(head: HeadAssessment) -> str:
    """Return the main scores of `head` as a phrase, such as "macro-F1 0.7310, accuracy 0.7655"."""
    return ", ".join(f"{METRIC_NAMES[metric]} {getattr(head, metric):.4f}" for metric in TASKS[head.task].gate_metrics)


def make_score_tables(title: str, head: HeadAssessment) -> list[Table]:
    """Return the overall scores of `head` and its baseline as a table with `title`, and those of any labels."""
    return [_make_summary_table(title, head), *([_make_label_table(head)] if isinstance(head, Assessment) else [])]


def _format_summary_cell(scores: object, metric: str) -> str:
    if not hasattr(scores, metric):
        return ""
    interval = getattr(scores, f"{metric}_interval", None)
    return _format_score(getattr(scores, metric)) + (" ({:.4f} to {:.4f})".format(*interval) if interval else "")


def _make_summary_table(title: str, head: HeadAssessment) -> Table:
    names = _SUMMARY_ROWS | ({"accuracy": "Accuracy of whole sets"} if head.task == "multilabel" else {})
    rows = [
        [
            f"{name} (95% interval)" if hasattr(head, f"{metric}_interval") else name,
            *(_format_summary_cell(scores, metric) for scores in (head, head.floor) if scores),
        ]
        for metric, name in names.items()
        if hasattr(head, metric)
    ]
    if not head.floor:
        return Table(title, ["", "Model"], rows)
    improvement = "{:+.2f} ({:+.2f} to {:+.2f})".format(head.floor.lead_points, *head.floor.lead_interval)
    rows.append(["Improvement over the baseline, points", improvement, ""])
    return Table(title, ["", "Model", "TF-IDF baseline"], rows)


def _make_label_table(head: Assessment) -> Table:
    rows = []
    for label, label_scores in head.classes.items():
        scores = [
            label_scores.precision,
            label_scores.recall,
            label_scores.f1,
            head.rocs[label].auc if label in head.rocs else None,
        ]
        baseline = [_format_score(head.floor.classes[label].f1)] if head.floor else []
        rows.append([label, *map(_format_score, scores), str(label_scores.support), *baseline])
    columns = ["", "Precision", "Recall", "F1", "AUC", "Posts"]
    return Table("By label", [*columns, "Baseline F1"] if head.floor else columns, rows)


def _make_confusion_figures(head: HeadAssessment) -> list[Matrix]:
    if not isinstance(head, Assessment) or head.confusion is None:
        return []
    counts = np.array(head.confusion)
    is_shown = counts.sum(axis=0) + counts.sum(axis=1) > 0
    labels = [label for label, occurs in zip(head.classes, is_shown, strict=True) if occurs]
    return [Matrix("Confusion matrix", "true ↓ predicted →", labels, counts[is_shown][:, is_shown].tolist())]


def _make_curve_figures(head: HeadAssessment) -> list[Curves]:
    if isinstance(head, Assessment):
        return [_make_roc_figure(head), _make_reliability_figure(head)]
    points = np.array(head.curve)
    low, span = float(points.min()), float(np.ptp(points)) or 1.0
    line = Line(
        "Each dot is a tenth of the posts. On the diagonal, the scores are unbiased.",
        [(x, y) for x, y in ((points - low) / span).tolist()],
        [0.2] * len(points),
    )
    return [
        Curves("True against predicted scores", "Mean predicted score", "Mean true score", [line], (low, low + span))
    ]


def _make_roc_figure(head: Assessment) -> Curves:
    frequent_labels = sorted(head.rocs, key=lambda label: -head.classes[label].support)[:_MAX_CURVES]
    subject = (
        "each label" if len(frequent_labels) == len(head.rocs) else f"the {len(frequent_labels)} most frequent labels"
    )
    lines = [Line(f"{label} {roc.auc:.3f}", roc.points) for label, roc in head.rocs.items() if label in frequent_labels]
    return Curves(f"ROC and AUC, {subject} against the rest", "False positive rate", "True positive rate", lines)


def _make_reliability_figure(head: Assessment) -> Curves:
    max_text_count = max(bucket.text_count for bucket in head.reliability)
    is_multilabel = head.task == "multilabel"
    line = Line(
        "A dot's area is its pairs of a post and a label. On the diagonal, the probabilities are correct."
        if is_multilabel
        else "A dot's area is its posts. Under the diagonal, the model is overconfident.",
        [(bucket.confidence, bucket.accuracy) for bucket in head.reliability],
        [bucket.text_count / max_text_count for bucket in head.reliability],
    )
    x_label, y_label = ("Probability", "Frequency") if is_multilabel else ("Confidence", "Accuracy")
    return Curves("Reliability", x_label, y_label, [line])


def _make_error_table(head: HeadAssessment) -> Table:
    has_aspects, is_regression = head.errors[0].aspect is not None, isinstance(head, RegressionAssessment)
    rows = [
        [
            truncate_text(error.text),
            *([error.aspect or ""] if has_aspects else []),
            error.y_true,
            error.predicted,
            format(error.confidence, ".6g" if is_regression else ".3f"),
        ]
        for error in head.errors
    ]
    columns = ["Text", *(["Aspect"] if has_aspects else []), "Label", "Predicted"]
    if is_regression:
        return Table("The largest errors", [*columns, "Absolute error"], rows)
    return Table("The most confident errors", [*columns, "Confidence"], rows)
