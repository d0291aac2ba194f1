import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sentkit.data.formats import MAX_BYTES_IN_MEMORY
from sentkit.data.labels import collect_labels
from sentkit.data.partition import partition_posts
from sentkit.data.posts import Posts, parse_table, read_posts
from sentkit.data.sampling import make_text_key, sample_posts, split_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.manifest import Head
from sentkit.runtime.tasks.labels import NO_LABEL

HEAD = Head(name="label", labels=["NEGATIVE", "POSITIVE"])


def read_csv(tmp_path, content, **options):
    (tmp_path / "posts.csv").write_text(content)
    return read_posts(tmp_path / "posts.csv", ReadOptions(**options), ["label"])


def test_collect_labels_merges_spellings():
    column = ["Pos.", "pos", "ｐｏｓ", "pos", "1.0", "1", "1", "", "very  bad", "very bad", "very bad"]
    assert collect_labels(column) == ("1", "pos", "very bad")


def test_read_posts_skips_rows_without_text_or_label(tmp_path, caplog):
    posts = read_csv(tmp_path, "text,Sentiment\na, Positive \n,negative\nb,\nc,negative\n")
    assert posts.encode_targets([HEAD]).tolist() == [[1], [0]]
    assert "1 rows with no text" in caplog.text
    assert "1 rows with no label" in caplog.text


def test_parse_table_counts_each_skipped_row_by_reason(tmp_path):
    (tmp_path / "joined.csv").write_text("text,label\na,x\n,\n\n ,x\n\ufefftext,label\nb,\ntext,y\n", encoding="utf-8")
    parsed = parse_table(open_table(tmp_path / "joined.csv", encoding="utf-8"), ReadOptions())
    assert (parsed.posts.texts, parsed.row_indices.tolist()) == (["a", "text"], [0, 4])
    assert parsed.skipped_counts == {"nothing in them": 2, "no text": 1, "the column names again": 1, "no label": 1}


@pytest.mark.parametrize(
    ("labels", "hint"),
    [
        (["negative", "postive"], "add label_map={'postive': 'POSITIVE'}. .* add label_map={'POSITIVE': 'postive'} "),
        (["neg", "pos"], "add label_map={'neg': 'NEGATIVE', 'pos': 'POSITIVE'}"),
        (["positive", "postive"], "Rename one with label_map={'postive': 'LABEL'}"),
        (["very bad"], "missing with label_map={'very bad': ''}"),
    ],
)
def test_unknown_label_error_suggests_the_similar_label(labels, hint):
    with pytest.raises(InputError, match=hint):
        Posts("", labels, {"label": labels}).encode_targets([HEAD])


def test_read_posts_concatenates_groups_and_warns_about_a_misspelt_label(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text,label,user\na,neutral,ann\nb,sad,\n")
    (tmp_path / "b.csv").write_text("User,text,label\n bob ,c,neural\nann,d,\n")
    posts = read_posts([tmp_path / "a.csv", tmp_path / "b.csv"], ReadOptions(group_column="user"))
    assert posts.groups == ["ann", "", "bob"]
    assert "label_map={'neural': 'neutral'}" in caplog.text


def test_split_posts_rejects_a_single_text_or_group():
    with pytest.raises(InputError, match="too few distinct texts"):
        split_posts(Posts("", ["same", "Same!"], {}), 0.1)
    with pytest.raises(InputError, match="Check group_column"):
        split_posts(Posts("", ["one", "two"], {}, ["ann", "ann"]), 0.1)


def test_unknown_label_is_rejected_until_it_is_mapped(tmp_path):
    content = "text,label\na,0\nb,neutral\n"
    with pytest.raises(InputError, match=r'"0" \(1 rows\), "neutral".*label_map='):
        read_csv(tmp_path, content).encode_targets([HEAD])
    assert read_csv(tmp_path, content, label_map={"0": "negative", "Neutral": ""}).encode_targets([HEAD]).tolist() == [
        [0]
    ]


def test_read_posts_rejects_an_oversized_file_before_parsing(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.write(b'text\n"never closed')
        file.truncate(MAX_BYTES_IN_MEMORY + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_posts(tmp_path / "big.csv", ReadOptions())


def test_encode_targets_marks_a_missing_label():
    assert Posts("", ["a", "b"], {"label": ["", "positive"]}).encode_targets([HEAD]).tolist() == [[NO_LABEL], [1]]


POSTS = st.lists(st.tuples(st.text("abAB ", min_size=1, max_size=4), st.sampled_from("xyz")), min_size=1).map(
    lambda rows: Posts("", [text for text, _ in rows], {"label": [label for _, label in rows]})
)


@given(POSTS, st.floats(0.05, 0.95), st.integers(0, 9))
def test_split_posts_keeps_every_post_and_keeps_duplicates_together(posts, fraction, seed):
    assume(len(set(partition_posts(posts, [1 - fraction, fraction], seed))) == 2)
    remaining, held_out = split_posts(posts, fraction, seed)
    assert remaining and held_out
    assert sorted(remaining.texts + held_out.texts) == sorted(posts.texts)
    assert not set(map(make_text_key, remaining.texts)) & set(map(make_text_key, held_out.texts))
    assert (remaining, held_out) == split_posts(posts, fraction, seed)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 100), st.integers(0, 9))
def test_sample_posts_keeps_the_class_proportions(sizes, count, seed):
    labels = [str(label) for label, size in enumerate(sizes) for _ in range(size)]
    sample = sample_posts(Posts("", [str(row) for row in range(len(labels))], {"label": labels}), count, seed)
    assert len(sample) == min(count, len(labels))
    for label, size in enumerate(sizes):
        assert abs(sample.labels["label"].count(str(label)) - len(sample) * size / len(labels)) <= 1


def test_sample_posts_covers_every_length_decile():
    sample = sample_posts(Posts("", ["x" * length for length in range(1, 101)], {}), 10)
    assert sorted((len(text) - 1) // 10 for text in sample.texts) == list(range(10))


@pytest.mark.parametrize(
    ("options", "parameter", "message"),
    [
        ({"text_column": "body"}, "text_column", 'text_column="body" is not in the list (columns: text, label, user).'),
        ({"label_columns": ["mood"]}, "label_columns", 'label_columns="mood" is not in the list'),
        ({"label_columns": ["label", "user"]}, "label_columns", "one column for each head, in this order: label."),
        ({"group_column": "author"}, "group_column", "Set group_column to one of these."),
        ({"group_column": "user"}, "group_column", 'group_column="user" is empty in every row of the list.'),
    ],
)
def test_column_error_names_the_api_parameter(options, parameter, message):
    with pytest.raises(ParameterError) as error_info:
        read_posts([{"text": "a", "label": "x", "user": None}], ReadOptions(**options), ["label"])
    assert error_info.value.parameter == parameter
    assert message in str(error_info.value)


def test_read_posts_skips_a_file_with_only_a_header_unless_all_files_are_empty(tmp_path, caplog):
    (tmp_path / "empty.csv").write_text("text,label\n")
    (tmp_path / "posts.csv").write_text("text,label\na,x\n")
    assert read_posts([tmp_path / "empty.csv", tmp_path / "posts.csv"], ReadOptions()).texts == ["a"]
    assert "empty.csv, which has no rows" in caplog.text
    with pytest.raises(InputError, match="has no rows"):
        read_posts([tmp_path / "empty.csv"] * 2, ReadOptions())
