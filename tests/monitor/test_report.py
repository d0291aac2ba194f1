import csv
import random
import shlex
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import tiny

from sentkit.monitor import ranking
from sentkit.monitor.report import build_report, build_report_with_views
from sentkit.monitor.settings import ReportSettings
from sentkit.runtime.model_directory import ModelDirectory

NOON = "2024-03-01 12:00"


def test_sql_counts_match_python_across_offset_transitions(database_url, ingest_rows):
    generator = random.Random(0)
    days = [datetime(2024, *day, tzinfo=UTC) for day in ((3, 9), (4, 6), (10, 5), (11, 2))]
    times = [generator.choice(days) + timedelta(minutes=15 * generator.randrange(200)) for _ in range(600)]
    posts = [(time, generator.choice("abc"), generator.choice(["negative", "neutral", "positive"])) for time in times]
    ingest_rows(database_url, posts[:300])
    ingest_rows(database_url, posts[300:], release="r2", labels=("positive", "neutral", "negative"))

    def flatten_timeline(timeline):
        return {(point.start, label): count for point in timeline for label, count in point.labels.items()}

    for zone in ("America/New_York", "Asia/Kathmandu", "Australia/Lord_Howe"):
        for by, period_format in (("hour", "%Y-%m-%dT%H:00"), ("day", "%Y-%m-%dT00:00")):
            report = build_report(database_url, ReportSettings(timezone=zone, by=by))
            local = [
                (topic, (time.astimezone(ZoneInfo(zone)).strftime(period_format), label))
                for time, topic, label in posts
            ]
            assert flatten_timeline(report.timeline) == Counter(cell for _, cell in local)
            for summary in report.topics:
                assert flatten_timeline(summary.timeline) == Counter(
                    cell for topic, cell in local if topic == summary.topic
                )
    negative = Counter(topic for _, topic, label in posts if label == "negative")
    assert [(summary.topic, summary.negative) for summary in report.topics] == negative.most_common()
    assert len(build_report(database_url, ReportSettings(top=2)).topics) == 2
    assert (report.posts, report.negative, report.releases) == (600, negative.total(), ["r1", "r2"])


def test_selection_narrows_every_field_but_the_stored_count(cli, database_url, ingest_rows):
    rows = [[f"2024-03-0{day} 00:00", topic, f"negative {topic}"] for day in "1234" for topic in "ab"]
    ingest_rows(database_url, rows, "+08:00")
    window = ["--since", "2024-03-02", "--until", "4 March 2024", "--topic", "A"]
    report = cli("monitor", "report", "--db", database_url, *window, "--json").json()
    assert (report["posts"], report["selected"], report["by"]) == (8, 2, "hour")
    assert [point["start"] for point in report["timeline"]] == ["2024-03-02T00:00", "2024-03-03T00:00"]
    assert [topic["topic"] for topic in report["topics"]] == ["a"]
    assert [post["text"] for post in report["most_negative"]] == ["negative a"]
    assert "None of the 8 stored posts" in cli("monitor", "report", "--db", database_url, "--since", "24h").out


def test_rankings_sort_by_confidence_and_deduplicate_texts(database_url, ingest_rows):
    texts = [*["negative 0.99"] * 200, "negative 0.6", "positive 0.999", "neutral 0.4", "negative 0.7"]
    ingest_rows(database_url, [[NOON, "a", text] for text in texts])
    report = build_report(database_url, ReportSettings())
    assert [post.confidence for post in report.most_negative] == [0.99, 0.7, 0.6]
    assert [post.confidence for post in report.least_certain] == [0.4, 0.6, 0.7, 0.99, 0.999]


def test_each_view_has_the_posts_of_a_report_on_its_topic(database_url, ingest_rows, monkeypatch):
    monkeypatch.setattr(ranking, "_JOINT_PAGE_SIZE", 37)
    generator = random.Random(0)
    topics = generator.choices(["a", "b", "a,b", "b,c", "d"], weights=[20, 8, 4, 2, 1], k=300)
    labels, confidences = ["negative", "positive"], ["0.6", "0.7", "0.8"]
    texts = [f"{generator.choice(labels)} {generator.choice(confidences)} {generator.randrange(15)}" for _ in topics]
    ingest_rows(database_url, [[NOON, topic, text] for topic, text in zip(topics, texts, strict=True)])
    _, views = build_report_with_views(database_url, ReportSettings())
    assert sorted(view.name for view in views) == list("abcd")
    for view in views:
        expected = build_report(database_url, ReportSettings(topics=[view.name]))
        assert view.posts == {"most_negative": expected.most_negative, "least_certain": expected.least_certain}


def test_report_warns_and_counts_labels_when_polarity_is_unknown(cli, sqlite, ingest_rows):
    ingest_rows(sqlite, [[NOON, "a", "0"], [NOON, "a", "1"]], labels=("0", "1"))
    result = cli("monitor", "report", "--db", sqlite, "--json")
    assert (result.json()["labels"], result.json()["negative"]) == ({"0": 1, "1": 1}, None)
    assert "--negative" in result.err
    assert "50.0% are negative (0)" in cli("monitor", "report", "--db", sqlite, "--negative", "0").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--by hour", "--by day"),
        ("--since 01/02/2024", "--since 01/02/2024 is ambiguous"),
        ("--since lately", "24h"),
        ("--since 1d --until 2d", "--since 1d is not before --until 2d"),
        ("--head mood", "--head mood is not a head of any stored post (heads: label)"),
        ("--topic b", "--topic b is not a topic"),
        ("--out posts.db", "--out posts.db must end in .html"),
        ("--top 0", "--top 0 is invalid"),
        ("--by week", "--by week is invalid"),
    ],
)
def test_report_exits_2_and_names_an_invalid_option(cli, sqlite, ingest_rows, arguments, message):
    ingest_rows(sqlite, [["2020-01-01", "a", "neutral"], [NOON, "a", "neutral"]])
    result = cli("monitor", "report", "--db", sqlite, *arguments.split())
    assert (result.status, message in result.err) == (2, True), result.err


def test_corrected_review_file_trains_a_model(cli, sqlite, int8_model, base, write_csv, tmp_path):
    texts = [*tiny.SAMPLE.texts[::3], "=1+1"]
    path = write_csv(["text"], *([text] for text in texts))
    cli("monitor", "ingest", path, "--db", sqlite, "--model", int8_model.path)
    queue = tmp_path / "review.csv"
    exported = cli("monitor", "review", "--db", sqlite, "--out", queue)
    assert queue.read_bytes().startswith(b"\xef\xbb\xbf")
    with queue.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert (header[:4], len(rows)) == (["text", "label", "语言", "model_confidence"], len(texts))
    assert sorted(rows, key=lambda row: float(row[3])) == rows
    assert "'=1+1" in [row[0] for row in rows]

    assert "Wrote 3 posts" in cli("monitor", "review", "--db", sqlite, "--out", queue, "--limit", 3, "--overwrite").out
    corrected = [[row[0], "mixed", "英文" if row[0].isascii() else "中文", *row[3:]] for row in rows[:30]]
    write_csv(header, *corrected, *rows[30:], name=queue.name)
    assert "--overwrite" in cli("monitor", "review", "--db", sqlite, "--out", queue).err
    command = shlex.split(exported.out.splitlines()[-1])[1:]
    paths = {"MODEL": base, "NEW": tmp_path / "next"}
    assert cli(*(paths.get(word, word) for word in command), "--epochs=1", "--no-check").status == 0
    heads = ModelDirectory(tmp_path / "next").manifest.heads
    assert ([head.name for head in heads], "mixed" in heads[0].labels) == (["label", "语言"], True)
