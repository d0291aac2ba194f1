"""Whether a trained model is of use: it predicts several labels, and is no worse than its baseline or its base."""

from dataclasses import dataclass, field, replace

from sentkit.data.posts import Posts
from sentkit.data.sampling import sample_posts
from sentkit.evaluation.bootstrap import estimate_score
from sentkit.evaluation.floor import Floor
from sentkit.runtime.tasks import create_task, join_targets, split_targets
from sentkit.runtime.tasks.base import Targets, Task
from sentkit.training.classifier import Classifier
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.splits import TrainingSplits
from sentkit.training.unlabelled import Candidate
from sentkit.training.validation import compute_mean_score

_VARIETY_POST_COUNT = 256


@dataclass
class Assessment:
    """A failure is a fault that the posts show. A warning is one that they are too few to confirm."""

    baseline_score: float
    base_score: float | None = None
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def check_score(self, task: Task, y_true: Targets, y_pred: Targets, y_reference: Targets, reference: str) -> None:
        """Add a failure or a warning if `y_pred` scores below `y_reference`, the predictions of `reference`."""
        if not (rows := task.find_labelled_rows(y_true)).any():
            return
        y_true, predictions = y_true[rows], (y_pred[rows], y_reference[rows])
        score, reference_score = (task.compute_metrics(y_true, part).primary_score for part in predictions)
        if score >= reference_score:
            return
        message = (
            f'The head "{task.head.name}" is below {reference}: {task.score_name} {score:.4f} against '
            f"{reference_score:.4f} on {len(y_true)} validation posts"
        )
        if estimate_score(task.name, task.gate_metrics[0], y_true, *predictions).high < 0:
            self.failures.append(f"{message}.")
        else:
            self.warnings.append(f"{message}, which are too few to rule out chance.")


def assess_candidate(
    candidate: Candidate, baseline: Floor, fine_tuning: FineTuning, splits: TrainingSplits
) -> Assessment:
    """Compare each head of `candidate` with `baseline` and with the base."""
    manifest, validation_posts = candidate.classifier.manifest, splits.validation_posts
    heads, labelled_posts = manifest.heads, splits.all_posts.select_labelled_rows()
    targets, baseline_targets = validation_posts.encode_targets(heads), baseline.predict(validation_posts.inputs)
    assessment = Assessment(compute_mean_score(heads, targets, baseline_targets))
    base_predictions = _predict_with_base(fine_tuning, validation_posts)
    if len(base_predictions) == len(heads):
        assessment.base_score = compute_mean_score(heads, targets, join_targets(list(base_predictions.values())))
    parts = zip(
        manifest.head_slices, split_targets(heads, targets), split_targets(heads, baseline_targets), strict=True
    )
    for index, (columns, y_true, y_baseline) in enumerate(parts):
        task, name = create_task(heads[index]), heads[index].name
        y_pred = task.predict_from_logits(candidate.logits[:, columns])
        if label := _find_constant_label(candidate.classifier, index, task.format_labels(y_pred), labelled_posts):
            assessment.failures.append(f'The head "{name}" gives every post the same label: {label}.')
        assessment.check_score(task, y_true, y_pred, y_baseline, "the TF-IDF baseline")
        if name in base_predictions:
            assessment.check_score(task, y_true, y_pred, base_predictions[name], "that of the base")
    return assessment


def _predict_with_base(fine_tuning: FineTuning, posts: Posts) -> dict[str, Targets]:
    """Return the base's predictions for `posts`, by the name of each head that continues one."""
    plan, classifier = fine_tuning.plan, fine_tuning.base.classifier
    if not (classifier and plan.base_indices):
        return {}
    heads = [(head, plan.base_indices[head.name]) for head in plan.heads if head.name in plan.base_indices]
    base_heads = list(classifier.manifest.heads)
    for head, index in heads:  # the base's calibration decides, and its labels have their new names
        base_heads[index] = base_heads[index].model_copy(
            update={"labels": head.labels[: len(base_heads[index].labels)]}
        )
    manifest = classifier.manifest.model_copy(update={"heads": tuple(base_heads)})
    cells = replace(classifier, manifest=manifest).predict_cells(posts.inputs)
    return {head.name: create_task(head).parse_labels(cells[index]) for head, index in heads}


def _find_constant_label(classifier: Classifier, head_index: int, cells: list[str], posts: Posts) -> str | None:
    """Return the one label that the head predicts, if it does so in `cells` and for the training `posts`."""
    if len(set(cells)) > 1:
        return None
    inputs = sample_posts(posts, _VARIETY_POST_COUNT).inputs
    return cells[0] if set(classifier.predict_cells(inputs)[head_index]) == {cells[0]} else None
