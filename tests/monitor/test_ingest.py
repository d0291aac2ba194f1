import json
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from sentkit.data.settings import ReadOptions
from sentkit.data.writer import write_rows
from sentkit.monitor import snapshot
from sentkit.monitor.ingest import BATCH_SIZE, ingest_files
from sentkit.monitor.report import build_report
from sentkit.monitor.settings import IngestSettings, ReportSettings
from sentkit.runtime.errors import InputError
from sentkit_client import Client

NOON = "2024-03-01 12:00"
IN_UTC = IngestSettings(timezone="UTC")
# Kills itself in the second batch's transaction, after the posts are inserted and before their topics are.
KILLED_INGEST = """
import os, signal, sys
from pathlib import Path
from types import SimpleNamespace
from sentkit.monitor import ingest, settings, store
from sentkit_client import ModelInfo

info = ModelInfo({"label": ["negative", "neutral"]}, "r1", 64, 1 << 16)
(result,) = info.build_results([["neutral"]], [[0.0, 1.0]], [False], 0)
steps = iter([store.link_topics, lambda *_: os.kill(os.getpid(), signal.SIGKILL)])
store.link_topics = lambda *arguments: next(steps)(*arguments)
classifier = SimpleNamespace(info=lambda: info, classify=lambda texts: [result] * len(texts))
ingest.ingest_files([Path(sys.argv[1])], sys.argv[2], classifier, settings.IngestSettings(timezone="UTC"))
"""


def load_report(database_url):
    return build_report(database_url, ReportSettings())


def count_topics(database_url):
    return {topic.topic: topic.posts for topic in load_report(database_url).topics}


def test_ingest_stores_triton_predictions_once(cli, database_url, server, int8_model, write_csv):
    texts = [f"{text} 😀𠮷" for text in tiny.SAMPLE.texts[-12:]]
    path = write_csv(
        ["编号", "发布时间", "微博正文"], *([index, "2024年3月1日 8:30", text] for index, text in enumerate(texts))
    )
    first = cli("monitor", "ingest", path, "--db", database_url, "--url", server.url, "--timezone", "Asia/Shanghai")
    assert (first.status, first.out) == (0, "Stored 12 new posts. Of 12 rows, 0 were stored already and 0 left out.\n")
    second = cli("monitor", "ingest", path, path, "--db", database_url, "--model", int8_model.path, "--json").json()
    assert second == {"rows": 24, "stored": 0, "repeated": 24, "moved": 0, "left_out": 0, "mostly_unknown": 0}

    report = cli("monitor", "report", "--db", database_url, "--json").json()
    assert (report["posts"], report["first"]) == (12, "2024-03-01T08:30:00+08:00")
    stored = {post["text"]: post for post in report["least_certain"]}
    with Client(server.url) as client:
        for text, result in zip(texts, client.classify(texts), strict=True):
            assert stored[text]["heads"] == {name: head.label for name, head in result.heads.items()}
            assert stored[text]["confidence"] == pytest.approx(result.confidence, abs=1e-4)
            assert stored[text]["release"] == result.release
    languages = cli("monitor", "report", "--db", database_url, "--head", "语言", "--json").json()["labels"]
    assert (languages.keys(), sum(languages.values())) == ({"中文", '英文 "en"'}, 12)


def test_ingest_after_a_kill_stores_only_the_remaining_posts(database_url, write_csv, make_classifier):
    path = write_csv(["id", "time", "text"], *([index, NOON, f"neutral #t{index % 3}"] for index in range(600)))
    process = subprocess.run([sys.executable, "-c", KILLED_INGEST, path, database_url])
    assert (process.returncode, load_report(database_url).posts) == (-signal.SIGKILL, BATCH_SIZE)
    classifier = make_classifier()
    assert ingest_files([path], database_url, classifier, IN_UTC).stored == 600 - BATCH_SIZE
    report = load_report(database_url)
    assert (report.posts, report.selected, len(classifier.classified_texts)) == (600, 600, 600 - BATCH_SIZE)
    assert count_topics(database_url) == {"t0": 200, "t1": 200, "t2": 200}


