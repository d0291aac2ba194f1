"""Aspects and brands."""

import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sentkit.data.settings import ReadOptions
from sentkit.data.writer import write_rows
from sentkit.monitor.brands import BrandMatcher
from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.report import build_report
from sentkit.monitor.settings import IngestSettings, ReportSettings
from sentkit.runtime.errors import InputError

NOON = "2024-03-01 12:00"
IN_UTC = IngestSettings(timezone="UTC")
CONTRAST = "Acme negative; Zenith positive #flight"


def count_topics(database_url, **options):
    return {
        topic.topic: (topic.posts, topic.negative)
        for topic in build_report(database_url, ReportSettings(**options)).topics
    }


def test_post_with_two_aspects_is_stored_once_with_a_label_for_each(
    database_url, run_monitor, write_csv, make_keyword_classifier, receiver
):
    classifier = make_keyword_classifier(aspect_column="target")
    rows = [[1, NOON, CONTRAST, "Acme"], [1, NOON, CONTRAST, "Zenith"], [2, NOON, "negative", " "]]
    first = ingest_files([write_csv(["id", "time", "text", "target"], *rows)], database_url, classifier, IN_UTC)
    assert (first.stored, first.aspects, first.repeated, first.left_out) == (1, 2, 0, 1)
    path = write_csv(["id", "time", "text", "about"], [1, NOON, CONTRAST, "ACME"], [1, NOON, CONTRAST, "flight"])
    second = ingest_files([path], database_url, classifier, IN_UTC, ReadOptions(aspect_column="about"))
    assert (second.stored, second.aspects, second.repeated, len(classifier.inputs)) == (0, 1, 1, 3)

    assert count_topics(database_url) == {"Acme": (1, 1), "Zenith": (1, 0), "flight": (1, 0)}
    assert run_monitor("report").out.startswith("3 aspects in 1 post, from")
    report = run_monitor("report", "--aspect", "zenith", "--json").json()
    assert [(post["aspect"], post["label"]) for post in report["least_certain"]] == [("Zenith", "positive")]
    for aspect, status in (("Acme", 1), ("Zenith", 0), ("Acme", 1)):
        options = ["--since=2024-03-01", "--threshold=0.15", "--min-posts=1", "--aspect", aspect]
        assert run_monitor("check", *options, "--webhook", receiver.url).status == status
    assert [request.json["text"] for request in receiver.requests] == [
        "sentkit: negative share toward Acme over 15% since 2024-03-01T00:00:00+00:00\n- Acme: 100.0% (1 of 1 posts)"
    ]


def test_each_brand_gets_its_own_label_and_a_hashtag_counts_both(database_url, ingest_texts):
    texts = [CONTRAST, "顶点 negative; acme positive", "no brand #flight"]
    result = ingest_texts(database_url, texts, brands=["Acme=acme", "Zenith=zenith,顶点"], aspect_column="target")
    assert (result.stored, result.aspects, result.left_out) == (2, 4, 1)
    assert count_topics(database_url) == {"Acme": (2, 1), "Zenith": (2, 1), "flight": (2, 1)}
    assert count_topics(database_url, group_by="aspect", topics=["flight"]) == {"Acme": (1, 1), "Zenith": (1, 0)}
    report = build_report(database_url, ReportSettings(topics=["Zenith"]))
    assert [(post.aspect, post.topics) for post in report.most_negative] == [("顶点", ["Zenith"])]
    with pytest.raises(InputError, match=r"aspects=.*flight.* is not an aspect"):
        count_topics(database_url, aspects=["flight"])


def test_brands_share_the_label_of_a_model_without_aspects_and_apply_to_stored_posts(
    sqlite, write_csv, make_keyword_classifier
):
    path = write_csv(["id", "time", "text"], [1, NOON, "Acme negative; Zenith positive"], [2, NOON, "neutral"])
    classifier, with_brands = make_keyword_classifier(), IngestSettings(brands=["Acme=acme", "Zenith=zenith"])
    for ingest_settings in (IN_UTC, with_brands):
        ingest_files([path], sqlite, classifier, ingest_settings)
    assert (count_topics(sqlite), len(classifier.inputs)) == (
        {"Acme": (1, 1), "Zenith": (1, 1), "(no topic)": (1, 0)},
        2,
    )
    with pytest.raises(InputError, match="needs posts that were labelled by a model that takes aspects"):
        count_topics(sqlite, group_by="aspect")

    ingest_files([path], sqlite, make_keyword_classifier(aspect_column="target", release="r2"), with_brands)
    assert count_topics(sqlite) == {"Acme": (1, 1), "Zenith": (1, 0), "(no topic)": (1, 0)}
    assert build_report(sqlite, ReportSettings()).selected == 3


