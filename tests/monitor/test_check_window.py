from datetime import UTC, datetime, timedelta

import pytest

from sentkit.monitor import schema
from sentkit.monitor.check import check_topics
from sentkit.monitor.database import LAST_INGEST_SETTING, Database, store_setting
from sentkit.monitor.polarity import UnknownPolarityError
from sentkit.monitor.report import build_report
from sentkit.monitor.settings import CheckSettings, ReportSettings
from sentkit.monitor.webhook import Webhook


def format_time(hours_ago):
    return (datetime.now(UTC) - timedelta(hours=hours_ago)).isoformat(timespec="seconds")


def make_rows(hours_ago, label, count=1):
    return [[format_time(hours_ago), "a", label]] * count


def set_last_ingest(database_url, hours_ago):
    with Database(database_url) as database, database.begin_write() as connection:
        if hours_ago is None:
            connection.execute(schema.settings.delete().where(schema.settings.c.name == LAST_INGEST_SETTING))
        else:
            store_setting(connection, LAST_INGEST_SETTING, str(int(datetime.now(UTC).timestamp() - 3600 * hours_ago)))


def test_default_window_excludes_old_and_future_posts(cli, sqlite, ingest_rows):
    rows = make_rows(27, "positive", 9) + make_rows(25, "negative") + make_rows(2, "negative")
    ingest_rows(sqlite, rows + make_rows(-3, "positive", 9))
    for options in ([], ["--since=26h"], ["--since=26h", "--until=2099-01-01"]):
        result = cli("monitor", "check", "--db", sqlite, "--threshold=0.5", "--min-posts=1", "--json", *options)
        assert [(topic["posts"], topic["negative"]) for topic in result.json()["topics"]] == [(2, 2)]
        assert "Left out 9 posts that are dated in the future" in result.err


def test_staleness_follows_the_last_ingest_and_the_newest_post(sqlite, ingest_rows):
    def find_staleness(**options):
        return (check_topics(sqlite, CheckSettings(**options)).alert.stale or "")[:10]

    ingest_rows(sqlite, make_rows(-5, "neutral"))
    assert find_staleness() == "every post"
    ingest_rows(sqlite, make_rows(50, "neutral"))
    assert find_staleness() == find_staleness(since="7d") == find_staleness(until="1h") == "the newest"
    assert find_staleness(since=format_time(30)) == find_staleness(until=format_time(0)) == "the newest"
    assert find_staleness(max_age="3d") == find_staleness(since=format_time(60)) == ""
    set_last_ingest(sqlite, None)
    assert find_staleness() == "the newest"
    set_last_ingest(sqlite, 49)
    assert (find_staleness(since=format_time(60)), find_staleness(until=format_time(25))) == ("no ingest ", "")
    ingest_rows(sqlite, make_rows(4, "neutral"))
    set_last_ingest(sqlite, 3)
    assert [find_staleness(), find_staleness(since="2h"), find_staleness(since="2h", max_age="5h")] == [
        "",
        "no ingest ",
        "",
    ]


def test_stale_data_fails_and_is_notified_once(cli, sqlite, ingest_rows, receiver):
    def run_check(*arguments):
        result = cli("monitor", "check", "--db", sqlite, "--webhook", receiver.url, *arguments)
        return result.status, "The data is stale" in result.out, len(receiver.requests)

    ingest_rows(sqlite, make_rows(50, "neutral"))
    assert [run_check(), run_check("--until=2024-03-01"), run_check("--topic=a")] == [
        (1, True, 1),
        (0, False, 1),
        (1, True, 1),
    ]
    message = receiver.requests[0].json
    assert message["text"] == f"sentkit: the data is stale: {message['stale']}"
    ingest_rows(sqlite, make_rows(1, "neutral"))
    assert run_check() == (0, False, 1)
    set_last_ingest(sqlite, 25)
    assert run_check() == (1, True, 2)


def test_checks_that_differ_in_until_have_separate_incidents(sqlite, ingest_rows, receiver):
    def run_check(until):
        settings = CheckSettings(since="9h", until=until, threshold=0.15, min_posts=1)
        return bool(check_topics(sqlite, settings, Webhook(receiver.url)).notified)

    ingest_rows(sqlite, make_rows(8, "positive") + make_rows(3, "negative"))
    untils = [None, "5h", format_time(5), None, "2h", "2h", format_time(2), format_time(0)]
    assert list(map(run_check, untils)) == [True, False, False, False, True, False, True, False]


def test_release_without_polarity_fails_only_a_window_that_has_its_posts(sqlite, ingest_rows, ingest_texts):
    ingest_texts(sqlite, ["0.1"], heads=["valence"], release="scores")
    ingest_rows(sqlite, make_rows(30, "up", 20), labels=("up", "down"), release="other")
    ingest_rows(sqlite, make_rows(1, "negative", 20))
    assert check_topics(sqlite, CheckSettings(threshold=0.5)).alert.topics
    assert check_topics(sqlite, CheckSettings()).without_history == 1
    assert check_topics(sqlite, CheckSettings(negative=["down"])).alert.topics[0].changes[0].baseline == 0
    with pytest.raises(UnknownPolarityError, match="up, down"):
        check_topics(sqlite, CheckSettings(since="2d"))
    assert build_report(sqlite, ReportSettings(since="12h")).negative == 20
