"""The counts by which live traffic is compared with a model's validation posts.

The server counts each batch, and `compute_reference_distributions` counts the validation posts with the same functions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .aspects import ModelInput
from .manifest import HeadDistributions, Manifest, ReferenceDistributions
from .packing import FloatArray, IntArray
from .postprocess import compute_probabilities
from .tasks import create_task
from .tokenizer import Tokenizer
from .unknown_tokens import MAX_UNKNOWN_FRACTION

CONFIDENCE_BOUNDS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
"""The inclusive upper bound of each bucket but the last, which has none. A stored reference has its own copy."""
_BOUND_ARRAY = np.array(CONFIDENCE_BOUNDS, np.float32)


class TextCounts(NamedTuple):
    """What the tokenizer observes in a batch."""

    text_count: int
    truncated_count: int
    mostly_unknown_count: int
    unknown_fraction_sum: float


class PredictionCounts(NamedTuple):
    """One head's predictions for a batch."""

    label_counts: dict[str, int]
    """From `Task.count_labels`."""
    confidence_counts: IntArray | None
    """One for each bucket of `CONFIDENCE_BOUNDS`, not cumulative, or None if the task has no confidence."""
    confidence_sum: float


def count_texts(truncated: Sequence[bool], unknown_fractions: FloatArray) -> TextCounts:
    """Return the counts for a batch, given each text's `truncated` flag and its entry in `unknown_fractions`."""
    fractions = unknown_fractions.tolist()  # for one text, a numpy reduction takes longer than all of this
    fraction_sum = sum(fractions)
    mostly_unknown_count = np.count_nonzero(unknown_fractions > MAX_UNKNOWN_FRACTION) if fraction_sum else 0
    return TextCounts(len(fractions), sum(truncated), int(mostly_unknown_count), fraction_sum)


def count_predictions(manifest: Manifest, probabilities: FloatArray) -> list[PredictionCounts]:
    """Return each head's counts for the [texts, labels] `probabilities`."""
    counts = []
    for task, columns in zip(map(create_task, manifest.heads), manifest.head_slices, strict=True):
        y_pred, bucket_counts, confidence_sum = task.predict_targets(probabilities[:, columns]), None, 0.0
        if (confidences := task.compute_confidences(probabilities[:, columns], y_pred)) is not None:
            bucket_counts = np.bincount(_BOUND_ARRAY.searchsorted(confidences), minlength=len(CONFIDENCE_BOUNDS) + 1)
            confidence_sum = sum(confidences.tolist())
        counts.append(PredictionCounts(task.count_labels(y_pred), bucket_counts, confidence_sum))
    return counts


def compute_reference_distributions(
    manifest: Manifest, tokenizer: Tokenizer, inputs: Sequence[ModelInput], logits: FloatArray
) -> ReferenceDistributions:
    """Return the distributions of at least one of `inputs`, for which the model of `manifest` computed `logits`."""
    tokens, truncated = tokenizer.encode_texts(inputs)
    text_counts, text_count = count_texts(truncated, tokenizer.compute_unknown_fractions(tokens)), len(inputs)
    head_counts = count_predictions(manifest, compute_probabilities(manifest, logits))
    return ReferenceDistributions(
        text_count=text_count,
        truncated_fraction=text_counts.truncated_count / text_count,
        mostly_unknown_fraction=text_counts.mostly_unknown_count / text_count,
        mean_unknown_token_fraction=text_counts.unknown_fraction_sum / text_count,
        confidence_bounds=CONFIDENCE_BOUNDS,
        heads={
            head.name: HeadDistributions(
                label_fractions={label: count / text_count for label, count in label_counts.items()},
                confidence_fractions=() if bucket_counts is None else (bucket_counts / text_count).tolist(),
                mean_confidence=None if bucket_counts is None else confidence_sum / text_count,
            )
            for head, (label_counts, bucket_counts, confidence_sum) in zip(manifest.heads, head_counts, strict=True)
        },
    )
