from types import SimpleNamespace

import pytest

from sentkit.data.aspects import iter_inputs
from sentkit.data.posts import Posts, read_posts, read_posts_leniently
from sentkit.data.probes import make_probe_inputs, make_probe_texts
from sentkit.data.sampling import make_text_key, sample_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.stored_splits import read_stored_split
from sentkit.runtime.aspects import TextPair, get_aspect, get_text
from sentkit.runtime.errors import InputError
from sentkit.runtime.limits import MAX_ASPECT_BYTES
from sentkit.runtime.manifest import AspectSettings, Head, Manifest, TextSettings

HEADS = (
    Head(name="topics", labels=["a", "b"], task="multilabel"),
    Head(name="text", labels=["score"], task="regression"),
)
SETS = "text,topics\nx,\"['a', 'b']\"\n"
SCORES = "text,valence\n" + "".join(f"x,0.{index}1\n" for index in range(6))


def make_manifest(aspect_column):
    aspect = aspect_column and AspectSettings(column=aspect_column, separator_id=2)
    return Manifest(base="base", heads=HEADS, text=TextSettings(tokenizer_sha256="", max_length=8, aspect=aspect))


@pytest.fixture
def read_files(tmp_path):
    def read_contents(*contents, model=(), **options):
        paths = [tmp_path / f"{index}.csv" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content, encoding="utf-8")
        return read_posts(paths, ReadOptions(**options), model)

    return read_contents


def test_tasks_select_the_label_columns_unless_others_are_named(read_files):
    content = "text,label,Stars,topics\nx,good,4,a|b\n"
    posts = read_files(content, tasks={"stars": "regression", "4": "multilabel"})
    assert posts.labels == {"Stars": ["4.0"], "topics": ['["a", "b"]']}
    posts = read_files(content, label_columns=["label", "3"], tasks={"stars": "regression"})
    assert posts.tasks == {"label": "multiclass", "Stars": "regression"}
    with pytest.raises(InputError, match=r"names none of the label columns \(label\)"):
        read_files(content, label_columns=["label"], tasks={"stars": "regression"})
    with pytest.raises(InputError, match=r"^tasks=\{'mood': 'regression'\} names a column that is not in"):
        read_files(content, tasks={"label": "multiclass", "mood": "regression"})


def test_the_only_other_column_is_found_if_it_has_sets_or_scores(read_files):
    assert read_files(SCORES).tasks == {"valence": "regression"}
    assert read_files("ID,text,topics\n1,x,\"['a', 'b']\"\n").tasks == {"topics": "multilabel"}
    for content in ("text,user\nx,ann\ny,bob\n", "text,user,topics\nx,ann,\"['a', 'b']\"\n"):
        with pytest.raises(InputError, match=r"columns: text, user.*Set label_columns"):
            read_files(content)


def test_each_file_may_have_only_some_of_the_named_columns(read_files, caplog):
    tasks = {"topics": "multilabel", "valence": "regression"}
    posts = read_files(SETS, SCORES, tasks=tasks)
    assert (posts.labels["topics"][:2], posts.labels["valence"][:2]) == (['["a", "b"]', ""], ["", "0.01"])
    assert '0.csv has no column "valence"' in caplog.text
    assert read_files(SCORES, model=posts, tasks=tasks).tasks == {"valence": "regression"}
    with pytest.raises(InputError, match="repeat it for each column"):
        read_files(SETS, SCORES)


def test_files_must_agree_on_the_task(read_files):
    assert read_files("text,label\nx,['a']\n", SETS.replace("topics", "label")).labels["label"][0] == '["a"]'
    assert read_files(SCORES, "text,valence\nx,0.5\n").tasks == {"valence": "regression"}
    with pytest.raises(InputError, match=r"0\.csv imply the task regression, .*1\.csv imply multiclass"):
        read_files(SCORES, "text,valence\nx,4\n")
    assert read_files("text,valence\nx,4\n", model=read_files(SCORES)).labels == {"valence": ["4.0"]}


@pytest.mark.parametrize(("name", "option"), [("brand", "Brand"), ("类别", "类别"), ("comment", "comment"), ("b", "1")])
def test_the_aspect_column_is_not_detected_as_the_text_or_the_label(read_files, caplog, name, option):
    posts = read_files(f"{name},tweet,sentiment\n A ,x,good\n,y,bad\n{name},tweet,sentiment\n", aspect_column=option)
    assert (posts.inputs, posts.labels, posts.aspect_column) == ([("x", "A")], {"sentiment": ["good"]}, name)
    assert "Skipped 1 rows with no aspect" in caplog.text


@pytest.mark.parametrize(
    ("aspect", "options", "message"),
    [
        ("", {}, "is empty in every row"),
        ("好" * (MAX_ASPECT_BYTES // 3 + 1), {}, "Row 1 of .* has an aspect of 258 bytes"),
        ("A", {"aspect_column": "text"}, "is the text column"),
        ("A", {"aspect_column": "target"}, 'aspect_column="target" is not in'),
        ("A", {"label_columns": ["brand"]}, "names a label column"),
        ("A", {"model": make_manifest(None)}, "trained without aspects"),
        ("A", {"model": make_manifest("2"), "aspect_column": None}, 'takes an aspect .* "2" is not in'),
    ],
    ids=["empty", "oversized", "text", "absent", "label", "model-without", "model-with"],
)
def test_an_invalid_aspect_column_is_rejected(read_files, aspect, options, message):
    with pytest.raises(InputError, match=message):
        read_files(f"text,brand,label\nx,{aspect},good\n", **{"aspect_column": "brand", **options})


def test_lenient_reading_keeps_the_models_aspects_when_labels_do_not_parse():
    records = [{"text": "x", "brand": "A", "topics": {"a": 1}}]
    posts = read_posts_leniently(records, ReadOptions(), make_manifest("brand"))
    assert (posts.inputs, posts.labels) == ([("x", "A")], {})


def test_iter_inputs_yields_a_value_for_every_row():
    table = open_table([{"text": "x", "brand": " A"}, {"text": "y"}, {"text": "z", "brand": ["A"]}])
    assert list(iter_inputs(table, 1)) == [("x", "A"), ("y", ""), None]
    assert list(iter_inputs(table, None)) == ["x", "y", "z"]


def test_samples_and_keys_distinguish_aspects():
    assert len({make_text_key(item) for item in ("a b", TextPair("a", "b"), TextPair("A ", "B"))}) == 2
    assert sample_posts(Posts("", ["x"] * 3, {}, aspects=["A", "a", "B"]), 9).aspects == ["A", "B"]


def test_probe_inputs_have_aspects_only_for_a_model_that_takes_them():
    pairs = make_probe_inputs(2, make_manifest("brand").text)
    assert list(map(get_text, pairs)) == make_probe_inputs(2, make_manifest(None).text) == make_probe_texts(2)
    assert all(map(get_aspect, pairs))


@pytest.mark.parametrize("aspect_column", [None, "brand", "topics"])
def test_a_stored_split_keeps_aspects_and_tasks(tmp_path, aspect_column):
    labels, tasks = {"topics": ["[]", ""], "text": ["", "0.5"]}, {head.name: head.task for head in HEADS}
    posts = Posts(
        str(tmp_path / "valid.jsonl"), ["x", "y"], labels, None, aspect_column and ["A", "B"], tasks, aspect_column
    )
    posts.write_file(tmp_path / "valid.jsonl")
    model_directory = SimpleNamespace(path=tmp_path, manifest=make_manifest(aspect_column))
    assert read_stored_split(model_directory, "valid.jsonl") == posts
