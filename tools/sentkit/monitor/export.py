"""The stored corrections, as a file that `sentkit train` reads."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from sqlalchemy import select

from sentkit.data.label_files import LabelFile, write_label_file
from sentkit.io.progress import logger
from sentkit.monitor import schema
from sentkit.monitor.database import ASPECT_COLUMN_SETTING, Database, load_setting, load_timezone
from sentkit.monitor.label_files import check_label_destination, format_label_value
from sentkit.monitor.labels import NOT_APPLICABLE, Label
from sentkit.monitor.migration import has_schema_item
from sentkit.monitor.timezones import format_iso_time
from sentkit.runtime.errors import InputError


def export_corrections(database_url: str, output_path: Path, *, overwrite: bool = False) -> LabelFile:
    """Write the corrections at `database_url` to `output_path`, which only `overwrite` replaces.

    A row is a text, with its aspect if it has one. A head that nobody corrected has an empty cell there, so the file
    has no model-labelled cell.
    """
    destination = check_label_destination(output_path, database_url, overwrite)
    columns, posts, topics = schema.corrections.c, schema.posts.c, schema.topics.c
    query = (
        select(schema.corrections, posts.text, topics.name.label("aspect"))
        .join_from(schema.corrections, schema.posts, posts.id == columns.post_id)
        .outerjoin(schema.topics, topics.id == columns.aspect_id)
        .where(columns.name != NOT_APPLICABLE)
        .order_by(columns.corrected_at, columns.post_id, topics.name, columns.head_number)
    )
    with Database(database_url) as database, database.begin_read() as connection:
        corrections = connection.execute(query).all() if has_schema_item(connection, schema.corrections) else []
        zone, aspect_column = load_timezone(connection), load_setting(connection, ASPECT_COLUMN_SETTING)
    if not corrections:
        raise InputError(f"{database.name} has no corrections. Store some with `sentkit monitor review --apply FILE`.")

    # A column has one name and one task: those of the head's latest correction.
    latest = {correction.head_digest: correction for correction in corrections}
    heads = sorted(latest.values(), key=lambda correction: correction.head_number)
    usable = [correction for correction in corrections if correction.task == latest[correction.head_digest].task]
    if skip_count := len(corrections) - len(usable):
        logger.warning("Left out %d corrections from when their head had another task", skip_count)
    values: dict[tuple[bytes, int], dict[bytes, Any]] = defaultdict(dict)
    for correction in usable:
        label = Label("", correction.head_number, correction.head, correction.name, correction.task)
        values[correction.text_digest, correction.aspect_id][correction.head_digest] = format_label_value(
            label, correction.score
        )
    rows = {(correction.text_digest, correction.aspect_id): correction for correction in usable}
    aspects = [row.aspect for row in rows.values()]
    if any(aspects) and not all(aspects):
        logger.warning("%d rows have no aspect, so training with aspects skips them", aspects.count(None))
    return write_label_file(
        destination,
        [row.text for row in rows.values()],
        aspects,
        aspect_column,
        {head.head: head.task for head in heads},
        [
            *((head.head, [values[key].get(head.head_digest) for key in rows]) for head in heads),
            ("corrected_at", [format_iso_time(row.corrected_at, zone) for row in rows.values()]),
        ],
    )
