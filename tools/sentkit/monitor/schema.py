"""The tables. A change to them, or to the inputs of a digest, needs a new schema version.

`migration.py` adds a new table, or a new last column with a constant default. Mark either with `ADDED_IN_VERSION`.
"""

import hashlib
import json
from typing import Any

from sqlalchemy import BINARY, BigInteger, Boolean, Column, Double, Integer, MetaData, String, Table, Text, literal
from sqlalchemy.dialects.mysql import MEDIUMTEXT
from sqlalchemy.sql.schema import SchemaItem

SCHEMA_VERSION = 3
ADDED_IN_VERSION = "added_in_version"
"""The key, in the `info` of a table or a column, of the first schema version that has it. The default is 1."""
NO_ASPECT = 0
"""The `aspect_id` of a row that has no aspect. Any other is the id of the aspect's term in `topics`."""

metadata = MetaData()

# Times are stored as Unix times, so a server's time zone does not affect them.
_UnixTime = BigInteger
_Digest = BINARY(16)


def compute_digest(*parts: object) -> bytes:
    """Return a 16-byte key for `parts`. Unlike text, it compares the same under every collation."""
    return hashlib.sha256(json.dumps(parts).encode()).digest()[:16]


def _define_table(name: str, *columns: SchemaItem, clustered: bool = True, added_in_version: int = 1) -> Table:
    return Table(
        f"sentkit_{name}",
        metadata,
        *columns,
        info={ADDED_IN_VERSION: added_in_version},
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
        sqlite_with_rowid=not clustered,
    )


def _define_added_column(name: str, column_type: Any, version: int, default: Any = None) -> Column[Any]:
    """Return a column that `version` adds to an earlier table. It is nullable if it has no `default`."""
    server_default = None if default is None else literal(default)
    return Column(
        name, column_type, nullable=default is None, server_default=server_default, info={ADDED_IN_VERSION: version}
    )


# Every version of sentkit reads this table first, so it must never change. Its one row is also the write lock.
versions = _define_table("schema", Column("version", Integer, primary_key=True, autoincrement=False))

settings = _define_table(
    "settings", Column("name", String(64), primary_key=True), Column("value", Text, nullable=False)
)

posts = _define_table(
    "posts",
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("digest", _Digest, nullable=False, unique=True),
    Column("source_id", Text),
    Column("posted_at", _UnixTime, nullable=False),
    Column("text", Text().with_variant(MEDIUMTEXT, "mysql"), nullable=False),
    clustered=False,
)

# All labels of each release that has classified a post, including those that it has not predicted yet.
labels = _define_table(
    "labels",
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("digest", _Digest, nullable=False, unique=True),
    Column("model_release", Text, nullable=False),
    Column("head_number", Integer, nullable=False),
    Column("head", Text, nullable=False),
    Column("name", Text, nullable=False),
    _define_added_column("task", String(16), 3, "multiclass"),
    _define_added_column("is_correction", Boolean, 3, False),
)

topics = _define_table(
    "topics",
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("digest", _Digest, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    _define_added_column("is_brand", Boolean, 3, False),
)

# These two are clustered by time and hold no text: a window is one range scan, and their join reads both in order.
predictions = _define_table(
    "predictions",
    Column("posted_at", _UnixTime, primary_key=True),
    Column("post_id", BigInteger, primary_key=True),
    # The index of the row within its post. With aspects, the heads of each follow those of the previous one.
    Column("head_number", Integer, primary_key=True),
    Column("label_id", Integer, nullable=False),
    Column("confidence", Double, nullable=False),
    _define_added_column("mostly_unknown", Boolean, 2, False),
    _define_added_column("aspect_id", Integer, 3, NO_ASPECT),
    _define_added_column("score", Double, 3),
)
post_topics = _define_table(
    "post_topics",
    Column("posted_at", _UnixTime, primary_key=True),
    Column("post_id", BigInteger, primary_key=True),
    Column("topic_id", Integer, primary_key=True),
    # If the topic is an aspect of the post, it counts only the predictions with this `aspect_id`.
    _define_added_column("aspect_id", Integer, 3, NO_ASPECT),
)

# `predictions` has a copy of each correction that applies, and this table outlasts the model that was corrected.
corrections = _define_table(
    "corrections",
    Column("text_digest", _Digest, primary_key=True),
    Column("aspect_id", Integer, primary_key=True),
    Column("head_digest", _Digest, primary_key=True),
    Column("post_id", BigInteger, nullable=False),
    Column("head_number", Integer, nullable=False),
    Column("head", Text, nullable=False),
    Column("task", String(16), nullable=False),
    Column("name", Text, nullable=False),
    Column("score", Double),
    Column("corrected_at", _UnixTime, nullable=False),
    added_in_version=3,
)

# The ongoing incidents that a webhook was notified of. `watch` identifies the webhook and the check's settings.
incidents = _define_table(
    "incidents",
    Column("watch", _Digest, primary_key=True),
    Column("topic_id", Integer, primary_key=True),
    Column("notified_at", _UnixTime, nullable=False),
    # A claim lets a check send outside a transaction: it identifies that check, and is NULL once it has delivered.
    _define_added_column("claim_token", _Digest, 3),
    _define_added_column("claim_expires_at", _UnixTime, 3),
)
