"""Reports and alerts for multilabel and regression heads."""

import random
from collections import Counter
from statistics import fmean

import pytest

from sentkit.monitor.check import check_topics
from sentkit.monitor.report import build_report
from sentkit.monitor.settings import CheckSettings, ReportSettings
from sentkit.monitor.webhook import Webhook
from sentkit.runtime.errors import InputError


def test_label_sets_and_scores_match_python(database_url, ingest_texts):
    generator = random.Random(0)
    posts = [
        (
            generator.randint(1, 3),
            generator.choice("ab"),
            generator.sample(["anger", "fear", "joy"], generator.randint(0, 3)),
            generator.randint(-4, 4) / 4,
        )
        for _ in range(80)
    ]
    texts = [f"#{topic} {' '.join(emotions)} {score}" for _, topic, emotions, score in posts]
    ingest_texts(database_url, texts, [day for day, *_ in posts])
    emotions = build_report(database_url, ReportSettings(head="emotions", by="day"))
    valence = build_report(database_url, ReportSettings(head="valence", by="day", negative_below=-0.25))

    def list_groups(report):
        yield report, posts
        for topic, timeline in [(None, report.timeline), *((topic.topic, topic.timeline) for topic in report.topics)]:
            for day, period in enumerate(timeline, 1):
                yield period, [post for post in posts if post[0] == day and topic in (None, post[1])]

    for counts, group in list_groups(emotions):
        assert counts.labels == Counter(name for post in group for name in post[2])
        assert (counts.posts, counts.negative) == (len(group), sum(bool({*post[2]} - {"joy"}) for post in group))
    assert emotions.label_shares == {name: count / 80 for name, count in emotions.labels.items()}
    topic_groups = [(topic, [post for post in posts if post[1] == topic.topic]) for topic in valence.topics]
    for counts, group in [*list_groups(valence), *topic_groups]:
        assert counts.mean_score == pytest.approx(fmean(post[3] for post in group))
        assert counts.negative == sum(post[3] < -0.25 for post in group)
    assert (emotions.negative_labels, valence.labels, valence.least_certain) == (["anger", "fear"], {}, [])
    assert [posts[0].score for posts in (valence.most_negative, valence.lowest_scores, valence.highest_scores)] == [
        -1,
        -1,
        1,
    ]


def test_score_is_negative_only_by_an_explicit_cutoff(cli, sqlite, ingest_texts, receiver):
    ingest_texts(sqlite, ["#a 0.1", "#a 0.2", "#b 0.9"], heads=["valence"])
    result = cli("monitor", "check", "--db", sqlite)
    assert result.status == 2
    assert "from 0.1 to 0.9. Set which scores are negative with --negative-below or --negative-above" in result.err
    report = cli("monitor", "report", "--db", sqlite).out
    assert ("The mean score is 0.4." in report, "0.15" in report, "%" in report) == (True, True, False)

    def check_scores(**cutoff):
        settings = CheckSettings(since="2024-03-01", threshold=0.15, min_posts=1, **cutoff)
        return check_topics(sqlite, settings, Webhook(receiver.url)).notified

    # Each cutoff has its own incidents.
    cutoffs = [{"negative_below": 0.2}, {"negative_above": 0.2}, {"negative_below": 0.2}, {"negative_below": 0}]
    assert [check_scores(**cutoff) for cutoff in cutoffs] == [("a",), ("b",), (), ()]
    message = receiver.requests[0].json
    assert message["text"].splitlines() == [
        "sentkit: negative share (score below 0.2) over 15% since 2024-03-01T00:00:00+00:00",
        "- a: 50.0% (1 of 2 posts, mean score 0.15)",
    ]
    assert (message["negative_below"], message["topics"][0]["mean_score"]) == (0.2, pytest.approx(0.15))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative_below": 0}, "needs a regression head"),
        ({"head": "valence", "negative": ["0"]}, "does not apply to a score"),
        ({"head": "valence", "negative_below": 0, "negative_above": 1}, "cannot be combined"),
        ({"head": "emotions", "negative": ["rage"]}, r"is not a label \(labels: anger, fear, joy\)"),
    ],
)
def test_negative_rule_must_fit_the_task(sqlite, ingest_texts, options, message):
    ingest_texts(sqlite, ["anger joy"])
    with pytest.raises(InputError, match=message):
        build_report(sqlite, ReportSettings(**options))


def test_report_combines_releases_whose_first_heads_have_different_tasks(sqlite, ingest_texts):
    for release, head, text in (("r1", "label", "negative"), ("r2", "emotions", "joy"), ("r3", "valence", "0.1")):
        ingest_texts(sqlite, [text], heads=[head], release=release)
    report = build_report(sqlite, ReportSettings(negative_below=0.5))
    assert (report.selected, report.negative, report.mean_score, report.labels["joy"]) == (3, 2, 0.1, 1)
