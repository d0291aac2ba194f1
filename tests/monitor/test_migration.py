import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import pytest
from sqlalchemy import Engine, create_engine, event, inspect

from sentkit.monitor import schema
from sentkit.monitor.database import Database
from sentkit.monitor.database_url import get_sqlite_path, parse_database_url
from sentkit.monitor.migration import has_schema_item, read_version
from sentkit.monitor.queries import count_by_topic
from sentkit.monitor.scope import resolve_scope
from sentkit.monitor.settings import CheckSettings
from sentkit.runtime.errors import InputError

CHECK_OPTIONS = ("--since=2024-03-01", "--threshold=0.15", "--min-posts=1")
NEW_ROWS = [["2024-03-05", "a", "negative 0.99 [UNK]"]]


@contextmanager
def open_connection(database_url):
    engine = create_engine(parse_database_url(database_url))
    with engine.begin() as connection:
        yield connection
    engine.dispose()


def describe_schema(database_url):
    with open_connection(database_url) as connection:
        if get_sqlite_path(database_url):
            statements = connection.exec_driver_sql("SELECT sql FROM sqlite_master WHERE sql NOT NULL").scalars().all()
        else:
            names = inspect(connection).get_table_names()
            statements = [connection.exec_driver_sql(f"SHOW CREATE TABLE {name}").one()[1] for name in names]
        # SQLAlchemy 2.0 puts a default value in parentheses.
        statements = [re.sub(r"DEFAULT \((.*?)\)", r"DEFAULT \1", statement) for statement in statements]
        return read_version(connection), sorted("".join(statement.split()) for statement in statements)


def drop_tables(database_url):
    with open_connection(database_url) as connection:
        schema.metadata.drop_all(connection)


@contextmanager
def call_before_statement(prefix, callback):
    def handle_statement(connection, cursor, statement, *arguments):
        if statement.strip().startswith(prefix):
            callback()

    event.listen(Engine, "before_cursor_execute", handle_statement)
    try:
        yield
    finally:
        event.remove(Engine, "before_cursor_execute", handle_statement)


def migrate_database(database_url):
    with Database(database_url, create=True):
        pass


def run_report(cli, database_url):
    return cli("monitor", "report", "--db", database_url, "--json").json()


def create_user(server, database_url, privileges):
    """Return `database_url` for a new user, who has only `privileges`."""
    name = parse_database_url(database_url).database
    for host in ("localhost", "127.0.0.1"):
        server.execute(f"GRANT {privileges} ON {name}.* TO {name}@'{host}' IDENTIFIED BY 'hush@hush'")
    return database_url.replace("watcher", name)


@pytest.mark.parametrize("version", range(1, schema.SCHEMA_VERSION + 1))
def test_migration_gives_the_schema_of_a_new_database_and_the_same_report(cli, database_url, load_dump, version):
    """A change to the tables needs a new `SCHEMA_VERSION`, and a new dump of that version."""
    migrate_database(database_url)
    expected_schema = describe_schema(database_url)
    drop_tables(database_url)

    load_dump(database_url, version)
    assert (describe_schema(database_url) == expected_schema) == (version == schema.SCHEMA_VERSION)
    with open_connection(database_url) as connection:
        inspector = inspect(connection)
        for table in schema.metadata.sorted_tables:
            assert has_schema_item(connection, table) == inspector.has_table(table.name)
            if inspector.has_table(table.name):
                names = [column.name for column in table.columns if has_schema_item(connection, column)]
                assert names == [column["name"] for column in inspector.get_columns(table.name)]
    report = run_report(cli, database_url)
    assert (report["posts"], report["mostly_unknown"]) == (3, int(version > 1))

    migrate_database(database_url)
    assert (describe_schema(database_url), run_report(cli, database_url)) == (expected_schema, report)


def test_readers_do_not_migrate(cli, version_1, ingest_rows, receiver, tmp_path):
    original_schema = describe_schema(version_1)
    assert run_report(cli, version_1)["selected"] == 3
    assert cli("monitor", "review", "--db", version_1, "--out", tmp_path / "review.csv").status == 0
    assert "has no corrections" in cli("monitor", "export", "--db", version_1, "--out", tmp_path / "out.csv").err
    for _ in range(2):
        assert cli("monitor", "check", "--db", version_1, *CHECK_OPTIONS, "--webhook", receiver.url).status == 1
    assert (len(receiver.requests), describe_schema(version_1)) == (1, original_schema)

    ingest_rows(version_1, NEW_ROWS)
    report = run_report(cli, version_1)
    assert (report["selected"], report["mostly_unknown"]) == (3, 1)


def test_read_only_user_reads_version_1_and_cannot_migrate_it(cli, mariadb, mariadb_server, load_dump, ingest_rows):
    database_url = create_user(mariadb_server, load_dump(mariadb, 1), "SELECT")
    with pytest.raises(InputError, match=r"cannot be migrated from schema version 1 .* command denied.*privileges"):
        ingest_rows(database_url, NEW_ROWS)
    assert run_report(cli, database_url)["selected"] == 3
    assert cli("monitor", "check", "--db", database_url, *CHECK_OPTIONS).status == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("statement", ["ALTER TABLE", "UPDATE sentkit_schema"])
def test_killed_migration_leaves_version_1_and_the_next_ingest_completes_it(cli, version_1, ingest_rows, statement):
    expected_report = run_report(cli, version_1)
    if not (pid := os.fork()):
        try:
            with call_before_statement(statement, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                migrate_database(version_1)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert (describe_schema(version_1)[0], run_report(cli, version_1)) == (1, expected_report)
    ingest_rows(version_1, NEW_ROWS)
    assert (describe_schema(version_1)[0], run_report(cli, version_1)["mostly_unknown"]) == (schema.SCHEMA_VERSION, 1)


def test_concurrent_migrations_all_succeed(cli, version_1):
    expected_report, barrier = run_report(cli, version_1), Barrier(3, timeout=60)
    # The last statements that every connection reaches before it takes a lock.
    prefix = "BEGIN IMMEDIATE" if get_sqlite_path(version_1) else ("ALTER TABLE", "UPDATE sentkit_schema")
    with call_before_statement(prefix, barrier.wait), ThreadPoolExecutor(barrier.parties) as pool:
        list(pool.map(migrate_database, [version_1] * barrier.parties))
    assert (describe_schema(version_1)[0], run_report(cli, version_1)) == (schema.SCHEMA_VERSION, expected_report)


def is_waiting_for_metadata_lock(database_url):
    with open_connection(database_url) as connection:
        return any("metadata lock" in (row.State or "") for row in connection.exec_driver_sql("SHOW PROCESSLIST"))


def test_migration_waits_for_a_snapshot_of_version_1(mariadb, load_dump):
    """MariaDB could read the altered table in that snapshot, but MySQL cannot."""
    with ThreadPoolExecutor() as pool, Database(load_dump(mariadb, 1)) as database, database.begin_read() as connection:
        migration = pool.submit(migrate_database, mariadb)
        while not migration.done() and not is_waiting_for_metadata_lock(mariadb):
            time.sleep(0.02)
        topics = count_by_topic(connection, resolve_scope(connection, CheckSettings()), None)
        assert (migration.done(), [topic.posts for topic in topics]) == (False, [2, 1])
    migration.result()
    assert describe_schema(mariadb)[0] == schema.SCHEMA_VERSION
