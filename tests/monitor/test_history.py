from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from sentkit.monitor.check import check_topics
from sentkit.monitor.check_window import CheckWindow
from sentkit.monitor.detection import WindowCounts, detect_rises
from sentkit.monitor.history import list_windows
from sentkit.monitor.settings import CheckSettings
from sentkit.monitor.webhook import Webhook

USUAL = (100, 30)


def detect_in_arrays(posts, negative):
    posts, negative = np.array(posts, float), np.array(negative, float)
    return detect_rises(WindowCounts(posts, negative, posts.sum(0)[None], negative.sum(0)[None], 14), 20)


def list_rises(*windows):
    """Return the rises of a topic with `windows` of posts and negative posts, newest first, beside a steady topic."""
    counts = np.array([[*windows, *[(0, 0)] * (21 - len(windows))], [USUAL] * 21])
    rises = detect_in_arrays(counts[..., 0], counts[..., 1]).rises
    return [(rise.metric, rise.reference, round(rise.baseline, 2), rise.onset_index) for rise in rises]


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        pytest.param([(100, 50), *[USUAL] * 20], [("negative_share", "history", 0.3, 0)], id="rise"),
        pytest.param([(100, 5), *[USUAL] * 20], [], id="fall"),
        pytest.param([(20, 9), *[USUAL] * 20], [], id="few posts"),
        pytest.param([(19, 19), *[USUAL] * 20], [], id="under min_posts"),
        pytest.param([(20, 1), *[(100, 0)] * 20], [], id="one negative post"),
        pytest.param([(90_000, 33_000), *[(90_000, 27_000)] * 20], [], id="small effect"),
        pytest.param([(100, 50), *[(100, 10), USUAL, (100, 50)] * 6], [], id="overdispersed"),
        pytest.param([(100, 90), *[(100, 90)] * 20], [], id="always negative"),
        pytest.param([(400, 120), *[USUAL] * 20], [("volume", "history", 100, 0)], id="volume"),
        pytest.param([(400, 120), *[(30, 9), USUAL, (400, 120)] * 6], [], id="overdispersed volume"),
        pytest.param([(100, 30), (100, 30), (1, 0)], [], id="incomplete first window"),
        pytest.param([*[(100, 60)] * 7, *[USUAL] * 14], [("negative_share", "history", 0.3, 6)], id="lasting"),
        pytest.param([*[(100, 60)] * 14, *[USUAL] * 7], [], id="new level"),
        pytest.param([USUAL, *[(100, 60)] * 3, *[USUAL] * 14], [], id="recovered"),
        pytest.param(
            [(100, 50), USUAL, *[(2000, 1800)] * 3, *[USUAL] * 14],
            [("negative_share", "history", 0.3, 0)],
            id="after an incident",
        ),
        pytest.param([(20, 18)], [("negative_share", "other_posts", 0.3, 0)], id="new topic"),
        pytest.param([(900, 400)], [], id="ordinary new topic"),
        pytest.param([(20, 18), *[(10, 9)] * 9], [("negative_share", "other_posts", 0.3, 0)], id="growing topic"),
    ],
)
def test_detection_reports_only_a_significant_and_large_rise(windows, expected):
    assert list_rises(*windows) == expected


@pytest.mark.parametrize("volume", [25, 2000])
def test_false_alerts_stay_few_among_many_topics(volume):
    generator = np.random.default_rng(volume)
    posts = generator.poisson(volume * generator.lognormal(0, 0.4, (500, 21)))
    angles = generator.uniform(0.3, 1, (500, 1)) + generator.normal(0, 0.04, posts.shape)
    negative = generator.binomial(posts, np.sin(angles) ** 2)
    posts[0, 0], negative[0, 0] = 20 * volume, 20 * volume
    indices = [rise.topic_index for rise in detect_in_arrays(posts, negative).rises]
    assert (indices.count(0), len(indices) <= 4) == (2, True)


@pytest.mark.parametrize("hours", [1, 24, 25, 36, 168, 400_000])
def test_windows_have_the_same_local_time_and_do_not_overlap(hours):
    zone = ZoneInfo("America/New_York")
    since = int(datetime(2024, 3, 12, 9, tzinfo=zone).timestamp())  # two days after daylight saving time began
    bounds, baseline_length = list_windows(CheckWindow(zone, since, since + 3600 * hours, None, None, None))
    assert len(bounds) > baseline_length >= 4
    assert {datetime.fromtimestamp(start, zone).hour for start, end in bounds if end} == {9}
    assert all(bounds[index + 1][1] <= bounds[index][0] for index in range(len(bounds) - 1))


