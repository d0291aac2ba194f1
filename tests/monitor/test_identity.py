import json
from datetime import UTC, datetime

import pytest

from sentkit.monitor.database import Database
from sentkit.monitor.identity import compute_post_key
from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.report import build_report
from sentkit.monitor.settings import IngestSettings, ReportSettings
from sentkit.monitor.source import Post
from sentkit.monitor.store import store_posts

NOON = "2023-06-20 12:00"
UNIX_NOON = int(datetime(2023, 6, 20, 12, tzinfo=UTC).timestamp())


@pytest.fixture
def count_stored(write_csv, make_classifier):
    """A function that ingests a header and rows, and returns the number of new posts."""

    def ingest_file(database_url, *rows, name=None, **options):
        settings = IngestSettings(**{"timezone": "UTC", **options})
        return ingest_files([write_csv(*rows, name=name)], database_url, make_classifier(), settings).stored

    return ingest_file


@pytest.fixture
def store_legacy_post(make_classifier):
    """A function that stores a post under its legacy key, which `version_1.sql` pins."""

    def store_post(database_url, text, source_id=None, key_time=None, posted_at=UNIX_NOON, topics=()):
        post = Post(compute_post_key(text, source_id, key_time, None), source_id, posted_at, False, text, topics)
        with Database(database_url, create=True) as database, database.begin_write() as connection:
            store_posts(connection, [post], {post.key: make_classifier().classify(["neutral"])[0]})

    return store_post


def list_text_rows(letters):
    return [["text"], *([f"neutral {letter}"] for letter in letters)]


@pytest.mark.parametrize("rounded_id", ["5.01277E+15", "5,01277E+15", "1.6712345678901235e+18", "5012771234567890"])
def test_rounded_ids_do_not_merge_posts(sqlite, count_stored, caplog, rounded_id):
    header, rows = ["id", "user", "time", "text"], [[rounded_id, user, NOON, "neutral"] for user in "abc"]
    assert [count_stored(sqlite, header, *part) for part in (rows[:2], rows[1:], rows)] == [2, 1, 0]
    assert "2 ids have lost their last digits" in caplog.text


@pytest.mark.parametrize("times", [[], [NOON]])
def test_equal_rows_with_rounded_ids_and_no_user_are_separate_posts(sqlite, count_stored, times):
    rows = [["id", "text", *["time"] * len(times)], *[["5.01277E+15", "neutral", *times]] * 3]
    assert [count_stored(sqlite, *rows), count_stored(sqlite, *rows)] == [3, 0]


def test_exact_ids_identify_posts_whatever_the_other_columns(sqlite, count_stored):
    ids = ["5012771234567890", "5012771234567891", "12e45"]
    assert count_stored(sqlite, ["id", "user", "text"], *([post_id, "a", "neutral"] for post_id in ids)) == 3
    assert count_stored(sqlite, ["mid", "user_id", "text"], *([post_id, 7, "neutral"] for post_id in ids)) == 0


@pytest.mark.parametrize("column", ["comment_id", "评论ID", "cid", "answerId", "nickname"])
def test_other_id_and_user_columns_separate_posts_across_files(sqlite, count_stored, column):
    header = [column, "thread_id", "crawl_id", "time", "text"]
    counts = [
        count_stored(sqlite, header, *([value, "t", crawl_id, NOON, "neutral"] for value in values))
        for crawl_id, values in enumerate(["ab", "bc"])
    ]
    assert counts == [2, 1]


@pytest.mark.parametrize("header", [["ref", "x"], ["comment_id", "post_id"], ["cid", "微博id"]])
def test_rows_that_differ_in_a_possible_id_are_separate_posts(sqlite, count_stored, header):
    rows = [[*header, "time", "text"], *([value, "p", NOON, "neutral"] for value in "aba")]
    assert [count_stored(sqlite, *rows), count_stored(sqlite, *rows)] == [2, 0]


