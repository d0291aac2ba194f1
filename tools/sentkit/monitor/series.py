"""Keys for rows with neither an id nor a time. Such a row is identified by its file and its index in that file.

A *series* is a file together with its later versions that only append rows. The table of settings maps the content of
each ingested version to its series, and each path to its latest version.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from sentkit.monitor import schema
from sentkit.monitor.database import load_setting, store_setting
from sentkit.monitor.rows import MAX_QUERY_VALUES, StoredPost
from sentkit.monitor.source import FileSeries, UnidentifiedRow
from sentkit.monitor.store import find_posts


class _Version(NamedTuple):
    content_digest: str
    row_count: int


def register_file(connection: Connection, path: Path, rows: Sequence[UnidentifiedRow]) -> FileSeries:
    """Return the series of the file at `path` with `rows`, and record it. `connection` holds the write lock."""
    version = _Version(_hash_rows(rows), len(rows))
    path_setting = f"path:{schema.compute_digest(str(path.resolve())).hex()}"
    series = _load_series(connection, version)
    if not series and (value := load_setting(connection, path_setting)):
        previous = _Version(*json.loads(value))
        if _hash_rows(rows[: previous.row_count]) == previous.content_digest:
            series = _load_series(connection, previous)
    series = series or FileSeries(version.content_digest, _count_legacy_rows(connection, rows))
    store_setting(connection, f"file:{version.content_digest}", json.dumps(series))
    store_setting(connection, path_setting, json.dumps(version))
    return series


def _hash_rows(rows: Sequence[UnidentifiedRow]) -> str:
    return hashlib.sha256(b"".join(row.digest for row in rows)).hexdigest()[:32]


def _load_series(connection: Connection, version: _Version) -> FileSeries | None:
    value = load_setting(connection, f"file:{version.content_digest}")
    return FileSeries(*json.loads(value)) if value else None


def _count_legacy_rows(connection: Connection, rows: Sequence[UnidentifiedRow]) -> int:
    """Return how many leading `rows` were stored under their legacy keys, from this file or an earlier version of it.

    A legacy key does not depend on the file, so another file may have stored it. The matches count only if they are
    all the rows, or if they include every post of the last run that stored one of them.
    """
    matches: list[StoredPost] = []
    stored: dict[bytes, StoredPost] = {}
    for index, row in enumerate(rows):
        if index % MAX_QUERY_VALUES == 0:
            batch = rows[index : index + MAX_QUERY_VALUES]
            stored = find_posts(connection, {key for batch_row in batch for key in batch_row.legacy_keys})
        if not (match := next((stored[key] for key in row.legacy_keys if key in stored), None)):
            break
        matches.append(match)
    if len(matches) in (0, len(rows)):
        return len(matches)
    run_time, predictions = max(post.posted_at for post in matches), schema.predictions.c
    query = select(func.count()).where(predictions.posted_at == run_time, predictions.head_number == 0)
    is_whole_run = connection.scalar(query) == len({post for post in matches if post.posted_at == run_time})
    return len(matches) if is_whole_run else 0
