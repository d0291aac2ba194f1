"""The comparison of an old and a new model on labelled posts, by the gate that `release` applies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from sentkit.data.posts import Posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.alignment import HeadPair
from sentkit.evaluation.comparison import format_drop
from sentkit.evaluation.gate import Objection, combine_verdicts
from sentkit.evaluation.head_change import HeadChange, compare_head
from sentkit.evaluation.overlap import Bias, Overlap, select_unbiased_rows
from sentkit.evaluation.settings import CompareSettings
from sentkit.io.destinations import check_destination
from sentkit.io.model_files import get_private_directory
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tasks.scores import METRIC_NAMES
from sentkit.serving.compare_inputs import describe_interface_changes, read_paired_posts, require_head_pairs
from sentkit.serving.compare_report import ComparisonReport, ModelSummary, OverlapSummary
from sentkit.serving.compare_speed import measure_speeds
from sentkit.serving.evaluate_dataset import StoredModel
from sentkit.serving.paired_scoring import compute_aligned_logits
from sentkit.settings import PathLike, PostsSource, convert_path


class _Objections:
    """Collects the reasons why the new model has not passed. With `strict`, each of them refuses it."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.items: list[Objection] = []
        self.failures: list[str] = []
        self.warnings: list[str] = []

    def add_objection(self, objection: Objection, refuses: bool = False) -> None:
        self.items.append(objection)
        is_failure = refuses or self._strict or objection.verdict == "failed"
        (self.failures if is_failure else self.warnings).append(objection.message)


def compare_models(
    old_model: StoredModel,
    new_model: StoredModel,
    source: PostsSource,
    options: ReadOptions,
    settings: CompareSettings,
    *,
    html_path: PathLike | None = None,
    overwrite: bool = False,
) -> ComparisonReport:
    """Compare two models on the labelled posts `source`. `sentkit.compare_models` documents the arguments."""
    models, destination = (old_model, new_model), None
    directories = [ModelDirectory(model.path) for model in models]
    if html_path is not None:
        inputs = [source, *(path for model in models for path in (model.path, get_private_directory(model.path)))]
        destination = check_destination("html_path", convert_path("html_path", html_path), inputs, overwrite)
    old, new = (directory.manifest for directory in directories)
    pairs = require_head_pairs(old, new, options)
    posts, row_count = read_paired_posts(source, options, old, new, pairs)
    old_overlap, new_overlap = (Overlap.from_directory(directory, posts.texts) for directory in directories)
    is_selected, bias = select_unbiased_rows(old_overlap, new_overlap)
    selected_posts = posts.select_rows(is_selected.nonzero()[0].tolist())
    runner_names = [model.runner_name for model in models]  # loads both, so that neither fails after the other's work
    heads = _compare_heads(old_model, new_model, new, selected_posts, pairs, settings.max_drop)
    if bias == "training":  # the scores measure memorisation
        heads = {name: replace(head, verdict="inconclusive", worse=False) for name, head in heads.items()}

    objections = _Objections(settings.strict)
    _check_overlap(objections, bias, new_overlap)
    if bias != "training":
        _check_heads(objections, heads, pairs, settings.max_drop)
    dropped_heads = [head.name for head in old.heads if all(pair.old.source != head for pair in pairs)]
    notes = list(describe_interface_changes(old, new, pairs))
    for name in dropped_heads:
        message = f'The new model has no counterpart of the head "{name}".'
        if settings.allow_new_labels:
            notes.append(message)
        else:
            hint = f"If that is intended, add {format_parameter('allow_new_labels', True)}."
            objections.add_objection(Objection(f"{message} {hint}"))
    if runner_names[0] != runner_names[1]:
        notes.append(
            "The runners differ, which affects the speed, and slightly the scores. Build the same engine for both "
            f"models, or add {format_parameter('pytorch', True)}."
        )
    overlaps = {"old": _summarize_overlap(old_overlap), "new": _summarize_overlap(new_overlap)}
    old_summary, new_summary = (
        ModelSummary(str(model.path), model.runner_name, *speed, overlap)
        for model, speed, overlap in zip(models, measure_speeds(models, selected_posts), overlaps.values(), strict=True)
    )
    verdict = combine_verdicts(objections.items)
    report = ComparisonReport(
        verdict=verdict,
        worse=verdict == "failed" or any(head.worse for head in heads.values()),
        max_drop=settings.max_drop,
        source=posts.source,
        texts=len(selected_posts),
        excluded_texts=len(posts) - len(selected_posts),
        skipped_rows=row_count - len(posts),
        old=old_summary,
        new=new_summary,
        heads=heads,
        dropped_heads=dropped_heads,
        failures=objections.failures,
        warnings=[*_describe_overlaps(overlaps, len(posts), len(selected_posts)), *objections.warnings, *notes],
    )
    if destination:
        with destination.write_atomically() as temporary_path:
            report.to_page().write_html(temporary_path)
    return report


