import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import create_engine, select
from sqlalchemy.dialects import mysql
from sqlalchemy.schema import CreateTable

from sentkit.data.writer import write_rows
from sentkit.monitor import schema
from sentkit.monitor.check import compute_watch_key
from sentkit.monitor.database import LAST_INGEST_SETTING, Database, load_setting
from sentkit.monitor.database_url import parse_database_url
from sentkit.monitor.identity import ID_COLUMN, USER_COLUMN
from sentkit.monitor.ingest import BATCH_SIZE, ingest_files
from sentkit.monitor.report import build_report
from sentkit.monitor.scope import resolve_scope
from sentkit.monitor.settings import CheckSettings, IngestSettings, ReportSettings
from sentkit.monitor.source import TIME_COLUMN
from sentkit.monitor.webhook import Webhook
from sentkit.runtime.errors import InputError


def test_version_1_database_keeps_its_posts_topics_and_incidents(cli, version_1, write_csv, make_classifier):
    """If this fails, users' databases break: fix the code, and change neither the expected values nor the SQL."""
    report = cli("monitor", "report", "--db", version_1, "--topic", "ＡＣＭＥ", "--json").json()
    assert (report["posts"], report["negative"], report["first"]) == (3, 1, "2024-03-01T08:30:00+08:00")
    assert report["most_negative"][0]["text"] == "negative 0.8 太慢了😡 #Acme#"

    rows = [["7", "ann", "2024-03-01 08:30", "negative 0.8 太慢了😡 #Acme#"]]
    files = [write_csv(["id", "user", "time", "text"], *rows)]
    rows = [["bo", "2024-03-02 09:00", "positive  Café #acme"], ["", "2024-03-02 09:00 +0100", "neutral"]]
    files.append(write_csv(["user", "time", "text"], *rows))
    result = ingest_files(files, version_1, make_classifier(), IngestSettings(timezone="Asia/Shanghai"))
    assert (result.stored, result.repeated, result.moved) == (0, 3, 0)

    settings, webhook = CheckSettings(threshold=0.15, min_posts=2), Webhook("http://127.0.0.1/hook")
    full_settings = CheckSettings(
        since="24h",
        topics=["(no topic)", "acme"],
        head="Label",
        negative=["Neutral", "negative"],
        threshold=0,
        min_posts=3,
    )
    with Database(version_1) as database, database.begin_read() as connection:
        watch_key = compute_watch_key(settings, resolve_scope(connection, settings), webhook)
        assert connection.scalars(select(schema.incidents.c.watch)).all() == [watch_key]
        watch_key = compute_watch_key(full_settings, resolve_scope(connection, full_settings), webhook)
        assert watch_key.hex() == "583ff2ba50a66171f3e6eed2994f150c"


def test_version_1_keys_match_equivalent_spellings(version_1, write_csv, make_classifier):
    files = [
        write_csv(["微博id", "text"], ["7.0", "negative 0.8 太慢了😡 #Acme#"]),
        write_csv(
            ["author", "时间", "text"],
            ["bo", "2024年3月2日 9:00", "positive Cafe\u0301 #acme"],
            ["null", "1709366400", " neutral "],
            ["", "2024-03-03", "neutral #ACME"],
        ),
    ]
    result = ingest_files(files, version_1, make_classifier(), IngestSettings())
    assert (result.stored, result.repeated) == (1, 3)
    with Database(version_1) as database, database.begin_read() as connection:
        # The new post reuses the stored labels and the stored topic.
        assert [len(connection.execute(select(table)).all()) for table in (schema.labels, schema.topics)] == [3, 2]


def test_identity_column_names_match_version_1():
    """These names choose the columns of a post's key. After a change, users' files would be stored a second time."""
    assert [" ".join((spec.name, *spec.aliases)) for spec in (ID_COLUMN, USER_COLUMN, TIME_COLUMN)] == [
        "id post_id tweet_id status_id id_str mid 微博id 编号",
        "user user_id username author screen_name 用户 用户昵称 发布人账号",
        "created_at time date datetime timestamp created created at createdat posted_at published_at publish_time "
        "tweet_created 时间 日期 发布时间 创建时间 评论时间 微博发布时间",
    ]


def test_mysql_types_and_table_options_match_version_1():
    """The SQLite schema does not show these."""
    statements = {
        name: str(CreateTable(table).compile(dialect=mysql.dialect())) for name, table in schema.metadata.tables.items()
    }
    for option in ("ENGINE=InnoDB", "CHARSET=utf8mb4", "COLLATE utf8mb4_bin"):
        assert all(option in statement for statement in statements.values())
    assert "\tid BIGINT NOT NULL" in statements["sentkit_posts"]
    assert "MEDIUMTEXT NOT NULL" in statements["sentkit_posts"]