def test_concurrent_ingests_store_each_post_once(database_url, write_csv, make_classifier):
    path = write_csv(["id", "time", "text"], *([index, NOON, f"neutral #t{index % 2}"] for index in range(1100)))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: ingest_files([path], database_url, make_classifier(), IN_UTC), range(3)))
    assert (sum(result.stored for result in results), count_topics(database_url)) == (1100, {"t0": 550, "t1": 550})


def test_ingest_command_applies_the_column_options(cli, sqlite, int8_model, tmp_path):
    path = tmp_path / "posts.csv"
    path.write_text("a,b,c,d,e,f\n7,ann,01/02/2024,08:30,外卖,好吃\n", encoding="gbk")
    options = "--id-column a --user-column b --time-column c --time-column d --topic-column e --text-column f"
    arguments = ["monitor", "ingest", path, "--db", sqlite, "--model", int8_model.path, *options.split()]
    assert "Set --date-order" in cli(*arguments, "--encoding", "gbk").err
    assert cli(*arguments, "--encoding", "gbk", "--date-order", "dmy").status == 0
    (post,) = load_report(sqlite).least_certain
    assert (post.id, post.time, post.topics, post.text) == ("7", "2024-02-01T08:30:00+00:00", ["外卖"], "好吃")


ROWS = st.tuples(st.sampled_from("123"), st.sampled_from(["neutral a", "neutral A"]), st.sampled_from(["x", "y", ""]))


@settings(max_examples=20)
@given(st.lists(st.lists(ROWS, min_size=1, max_size=5), min_size=1, max_size=3))
def test_overlapping_files_give_the_union_of_their_posts_and_topics(make_classifier, files):
    classifier, expected = make_classifier(), {}
    with tempfile.TemporaryDirectory() as directory:
        database_url, path = f"{directory}/posts.db", Path(directory, "posts.jsonl")
        for rows in files:
            write_rows(path, ["id", "text", "topic"], rows.__iter__)
            ingest_files([path], database_url, classifier, IN_UTC)
            for post_id, text, topic in rows:
                expected.setdefault((post_id, text), set()).update(topic)
        linked = [topic for names in expected.values() for topic in names or ["(no topic)"]]
        assert count_topics(database_url) == {topic: linked.count(topic) for topic in linked}
        assert load_report(database_url).posts == len(classifier.classified_texts) == len(expected)


def test_posts_without_ids_are_identified_by_time_user_and_text(database_url, write_csv, make_classifier):
    rows = [[NOON, "ann", "neutral 😀"], [NOON, "bo", "neutral 😀"], [NOON, "ann", "neutral 😡"]]
    rows += [["2024-03-01 12:01", "ann", "neutral 😀"], ["2024/3/1 12:00:00", "ann", "neutral  😀 "]]
    result = ingest_files([write_csv(["time", "user", "text"], *rows)], database_url, make_classifier(), IN_UTC)
    assert (result.stored, result.repeated) == (4, 1)


def test_topics_differ_by_accent_and_emoji_but_not_by_case(database_url, ingest_rows):
    ingest_rows(database_url, [[NOON, topic, "neutral"] for topic in ("Cafe", "CAFE ", "café", "😀", "😡")])
    counts = {name.lower(): count for name, count in count_topics(database_url).items()}
    assert counts == {"cafe": 2, "café": 1, "😀": 1, "😡": 1}


def test_missing_timezone_warns_and_a_second_ingest_corrects_it(database_url, write_csv, make_classifier, caplog):
    path = write_csv(["time", "text"], [NOON, "neutral #a"])
    ingest_files([path], database_url, make_classifier(), IngestSettings())
    assert "1 times have no zone, and are read as UTC" in caplog.text
    result = ingest_files([path], database_url, make_classifier(), IngestSettings(timezone="+8"))
    assert (result.stored, result.moved) == (0, 1)
    later_path = write_csv(["time", "text"], [NOON, "neutral too #a"])
    ingest_files([later_path], database_url, make_classifier(), IngestSettings())
    report = load_report(database_url)
    assert report.first == report.last == "2024-03-01T12:00:00+08:00"
    assert count_topics(database_url) == {"a": 2}


