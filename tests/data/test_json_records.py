import gzip
import json

import pandas
import pytest

from sentkit.data.posts import read_posts
from sentkit.data.records import MAX_SPARSE_KEYS
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.runtime.errors import InputError

TEXTS, LABELS = ["汤很鲜 €5", "the lift is broken"], ["good", "bad"]
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
FRAME = pandas.DataFrame(RECORDS)
WHOLE_TEXT = "a fine start, and then a dreadful ending"
TRUNCATED_TWEET = {"text": "a fine start…", "extended_tweet": {"full_text": WHOLE_TEXT}}
RETWEET = {"id": "8", "text": "RT @ann: a fine…", "referenced_tweets": [{"type": "retweeted", "id": "7"}]}
INCLUDES = {"tweets": [{"id": "7", "text": WHOLE_TEXT}]}


def format_lines(*documents):
    return "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in documents)


def make_annotation(choice, control="mood", **fields):
    return {"result": [{"from_name": control, "value": {"choices": [choice]}}], **fields}


def make_task(text, *annotations):
    return {"id": 1, "data": {"text": text, "label": "stale"}, "annotations": annotations}


@pytest.fixture
def write_json(tmp_path):
    def write_file(content, name="posts.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else format_lines(content), encoding="utf-8")
        return tmp_path / name

    return write_file


LAYOUTS = {
    **{orient: FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table", "records")},
    "lists": FRAME.to_dict("list"),
    "nested": {"owner": {"name": "ann"}, "tags": [{"name": "x"}], "result": {"items": RECORDS}},
    "pages": format_lines({"page": 1, "items": RECORDS[:1]}, {"page": 2}, {"page": 3, "items": RECORDS[1:]}),
    "envelopes": format_lines(*({"data": record} for record in RECORDS)),
    "indented": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "concatenated": "\ufeff".join(map(format_lines, RECORDS)),
    "javascript": f"var posts = {json.dumps(RECORDS)};\n",
    "doccano": format_lines(
        *({**record, "label": [record["label"]]} for record in RECORDS), {"text": "x", "label": []}
    ),
    "label-studio": [
        make_task(TEXTS[0], make_annotation("good"), make_annotation("good"), make_annotation("x", was_cancelled=True)),
        make_task(TEXTS[1], make_annotation("good"), make_annotation("bad", ground_truth=True)),
        make_task("not annotated"),
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_posts_reads_each_json_layout(write_json, layout):
    posts = read_posts(write_json(LAYOUTS[layout]), ReadOptions())
    assert (posts.texts, posts.labels) == (TEXTS, {"label": LABELS})


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_open_table_keeps_a_pandas_index_unless_it_is_the_default(write_json, orient):
    assert open_table(write_json(FRAME.to_json(orient=orient))).columns == ["text", "label"]
    table = open_table(write_json(FRAME.set_axis(["p9", "p4"]).to_json(orient=orient)))
    assert (table.columns[0], [row[0] for row in table.iter_rows()]) == ("index", ["p9", "p4"])


@pytest.mark.parametrize(
    ("content", "listing", "text_column"),
    [
        ([{"doc": record} for record in RECORDS], "doc.text", "doc.text"),
        ({"cards": [{"blog": record} for record in RECORDS]}, "cards.blog.text", "cards.blog.text"),
        ({"train": RECORDS, "test": RECORDS[:1]}, "train.text, test.text", "train.text"),
        ({"message": "ok", "rows": RECORDS}, "message, rows.text", "rows.text"),
        (FRAME.rename(columns={"text": "prose"}).to_json(), "prose, label", "prose"),
        (FRAME.rename(columns={"text": "prose"}).to_json(orient="index"), "prose, label", "prose"),
        ([{"data.text": text, "data.label": label} for text, label in FRAME.values], "data.text", "data.text"),
    ],
)
def test_text_column_error_lists_a_name_that_works(write_json, content, listing, text_column):
    path = write_json(content)
    with pytest.raises(InputError, match=rf"[( ]{listing}\)"):
        open_table(path)
    posts = read_posts(path, ReadOptions(text_column=text_column))
    assert (posts.texts, posts.labels) == (TEXTS, {"label": LABELS})


def test_dotted_names_select_labels_and_groups_in_files_and_frames(write_json):
    records = [{"user": {"id": 5, "age": 30}, "text": "a", "meta": {"gold": {"mood": "good"}}}]
    for source in (write_json(records), records):
        posts = read_posts(source, ReadOptions(label_columns=["meta.gold.mood"], group_column="user.id"))
        assert (posts.texts, posts.labels, posts.groups) == (["a"], {"meta.gold.mood": ["good"]}, ["5"])
        with pytest.raises(InputError, match=r"label_columns=\['meta.gold'\]"):
            read_posts(source, ReadOptions(label_columns=["meta"]))


def test_open_table_keeps_each_value_of_a_record_once(write_json):
    record = {"text": "a", "user": {"id": 5}, "replies": [{"text": "b"}]}
    assert list(open_table(write_json(record)).iter_rows()) == [list(record.values())]
    table = open_table(write_json([{"id": 1, "data": {"id": 2, "text": "a", "geo": {"x": 3}}}, {"data": "gone"}]))
    assert table.columns == ["id", "data.id", "text", "geo", "data"]
    assert list(table.iter_rows()) == [[1, 2, "a", {"x": 3}, None], [None, None, None, None, "gone"]]
    table = open_table(write_json([{"shop": "north", "reviews": RECORDS[:1]}]))
    assert (table.columns, list(table.iter_rows())) == (["text", "label", "parent.shop"], [[TEXTS[0], "good", "north"]])


def test_open_table_reads_a_twitter_archive(write_json):
    tweets = [{"tweet": {"id_str": "7", "created_at": "2024-01-02", "full_text": "a = b"}}]
    table = open_table(write_json(f"window.YTD.tweets.part0 = {json.dumps(tweets, indent=2)}", "tweets.txt"))
    assert (table.columns, list(table.iter_texts())) == (["id_str", "created_at", "full_text"], ["a = b"])


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ([TRUNCATED_TWEET], [WHOLE_TEXT]),
        ([{"text": "RT @ann: a…", "retweeted_status": TRUNCATED_TWEET}], [f"RT @ann: {WHOLE_TEXT}"]),
        ([{"full_text": "RT @ann: a…", "retweeted_status": {"full_text": WHOLE_TEXT}}], [f"RT @ann: {WHOLE_TEXT}"]),
        ([{"id_str": "1", "text": "a"}, {"id_str": "2", "full_text": "b"}], ["a", "b"]),
        ([{"text": "同意", "retweeted_status": {"text": WHOLE_TEXT}}], ["同意"]),
        ([{"data": [RETWEET, {"text": "b"}], "includes": INCLUDES}], [f"RT @ann: {WHOLE_TEXT}", "b"]),
        ([{"data": RETWEET, "includes": INCLUDES}], [f"RT @ann: {WHOLE_TEXT}"]),
        ([{"data": [RETWEET], "includes": {}}], [RETWEET["text"]]),
        ([{**RETWEET, "referenced_tweets": [{"type": "retweeted", "text": WHOLE_TEXT}]}], [f"RT @ann: {WHOLE_TEXT}"]),
        ([{**RETWEET, "referenced_tweets": [{"type": "quoted", "text": WHOLE_TEXT}]}], [RETWEET["text"]]),
        ([{"text": "a…", "note_tweet": {"text": WHOLE_TEXT}}], [WHOLE_TEXT]),
    ],
)
def test_open_table_reads_a_tweets_whole_text(write_json, documents, expected):
    for copy_count in (1, 2):
        assert list(open_table(write_json(format_lines(*documents * copy_count))).iter_texts()) == expected * copy_count


def test_open_table_limits_sparse_keys_but_not_dense_ones(write_json):
    keys = [f"k{index}" for index in range(MAX_SPARSE_KEYS)]
    assert open_table(write_json([{"text": "a", **dict.fromkeys(keys)}] * 20)).row_count == 20
    records = [{"text": "a", key: 1} for key in keys]
    for source in (write_json(format_lines(*records)), records):
        with pytest.raises(InputError, match=f"limit of {MAX_SPARSE_KEYS} distinct keys"):
            open_table(source)
    assert open_table(write_json([{"text": "a", "extra": {key: 1}} for key in keys])).columns == ["text", "extra"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FRAME.to_json(orient="values"), 'orient="records"'),
        ('{"columns": ["text"], "data": [["a", "b"]]}', "a value for each"),
        ('{"items": [{"text": "a"}, "b"]}', '"items" in .* must be a list of JSON objects'),
        ('{"text": ' + "[" * 100_000, "too deeply nested"),
        ('{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "line 3: not valid JSON"),
        ([make_task("a", make_annotation("good"), make_annotation("bad"))], 'several labels.*"bad,good"'),
    ],
    ids=range(6),
)
def test_read_posts_rejects_invalid_json_with_the_cause(write_json, content, message):
    with pytest.raises(InputError, match=message):
        read_posts(write_json(content), ReadOptions())


def test_open_table_reads_compressed_nested_json(tmp_path):
    (tmp_path / "posts.json.gz").write_bytes(gzip.compress(json.dumps({"items": RECORDS}, indent=1).encode()))
    assert list(open_table(tmp_path / "posts.json.gz").iter_texts()) == TEXTS
