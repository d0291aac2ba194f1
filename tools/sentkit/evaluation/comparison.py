"""The agreement and the drop in score of an engine or a student against its reference, on the same texts."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sentkit.data.posts import Posts
from sentkit.evaluation.bootstrap import Estimate, estimate_score
from sentkit.evaluation.tasks import create_evaluator
from sentkit.evaluation.tasks.base import Evaluator
from sentkit.runtime.choices import TaskName
from sentkit.runtime.manifest import Manifest, MeasuredAccuracy
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.postprocess import predict_targets
from sentkit.runtime.tasks import TASKS, split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.scores import METRIC_NAMES, HeadScores

_MAX_FLIPS = 200


@dataclass(frozen=True)
class Flip:
    """A text for which the engine predicts other labels than the reference, or a clearly different score."""

    text: str
    reference: str
    engine: str
    truth: str | None
    probability_change: float
    aspect: str | None = None


@dataclass(frozen=True)
class HeadComparison:
    """Drops are in percentage points, and positive if the engine is worse. Without labels, the scores are None.

    The field names, also those of `Flip`, are JSON keys. A head has only the scores of its task's `gate_metrics`, so
    a report uses `score` and the formatting methods, which hold for every task.
    """

    agreement: float
    """1 minus the mean of `Evaluator.compute_distances`."""
    largest_probability_change: float
    """For a regression head, that of the score, in its units."""
    flipped: int
    flips: list[Flip]
    """In descending order of probability change."""
    labelled_texts: int = 0
    reference_macro_f1: float | None = None
    macro_f1: float | None = None
    drop_points: float | None = None
    """Of `score`."""
    drop_interval: tuple[float, float] | None = None
    """The 95% confidence interval, from a paired bootstrap."""
    reference_accuracy: float | None = None
    accuracy: float | None = None
    accuracy_drop_points: float | None = None
    accuracy_drop_interval: tuple[float, float] | None = None
    broken: int = 0
    """The number of texts that only the reference predicts exactly."""
    class_drop_points: dict[str, float] | None = None
    floor_macro_f1: float | None = None
    """The score of the TF-IDF baseline, if the model has one."""
    floor_accuracy: float | None = None
    task: TaskName = "multiclass"
    reference_jaccard: float | None = None
    jaccard: float | None = None
    jaccard_drop_points: float | None = None
    jaccard_drop_interval: tuple[float, float] | None = None
    floor_jaccard: float | None = None
    reference_pearson: float | None = None
    pearson: float | None = None
    floor_pearson: float | None = None
    reference_mae: float | None = None
    mae: float | None = None
    mae_drop_points: float | None = None
    """The increase in the mean absolute error, in percent of the true scores' standard deviation."""
    mae_drop_interval: tuple[float, float] | None = None
    floor_mae: float | None = None

    @property
    def _metrics(self) -> tuple[str, str]:
        return TASKS[self.task].gate_metrics

    @property
    def score_name(self) -> str:
        """How messages spell `score`."""
        return TASKS[self.task].score_name

    @property
    def score(self) -> float | None:
        """The engine's macro-F1 or Pearson's r."""
        score: float | None = getattr(self, self._metrics[0])
        return score

    @property
    def reference_score(self) -> float | None:
        score: float | None = getattr(self, f"reference_{self._metrics[0]}")
        return score

    def get_drops(self) -> dict[str, Estimate]:
        """Return the drops in points, by the metric's name. With no labels there are none."""
        return {
            METRIC_NAMES[metric]: Estimate(getattr(self, f"{prefix}drop_points"), *interval)
            for metric, prefix in zip(self._metrics, ("", f"{self._metrics[1]}_"), strict=True)
            if (interval := getattr(self, f"{prefix}drop_interval"))
        }

    def add_baseline(self, scores: HeadScores) -> Self:
        """Return a copy with the `scores` of the TF-IDF baseline."""
        return replace(self, **{f"floor_{metric}": getattr(scores, metric) for metric in self._metrics})

    def to_accuracy(self, text_count: int) -> MeasuredAccuracy:
        """Return what an engine's record stores of this comparison on `text_count` texts."""
        return MeasuredAccuracy(
            texts=text_count, **{name: getattr(self, name) for name in MeasuredAccuracy.model_fields if name != "texts"}
        )

    def format_scores(self, reference_name: str) -> str:
        """Return a phrase such as "macro-F1 0.7310, against 0.7342 for FP32", or the agreement without labels."""
        if self.score is None:
            return f"agreement with {reference_name} {self.agreement:.2%}"
        return f"{self.score_name} {self.score:.4f}, against {self.reference_score:.4f} for {reference_name}"

    def format_metrics(self, reference_name: str, candidate_name: str) -> dict[str, str]:
        """Return the rows of a report's table for this head: each measurement as text, by its title."""
        rows, names = {}, [METRIC_NAMES[metric] for metric in self._metrics]
        for metric, (name, drop) in zip(self._metrics, self.get_drops().items(), strict=False):
            title, scores = name[0].upper() + name[1:], (getattr(self, f"reference_{metric}"), getattr(self, metric))
            rows[f"{title}, {reference_name} -> {candidate_name}"] = "{:.4f} -> {:.4f}".format(*scores)
            if name == self.score_name:
                rows["Drop in points (95% interval)"] = f"{drop.value:.2f} ({drop.low:.2f} to {drop.high:.2f})"
            else:
                rows[f"{title} {'increase' if metric == 'mae' else 'drop'} in points"] = f"{drop.value:.2f}"
        rows |= {f"F1 drop: {label}": f"{drop:.2f}" for label, drop in (self.class_drop_points or {}).items()}
        if None not in (baseline := [getattr(self, f"floor_{metric}") for metric in self._metrics]):
            rows[f"TF-IDF baseline: {', '.join(names)}"] = "{:.4f}, {:.4f}".format(*baseline)
        return rows | {
            f"Agreement with {reference_name}": f"{self.agreement:.2%}",
            "Texts that flipped": str(self.flipped),
            f"Largest {TASKS[self.task].output_name} change": f"{self.largest_probability_change:.4f}",
        }