def test_ingest_reads_typed_cells_and_separate_date_and_time_columns(sqlite, tmp_path, write_csv, make_classifier):
    columns = {"id": [7.0], "time": [datetime(2024, 3, 1, 12, tzinfo=UTC)], "topic": [["a", "b"]], "text": ["neutral"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "posts.parquet")
    csv_path = write_csv(["ID", "Date", "Time", "Text"], [7, "1 March 2024", "12:00", "neutral"])
    result = ingest_files([tmp_path / "posts.parquet", csv_path], sqlite, make_classifier(), IN_UTC)
    assert (result.stored, result.repeated, result.moved, count_topics(sqlite)) == (1, 1, 0, {"a": 1, "b": 1})


def test_ingest_keeps_unusual_texts_and_counts_skipped_rows(database_url, tmp_path, make_classifier, caplog):
    valid_texts = ["neutral \0 '; DROP TABLE sentkit_posts; -- %s \\", "neutral " + "长" * 21_842]
    rows = [{"time": NOON, "text": text} for text in (*valid_texts, "neutral \ud83d", " ", "x" * 70_000)]
    rows += [{"time": "N/A", "text": "neutral"}, {"time": "time", "text": "text"}]
    (tmp_path / "posts.json").write_text(json.dumps(rows))
    assert ingest_files([tmp_path / "posts.json"], database_url, make_classifier(), IN_UTC).left_out == 4
    assert [post.text for post in load_report(database_url).least_certain] == [*valid_texts, "neutral ?"]
    assert all(
        f"({reason})" in caplog.text for reason in ("no text", "no time", "over 65536 bytes", "a repeated header")
    )


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([["time", "text"], [NOON, "a"], ["yesterday", "b"]], {}, r'row 2: "yesterday" is not a time'),
        ([["time", "text"], ["01/02/2024", "a"]], {}, "Set date_order"),
        ([["time", "text"], ["2024-01-03 01:30 CST", "a"]], {"timezone": "America/New_York"}, "is in CST"),
        ([["time", "text"], ["02月29日 09:15", "a"]], {"year": 2023}, "is not a time"),
        ([["when", "text"], ["5月6日", "a"]], {}, '"when" looks like a time'),
        ([["time", "text"], ["", "a"]], {}, "No row of"),
        ([["when", "text"], [NOON, "a"]], {}, '"when" looks like a time'),
        ([["time", "topic", "text"], [NOON, "x" * 201, "a"]], {}, "Check topic_column"),
        ([["time", "text"], [NOON, "a"]], {"timezone": "Beijing"}, 'timezone="Beijing" is not a time zone'),
    ],
)
def test_ingest_stores_nothing_if_any_file_is_invalid(sqlite, write_csv, make_classifier, rows, options, message):
    valid_path = write_csv(["time", "text"], [NOON, "neutral"])
    with pytest.raises(InputError, match=message):
        ingest_files([valid_path, write_csv(*rows)], sqlite, make_classifier(), IngestSettings(**options))
    assert ingest_files([valid_path], sqlite, make_classifier(), IN_UTC).stored == 1


def test_ingest_accepts_times_at_an_offset_transition(sqlite, ingest_rows, caplog):
    ingest_rows(sqlite, [["2023-03-26 02:30", "a", "neutral"], ["2023-10-29 02:30", "a", "neutral"]], "Europe/Berlin")
    report = load_report(sqlite)
    assert (report.first, report.last) == ("2023-03-26T03:30:00+02:00", "2023-10-29T02:30:00+02:00")
    assert "2 times occur twice or do not exist" in caplog.text


def test_year_option_from_the_error_message_works(cli, sqlite, int8_model, write_csv):
    path = write_csv(["发布时间", "text"], ["05月06日 09:15", "好吃"])
    arguments = ["monitor", "ingest", path, "--db", sqlite, "--model", int8_model.path]
    assert "Set --year" in cli(*arguments).err
    assert (cli(*arguments, "--year", 2021).status, load_report(sqlite).first) == (0, "2021-05-06T09:15:00+00:00")


