"""Creation of the tables, and migration from an earlier schema version.

A version only adds tables, and columns with a constant default. So no row is rewritten, each step can be repeated, and
a database that is partly migrated is still valid at its earlier version.
"""

from typing import Any

from sqlalchemy import Column, Connection, Table, inspect, null, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateColumn, CreateTable
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor.schema import ADDED_IN_VERSION, SCHEMA_VERSION, metadata, versions

_MYSQL_DUPLICATE_COLUMN = 1060


def read_version(connection: Connection) -> int | None:
    """Return the schema version of the database at `connection`, or None if it has no complete schema."""
    return connection.scalar(select(versions.c.version)) if _has_table(connection, versions) else None


def has_schema_item(connection: Connection, item: Table | Column[Any]) -> bool:
    """Whether the schema version at `connection` has `item`. Code that does not migrate must check before a query."""
    added_in_version: int = item.info.get(ADDED_IN_VERSION, 1)
    return added_in_version <= (read_version(connection) or 0)


def select_readable_columns(connection: Connection, *columns: Column[Any]) -> list[ColumnElement[Any]]:
    """Return `columns`, with its default for each one that the schema version at `connection` does not have."""
    version = connection.scalar(select(versions.c.version)) or 0
    return [
        column
        if column.info.get(ADDED_IN_VERSION, 1) <= version
        else getattr(column.server_default, "arg", null()).label(column.name)
        for column in columns
    ]


def lock_table_definitions(connection: Connection, version: int) -> None:
    """Make a migration on MySQL wait for the transaction at `connection`, which has not read anything yet.

    MySQL refuses to read a table of `version` that was altered after the transaction's snapshot was taken.
    """
    names = [name for name, table in metadata.tables.items() if table.info[ADDED_IN_VERSION] <= version]
    connection.exec_driver_sql(f"SELECT 1 FROM {', '.join(names)} LIMIT 0")


def migrate_schema(connection: Connection) -> None:
    """Add the missing tables and columns at `connection`, and then store `SCHEMA_VERSION`.

    MySQL commits each DDL statement, which also releases any row lock. So the version is written last, for the next
    run to complete an interrupted one, and each statement allows for a concurrent process having run it first.
    """
    for table in metadata.sorted_tables:
        if not _has_table(connection, table):
            connection.execute(CreateTable(table, if_not_exists=True))
        stored_names = {column["name"] for column in inspect(connection).get_columns(table.name)}
        for column in table.columns:
            if column.name not in stored_names:
                _add_column(connection, column)
    if read_version(connection) is None:
        connection.execute(versions.insert().values(version=SCHEMA_VERSION).prefix_with("IGNORE", dialect="mysql"))
    else:
        connection.execute(versions.update().where(versions.c.version < SCHEMA_VERSION).values(version=SCHEMA_VERSION))


def _has_table(connection: Connection, table: Table) -> bool:
    # `Inspector.has_table` runs DESCRIBE, which fails on MySQL 8 while another process creates or alters the table.
    return table.name in inspect(connection).get_table_names()


def _add_column(connection: Connection, column: Column[Any]) -> None:
    definition = CreateColumn(column).compile(connection)
    try:
        connection.exec_driver_sql(f"ALTER TABLE {column.table.name} ADD COLUMN {definition}")
    except DBAPIError as error:  # MySQL has no ADD COLUMN IF NOT EXISTS
        if not error.orig or error.orig.args[:1] != (_MYSQL_DUPLICATE_COLUMN,):
            raise
