"""The TF-IDF baseline of a training run."""

from sentkit.evaluation.floor import Floor
from sentkit.runtime.manifest import Head
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.splits import TrainingSplits
from sentkit.training.validation import compute_mean_score


def select_baseline(fine_tuning: FineTuning, splits: TrainingSplits) -> Floor:
    """Return a baseline fitted on the posts of `splits`, or that of the base model if it validates better."""
    heads, posts = fine_tuning.manifest.heads, splits.all_posts.select_labelled_rows()
    baseline, stored = Floor.fit(posts.inputs, posts.encode_targets(heads), heads), fine_tuning.base.load_baseline()
    if not stored or _list_outputs(stored.heads) != _list_outputs(heads):
        return baseline
    # That of a base model was fitted on all of its posts, of which it stores only a sample.
    inputs, targets = splits.validation_posts.inputs, splits.validation_posts.encode_targets(heads)
    return max(baseline, stored, key=lambda floor: compute_mean_score(heads, targets, floor.predict(inputs)))


def _list_outputs(heads: tuple[Head, ...]) -> list[tuple[str, str, tuple[str, ...]]]:
    return [(head.name, head.task, head.labels) for head in heads]
