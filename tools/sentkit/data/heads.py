"""The head that a label column defines."""

import numpy as np

from sentkit.data.labels import MAX_LABELS, collect_labels
from sentkit.data.posts import Posts
from sentkit.data.scores import parse_number
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.manifest import SCORE_LABEL, Head


def make_head(posts: Posts, name: str, kind: HeadKind = "cls") -> Head:
    """Return a head of `kind` for the label column `name` of `posts`. Raise InputError if none can learn it.

    A regression head's `score_offset` and `score_scale` are the mean and the standard deviation of the scores.
    """
    task, location = posts.tasks[name], f'The column "{name}" of {posts.source}'
    advice = f"Name the right column with {format_parameter('label_columns')}."
    if task == "regression":
        scores = np.array([float(cell) for cell in posts.labels[name] if cell])
        if not len(scores) or scores.min() == scores.max() or not scores.std():
            problem = f"has the score {scores[0]:g} in every labelled row" if len(scores) else "has no scores"
            raise InputError(f"{location} {problem}, and a regression head needs scores that vary. {advice}")
        offset, scale = float(scores.mean()), float(scores.std())
        return Head(name=name, labels=(SCORE_LABEL,), task=task, kind=kind, score_offset=offset, score_scale=scale)
    labels, min_count = collect_labels(posts.count_labels(name)), 1 if task == "multilabel" else 2
    if not min_count <= len(labels) <= MAX_LABELS:
        if len(labels) > MAX_LABELS and all(parse_number(label) is not None for label in labels):
            advice += f" If they are scores, add {format_parameter('tasks', {name: 'regression'})}."
        raise InputError(
            f"{location} has {len(labels)} distinct labels, and a head takes from {min_count} to {MAX_LABELS}. {advice}"
        )
    return Head(name=name, labels=labels, task=task, kind=kind)