def test_consecutive_rows_without_ids_are_aspects_of_one_post(sqlite, write_csv, make_keyword_classifier):
    path = write_csv(["text", "target"], [CONTRAST, "Acme"], [CONTRAST, "Zenith"], [CONTRAST, "Acme"], ["ok", "Zenith"])
    results = [ingest_files([path], sqlite, make_keyword_classifier(aspect_column="target"), IN_UTC) for _ in range(2)]
    assert [(result.stored, result.aspects) for result in results] == [(3, 4), (0, 0)]


ROWS = st.tuples(st.sampled_from("12"), st.lists(st.sampled_from(["Acme", "Zenith", "flight"]), min_size=1, max_size=2))


@settings(max_examples=10)
@given(st.lists(st.lists(ROWS, min_size=1, max_size=4), min_size=1, max_size=3))
def test_overlapping_files_give_the_union_of_their_aspects(make_keyword_classifier, files):
    classifier = make_keyword_classifier(aspect_column="target")
    expected = {(post_id, aspect) for rows in files for post_id, aspects in rows for aspect in aspects}
    with tempfile.TemporaryDirectory() as directory:
        database_url, path = f"{directory}/posts.db", Path(directory, "posts.jsonl")
        for rows in files:
            write_rows(path, ["id", "target", "text"], [(*row, CONTRAST) for row in rows].__iter__)
            ingest_files([path], database_url, classifier, IN_UTC)
        assert count_topics(database_url, group_by="aspect") == {
            aspect: (count, count * (aspect == "Acme"))
            for aspect, count in Counter(aspect for _, aspect in expected).items()
        }
    assert len(classifier.inputs) == len(expected)


def test_concurrent_ingests_store_each_aspect_once(database_url, write_csv, make_keyword_classifier):
    paths = [
        write_csv(["id", "time", "text", "target"], *([index, NOON, CONTRAST, aspect] for index in range(30)))
        for aspect in ("Acme", "Zenith", "Acme")
    ]
    classifier = make_keyword_classifier(aspect_column="target")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda path: ingest_files([path], database_url, classifier, IN_UTC), paths))
    assert sum(result.aspects for result in results) == 60
    assert count_topics(database_url) == {"Acme": (30, 30), "Zenith": (30, 0), "flight": (60, 30)}


@pytest.mark.parametrize(
    ("model_column", "option", "aspect", "message"),
    [
        (None, "about", "Acme", "the model was trained without aspects"),
        ("target", None, "Acme", 'its column "target" is not in .* Or give brands'),
        ("target", "about", "长" * 86, "row 1: the aspect is over 200 characters or 256 bytes"),
    ],
    ids=["no aspects", "missing column", "too long"],
)
def test_invalid_aspects_are_rejected(
    sqlite, write_csv, make_keyword_classifier, model_column, option, aspect, message
):
    path, classifier = write_csv(["text", "about"], ["ok", aspect]), make_keyword_classifier(aspect_column=model_column)
    with pytest.raises(InputError, match=message):
        ingest_files([path], sqlite, classifier, IN_UTC, ReadOptions(aspect_column=option))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@ACME's app, and ＡＡ", {"Acme": "Acme", "Alpha Air": "aa"}),
        ("acmeist bazaar https://t.co/1aa7", {}),
        ("#acme2024 vs @AlphaAir", {"Acme": "Acme", "Alpha Air": "Alpha Air"}),
        ("坐AA去喝星河的咖啡", {"Alpha Air": "aa", "星河咖啡": "星河"}),
        ("星河咖啡, at 7-11 (c++)", {"星河咖啡": "星河咖啡", "Shop": "7-11"}),
        ("17-115 acmé", {}),
    ],
    ids=range(6),
)
def test_brand_matches_whole_words_and_chinese_substrings(tmp_path, text, expected):
    path = tmp_path / "brands.txt"
    path.write_text("# ours\nAcme\n\n星河咖啡＝星河，xinghe\n", encoding="utf-8-sig")
    matcher = BrandMatcher([str(path), "Alpha Air=aa, @alphaair", "Shop=7-11,c++"])
    assert dict(matcher.find_brands(text)) == expected


@pytest.mark.parametrize(
    ("definition", "message"),
    [("Acme", "is not a file"), ("Acme=,", "no name or no word"), ("=a", "no name"), ("a=" + "b" * 201, "over 200")],
    ids=range(4),
)
def test_invalid_brand_is_rejected(definition, message):
    with pytest.raises(InputError, match=message):
        BrandMatcher([definition])
