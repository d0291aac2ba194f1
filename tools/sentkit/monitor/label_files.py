"""The keys, cells and destination of the label files that are written from a database."""

import re
from pathlib import Path
from typing import Any

from sentkit.data.label_files import check_label_file_destination
from sentkit.io.destinations import Destination
from sentkit.monitor import schema
from sentkit.monitor.corrections import normalize_text
from sentkit.monitor.database_url import get_sqlite_path
from sentkit.monitor.labels import NOT_APPLICABLE, Label

_KEY = re.compile(r"r(\d{1,18})-(\d{1,9})-[0-9a-f]{8}")


def format_review_key(post_id: int, aspect_id: int, text: str) -> str:
    """Return the cell that identifies a row. A spreadsheet keeps it intact, unlike a long id or an emoji in `text`."""
    return f"r{post_id}-{aspect_id}-{schema.compute_digest(normalize_text(text)).hex()[:8]}"


def parse_review_key(key: str) -> tuple[int, int] | None:
    """Return the post id and the aspect id in `key`, or None if it is not from `format_review_key`."""
    return (int(match[1]), int(match[2])) if (match := _KEY.fullmatch(key)) else None


def format_label_value(label: Label, score: float | None) -> Any:
    """Return the cell for `label` with `score`: a name, a list of names, a number, or None if no label applies."""
    if label.name == NOT_APPLICABLE:
        return None
    if score is not None:
        return float(f"{score:.6g}")
    return label.members if label.is_set else label.name


def check_label_destination(output_path: Path, database_url: str, overwrite: bool) -> Destination:
    """Return `output_path` as the destination of a label file from `database_url`, or raise ParameterError."""
    return check_label_file_destination("output_path", output_path, [get_sqlite_path(database_url)], overwrite)
