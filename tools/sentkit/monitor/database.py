"""Connections, transactions, and what a database stores about itself: its schema version and its time zone."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import tzinfo
from pathlib import Path
from typing import Self

from sqlalchemy import URL, Connection, Engine, create_engine, inspect, select
from sqlalchemy.exc import DBAPIError

from sentkit.io.progress import logger
from sentkit.monitor.database_url import describe_database, parse_database_url
from sentkit.monitor.migration import lock_table_definitions, migrate_schema, read_version
from sentkit.monitor.schema import SCHEMA_VERSION, metadata, settings, versions
from sentkit.monitor.timezones import parse_timezone
from sentkit.runtime.errors import InputError, format_parameter

ASPECT_COLUMN_SETTING = "aspect_column"
"""The aspect column of the last model that took aspects. Without this setting, no prediction has an aspect."""
LAST_INGEST_SETTING = "last_ingest_at"
"""The Unix time at which an ingest last succeeded."""

_LOCK_TIMEOUT_SECONDS = 120
_MIN_SQLITE_BYTES = 512


class Database:
    """A context manager for the database at `database_url`.

    A missing file or table is an error unless `create` is set, so that a mistyped URL cannot pass a check. `create`
    and `migrate` migrate an earlier schema version. Without them the schema is left as it is, so read access is enough.
    """

    def __init__(self, database_url: str, *, create: bool = False, migrate: bool = False) -> None:
        url = parse_database_url(database_url)
        self.name, self._password = describe_database(url), url.password
        self._is_sqlite = url.drivername == "sqlite"
        if self._is_sqlite and create:
            Path(self.name).parent.mkdir(parents=True, exist_ok=True)
        elif self._is_sqlite and not Path(self.name).exists():
            raise InputError(f"{self.name} does not exist. {format_ingest_hint()}")
        # SQLite would initialise a file of one byte as if it were empty.
        if self._is_sqlite and Path(self.name).is_file() and 0 < Path(self.name).stat().st_size < _MIN_SQLITE_BYTES:
            raise InputError(f"{self.name} is not a database. {_format_path_hint()}")
        with _translate_driver_errors():
            self._engine = _create_engine(url)
        try:
            self._version = self._prepare_schema(create, migrate or create)
        except BaseException:
            self._engine.dispose()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.dispose()

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Yield a connection that reads one snapshot, regardless of concurrent writes."""
        with self._begin_transaction("BEGIN") as connection:
            if not self._is_sqlite and self._version < SCHEMA_VERSION:
                lock_table_definitions(connection, self._version)
            self._check_version(read_version(connection))
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Yield a connection in a transaction that holds the write lock, so that what it reads cannot change."""
        with self._begin_transaction("BEGIN IMMEDIATE") as connection:
            self._check_version(connection.scalar(select(versions.c.version).with_for_update()))
            yield connection

    @contextmanager
    def _begin_transaction(self, sqlite_statement: str, action: str = "used") -> Iterator[Connection]:
        try:
            with _translate_driver_errors():
                connection = self._engine.connect()
            with connection, connection.begin():
                if self._is_sqlite:  # sqlite3 does not begin a transaction before a SELECT or a CREATE
                    connection.exec_driver_sql(sqlite_statement)
                yield connection
        except DBAPIError as error:
            cause = str(error.orig.args[-1] if error.orig and error.orig.args else error.orig)
            cause = cause.replace(self._password, "***") if self._password else cause
            hint = (
                "its permissions, the free space, and that no other program locks it"
                if self._is_sqlite
                else "that the server runs, that the database exists, and the user's password and privileges"
            )
            raise InputError(
                f"{self.name} cannot be {action} ({cause}). Check {format_parameter('database_url')}, {hint}."
            ) from None

    def _prepare_schema(self, create: bool, migrate: bool) -> int:
        """Create the schema if `create` is set, migrate it if `migrate` is, and return its version."""
        with self._begin_transaction("BEGIN") as connection:
            version = read_version(connection)
            if version is None and create and self._is_sqlite:
                table_names = set(inspect(connection).get_table_names())
                if table_names and table_names.isdisjoint(metadata.tables):
                    raise InputError(f"{self.name} is the database of another program. {_format_path_hint()}")
        if create and version is None:
            with self._begin_transaction("BEGIN IMMEDIATE") as connection:
                migrate_schema(connection)
        elif migrate and version is not None and version < SCHEMA_VERSION:
            logger.info("%s has schema version %d. Migrating it to %d", self.name, version, SCHEMA_VERSION)
            action = f"migrated from schema version {version} to {SCHEMA_VERSION}"
            with self._begin_transaction("BEGIN IMMEDIATE", action) as connection:
                migrate_schema(connection)
        else:
            return self._check_version(version)
        return SCHEMA_VERSION

    def _check_version(self, version: int | None) -> int:
        if version is None:
            raise InputError(f"{self.name} has no sentkit tables. {format_ingest_hint()}")
        if version > SCHEMA_VERSION:
            raise InputError(
                f"{self.name} has schema version {version}, and this sentkit supports up to {SCHEMA_VERSION}. "
                "Upgrade sentkit."
            )
        return version


def format_ingest_hint() -> str:
    """Return the hint for a database that is missing or empty."""
    return f"Check {format_parameter('database_url')}, or run `sentkit monitor ingest` first."


def _format_path_hint() -> str:
    return f"Set {format_parameter('database_url')} to a sentkit database or, for `sentkit monitor ingest`, a new path."


def load_setting(connection: Connection, name: str) -> str | None:
    """Return the value stored under `name` in the database at `connection`, or None."""
    value: str | None = connection.scalar(select(settings.c.value).where(settings.c.name == name))
    return value


def store_setting(connection: Connection, name: str, value: str) -> None:
    """Store `value` under `name` in the database at `connection`."""
    connection.execute(settings.delete().where(settings.c.name == name))
    connection.execute(settings.insert().values(name=name, value=value))


def load_timezone(connection: Connection) -> tzinfo:
    """Return the default time zone of the database at `connection`: the last one stored, or UTC."""
    return parse_timezone(load_setting(connection, "timezone") or "UTC")


def store_timezone(connection: Connection, zone: tzinfo) -> None:
    """Make `zone` the default time zone of the database at `connection`."""
    store_setting(connection, "timezone", str(zone))


@contextmanager
def _translate_driver_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError):
        raise InputError(
            f'PyMySQL rejects the password in {format_parameter("database_url")}, or a parameter after its "?". '
            "Correct the URL."
        ) from None


def _create_engine(url: URL) -> Engine:
    if url.drivername == "sqlite":
        return create_engine(url, connect_args={"timeout": _LOCK_TIMEOUT_SECONDS, "isolation_level": None})
    # The first limits the wait for a row, and the second for a table's metadata, which ALTER TABLE locks.
    timeouts = (f"{name} = {_LOCK_TIMEOUT_SECONDS}" for name in ("innodb_lock_wait_timeout", "lock_wait_timeout"))
    connect_args = {"init_command": f"SET SESSION {', '.join(timeouts)}"}
    return create_engine(url, connect_args=connect_args, isolation_level="REPEATABLE READ", pool_pre_ping=True)