def test_later_schema_version_is_rejected_even_during_a_run(cli, database_url):
    with Database(database_url, create=True) as database:
        with database.begin_write() as connection:
            connection.execute(schema.versions.update().values(version=schema.SCHEMA_VERSION + 1))
        with pytest.raises(InputError, match=f"schema version {schema.SCHEMA_VERSION + 1}"), database.begin_write():
            pass
    result = cli("monitor", "report", "--db", database_url)
    assert (result.status, "Upgrade sentkit" in result.err) == (2, True)
    with pytest.raises(InputError, match="Upgrade sentkit"):
        Database(database_url, create=True)


def test_ingest_completes_an_interrupted_schema_beside_other_tables(cli, database_url, ingest_rows):
    engine = create_engine(parse_database_url(database_url))
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE posts (unrelated INT)")
        schema.metadata.create_all(connection, [schema.versions, schema.topics])
    engine.dispose()
    assert "has no sentkit tables" in cli("monitor", "check", "--db", database_url).err
    assert ingest_rows(database_url, [["2024-03-01", "a", "neutral"]]).stored == 1


@pytest.mark.parametrize(
    ("database_url", "message"),
    [
        ("missing.db", "does not exist"),
        ("notes.txt", "not a database"),
        (".", "unable to open"),
        ("sqlite://", "names no database"),
        ("sqlite://missing.db", "sqlite:///PATH"),
        ("postgresql://me:hush@127.0.0.1/posts", "not SQLite, MySQL or MariaDB"),
        ("mysql:/me:hush@127.0.0.1/posts", "Cannot parse --db"),
        ("mysql://me:hush/posts", "Cannot parse --db"),
    ],
)
def test_invalid_database_url_is_reported_and_creates_no_file(cli, tmp_path, monkeypatch, database_url, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("text that is longer than a SQLite header\n" * 9)
    result = cli("monitor", "check", "--db", database_url)
    assert (result.status, message in result.err, "hush" in result.err) == (2, True, False), result.err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hush%40hush", "hush", "Access denied"),
        ("watcher:hush%40hush", "hush:hush", "Access denied for user '***'"),
        ("/posts", "/other", "Unknown database"),
        ("/posts", "/other?colour=hush&x=", "PyMySQL rejects"),
    ],
)
def test_server_errors_do_not_show_the_password(cli, mariadb, old, new, message):
    result = cli("monitor", "report", "--db", mariadb.replace(old, new))
    assert (result.status, message in result.err, "hush" in result.err) == (2, True, False), result.err


def test_password_with_an_unescaped_at_sign_is_parsed_whole_or_rejected():
    try:
        assert parse_database_url("mysql://me:hush@hush@127.0.0.1/posts").password == "hush@hush"
    except InputError as error:
        assert "hush" not in str(error)


def test_url_with_three_byte_utf8_still_stores_emoji(cli, mariadb, ingest_rows):
    ingest_rows(mariadb.replace("mysql:", "mariadb+mysqldb:") + "?charset=utf8", [["2024-03-01", "😀", "neutral"]])
    assert cli("monitor", "report", "--db", mariadb, "--json").json()["topics"][0]["topic"] == "😀"


@pytest.mark.parametrize("module", ["sqlalchemy", "dateutil"])
def test_missing_module_error_names_the_extra(module):
    code = f"import sys; sys.modules['{module}'] = None; from sentkit.cli.app import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "monitor", "check", "--db", "x"], capture_output=True, text=True
    )
    assert (result.returncode, "pip install '.[monitor]'" in result.stderr) == (2, True)


def test_commands_stay_within_the_999_variables_of_old_sqlite(sqlite, tmp_path, make_classifier):
    """The fixture `_old_sqlite_variable_limit` sets that limit."""
    names = [f"{index + 1}" for index in range(1000)]
    path = tmp_path / "tweets.jsonl"
    rows = [[name, 1709274600 + int(name), "1", {"full_text": f"1 #t{name} #u{name}"}] for name in names[:BATCH_SIZE]]
    write_rows(path, ["id", "created_at", "text", "extended_tweet"], rows.__iter__)
    results = [ingest_files([path], sqlite, make_classifier(names), IngestSettings()) for _ in range(2)]
    assert [result.stored for result in results] == [BATCH_SIZE, 0]
    assert build_report(sqlite, ReportSettings(negative=names)).negative == BATCH_SIZE
    with Database(sqlite) as database, database.begin_read() as connection:
        assert int(load_setting(connection, LAST_INGEST_SETTING)) > 1709274600
