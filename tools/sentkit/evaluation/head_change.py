"""How one head changes from an old model to a new one: its scores, its labels, its posts and the gate's verdict."""

from dataclasses import dataclass

import numpy as np

from sentkit.data.posts import Posts
from sentkit.evaluation.alignment import HeadPair
from sentkit.evaluation.comparison import HeadComparison
from sentkit.evaluation.gate import Verdict, check_replacement, combine_verdicts, exceeds_max_drop
from sentkit.evaluation.tasks import create_evaluator
from sentkit.evaluation.tasks.base import Evaluator
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tasks import TASKS, split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.scores import METRIC_NAMES, ClassificationScores


@dataclass(frozen=True)
class ScoreChange:
    old: float
    new: float
    improvement_points: float
    """Positive if the new model is better, also for the MAE."""
    improvement_interval: tuple[float, float]
    """95%, from a paired bootstrap."""


@dataclass(frozen=True)
class LabelChange:
    old_f1: float
    new_f1: float
    improvement_points: float
    support: int


@dataclass(frozen=True)
class ChangedPost:
    text: str
    aspect: str | None
    label: str
    old: str
    new: str


@dataclass(frozen=True)
class HeadChange:
    """The field names, also those of the nested classes, are keys of `sentkit compare --json`."""

    old_name: str
    task: str
    texts: int
    """The number of posts that have a label for this head."""
    verdict: Verdict
    worse: bool
    """Whether the verdict is "failed", or is "inconclusive" with a measured drop above the limit."""
    additional_texts: int
    """About how many more posts would decide an inconclusive verdict."""
    scores: dict[str, ScoreChange]
    """By the names of the task's `gate_metrics`."""
    labels: dict[str, LabelChange]
    fixed: list[ChangedPost]
    """The posts whose prediction moved toward their label, the largest change first."""
    broken: list[ChangedPost]
    """Those whose prediction moved away from it."""


def compare_head(
    pair: HeadPair, manifest: Manifest, posts: Posts, old_logits: FloatArray, new_logits: FloatArray, max_drop: float
) -> HeadChange:
    """Return the change of the head `pair`.

    Args:
        pair: The head in both models.
        manifest: Either model's. Its heads are not used.
        posts: Distinct posts, of which at least one has a label for `pair.head`.
        old_logits: The old model's, from `HeadMapping.convert_outputs`.
        new_logits: The new model's.
        max_drop: The gate's limit, in points.
    """
    head, evaluator = pair.head, create_evaluator(pair.head)
    manifest = manifest.model_copy(update={"heads": (head,)})
    comparisons, objections = check_replacement(manifest, posts, old_logits, new_logits, max_drop)
    comparison, verdict = comparisons[head.name], combine_verdicts(objections)
    (y_true,) = split_targets([head], posts.encode_targets([head]))
    rows = np.flatnonzero(evaluator.task.find_labelled_rows(y_true))
    outputs = [compute_probabilities(manifest, logits[rows]) for logits in (old_logits, new_logits)]
    targets = [y_true[rows], *map(evaluator.task.predict_targets, outputs)]
    output_changes = np.abs(outputs[1] - outputs[0]).max(axis=1)
    fixed, broken = _list_changed_posts(evaluator, posts.select_rows(rows.tolist()), targets, output_changes)
    return HeadChange(
        old_name=pair.old.source.name,
        task=head.task,
        texts=len(rows),
        verdict=verdict,
        worse=verdict != "passed" and exceeds_max_drop(comparison, max_drop),
        additional_texts=max((objection.additional_texts for objection in objections), default=0),
        scores=_collect_scores(comparison),
        labels=_compare_labels(evaluator, *targets),
        fixed=fixed,
        broken=broken,
    )


def _collect_scores(comparison: HeadComparison) -> dict[str, ScoreChange]:
    drops, scores = comparison.get_drops(), {}
    for metric in TASKS[comparison.task].gate_metrics:
        drop = drops[METRIC_NAMES[metric]]
        old, new = getattr(comparison, f"reference_{metric}"), getattr(comparison, metric)
        # Unlike a negation, a subtraction from 0 never gives -0.0.
        scores[metric] = ScoreChange(old, new, 0.0 - drop.value, (0.0 - drop.high, 0.0 - drop.low))
    return scores


def _compare_labels(evaluator: Evaluator, y_true: Targets, *predictions: Targets) -> dict[str, LabelChange]:
    scores = evaluator.task.compute_metrics(y_true, y_true)
    if not isinstance(scores, ClassificationScores):
        return {}
    return {
        label: LabelChange(float(old), float(new), float(100 * (new - old)), scores.classes[label].support)
        for label, (old, new) in evaluator.compute_label_scores(y_true, predictions).items()
    }


def _list_changed_posts(
    evaluator: Evaluator, posts: Posts, targets: list[Targets], output_changes: FloatArray
) -> tuple[list[ChangedPost], list[ChangedPost]]:
    """Return the fixed and the broken `posts`, for `targets`: the true, the old and the new ones."""
    y_true, old_pred, new_pred = targets
    gains = evaluator.compute_distances(y_true, old_pred) - evaluator.compute_distances(y_true, new_pred)
    gains *= evaluator.find_changed_rows(old_pred, new_pred)
    order = np.lexsort((-output_changes, -np.abs(gains)))

    def list_posts(rows: list[int]) -> list[ChangedPost]:
        cells = zip(rows, *(evaluator.task.format_labels(array[rows]) for array in targets), strict=True)
        return [
            ChangedPost(posts.texts[row], posts.aspects[row] if posts.aspects else None, label, old, new)
            for row, label, old, new in cells
        ]

    return list_posts(order[gains[order] > 0].tolist()), list_posts(order[gains[order] < 0].tolist())
