"""A model's scores on labelled posts, in process or through a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.assessment import HeadAssessment, assess_head
from sentkit.evaluation.floor import Floor
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks import create_task, join_targets, split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.serving.bulk import Classifier, classify_rows, list_head_outputs
from sentkit.settings import PostsSource
from sentkit_client import Prediction


class HeadPredictions(NamedTuple):
    """One head's targets, of which some may be missing, with its predictions and its [texts, labels] outputs."""

    head: Head
    y_true: Targets
    y_pred: Targets
    probabilities: FloatArray


@dataclass(frozen=True)
class ScoredPosts:
    """The labelled `inputs` that a model could classify, with the results of each of its `heads`."""

    inputs: list[ModelInput]
    heads: list[HeadPredictions]
    aspect_column: str | None


def evaluate(
    model: Classifier, data: PostsSource, options: ReadOptions | None = None, floor: Floor | None = None
) -> dict[str, HeadAssessment]:
    """Score `model` on the labelled posts `data`.

    Args:
        model: A `Model`, a `LocalModel` or a `Client`.
        data: The posts.
        options: How to read them.
        floor: The model's TF-IDF baseline, to score beside it.

    Returns:
        An assessment for each head that has labels in `data`, by the head's name.
    """
    return assess_heads(score_posts(model, data, options or ReadOptions()), floor)


def score_posts(model: Classifier, data: PostsSource, options: ReadOptions) -> ScoredPosts:
    """Read the labelled posts `data` with `options`, and classify them with `model`."""
    info = model.info()
    heads = [
        Head.model_validate({"name": name, "labels": labels, "task": info.tasks[name]})
        for name, labels in info.heads.items()
    ]
    posts = read_posts(data, options, info)
    targets, inputs = posts.encode_targets(heads), posts.inputs
    predictions = [np.zeros((len(posts), create_task(head).target_size)) for head in heads]
    probabilities = [np.zeros((len(posts), len(head.labels)), np.float32) for head in heads]
    rows = []
    for row, result in enumerate(classify_rows(model, inputs, len(posts))):
        if isinstance(result, str):
            continue
        rows.append(row)
        for index, (head, prediction) in enumerate(zip(heads, result.heads.values(), strict=True)):
            predictions[index][row] = _encode_prediction(head, prediction)
            probabilities[index][row] = list_head_outputs(prediction)
    if not rows:
        raise InputError(
            f"Every labelled text of {posts.source} is over {info.max_text_bytes} bytes"
            f"{', or has too long an aspect' if info.aspect_column else ''}. Check {format_parameter('text_column')}."
        )
    y_true, y_pred = split_targets(heads, targets[rows]), split_targets(heads, join_targets(predictions)[rows])
    head_predictions = map(HeadPredictions, heads, y_true, y_pred, (array[rows] for array in probabilities))
    return ScoredPosts([inputs[row] for row in rows], list(head_predictions), info.aspect_column)


def assess_heads(scored: ScoredPosts, baseline: Floor | None) -> dict[str, HeadAssessment]:
    """Return the assessment of each head that has labels in `scored`, with that of any `baseline`, by its name."""
    heads = [item.head for item in scored.heads]
    baseline_pred: Sequence[Targets | None] = (
        split_targets(heads, baseline.predict(scored.inputs)) if baseline else [None] * len(heads)
    )
    assessments = {
        head.name: assess_head(head, scored.inputs, y_true, y_pred, probabilities, head_baseline_pred)
        for (head, y_true, y_pred, probabilities), head_baseline_pred in zip(scored.heads, baseline_pred, strict=True)
    }
    return {name: assessment for name, assessment in assessments.items() if assessment}


def _encode_prediction(head: Head, prediction: Prediction) -> float | list[bool]:
    """Return the targets of `prediction`. They cannot be recomputed, because a server does not send its thresholds."""
    if prediction.score is not None:
        return prediction.score
    if head.task == "multiclass":
        return head.labels.index(prediction.label)
    labels = set(prediction.labels)
    return [label in labels for label in head.labels]
