"""Reads and writes of many rows, within the limit of 999 bound parameters that SQLite has before version 3.32."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, FromClause, Row, Select, Table, bindparam, func, select
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor import schema

MAX_QUERY_VALUES = 900
"""The size of the one IN list that a statement may bind."""


class StoredPost(NamedTuple):
    id: int
    posted_at: int


def match_ids(column: ColumnElement[int], ids: Iterable[int]) -> ColumnElement[bool]:
    """Return the condition that `column` is in `ids`. They are rendered as literals, so there can be any number."""
    return column.in_(bindparam(None, sorted(ids), type_=column.type, expanding=True, literal_execute=True))


def match_post(table: FromClause, post: StoredPost) -> ColumnElement[bool]:
    """Return the condition that selects the rows of `post` in `table`, which is clustered by time."""
    return (table.c.posted_at == post.posted_at) & (table.c.post_id == post.id)


def select_post_rows(table: Table, post_ids: Iterable[int], *columns: ColumnElement[Any]) -> Select[Any]:
    """Return the query for `columns` of the rows of `table`, which is clustered by time, that belong to `post_ids`."""
    posts = schema.posts.c
    condition = (table.c.posted_at == posts.posted_at) & (table.c.post_id == posts.id)
    return select(*columns).join_from(schema.posts, table, condition).where(match_ids(posts.id, post_ids))


def select_where_in(
    connection: Connection, query: Select[Any], column: ColumnElement[Any], values: Iterable[Any]
) -> Iterator[Row[Any]]:
    """Yield the rows of `query` whose `column` is in `values`, which may be too many for one statement."""
    values = list(values)
    for start in range(0, len(values), MAX_QUERY_VALUES):
        yield from connection.execute(query.where(column.in_(values[start : start + MAX_QUERY_VALUES]))).all()


def find_max_id(connection: Connection, table: Table) -> int:
    """Return the highest id in `table`, or 0 if it is empty. Ids start at 1."""
    return connection.scalar(select(func.max(table.c.id))) or 0


def insert_rows(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert `rows`, which may be empty, into `table`."""
    if rows:
        connection.execute(table.insert(), rows)


def delete_rows(connection: Connection, table: Table, keys: Sequence[Mapping[str, Any]]) -> None:
    """Delete the rows of `table` that match one of `keys`, which have values of the same columns."""
    if keys:
        connection.execute(table.delete().where(*(table.c[name] == bindparam(name) for name in keys[0])), keys)


def insert_with_ids(connection: Connection, table: Table, rows: Mapping[bytes, Mapping[str, Any]]) -> dict[bytes, int]:
    """Insert `rows`, which are keyed by digest, into `table` with consecutive ids. Return the ids by digest."""
    ids = {key: row_id for row_id, key in enumerate(rows, find_max_id(connection, table) + 1)} if rows else {}
    insert_rows(connection, table, [{"id": ids[key], "digest": key, **row} for key, row in rows.items()])
    return ids


def find_ids(connection: Connection, table: Table, digests: Iterable[bytes]) -> dict[bytes, int]:
    """Return the ids of the rows of `table` that have one of `digests`, by digest."""
    rows = select_where_in(connection, select(table.c.digest, table.c.id), table.c.digest, digests)
    return {row.digest: row.id for row in rows}


def find_or_insert_rows(
    connection: Connection, table: Table, rows: Mapping[bytes, Mapping[str, Any]]
) -> dict[bytes, int]:
    """Insert those `rows` whose digest is not in `table`. Return the ids of all `rows` by digest."""
    ids = find_ids(connection, table, rows)
    return ids | insert_with_ids(connection, table, {key: row for key, row in rows.items() if key not in ids})
