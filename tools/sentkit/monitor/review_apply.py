"""Storage of the corrections in a review file."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from sentkit.data.label_files import KEY_COLUMN, hash_text, parse_text_hash
from sentkit.data.settings import ReadOptions
from sentkit.io.progress import logger
from sentkit.monitor import schema
from sentkit.monitor.corrections import Correction, normalize_text, store_corrections
from sentkit.monitor.database import ASPECT_COLUMN_SETTING, Database, format_ingest_hint, load_setting
from sentkit.monitor.label_files import format_review_key, parse_review_key
from sentkit.monitor.labels import NOT_APPLICABLE, load_labels
from sentkit.monitor.predictions import (
    LabelledPost,
    StoredPrediction,
    delete_predictions,
    insert_predictions,
    load_predictions,
)
from sentkit.monitor.review_file import HeadColumn, LabelValue, ReviewRow, read_review_file
from sentkit.monitor.rows import StoredPost, find_ids, find_max_id, select_where_in
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.settings import ApplySettings
from sentkit.monitor.topics import compute_topic_key
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.tasks.labels import normalize_name

_SCAN_BATCH_SIZE = 10_000
_WRITE_BATCH_SIZE = 512


@dataclass
class ApplyResult:
    """The fields are counts, and JSON keys of `monitor review --apply`."""

    rows: int = 0
    corrected: int = 0
    """Rows in which a label was changed."""
    confirmed: int = 0
    """Rows that nobody changed, and that `confirm_unchanged` stored as correct."""
    unchanged: int = 0
    """Rows that nobody changed, and that stay model-labelled."""
    emptied: int = 0
    """Cells that were emptied. Their posts count in no share of that head."""
    posts: int = 0
    """Stored posts that have the text of a corrected or confirmed row."""
    not_stored: int = 0
    """Rows of a file of errors whose post is not in the database."""


class _MatchedRow(NamedTuple):
    row: ReviewRow
    text: str
    """As stored, after `normalize_text`. The row's own may have lost characters in a spreadsheet."""
    post_id: int
    aspect_id: int
    predictions: dict[str, StoredPrediction]
    """The current ones, by the normalised name of the head."""


def apply_review(
    database_url: str, path: Path, settings: ApplySettings, read_options: ReadOptions | None = None
) -> ApplyResult:
    """Store the labels that were changed in the review file at `path`, in one transaction, and return the counts.

    Args:
        database_url: The database from which the file was written.
        path: The file. If any row is invalid, nothing is stored.
        settings: What to do with unchanged rows, and with labels that no model has.
        read_options: The text column and the encoding.
    """
    with Database(database_url, migrate=True) as database:
        with database.begin_read() as connection:
            heads, aspect_column = _load_heads(connection), load_setting(connection, ASPECT_COLUMN_SETTING)
        rows = read_review_file(path, read_options or ReadOptions(), heads, aspect_column)
        with database.begin_write() as connection:
            matched_rows, posts_by_text = _match_rows(connection, _restore_texts(connection, rows))
            if not matched_rows:
                raise InputError(
                    f"No post of {path} is stored in {database.name}. To correct the evaluated file instead, use "
                    "`sentkit data correct`."
                )
            result = ApplyResult(rows=len(rows), not_stored=len(rows) - len(matched_rows))
            corrections = _collect_corrections(matched_rows, heads, settings, result)
            store_corrections(connection, corrections)
            posts = [(post, text) for text in {text for text, _ in corrections} for post in posts_by_text[text]]
            for start in range(0, len(posts), _WRITE_BATCH_SIZE):
                _rewrite_predictions(connection, dict(posts[start : start + _WRITE_BATCH_SIZE]))
            result.posts = len(posts)
    return result


def _load_heads(connection: Connection) -> dict[str, HeadColumn]:
    if not (labels := load_labels(connection).values()):
        raise InputError(f"The database has no posts yet. {format_ingest_hint()}")
    heads = {}
    for key, latest in {normalize_name(label.head): label for label in labels if not label.is_correction}.items():
        names = (name for label in labels if normalize_name(label.head) == key for name in label.members)
        heads[key] = HeadColumn(latest, list(dict.fromkeys(names)))
    return heads


