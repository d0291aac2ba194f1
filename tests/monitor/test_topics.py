import html

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.monitor import source
from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.report import build_report
from sentkit.monitor.settings import IngestSettings, ReportSettings
from sentkit.monitor.topics import extract_hashtags, parse_topics, split_topics


@pytest.mark.parametrize(
    ("text", "topics"),
    [
        ("#外卖##配送 太慢#等了两小时#外卖#", ("外卖", "配送 太慢")),
        ("＃新品＃ok #Taylor Swift# 好听", ("新品", "Taylor Swift")),
        ("late again #Fail #delay, #fail", ("Fail", "delay")),
        ("#late#again and we're #1,#sad", ("late", "again", "sad")),
        ("C# and F# at example.com/a#part, it&#39;s it&#x27;s #2024", ()),
        ("#café #नमस्ते #加油 今天", ("café", "नमस्ते", "加油")),
        ("see example.com/a#新品#", ("新品",)),
    ],
)
def test_extract_hashtags_handles_weibo_and_twitter_syntax(text, topics):
    assert extract_hashtags(text) == topics


@given(
    st.lists(st.text("abc好吃", min_size=1, max_size=5), unique=True, max_size=5),
    st.sampled_from(["#{}# ", "#{}#真的", "#{} ", "so #{}, "]),
)
def test_extract_hashtags_returns_every_generated_hashtag(names, template):
    assert extract_hashtags("".join(map(template.format, names))) == tuple(names)


def test_parse_topics_splits_a_cell_only_at_hashtags():
    assert parse_topics([" Acme,  Inc ", "acme, inc", "", "#甲##乙#", "#1"]) == ("Acme, Inc", "甲", "乙", "#1")


@pytest.mark.parametrize(
    ("cell", "topics"),
    [
        *((f"地铁{separator}票价", ("地铁", "票价")) for separator in (",", "，", "、", "; ", " | ", "\n")),
        ("Metro, fares,,METRO,", ("Metro", "fares")),
        ("#地铁,#票价", ("地铁", "票价")),
        ("#早安，地铁#,票价", ("早安，地铁", "票价")),
        ("C#,F#", ("C#", "F#")),
        ("Acme, Inc., 10,000 steps,2023,2024", ("Acme, Inc.", "10,000 steps", "2023", "2024")),
        ("['a, b', \"it's\"]", ("a, b", "it's")),
        ('["\\u5730\\ud83d\\ude00"]', ("地😀",)),
        ("[]", ()),
        ("[视频]", ("[视频]",)),
    ],
)
def test_split_topics_separates_joined_topics(cell, topics):
    assert split_topics(cell) == topics


@pytest.mark.parametrize(
    ("columns", "row", "legacy_topics", "topics"),
    [
        (["text"], ["neutral #问&amp;答# #cats&amp;#dogs"], ["cats", "dogs", "问&amp;答"], ["cats", "dogs", "问&答"]),
        (["text", "topic"], ["neutral", "AT&amp;T; fares"], ["AT&amp", "T", "fares"], ["AT&T", "fares"]),
    ],
    ids=["hashtags", "column"],
)
def test_ingest_decodes_entities_in_topics_and_repairs_stored_ones(
    sqlite, write_csv, make_classifier, monkeypatch, columns, row, legacy_topics, topics
):
    def ingest_and_list_topics():
        ingest_files([path], sqlite, make_classifier(), IngestSettings(timezone="UTC"))
        return [topic.topic for topic in build_report(sqlite, ReportSettings()).topics]

    path = write_csv(["id", "time", *columns], [1, "2024-03-01", *row])
    with monkeypatch.context() as patch:
        patch.setattr(source, "decode_entities", str)
        assert ingest_and_list_topics() == legacy_topics
    if "topic" not in columns:
        assert build_report(sqlite, ReportSettings(topics=["问&答"])).selected == 1
    assert ingest_and_list_topics() == topics
    assert build_report(sqlite, ReportSettings(topics=list(map(html.escape, topics)))).selected == 1
