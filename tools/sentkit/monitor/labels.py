"""The table of labels: what a prediction or a correction can be, for each head of each release."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, select

from sentkit.monitor import schema
from sentkit.monitor.migration import select_readable_columns
from sentkit.monitor.rows import find_or_insert_rows, match_ids
from sentkit.runtime.tasks.labels import format_label_set
from sentkit_client import Result

SCORE_NAME = "score"
"""The name of a regression head's only label. The score is in the prediction's row."""
NOT_APPLICABLE = ""
"""The name of the correction that no label or score applies. The post then counts in no share of that head."""


class Label(NamedTuple):
    """A row of the table. A multilabel head has one for each set that occurs, so a prediction is always one row."""

    model_release: str
    head_number: int
    head: str
    name: str
    """For a multilabel head, a JSON array."""
    task: str = "multiclass"
    is_correction: bool = False

    @property
    def is_set(self) -> bool:
        return self.task == "multilabel"

    @property
    def is_score(self) -> bool:
        return self.task == "regression"

    @property
    def members(self) -> list[str]:
        """The names of the labels toward which a post with this one counts."""
        if self.is_score or self.name == NOT_APPLICABLE:
            return []
        return list(json.loads(self.name)) if self.is_set else [self.name]

    def compute_digest(self) -> bytes:
        """Return the key of this label in the table."""
        suffix = ["correction"] if self.is_correction else []
        return schema.compute_digest(self.model_release, self.head, self.name, *suffix)


def list_release_labels(result: Result) -> list[Label]:
    """Return every label of the release that gave `result`, in order. A multilabel head's are sets of one."""
    labels = []
    for head_index, (head, prediction) in enumerate(result.heads.items()):
        label = Label(result.release, head_index, head, SCORE_NAME, prediction.task)
        names = [format_label_set([name]) if label.is_set else name for name in prediction.probabilities]
        labels += [label._replace(name=name) for name in names] or [label]
    return labels


def collect_head_labels(labels: Iterable[Label]) -> dict[tuple[str, str], list[str]]:
    """Return the names in `labels` that a model can predict, by release and head."""
    names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for label in labels:
        if not label.is_correction:
            names[label.model_release, label.head].update(dict.fromkeys(label.members))
    return {key: list(head_names) for key, head_names in names.items()}


def load_labels(connection: Connection, ids: Iterable[int] | None = None) -> dict[int, Label]:
    """Return the labels with `ids`, or by default all, by id and in the order in which they were stored."""
    columns = schema.labels.c
    query = select(columns.id, *select_readable_columns(connection, *(columns[name] for name in Label._fields)))
    query = query if ids is None else query.where(match_ids(columns.id, ids))
    return {label_id: Label(*fields) for label_id, *fields in connection.execute(query.order_by(columns.id))}


def store_labels(connection: Connection, labels: Iterable[Label]) -> dict[Label, int]:
    """Insert those `labels` that are new, in order, and return the id of each."""
    digests = {label: label.compute_digest() for label in dict.fromkeys(labels)}
    ids = find_or_insert_rows(connection, schema.labels, {key: label._asdict() for label, key in digests.items()})
    return {label: ids[key] for label, key in digests.items()}


def delete_unused_releases(connection: Connection) -> None:
    """Delete the labels of each release that no stored prediction has, so that reports do not list them."""
    labels, used_ids = load_labels(connection), connection.scalars(select(schema.predictions.c.label_id).distinct())
    used_releases = {labels[label_id].model_release for label_id in used_ids}
    unused_ids = [label_id for label_id, label in labels.items() if label.model_release not in used_releases]
    connection.execute(schema.labels.delete().where(match_ids(schema.labels.c.id, unused_ids)))