def _scan_posts(connection: Connection) -> Iterator[Sequence[Any]]:
    """Yield the id, the time and the text of every post. Texts have no index, so a search for one needs this."""
    columns = schema.posts.c
    for start in range(1, find_max_id(connection, schema.posts) + 1, _SCAN_BATCH_SIZE):
        query = select(columns.id, columns.posted_at, columns.text)
        yield from connection.execute(query.where(columns.id >= start, columns.id < start + _SCAN_BATCH_SIZE)).all()


def _find_posts_by_text(connection: Connection, texts: Collection[str]) -> dict[str, list[StoredPost]]:
    """Return the posts that have each of the normalised `texts`."""
    posts = {text: list[StoredPost]() for text in texts}
    for post_id, posted_at, text in _scan_posts(connection):
        if (matches := posts.get(normalize_text(text))) is not None:
            matches.append(StoredPost(post_id, posted_at))
    return posts


def _restore_texts(connection: Connection, rows: Sequence[ReviewRow]) -> list[ReviewRow]:
    """Return `rows`, in which a key from a file of errors is replaced by the stored text that has its hash."""
    hashes = [parse_text_hash(row.key) for row in rows]
    texts = dict.fromkeys(filter(None, hashes), "")
    for _, _, text in _scan_posts(connection) if texts else ():
        if (text_hash := hash_text(text)) in texts:
            texts[text_hash] = text
    return [
        row._replace(key="", text=texts[text_hash] or row.text) if text_hash else row
        for row, text_hash in zip(rows, hashes, strict=True)
    ]


def _match_rows(
    connection: Connection, rows: Sequence[ReviewRow]
) -> tuple[list[_MatchedRow], dict[str, list[StoredPost]]]:
    """Return `rows` with their stored posts, found by key or else by text and aspect, and all posts of their texts."""
    keys = {row.key: key for row in rows if (key := parse_review_key(row.key))}
    columns, key_ids = schema.posts.c, {post_id for post_id, _ in keys.values()}
    stored_texts = {
        post.id: post.text
        for post in select_where_in(connection, select(columns.id, columns.text), columns.id, key_ids)
    }
    for row in (row for row in rows if row.key):
        post_id, key_aspect_id = keys.get(row.key, (0, NO_ASPECT))
        if row.key != format_review_key(post_id, key_aspect_id, stored_texts.get(post_id, "")):
            raise InputError(
                f'{row.location}: {KEY_COLUMN} "{row.key[:50]}" matches no stored post. Restore the cell, '
                f"or set {format_parameter('database_url')} to the database from which the file was written."
            )
    texts = [normalize_text(stored_texts[keys[row.key][0]] if row.key else row.text) for row in rows]
    posts_by_text = _find_posts_by_text(connection, texts)
    candidate_ids = [
        [keys[row.key][0]] if row.key else [post.id for post in posts_by_text[text]]
        for row, text in zip(rows, texts, strict=True)
    ]
    predictions = load_predictions(connection, {post_id for post_ids in candidate_ids for post_id in post_ids})
    aspect_ids = find_ids(connection, schema.topics, {compute_topic_key(row.aspect) for row in rows})
    matched_rows = []
    for row, text, post_ids in zip(rows, texts, candidate_ids, strict=True):
        aspect_id = aspect_ids.get(compute_topic_key(row.aspect)) if row.aspect else NO_ASPECT
        aspect_id = keys[row.key][1] if row.key else aspect_id
        # A post may have got its aspects after the file was written.
        matches = [
            (post_id, stored)
            for post_id in post_ids
            for stored in predictions[post_id]
            if stored.aspect_id == aspect_id or (row.key and aspect_id == NO_ASPECT)
        ]
        if not matches or aspect_id is None:
            if row.is_from_dataset:  # a dataset need not be stored whole
                continue
            raise InputError(
                f"{row.location}: no stored post has this text{' and aspect' if post_ids else ''}. "
                f"Restore the row, or remove it. A row with a {KEY_COLUMN} is found by that instead."
            )
        by_head = {normalize_name(stored.label.head): stored for _, stored in reversed(matches)}
        matched_rows.append(_MatchedRow(row, text, matches[0][0], aspect_id, by_head))
    return matched_rows, posts_by_text


