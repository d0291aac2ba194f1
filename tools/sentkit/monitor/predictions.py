"""The table of predictions. Every write applies the corrections, so reports and alerts read this table alone."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from sentkit.data.labels import create_label_matcher
from sentkit.monitor import schema
from sentkit.monitor.corrections import Correction, find_corrections
from sentkit.monitor.labels import (
    SCORE_NAME,
    Label,
    collect_head_labels,
    load_labels,
    store_labels,
)
from sentkit.monitor.migration import select_readable_columns
from sentkit.monitor.rows import StoredPost, delete_rows, insert_rows, select_post_rows
from sentkit.monitor.schema import NO_ASPECT
from sentkit.runtime.tasks.labels import format_label_set, normalize_name
from sentkit_client import Result


class StoredPrediction(NamedTuple):
    """One head's label for a post, or for one of its aspects."""

    aspect_id: int
    label: Label
    confidence: float
    """The model's, also after a correction. It is 1 for a regression head."""
    score: float | None
    mostly_unknown: bool

    def format_label(self) -> str:
        """Return the label as text: its name, a JSON array, or the score."""
        return self.label.name if self.score is None else f"{self.score:.6g}"


class LabelledPost(NamedTuple):
    post: StoredPost
    text: str
    predictions: Sequence[StoredPrediction]


def convert_result(result: Result, aspect_id: int) -> list[StoredPrediction]:
    """Return the prediction of each head in `result`, which is for the aspect `aspect_id`."""
    return [
        StoredPrediction(
            aspect_id,
            Label(result.release, index, name, head.label if head.score is None else SCORE_NAME, head.task),
            head.confidence if head.score is None else 1.0,
            head.score,
            result.mostly_unknown,
        )
        for index, (name, head) in enumerate(result.heads.items())
    ]


def load_predictions(connection: Connection, post_ids: Collection[int]) -> dict[int, list[StoredPrediction]]:
    """Return the predictions of `post_ids`, by post id."""
    if not post_ids:
        return {}
    names = ("post_id", "aspect_id", "label_id", "confidence", "score", "mostly_unknown", "head_number")
    columns = select_readable_columns(connection, *(schema.predictions.c[name] for name in names))
    rows = connection.execute(select_post_rows(schema.predictions, post_ids, *columns)).all()
    labels, predictions = load_labels(connection, {row.label_id for row in rows}), defaultdict(list)
    for row in sorted(rows, key=lambda row: row.head_number):
        predictions[row.post_id].append(
            StoredPrediction(row.aspect_id, labels[row.label_id], row.confidence, row.score, row.mostly_unknown)
        )
    return dict(predictions)


def delete_predictions(connection: Connection, posts: Iterable[StoredPost]) -> None:
    """Delete the predictions of `posts`."""
    delete_rows(connection, schema.predictions, [{"posted_at": post.posted_at, "post_id": post.id} for post in posts])


def insert_predictions(connection: Connection, posts: Sequence[LabelledPost]) -> None:
    """Insert the predictions of `posts`, which have none stored, with the corrections of their texts applied."""
    if corrections := find_corrections(connection, {post.text for post in posts}):
        head_labels = collect_head_labels(load_labels(connection).values())
        posts = [
            post._replace(predictions=_apply_corrections(post.predictions, corrections.get(post.text, ()), head_labels))
            for post in posts
        ]
    label_ids = store_labels(connection, (prediction.label for post in posts for prediction in post.predictions))
    rows = [
        {
            "posted_at": post.posted_at,
            "post_id": post.id,
            "head_number": index,
            "label_id": label_ids[prediction.label],
            "confidence": prediction.confidence,
            "mostly_unknown": prediction.mostly_unknown,
            "aspect_id": prediction.aspect_id,
            "score": prediction.score,
        }
        for post, _, predictions in posts
        for index, prediction in enumerate(predictions)
    ]
    insert_rows(connection, schema.predictions, rows)


def _apply_corrections(
    predictions: Sequence[StoredPrediction],
    corrections: Sequence[Correction],
    head_labels: Mapping[tuple[str, str], Sequence[str]],
) -> list[StoredPrediction]:
    """Return `predictions` after the `corrections` of their text. `head_labels` is from `collect_head_labels`."""
    if not corrections:
        return list(predictions)
    head_names = {normalize_name(prediction.label.head) for prediction in predictions}
    corrected_predictions = []
    for prediction in predictions:
        label, candidates = prediction.label, []
        match_label = create_label_matcher(head_labels[label.model_release, label.head])
        for correction in corrections:
            # A correction that was made without an aspect applies to each aspect that has none of its own.
            if correction.task != label.task or correction.aspect_id not in (prediction.aspect_id, NO_ASPECT):
                continue
            members = label._replace(name=correction.name).members
            is_same_head = normalize_name(correction.head) == normalize_name(label.head)
            # A retrained model often names its first head after another column.
            is_renamed_head = (
                correction.head_number == label.head_number == 0
                and normalize_name(correction.head) not in head_names
                and not label.is_score
                and all(map(match_label, members))
            )
            if is_same_head or is_renamed_head:
                names = [match_label(name) or name for name in members]
                name = format_label_set(names) if label.is_set else next(iter(names), correction.name)
                candidates.append(((correction.aspect_id != NO_ASPECT, is_same_head), name, correction.score))
        if candidates:
            _, name, score = max(candidates, key=lambda candidate: candidate[0])
            # A person has read the post, so it counts even if the model cannot read it.
            label = label._replace(name=name, is_correction=True)
            prediction = prediction._replace(label=label, score=score, mostly_unknown=False)
        corrected_predictions.append(prediction)
    return corrected_predictions
