"""The result of calibrating a stored model. The field names are the keys of `sentkit calibrate --json`."""

from typing import Self

from sentkit.evaluation.curves import compute_calibration_error, compute_head_reliability
from sentkit.reporting.page import Page, Table
from sentkit.reporting.report import Report
from sentkit.runtime.choices import TaskName
from sentkit.runtime.manifest import Engine, MeasuredAccuracy, Record
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks.base import Targets, Task
from sentkit.runtime.tasks.scores import METRIC_NAMES

_SCORE_NAMES = METRIC_NAMES | {"calibration_error": "calibration error"}


def summarize_scores(task: Task, y_true: Targets, y_pred: Targets, probabilities: FloatArray) -> dict[str, float]:
    """Return the `gate_metrics` of `y_pred`, and the calibration error of `probabilities` if `task` has one."""
    scores = task.compute_metrics(y_true, y_pred)
    summary = {metric: getattr(scores, metric) for metric in task.gate_metrics}
    if task.compute_confidences(probabilities, y_pred) is None:
        return summary
    bins = compute_head_reliability(y_true, y_pred, probabilities)
    return summary | {"calibration_error": compute_calibration_error(bins)}


class HeadCalibration(Record):
    """One head's scores on its `texts` labelled posts, and its fitted values."""

    task: TaskName
    texts: int
    before: dict[str, float]
    after: dict[str, float]
    """Cross-validated: each post is predicted with the values fitted on the other folds."""
    temperature: float
    thresholds: dict[str, float] | None
    score_scale: float
    score_offset: float

    def format_values(self) -> str:
        """Return the fitted values that apply to the task."""
        if self.task == "regression":
            return f"score = logit * {self.score_scale:.4g} {self.score_offset:+.4g}"
        thresholds = ", ".join(f"{label} {value:.3g}" for label, value in (self.thresholds or {}).items())
        return f"temperature {self.temperature:g}, {f'thresholds {thresholds}' if thresholds else 'no thresholds'}"


class EngineUpdate(Record):
    """A stored engine's release and accuracy after calibration, or else the `error` for which it must be rebuilt."""

    previous_release: str
    release: str | None = None
    accuracy: dict[str, MeasuredAccuracy] | None = None
    error: str | None = None

    @classmethod
    def from_engines(cls, previous: Engine, current: Engine) -> Self:
        """Return the update from the record `previous` to `current`."""
        return cls(previous_release=previous.release, release=current.release, accuracy=current.accuracy)


class CalibrationReport(Record, Report):
    """The heads that were calibrated on `source`, and the model's engines by their keys."""

    model: str
    source: str
    heads: dict[str, HeadCalibration]
    engines: dict[str, EngineUpdate]

    def to_page(self) -> Page:
        lines = [f"Posts: {self.source}", *(f"{name}: {head.format_values()}" for name, head in self.heads.items())]
        for key, engine in self.engines.items():
            if engine.accuracy:
                agreement = min(head.agreement for head in engine.accuracy.values())
                lines.append(f"{key} is the release {engine.release}, and its agreement with FP32 is {agreement:.1%}")
        if any(engine.release not in (None, engine.previous_release) for engine in self.engines.values()):
            lines.append("A running server keeps the old values until `sentkit release`. Write any package again.")
        tables = [
            Table(
                f"{name}, on {head.texts} posts",
                ["", "Before", "After, cross-validated"],
                [[_SCORE_NAMES[key], f"{value:.4f}", f"{head.after[key]:.4f}"] for key, value in head.before.items()],
            )
            for name, head in self.heads.items()
        ]
        failures = [engine.error for engine in self.engines.values() if engine.error]
        return Page(f"Calibration of {self.model}", lines, tables, failures=failures)
