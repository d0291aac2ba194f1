import csv
import getpass
import itertools
import json
import re
import socket
import sqlite3
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pymysql
import pytest
from sqlalchemy import Engine, create_engine, event
from tenacity import retry, stop_after_delay, wait_fixed

from sentkit.monitor import webhook
from sentkit.monitor.database_url import parse_database_url
from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.settings import IngestSettings
from sentkit_client import ModelInfo

_unique_ids = itertools.count(1)


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch):
    for name in ("SENTKIT_DB", "SENTKIT_WEBHOOK", "SENTKIT_WEBHOOK_SECRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(autouse=True)
def _old_sqlite_variable_limit():
    """Give every SQLite connection the limit of 999 bound parameters that versions before 3.32 have."""

    def limit_variables(connection, _):
        if isinstance(connection, sqlite3.Connection):
            connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)

    event.listen(Engine, "connect", limit_variables)
    yield
    event.remove(Engine, "connect", limit_variables)


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def mariadb_server(tmp_path_factory):
    """A server with unfavourable defaults: Latin-1, a case-insensitive collation, and a zone that is not UTC."""
    directory, port = tmp_path_factory.mktemp("mariadb"), _find_free_port()
    common_options = ["--no-defaults", f"--datadir={directory / 'data'}", f"--user={getpass.getuser()}"]
    common_options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
    install = ["mariadb-install-db", *common_options, "--auth-root-authentication-method=normal", "--skip-test-db"]
    subprocess.run(install, check=True, capture_output=True)
    server_options = ["--character-set-server=latin1", "--default-time-zone=+05:00", "--bind-address=127.0.0.1"]
    command = ["mariadbd", *common_options, *server_options, f"--port={port}", f"--socket={directory / 's'}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            connect = retry(stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)(pymysql.connect)
            with connect(host="127.0.0.1", port=port, user="root") as root, root.cursor() as cursor:
                for host in ("localhost", "127.0.0.1"):
                    cursor.execute(f"GRANT ALL ON *.* TO watcher@'{host}' IDENTIFIED BY 'hush@hush'")
                yield SimpleNamespace(port=port, execute=cursor.execute)
        finally:
            process.kill()


@pytest.fixture
def mariadb(tool, request):
    """The URL of an empty database."""
    tool("mariadbd")
    server, name = request.getfixturevalue("mariadb_server"), f"posts_{next(_unique_ids)}"
    server.execute(f"CREATE DATABASE {name}")
    return f"mysql://watcher:hush%40hush@127.0.0.1:{server.port}/{name}"


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path / '舆情 posts.db'}"


@pytest.fixture(params=["sqlite", "mariadb"])
def database_url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def load_dump():
    """A function that loads the SQLite dump of a schema version into an empty database, of either kind."""

    def load_version(database_url, version):
        script = Path(__file__).with_name(f"version_{version}.sql").read_text(encoding="utf-8")
        script = script.partition("BEGIN TRANSACTION;")[2].rpartition("COMMIT;")[0].replace('"', "`")
        if database_url.startswith("mysql"):
            script = re.sub(r"(?m)^\)(\s*WITHOUT ROWID)?", ") CHARSET=utf8mb4 COLLATE utf8mb4_bin", script)
            script = script.replace("posts (\n  id INTEGER", "posts (\n  id BIGINT")
            script = script.replace("text TEXT", "text MEDIUMTEXT")
        engine = create_engine(parse_database_url(database_url))
        with engine.begin() as connection:
            for statement in script.split(";")[:-1]:
                connection.exec_driver_sql(statement)
        engine.dispose()
        return database_url

    return load_version


@pytest.fixture
def version_1(database_url, load_dump):
    """The URL of a database as schema version 1 wrote it."""
    return load_dump(database_url, 1)


