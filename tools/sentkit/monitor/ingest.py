"""Classification of files of posts, and their idempotent storage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.table import EmptyTableError
from sentkit.io.progress import logger, track_progress
from sentkit.monitor.brands import BrandMatcher
from sentkit.monitor.database import (
    ASPECT_COLUMN_SETTING,
    LAST_INGEST_SETTING,
    Database,
    load_timezone,
    store_setting,
    store_timezone,
)
from sentkit.monitor.database_url import get_sqlite_path
from sentkit.monitor.series import register_file
from sentkit.monitor.settings import IngestSettings
from sentkit.monitor.source import Post, PostFile
from sentkit.monitor.store import (
    find_posts,
    list_pending_inputs,
    match_truncated_tweets,
    migrate_legacy_keys,
    store_posts,
)
from sentkit.monitor.timezones import parse_timezone
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.serving.bulk import Classifier

BATCH_SIZE = 512


@dataclass
class IngestResult:
    """The fields are counts, and JSON keys of `monitor ingest`."""

    rows: int = 0
    stored: int = 0
    repeated: int = 0
    """Rows whose post was already stored with their aspects, by this run or another."""
    moved: int = 0
    """Stored posts whose time this run corrected."""
    left_out: int = 0
    """Rows that were skipped, such as those with no text."""
    mostly_unknown: int = 0
    """Newly classified posts that are mostly unknown tokens. They are stored, but count in no share."""
    aspects: int | None = None
    """Aspects of posts that got their first label. It is None, and not a JSON key, if the model takes no aspects."""


def ingest_files(
    paths: Sequence[Path],
    database_url: str,
    classifier: Classifier,
    settings: IngestSettings,
    read_options: ReadOptions | None = None,
) -> IngestResult:
    """Validate all files, then classify and store their new posts, one transaction for each batch. Return the counts.

    Args:
        paths: The files of posts. Their rows are copied first, so they may be replaced during the run.
        database_url: The database. Its tables are created if they are missing.
        classifier: Receives only the posts that are not stored yet.
        settings: How to read ids, users, times and topics, and the brands.
        read_options: The text column, the aspect column and the encoding.
    """
    zone = None if settings.timezone is None else parse_timezone(settings.timezone)
    if (database_path := get_sqlite_path(database_url)) and database_path.exists():
        for path in paths:
            if path.exists() and path.samefile(database_path):
                raise InputError(f"{format_parameter('database_url')} is the input file {path}. Choose another path.")
    # The `info` of a `Model` loads its weights, which a run with no new posts does not need.
    aspect_column = (classifier if hasattr(classifier, "aspect_column") else classifier.info()).aspect_column
    brand_matcher, schema = BrandMatcher(settings.brands), Schema(aspect_column=aspect_column, is_model=True)
    with TemporaryFile() as spool:
        files = _open_files(paths, settings, read_options or ReadOptions(), spool, schema)
        result = IngestResult(
            rows=sum(file.row_count for file in files),
            left_out=sum(file.skip_counts.total() for file in files),
            aspects=0 if aspect_column else None,
        )
        with Database(database_url, create=True) as database:
            with database.begin_read() as connection:
                zone = zone or load_timezone(connection)
            unidentified_rows = [file.validate_posts(zone) for file in files]
            with database.begin_write() as connection:
                if settings.timezone:
                    store_timezone(connection, zone)
                if aspect_column:
                    store_setting(connection, ASPECT_COLUMN_SETTING, aspect_column)
            for file, rows in zip(files, unidentified_rows, strict=True):
                series = None
                if rows:
                    with database.begin_write() as connection:
                        series = register_file(connection, file.path, rows)
                posts, post_count = file.iter_posts(zone, series), file.row_count - file.skip_counts.total()
                skip_count = 0
                for _ in track_progress(range(0, post_count, BATCH_SIZE), f"Ingesting {file.path.name}"):
                    batch = [brand_matcher.add_brands(post, bool(aspect_column)) for post in islice(posts, BATCH_SIZE)]
                    usable_posts = [post for post in batch if post.aspects or not aspect_column]
                    skip_count += len(batch) - len(usable_posts)
                    _ingest_batch(usable_posts, database, classifier, result)
                if skip_count:
                    logger.warning("%s: left out %d rows (no aspect and no brand)", file.path, skip_count)
                result.left_out += skip_count
            with database.begin_write() as connection:
                store_setting(connection, LAST_INGEST_SETTING, str(int(time.time())))
    return result


def _open_files(
    paths: Sequence[Path], settings: IngestSettings, read_options: ReadOptions, spool: IO[bytes], schema: Schema
) -> list[PostFile]:
    """Open `paths`, and skip those with no rows. Raise EmptyTableError if none has any."""
    files, errors = [], {}
    for path in paths:
        try:
            files.append(PostFile(path, settings, read_options, spool, schema))
        except EmptyTableError as error:
            errors[path] = error
    if errors and not files:
        raise next(iter(errors.values()))
    for path in errors:
        logger.warning("Skipped %s, which has no rows", path)
    return files


def _ingest_batch(batch: Sequence[Post], database: Database, classifier: Classifier, result: IngestResult) -> None:
    """Classify and store the new posts and aspects of `batch`, and add the counts to `result`."""
    if any(post.legacy_keys for post in batch):
        with database.begin_write() as connection:
            migrate_legacy_keys(connection, batch)
    with database.begin_read() as connection:
        batch = match_truncated_tweets(connection, batch)
        pending_inputs = list_pending_inputs(connection, batch, find_posts(connection, {post.key for post in batch}))
    inputs = {pending.key: pending.model_input for pending in pending_inputs}
    predictions = dict(zip(inputs, classifier.classify(list(inputs.values())), strict=True)) if inputs else {}
    with database.begin_write() as connection:
        counts = store_posts(connection, batch, predictions)
    result.stored += counts.inserted_posts
    result.repeated += counts.repeated_rows
    result.moved += counts.corrected_times
    if result.aspects is not None:
        result.aspects += counts.inserted_aspects
    result.mostly_unknown += sum(prediction.mostly_unknown for prediction in predictions.values())