def _compare_heads(
    old_model: StoredModel,
    new_model: StoredModel,
    manifest: Manifest,
    posts: Posts,
    pairs: Sequence[HeadPair],
    max_drop: float,
) -> dict[str, HeadChange]:
    """Return the change of each of `pairs` that has a label in `posts`, by its name in the new model."""
    pairs = [pair for pair in pairs if any(posts.labels.get(pair.head.name, ()))]
    old_logits = compute_aligned_logits(old_model, posts, [pair.old for pair in pairs])
    new_logits = compute_aligned_logits(new_model, posts, [pair.new for pair in pairs])
    return {
        pair.head.name: compare_head(pair, manifest, posts, old, new, max_drop)
        for pair, old, new in zip(pairs, old_logits, new_logits, strict=True)
    }


def _check_overlap(objections: _Objections, bias: Bias | None, new_overlap: Overlap) -> None:
    hint = "Pass posts that neither model was trained or validated on."
    if bias == "training":
        message = "Too few posts are outside the overlap, so the scores include training posts and prove nothing."
        objections.add_objection(Objection(f"{message} {hint}", "inconclusive"), refuses=True)
    elif new_overlap.has_undetected_rows:
        message = "The new model records only a sample of its training posts, and the matches imply undetected ones."
        objections.add_objection(Objection(f"{message} {hint}", "inconclusive"), refuses=True)
    elif bias == "validation":
        message = "The scores include posts that only one model was validated on, which slightly favours it."
        objections.add_objection(Objection(f"{message} {hint}", "inconclusive"))


def _check_heads(
    objections: _Objections, heads: Mapping[str, HeadChange], pairs: Sequence[HeadPair], max_drop: float
) -> None:
    for name in (pair.head.name for pair in pairs if pair.head.name not in heads):
        message = f'The head "{name}" is not compared, because no scored post has a label for it.'
        objections.warnings.append(message)
    for name, head in heads.items():
        if head.verdict != "passed":
            objections.add_objection(Objection(_describe_drop(name, head, max_drop), head.verdict), refuses=head.worse)


def _describe_drop(name: str, head: HeadChange, max_drop: float) -> str:
    """Return why the head `name` has not passed."""
    if not head.worse:
        return (
            f'The {head.texts} posts cannot rule out that "{name}" drops by more than '
            f"{format_parameter('max_drop')}, so the gate of `sentkit release` would refuse the model on them. "
            f"About {head.additional_texts} more labelled posts would decide it."
        )
    metric = min(
        head.scores,
        key=lambda key: (head.scores[key].improvement_interval[1] >= -max_drop, head.scores[key].improvement_points),
    )
    score = head.scores[metric]
    low, high = score.improvement_interval
    message = (
        f"{format_drop(name, METRIC_NAMES[metric], -score.improvement_points)} ({-high:.2f} to {-low:.2f}), and "
        f"{format_parameter('max_drop')} is {max_drop:g}."
    )
    if head.verdict == "failed":
        return message
    return f"{message} A drop within that is still possible: about {head.additional_texts} more posts would decide."


def _summarize_overlap(overlap: Overlap) -> OverlapSummary:
    return OverlapSummary(int(overlap.is_trained.sum()), int(overlap.is_validated.sum()), overlap.record.is_complete)


def _describe_overlaps(overlaps: Mapping[str, OverlapSummary], post_count: int, scored_count: int) -> Iterator[str]:
    phrases = []
    for name, overlap in overlaps.items():
        counts = {"trained": overlap.trained_texts, "validated": overlap.validated_texts}
        if listing := " and ".join(f"{verb} on {count}" for verb, count in counts.items() if count):
            phrases.append(f"the {name} model was {listing}")
    if phrases:
        action = f"{post_count - scored_count} are excluded" if scored_count < post_count else "All are scored"
        yield f"The posts overlap the models' own: of {post_count}, {', and '.join(phrases)}. {action}."
    if names := [name for name, overlap in overlaps.items() if not overlap.is_complete]:
        yield (
            f"There is no complete record of what the {' or the '.join(names)} model was trained on, so some overlap "
            "may be undetected. A model lacks one if it derives from an import or from an earlier sentkit, or if its "
            "private files are on another machine."
        )