@pytest.fixture
def write_csv(tmp_path):
    def write_file(*rows, name=None):
        path = tmp_path / (name or f"posts{next(_unique_ids)}.csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
        return path

    return write_file


class FakeClassifier:
    """Predicts a text's first word as its label, and takes the confidence from the second if that is a number."""

    def __init__(self, labels=("negative", "neutral", "positive"), release="r1"):
        self._info, self.classified_texts = ModelInfo({"label": labels}, release, 64, 1 << 16), []

    def info(self):
        return self._info

    def classify(self, texts):
        self.classified_texts += texts
        labels, predicted_labels, rows = self._info.heads["label"], [], []
        for text in texts:
            label, second, *_ = *text.split(), ""
            confidence = float(second) if second.startswith("0.") else 0.9
            predicted_labels.append([label])
            rows.append([confidence if name == label else (1 - confidence) / (len(labels) - 1) for name in labels])
        unknown_fractions = [float("[UNK]" in text) for text in texts]
        return self._info.build_results(predicted_labels, rows, [False] * len(texts), 0, unknown_fractions)


@pytest.fixture(scope="session")
def make_classifier():
    return FakeClassifier


class KeywordClassifier:
    """Reads its predictions from the clause of a text that has the aspect, or else from the whole text.

    `label` is the first of `labels` in it, or else the last of them. `emotions` are those in it, and `valence` is its
    first decimal number. `heads` selects and orders the heads, and `renames` gives them other names.
    """

    EMOTIONS = ("anger", "fear", "joy")

    def __init__(
        self,
        heads=("label", "emotions", "valence"),
        aspect_column=None,
        release="r1",
        labels=("negative", "positive", "neutral"),
        renames=None,
    ):
        self._heads, self._labels, self.inputs = heads, labels, []
        specs = {
            "label": (labels, "multiclass"),
            "emotions": (self.EMOTIONS, "multilabel"),
            "valence": (("score",), "regression"),
        }
        specs = {(renames or {}).get(head, head): specs[head] for head in heads}
        label_names, tasks = ({name: spec[index] for name, spec in specs.items()} for index in (0, 1))
        self._info = ModelInfo(label_names, release, 64, 1 << 16, tasks=tasks, aspect_column=aspect_column)

    def info(self):
        return self._info

    def _predict_heads(self, model_input):
        assert isinstance(model_input, str) == (self._info.aspect_column is None)
        text, aspect = (model_input, "") if isinstance(model_input, str) else model_input
        clause = next((part for part in text.split(";") if aspect and aspect.lower() in part.lower()), text)
        label = next((name for name in self._labels if name.lower() in clause), self._labels[-1])
        emotions = [name for name in self.EMOTIONS if name in clause]
        score = float(next(iter(re.findall(r"-?\d+\.\d+", clause)), 0.5))
        predictions = {
            "label": (label, [0.8 if name == label else 0.1 for name in self._labels]),
            "emotions": (json.dumps(emotions), [0.9 if name in emotions else 0.2 for name in self.EMOTIONS]),
            "valence": (f"{score:.6g}", [score]),
        }
        return [predictions[head] for head in self._heads]

    def classify(self, inputs):
        self.inputs += inputs
        rows = list(map(self._predict_heads, inputs))
        labels = [[label for label, _ in row] for row in rows]
        probabilities = [[value for _, values in row for value in values] for row in rows]
        unknown_fractions = [float("[UNK]" in str(model_input)) for model_input in inputs]
        return self._info.build_results(labels, probabilities, [False] * len(rows), 0, unknown_fractions)


@pytest.fixture(scope="session")
def make_keyword_classifier():
    return KeywordClassifier


@pytest.fixture
def ingest_texts(write_csv):
    """A function that ingests texts for `KeywordClassifier` as new posts, on the `days` of March 2024."""

    def ingest_posts(database_url, texts, days=None, brands=(), **classifier_options):
        rows = zip(days or [1] * len(texts), texts, strict=True)
        path = write_csv(
            ["id", "time", "text"], *([next(_unique_ids), f"2024-03-{day:02}", text] for day, text in rows)
        )
        settings = IngestSettings(timezone="UTC", brands=brands)
        return ingest_files([path], database_url, KeywordClassifier(**classifier_options), settings)

    return ingest_posts


@pytest.fixture
def run_monitor(cli, database_url):
    """A function that runs a monitor command on `database_url`."""
    return lambda command, *arguments: cli("monitor", command, "--db", database_url, *arguments)


@pytest.fixture
def ingest_rows(write_csv):
    """A function that ingests rows of time, topic and a text for `FakeClassifier`, each as a new post."""

    def ingest_posts(database_url, rows, timezone="UTC", **classifier_options):
        path = write_csv(["id", "time", "topic", "text"], *([next(_unique_ids), *row] for row in rows))
        return ingest_files(
            [path], database_url, FakeClassifier(**classifier_options), IngestSettings(timezone=timezone)
        )

    return ingest_posts


@pytest.fixture
def receiver(monkeypatch):
    """A local webhook that returns its `responses` in order and repeats the last. Retry delays go to `delays`.

    A response can be a function of the request's JSON.
    """
    state = SimpleNamespace(requests=[], responses=[(200, "ok", {})], delays=[])
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=state.delays.append)
    monkeypatch.setattr(webhook, "time", clock)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            state.requests.append(
                SimpleNamespace(path=self.path, headers=self.headers, raw=body, json=json.loads(body))
            )
            response = state.responses.pop(0) if len(state.responses) > 1 else state.responses[0]
            status, response, headers = response(json.loads(body)) if callable(response) else response
            if status is None:
                return  # closes the connection
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((response if isinstance(response, str) else json.dumps(response)).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/hook/T0KEN?access_token=T0KEN"
        yield state
        server.shutdown()
