"""The table of corrections. A correction belongs to a text, so it also applies to reposts, stored or future."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select

from sentkit.monitor import schema
from sentkit.monitor.rows import delete_rows, insert_rows, select_where_in
from sentkit.runtime.tasks.labels import normalize_name


class Correction(NamedTuple):
    """A person's label for one head. `head_number`, `head`, `task` and `name` are those of a `Label`."""

    post_id: int
    """A post that has the text."""
    aspect_id: int
    head_number: int
    head: str
    task: str
    name: str
    score: float | None


def normalize_text(text: str) -> str:
    """Return the form in which the texts that share a correction are equal."""
    return " ".join(text.split())


def _compute_text_digest(text: str) -> bytes:
    return schema.compute_digest(normalize_text(text))


def find_corrections(connection: Connection, texts: Iterable[str]) -> dict[str, list[Correction]]:
    """Return the corrections of those `texts` that have any, by text."""
    columns = schema.corrections.c
    if connection.scalar(select(columns.post_id).limit(1)) is None:
        return {}
    digests = {text: _compute_text_digest(text) for text in texts}
    query = select(columns.text_digest, *(columns[name] for name in Correction._fields))
    corrections = defaultdict(list)
    for row in select_where_in(connection, query, columns.text_digest, set(digests.values())):
        corrections[row.text_digest].append(Correction._make(row[1:]))
    return {text: corrections[digest] for text, digest in digests.items() if digest in corrections}


def store_corrections(connection: Connection, corrections: Sequence[tuple[str, Correction]]) -> None:
    """Store `corrections`, each after its text. One replaces an earlier one of the same text, aspect and head."""
    keys = [
        {
            "text_digest": _compute_text_digest(text),
            "aspect_id": correction.aspect_id,
            "head_digest": schema.compute_digest(normalize_name(correction.head)),
        }
        for text, correction in corrections
    ]
    delete_rows(connection, schema.corrections, keys)
    rows = [
        {**key, **correction._asdict(), "corrected_at": int(time.time())}
        for key, (_, correction) in zip(keys, corrections, strict=True)
    ]
    insert_rows(connection, schema.corrections, rows)
