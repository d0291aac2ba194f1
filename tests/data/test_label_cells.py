import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.formulas import escape_formula, unescape_formula
from sentkit.data.labels import collect_labels
from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.writer import write_rows
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head

CLASS_LABEL = {"names": ["bad", "good"], "_type": "ClassLabel"}


def read_labels(cells, heads=(), **options):
    records = [{"text": "a", "label": cell} for cell in cells]
    return read_posts(records, ReadOptions(**options), heads, labels_required=False).labels["label"]


def write_dataset(path, cells, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"] * len(cells), "label": cells}, metadata=metadata), path)
    return path


def test_null_words_are_missing_labels(caplog):
    assert read_labels(["NULL", " nan", "#N/A", "\\N", "NA", "<NA>"]) == [""] * 6
    assert "label_map={'NA': 'NA'}" in caplog.text
    assert read_labels(["None", "none", "-1", "nat"]) == ["None", "none", "-1", "nat"]


def test_a_label_map_or_a_model_keeps_a_null_word_or_a_combination_as_a_class():
    cells = ["NA", "NULL", "x", "y", "x,y"]
    assert read_labels(cells, label_map={"NA": "NA", "x,y": "x,y"}) == ["NA", "", "x", "y", "x,y"]
    assert read_labels(cells, {"label": ["na", "x", "y", "x,y"]}) == ["NA", "", "x", "y", "x,y"]


def test_notations_of_one_value_are_one_class():
    cells = ["+1", "1.0", "TRUE", "1", "-0.0", "false", "0", "−1.0", "-1", "1.1", "1.10"]
    assert collect_labels(cells) == ("-1", "0", "1", "1.1", "1.10")
    assert read_labels(["+1", True, 1.0, -1], label_map={"1": "up"}) == ["up", "up", "up", "-1"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["False", "True"], [1, 1, 1]), (["+1", "1", "true"], [0, 1, 2])],
    ids=["value", "spelling"],
)
def test_encode_targets_matches_a_models_spelling_before_its_value(labels, expected):
    posts = Posts("", ["a"] * 3, {"label": ["+1", "1.0", "true"]})
    assert posts.encode_targets([Head(name="label", labels=labels)])[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "cell", ["3,17", "3 17", "joy, fear", "joy|awe", "joy;fear", "joy#fear", "joy、fear", "['awe', 'calm']", ["awe", 2]]
)
def test_several_labels_in_a_cell_are_rejected_until_they_are_mapped(cell):
    with pytest.raises(InputError, match="1 rows have several labels") as error_info:
        read_labels(["joy", "fear", cell], tasks={"label": "multiclass"})
    combination = str(error_info.value).split('such as "')[1].split('"')[0]
    assert read_labels(["joy", "fear", cell], label_map={combination: "joy"}) == ["joy", "fear", "joy"]


def test_a_label_can_contain_a_comma_or_a_space():
    cells = [
        "good",
        "good, but slow",
        "very good",
        "very",
        "好",
        "好，但是慢",
        "1,000",
        "5 stars",
        "C#",
        "[泪]",
        "good#food",
    ]
    assert read_labels(cells) == cells


def test_a_list_of_one_label_is_that_label():
    assert read_labels([["it's ok"], [], [3], '["好"]', "['a, b']", "[]"]) == ["it's ok", "", "3", "好", "a, b", ""]


@pytest.mark.parametrize(
    ("cells", "feature", "expected"),
    [
        ([1, -1, 0], CLASS_LABEL, ["good", "", "bad"]),
        ([[1], [], None], {"feature": CLASS_LABEL, "_type": "List"}, ["good", "", ""]),
        ([[0]], [CLASS_LABEL], ["bad"]),
        ([1, -1], {"dtype": "int64", "_type": "Value"}, ["1", "-1"]),
        (["up"], CLASS_LABEL, ["up"]),
    ],
)
def test_parquet_class_labels_are_read_by_name_and_written_as_ids(tmp_path, cells, feature, expected):
    table = open_table(write_dataset(tmp_path / "input.parquet", cells, feature))
    write_rows(tmp_path / "output.parquet", table.columns, table.iter_rows, table)
    assert pyarrow.parquet.read_table(tmp_path / "output.parquet")["label"].to_pylist() == cells
    for name in ("input.parquet", "output.parquet"):
        assert read_posts(tmp_path / name, ReadOptions(), labels_required=False).labels == {"label": expected}


@pytest.mark.parametrize(("cells", "feature"), [([1, 0], CLASS_LABEL), ([1, 0], None), ([[1], [0]], [CLASS_LABEL])])
def test_write_rows_stores_renamed_parquet_labels_as_strings(tmp_path, cells, feature):
    table = open_table(write_dataset(tmp_path / "input.parquet", cells, feature))
    write_rows(tmp_path / "output.parquet", table.columns, lambda: iter([["a", "great"], ["b", None]]), table)
    assert list(open_table(tmp_path / "output.parquet").iter_rows()) == [["a", "great"], ["b", None]]


@given(st.text("'=+-@(1a \t", max_size=6))
def test_unescape_formula_undoes_escape_formula(cell):
    assert unescape_formula(escape_formula(cell)) == cell


def test_unescape_formula_keeps_an_apostrophe_before_other_text():
    cells = ["'tis fine", "'-1", "'@ann hello'", "'"]
    assert list(map(unescape_formula, cells)) == cells


@pytest.mark.parametrize("name", ["posts.csv", "posts.tsv"])
def test_open_table_removes_only_the_apostrophes_that_write_rows_added(tmp_path, name):
    columns, rows = ["text", "=note"], [["=_= so tired", "- late"], ["'=_=' typed", "'tis"], ["+1 to this", "a"]]
    write_rows(tmp_path / name, columns, lambda: iter(rows))
    table = open_table(tmp_path / name)
    assert (table.columns, list(table.iter_rows())) == (columns, rows)
