"""The review queue: the least certain posts, in a file that a person corrects."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sentkit.monitor.database import Database
from sentkit.monitor.label_files import (
    KEY_COLUMN,
    PREDICTED_PREFIX,
    LabelFile,
    check_label_destination,
    format_label_value,
    format_review_key,
    write_label_file,
)
from sentkit.monitor.ranking import find_least_certain
from sentkit.monitor.scope import resolve_scope
from sentkit.monitor.settings import ReviewSettings
from sentkit.runtime.errors import InputError, format_parameter


def export_review(
    database_url: str, output_path: Path, settings: ReviewSettings, *, overwrite: bool = False
) -> LabelFile:
    """Write the posts at `database_url` that `settings` selects to `output_path`, which only `overwrite` replaces.

    Each head has two columns of its predicted labels: one to correct, and one to keep.
    """
    destination = check_label_destination(output_path, database_url, overwrite)
    with Database(database_url) as database, database.begin_read() as connection:
        # Posts of unknown tokens stay in the queue, because training on them extends the vocabulary.
        scope = replace(resolve_scope(connection, settings), mostly_unknown=None)
        inputs = find_least_certain(connection, scope, settings.limit)
    if not inputs:
        parameters = ", ".join(map(format_parameter, ("since", "until", "topics")))
        raise InputError(f"No stored post is in this selection, other than corrected ones. Check {parameters}.")
    tasks = {stored.label.head: stored.label.task for ranked in inputs for stored in ranked.predictions}
    values = [
        {stored.label.head: format_label_value(stored.label, stored.score) for stored in ranked.predictions}
        for ranked in inputs
    ]
    label_columns = [(head, [row.get(head) for row in values]) for head in tasks]
    posts = [ranked.post for ranked in inputs]
    keys = [format_review_key(ranked.post_id, ranked.predictions[0].aspect_id, ranked.post.text) for ranked in inputs]
    columns: list[tuple[str, list[Any]]] = [
        *label_columns,
        ("model_confidence", [post.confidence for post in posts]),
        ("posted_at", [post.time for post in posts]),
        ("post_topics", [", ".join(post.topics) for post in posts]),
        ("post_id", [post.id for post in posts]),
        *((PREDICTED_PREFIX + head, cells) for head, cells in label_columns),
        (KEY_COLUMN, keys),
    ]
    texts, aspects = [post.text for post in posts], [post.aspect for post in posts]
    return write_label_file(destination, texts, aspects, scope.aspect_column, tasks, columns)