def format_drop(head_name: str, metric_name: str, points: float) -> str:
    """Return the start of a sentence about a drop of `points` in `metric_name`, a key of `get_drops`."""
    verb = "rises" if metric_name == METRIC_NAMES["mae"] else "falls"
    return f'The {metric_name} of "{head_name}" {verb} by {points:.2f} points'


def compare_heads(
    manifest: Manifest,
    posts: Posts,
    reference_probabilities: FloatArray,
    engine_probabilities: FloatArray,
    engine_manifest: Manifest | None = None,
) -> dict[str, HeadComparison]:
    """Return the comparison of each head, by its name.

    Args:
        manifest: The reference's manifest.
        posts: The texts, with or without labels.
        reference_probabilities: The reference's [texts, labels] output.
        engine_probabilities: The engine's.
        engine_manifest: The manifest of a student, whose thresholds differ from the reference's.
    """
    model_targets = (
        posts.encode_targets(manifest.heads),
        predict_targets(manifest, reference_probabilities),
        predict_targets(engine_manifest or manifest, engine_probabilities),
    )
    parts = [split_targets(manifest.heads, targets) for targets in model_targets]
    comparisons = {}
    for head, columns, *targets in zip(manifest.heads, manifest.head_slices, *parts, strict=True):
        evaluator = create_evaluator(head)
        changes = np.abs(reference_probabilities[:, columns] - engine_probabilities[:, columns]).max(axis=1)
        is_flipped, is_labelled = (
            evaluator.find_changed_rows(*targets[1:]),
            evaluator.task.find_labelled_rows(targets[0]),
        )
        rows = sorted(np.flatnonzero(is_flipped), key=lambda row: -changes[row])[:_MAX_FLIPS]
        cells = zip(rows, *(evaluator.task.format_labels(array[rows]) for array in targets), strict=True)
        comparisons[head.name] = HeadComparison(
            task=head.task,
            agreement=1 - float(evaluator.compute_distances(*targets[1:]).mean()),
            largest_probability_change=float(changes.max()),
            flipped=int(is_flipped.sum()),
            flips=[
                Flip(
                    posts.texts[row],
                    reference=reference,
                    engine=engine,
                    truth=truth if is_labelled[row] else None,
                    probability_change=float(changes[row]),
                    aspect=posts.aspects[row] if posts.aspects else None,
                )
                for row, truth, reference, engine in cells
            ],
            **(_compare_scores(evaluator, *(array[is_labelled] for array in targets)) if is_labelled.any() else {}),
        )
    return comparisons


def _compare_scores(evaluator: Evaluator, y_true: Targets, *predictions: Targets) -> dict[str, Any]:
    """Return the fields of a `HeadComparison` that need labels. `predictions` are the reference's and the engine's."""
    task, label_scores = evaluator.task, evaluator.compute_label_scores(y_true, predictions)
    reference_scores, scores = (task.compute_metrics(y_true, y_pred) for y_pred in predictions)
    is_exact = [(y_pred == y_true).reshape(len(y_true), -1).all(axis=1) for y_pred in predictions]
    fields: dict[str, Any] = {"labelled_texts": len(y_true), "broken": int((is_exact[0] & ~is_exact[1]).sum())}
    for metric, prefix in zip(task.gate_metrics, ("", f"{task.gate_metrics[1]}_"), strict=True):
        drop = estimate_score(task.name, metric, y_true, *predictions)
        fields |= {
            f"reference_{metric}": getattr(reference_scores, metric),
            metric: getattr(scores, metric),
            f"{prefix}drop_points": 100 * drop.value,
            f"{prefix}drop_interval": drop.get_bounds(100),
        }
    if label_scores:
        fields["reference_macro_f1"], fields["macro_f1"] = np.mean(list(label_scores.values()), axis=0).tolist()
        fields["class_drop_points"] = {
            label: float(100 * (before - after)) for label, (before, after) in label_scores.items()
        }
    return fields