def make_rows(day, negative_count, positive_count, topic="a", hour=12):
    labels = ["negative"] * negative_count + ["positive"] * positive_count
    return [[f"2024-03-{day:02} {hour:02}:00", topic, label] for label in labels]


def test_alert_says_what_changed_and_each_metric_is_notified_once(cli, database_url, ingest_rows, receiver):
    def run_check(*arguments):
        return cli(
            "monitor", "check", "--db", database_url, "--since=2024-03-06", "--webhook", receiver.url, *arguments
        )

    ingest_rows(database_url, [row for day in range(1, 6) for row in make_rows(day, 2, 18)] + make_rows(6, 12, 8))
    line = "- a: negative share 60.0%, 50.0 points above its usual 10.0% (12 of 20 posts negative)"
    result, since = run_check(), "2024-03-06T00:00:00+00:00"
    assert (result.status, line in result.out) == (1, True)
    message = receiver.requests[0].json
    assert message["text"] == f"sentkit: negative share or volume higher than usual since {since}\n{line}"
    change = {"metric": "negative_share", "value": 0.6, "baseline": 0.1, "increase": 0.5, "reference": "history"}
    assert message["topics"][0]["changes"] == [{**change, "since": since}]
    assert run_check("--json").json()["topics"] == message["topics"]
    ingest_rows(database_url, make_rows(6, 60, 40))
    assert (run_check().status, run_check().status, len(receiver.requests)) == (1, 1, 2)
    assert "; volume 120 posts, 6.0 times its usual 20 " in receiver.requests[1].json["text"]


def test_borderline_or_small_window_does_not_end_an_incident(sqlite, ingest_rows, receiver):
    def check_day(day, negative_count, positive_count):
        ingest_rows(sqlite, make_rows(day, negative_count, positive_count))
        result = check_topics(sqlite, CheckSettings(since=f"2024-03-{day:02}"), Webhook(receiver.url))
        return bool(result.alert.topics), bool(result.notified)

    ingest_rows(sqlite, [row for day in range(1, 6) for row in make_rows(day, 2, 18)])
    outcomes = [check_day(day, *counts) for day, counts in enumerate([(12, 8), (4, 16), (2, 1), (14, 6)], 6)]
    assert outcomes == [(True, True), (False, False), (False, False), (True, False)]
    assert [check_day(10, 1, 19), check_day(11, 19, 1)] == [(False, False), (True, True)]


def test_short_window_is_compared_with_the_same_hours(sqlite, ingest_rows):
    rows = [row for day in range(1, 6) for row in make_rows(day, 0, 2, hour=3) + make_rows(day, 0, 25, hour=20)]
    ingest_rows(sqlite, rows + make_rows(6, 0, 25, hour=3) + make_rows(6, 0, 25, hour=20))
    windows = [CheckSettings(since=f"2024-03-06 {hour}:00", until=f"2024-03-06 {hour + 1}:00") for hour in (3, 20)]
    assert [len(check_topics(sqlite, window).alert.topics) for window in windows] == [1, 0]


def test_first_day_says_which_topics_have_no_history(cli, sqlite, ingest_rows):
    ingest_rows(sqlite, make_rows(1, 18, 2))
    result = cli("monitor", "check", "--db", sqlite, "--since=2024-03-01")
    assert (result.status, "1 topics were not tested" in result.out) == (0, True)
    ingest_rows(sqlite, make_rows(1, 3, 27, topic="b"))
    result = cli("monitor", "check", "--db", sqlite, "--since=2024-03-01", "--topic=a")
    assert (result.status, "1 topics have no history yet" in result.out) == (1, True)
    assert "80.0 points above the other posts' 10.0%" in result.out


def test_history_applies_to_scores_label_sets_and_aspects(sqlite, ingest_texts):
    texts = ["acme positive joy 0.9; zenith negative anger 0.1", "acme negative anger 0.1; zenith negative anger 0.1"]
    days, brands = [1] * 20 + [2] * 20, ["Acme=acme", "Zenith=zenith"]
    ingest_texts(sqlite, [texts[day - 1] for day in days], days, brands, aspect_column="target")
    for options in (
        {"group_by": "aspect"},
        {"head": "emotions", "aspects": ["acme"]},
        {"head": "valence", "negative_below": 0.5},
    ):
        (topic,) = check_topics(sqlite, CheckSettings(since="2024-03-02", **options)).alert.topics
        assert (topic.topic, topic.changes[0].value, topic.changes[0].baseline) == ("Acme", 1, 0)