def test_joined_topics_are_counted_and_selected_separately(sqlite, ingest_rows):
    ingest_rows(sqlite, [[NOON, topic, "neutral"] for topic in ("metro,fares", "fares, bus", "bus")])
    assert count_topics(sqlite) == {"metro": 1, "fares": 2, "bus": 2}
    assert build_report(sqlite, ReportSettings(topics=["metro,fares"])).selected == 2


def test_files_without_rows_are_skipped_unless_all_are(sqlite, write_csv, make_classifier, caplog):
    empty_paths = [write_csv(*[["id", "text"]] * header_count) for header_count in range(3)]
    with pytest.raises(InputError, match="has no rows"):
        ingest_files(empty_paths, sqlite, make_classifier(), IN_UTC)
    paths = [*empty_paths, write_csv(["id", "text"], [1, "neutral"])]
    assert ingest_files(paths, sqlite, make_classifier(), IN_UTC).stored == 1
    assert all(f"Skipped {path}" in caplog.text for path in empty_paths)


def test_files_replaced_during_classification_keep_their_rows(sqlite, write_csv, make_classifier):
    paths = [write_csv(["id", "text"], *([index, f"neutral {name}"] for index in range(600))) for name in "ab"]

    class ReplacingClassifier(make_classifier):
        def classify(self, texts):
            write_csv(["id", "text"], [1, "negative"], name=paths[0].name)
            paths[1].unlink(missing_ok=True)
            return super().classify(texts)

    assert ingest_files(paths, sqlite, ReplacingClassifier(), IN_UTC).stored == 1200
    assert load_report(sqlite).labels["neutral"] == 1200


@pytest.mark.parametrize("mode", ["w", "a"])
def test_file_may_grow_but_not_change_while_it_is_copied(sqlite, write_csv, make_classifier, monkeypatch, mode):
    path, open_table = write_csv(["id", "text"], [1, "neutral"]), snapshot.open_table

    def open_and_modify(*arguments, **keywords):
        table = open_table(*arguments, **keywords)
        with path.open(mode) as file:
            file.write("id,text\n2,negative\n")
        return table

    monkeypatch.setattr(snapshot, "open_table", open_and_modify)
    if mode == "a":
        assert ingest_files([path], sqlite, make_classifier(), IN_UTC).stored == 1
    else:
        with pytest.raises(InputError, match="changed while it was being read"):
            ingest_files([path], sqlite, make_classifier(), IN_UTC)


V1_TWEET = {"id_str": "81", "created_at": "Tue Jun 20 09:15:00 +0000 2023"}
V2_TWEET = {"id": "81", "created_at": "2023-06-20T09:15:00.000Z"}
AUTHOR = {"id": 5, "created_at": "Mon Jan 04 00:00:00 +0000 2010"}


@pytest.mark.parametrize(
    ("name", "document", "text_column"),
    [
        ("tweets.js", [{"tweet": {**V1_TWEET, "id": "81", "full_text": "neutral bus"}}], None),
        ("v1.jsonl", {**V1_TWEET, "user": AUTHOR, "text": "n…", "extended_tweet": {"full_text": "neutral bus"}}, None),
        ("v2.jsonl", {"data": [{**V2_TWEET, "text": "neutral bus"}], "includes": {"users": [AUTHOR]}}, None),
        ("nested.jsonl", {"id": "request", "data": {**V2_TWEET, "body": "neutral bus"}}, "data.body"),
    ],
)
def test_ingest_finds_the_id_and_time_of_nested_records(sqlite, tmp_path, make_classifier, name, document, text_column):
    (tmp_path / name).write_text(("window.YTD.tweets.part0 = " if name == "tweets.js" else "") + json.dumps(document))
    ingest_files([tmp_path / name], sqlite, make_classifier(), IN_UTC, ReadOptions(text_column=text_column))
    (post,) = load_report(sqlite).least_certain
    assert (post.id, post.time, post.text) == ("81", "2023-06-20T09:15:00+00:00", "neutral bus")
