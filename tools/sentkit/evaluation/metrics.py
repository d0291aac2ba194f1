"""The scores of all heads of a model."""

from collections.abc import Sequence

import numpy as np

from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.postprocess import check_finite
from sentkit.runtime.tasks import create_task, join_targets, split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.scores import HeadScores


def score_heads(heads: Sequence[Head], y_true: Targets, y_pred: Targets) -> dict[str, HeadScores]:
    """Return the scores of each head that has labels, on its labelled texts. Both arrays are from `join_targets`."""
    parts = zip(map(create_task, heads), split_targets(heads, y_true), split_targets(heads, y_pred), strict=True)
    return {
        task.head.name: task.compute_metrics(head_true[is_labelled], head_pred[is_labelled])
        for task, head_true, head_pred in parts
        if (is_labelled := task.find_labelled_rows(head_true)).any()
    }


def predict_with_fitted_thresholds(manifest: Manifest, logits: FloatArray, targets: Targets) -> Targets:
    """Return the predictions for `logits` after `Task.fit_thresholds` on `targets`, to compare epochs by."""
    check_finite(logits)
    heads, predictions = manifest.heads, []
    for head, columns, y_true in zip(heads, manifest.head_slices, split_targets(heads, targets), strict=True):
        task, head_logits = create_task(head), logits[:, columns].astype(np.float64)
        is_labelled = task.find_labelled_rows(y_true)
        task = create_task(task.fit_thresholds(head_logits[is_labelled], y_true[is_labelled]))
        predictions.append(task.predict_from_logits(head_logits))
    return join_targets(predictions)
