import sqlite3
from contextlib import closing

import pytest

from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.settings import IngestSettings
from sentkit.runtime.errors import InputError

ROWS = [["2023-06-20", "a", "neutral"]]
COMMANDS = pytest.mark.parametrize(("command", "suffix"), [("report", ".html"), ("review", ".csv")])


@COMMANDS
@pytest.mark.parametrize("link_method", [None, "symlink_to", "hardlink_to"])
def test_output_never_replaces_the_database(cli, ingest_rows, tmp_path, command, suffix, link_method):
    database_path = output_path = tmp_path / f"posts{suffix}"
    ingest_rows(str(database_path), ROWS)
    if link_method:
        output_path = tmp_path / f"link{suffix}"
        getattr(output_path, link_method)(database_path)
    content = database_path.read_bytes()
    result = cli("monitor", command, "--db", f"sqlite:///{database_path}", "--out", output_path, "--overwrite")
    assert (result.status, "is an input" in result.err, database_path.read_bytes()) == (2, True, content)


@COMMANDS
def test_output_replaces_only_an_earlier_report_without_overwrite(cli, sqlite, ingest_rows, tmp_path, command, suffix):
    ingest_rows(sqlite, ROWS)
    output_path = tmp_path / f"notes{suffix}"
    output_path.write_text("my notes")
    arguments = ["monitor", command, "--db", sqlite, "--out", output_path]
    result = cli(*arguments)
    assert (result.status, "--overwrite" in result.err, output_path.read_text()) == (2, True, "my notes")
    assert (cli(*arguments, "--overwrite").status, b"neutral" in output_path.read_bytes()) == (0, True)
    assert cli(*arguments).status == (0 if command == "report" else 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "not a database"), (b"text\nneutral\n" * 99, "not a database"), (None, "of another program")],
    ids=["one byte", "csv", "sqlite"],
)
def test_ingest_leaves_a_file_that_is_not_its_database(tmp_path, ingest_rows, content, message):
    path = tmp_path / "other.db"
    if content:
        path.write_bytes(content)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE orders (id INT)")
    content = path.read_bytes()
    with pytest.raises(InputError, match=message):
        ingest_rows(str(path), ROWS)
    assert path.read_bytes() == content


def test_export_never_replaces_the_database(cli, ingest_rows, tmp_path):
    ingest_rows(str(path := tmp_path / "posts.csv"), ROWS)
    assert "is an input" in cli("monitor", "export", "--db", path, "--out", path, "--overwrite").err


def test_ingest_does_not_use_an_empty_input_as_its_database(write_csv, make_classifier):
    paths = [write_csv(["text"], ["neutral"]), write_csv()]
    with pytest.raises(InputError, match="is the input file"):
        ingest_files(paths, str(paths[1]), make_classifier(), IngestSettings())
    assert paths[1].read_bytes() == b""