def _collect_corrections(
    rows: Sequence[_MatchedRow], heads: Mapping[str, HeadColumn], settings: ApplySettings, result: ApplyResult
) -> list[tuple[str, Correction]]:
    """Return the corrections in `rows`, each after its text, and add the counts to `result`."""
    values: dict[tuple[str, int, str], tuple[_MatchedRow, LabelValue]] = {}
    overridden_count = 0
    for matched in rows:
        is_row_changed = False
        for key, value, is_changed in _iter_cells(matched):
            current = matched.predictions.get(key)
            if not (is_changed or settings.confirm_unchanged):
                overridden_count += bool(
                    current and current.label.is_correction and not value.is_equivalent(_convert_prediction(current))
                )
                continue
            if not settings.allow_new_labels and (is_changed or matched.row.is_from_dataset):
                _check_known_labels(matched.row.location, value, heads[key])
            earlier, earlier_value = values.setdefault((matched.text, matched.aspect_id, key), (matched, value))
            if not value.is_equivalent(earlier_value):
                raise InputError(
                    f'{matched.row.location} has the same text as {earlier.row.location}, and another "'
                    f'{value.label.head}". Remove one of the rows.'
                )
            is_row_changed |= is_changed
            result.emptied += value.label.name == NOT_APPLICABLE
        result.corrected += is_row_changed
        result.confirmed += not is_row_changed and settings.confirm_unchanged
        result.unchanged += not is_row_changed and not settings.confirm_unchanged
    if overridden_count:
        logger.warning(
            "%d unchanged cells differ from an earlier correction, which stays. To replace it, add %s",
            *(overridden_count, format_parameter("confirm_unchanged", True)),
        )
    return [
        (row.text, Correction(row.post_id, row.aspect_id, label.head_number, label.head, label.task, label.name, score))
        for row, (label, score) in values.values()
    ]


def _convert_prediction(prediction: StoredPrediction) -> LabelValue:
    return LabelValue(prediction.label, prediction.score)


def _iter_cells(matched: _MatchedRow) -> Iterator[tuple[str, LabelValue, bool]]:
    """Yield the head and the value of each label cell of `matched`, and whether a person changed it."""
    for key, value in matched.row.values.items():
        current = matched.predictions.get(key)
        # The file's own record comes first, because `rescore` may have changed the prediction since.
        original = matched.row.initial_values.get(key) or (_convert_prediction(current) if current else None)
        is_blank = not value.label.members and value.score is None
        is_changed = not value.is_equivalent(original) if original else not is_blank
        # An unchanged blank is no label if the post's model has no such head, or if the dataset had none.
        if is_changed or not is_blank or (current and not matched.row.is_from_dataset):
            yield key, value, is_changed


def _check_known_labels(location: str, value: LabelValue, head: HeadColumn) -> None:
    for name in value.label.members:
        if name not in head.known_labels:
            raise InputError(
                f'{location}: "{name[:100]}" is not a label of the head "{head.label.head}" (labels: '
                f"{', '.join(head.known_labels)[:300]}). "
                f"Correct it, or add {format_parameter('allow_new_labels', True)}."
            )


def _rewrite_predictions(connection: Connection, texts: Mapping[StoredPost, str]) -> None:
    predictions = load_predictions(connection, [post.id for post in texts])
    delete_predictions(connection, texts)
    insert_predictions(connection, [LabelledPost(post, text, predictions[post.id]) for post, text in texts.items()])