def test_disabled_id_column_ignores_all_possible_ids(sqlite, count_stored):
    rows = [[value, value, NOON, "neutral"] for value in "ab"]
    assert count_stored(sqlite, ["comment_id", "ref", "time", "text"], *rows, id_column="") == 1


def test_rows_without_id_or_time_are_identified_by_their_file(database_url, count_stored):
    files = [
        ("monday.csv", "aba", 3),
        ("monday.csv", "aba", 0),
        ("copy.csv", "aba", 0),
        ("tuesday.csv", "abac", 4),
        ("monday.csv", "abab", 1),  # appended
        ("monday.csv", "ad", 2),  # replaced
        ("copy.csv", "abab", 0),
    ]
    counts = [count_stored(database_url, *list_text_rows(letters), name=name) for name, letters, _ in files]
    assert counts == [expected for _, _, expected in files]


def test_legacy_files_without_id_or_time_are_not_stored_again(database_url, count_stored, store_legacy_post):
    for letter, day in zip("abcd", (0, 0, 1, 1), strict=True):
        store_legacy_post(database_url, f"neutral {letter}", posted_at=UNIX_NOON + day * 86_400)
    expected = {"aba": 0, "acd": 0, "ae": 2, "acdf": 1}
    assert {letters: count_stored(database_url, *list_text_rows(letters)) for letters in expected} == expected


def test_legacy_post_with_a_rounded_id_is_one_of_the_rows(database_url, count_stored, store_legacy_post):
    store_legacy_post(database_url, "neutral", "5.01277E+15")
    header, rows = ["id", "time", "text"], [["5.01277E+15", f"2023-06-20 12:0{index}", "neutral"] for index in range(3)]
    assert [count_stored(database_url, header, *part) for part in (rows[2:], rows, rows)] == [1, 1, 0]


def test_legacy_post_with_an_unknown_id_column_is_one_of_the_rows(sqlite, count_stored, store_legacy_post):
    store_legacy_post(sqlite, "neutral", key_time=UNIX_NOON)
    rows = [["comment_id", "time", "text"], *([value, NOON, "neutral"] for value in "abc")]
    assert [count_stored(sqlite, *rows), count_stored(sqlite, *rows)] == [2, 0]


def test_second_ingest_corrects_a_legacy_time_and_topic(database_url, count_stored, store_legacy_post):
    eight = UNIX_NOON - 4 * 3600
    store_legacy_post(database_url, "neutral", key_time=eight, posted_at=eight, topics=("metro,fares",))
    assert count_stored(database_url, ["time", "topic", "text"], ["2023-06-20+08:00", "metro,fares", "neutral"]) == 0
    (post,) = build_report(database_url, ReportSettings()).least_certain
    assert (post.time, post.topics) == ("2023-06-19T16:00:00+00:00", ["fares", "metro"])


def test_tweet_stored_with_a_truncated_text_is_not_stored_again(
    database_url, store_legacy_post, make_classifier, tmp_path
):
    store_legacy_post(database_url, "neutral b… https://t.co/x", "81")
    tweet = {
        "created_at": f"{NOON}Z",
        "text": "neutral b… https://t.co/x",
        "extended_tweet": {"full_text": "neutral bus"},
    }
    path = tmp_path / "tweets.json"
    path.write_text(json.dumps([{"id": post_id, **tweet} for post_id in (81, 82)]))
    result = ingest_files([path], database_url, make_classifier(), IngestSettings())
    assert (result.stored, result.repeated) == (1, 1)


@pytest.mark.parametrize("ids", [[], ["7"]])
def test_legacy_post_with_an_escaped_formula_is_not_stored_again(sqlite, count_stored, store_legacy_post, ids):
    store_legacy_post(sqlite, "'=_= late", *ids)
    rows = [["text", *["id"] * len(ids)], ["'=_= late", *ids]]
    assert [count_stored(sqlite, *rows), count_stored(sqlite, *rows)] == [0, 0]
