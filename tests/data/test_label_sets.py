import json

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.heads import make_head
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head
from sentkit_client import ModelInfo

MULTILABEL = {"label": "multilabel"}


def read_column(cells, model=(), **options):
    records = [{"text": "a", "label": cell} for cell in cells]
    return read_posts(records, ReadOptions(**options), model, labels_required=False)


def get_sets(posts):
    assert posts.tasks == MULTILABEL
    return [json.loads(cell) if cell else None for cell in posts.labels["label"]]


def make_model(*labels):
    return ModelInfo({"label": labels}, "release", 1, 1, tasks=MULTILABEL)


@pytest.mark.parametrize(
    "cell",
    [
        *(["好", "awe"], ("好", "awe", "AWE", "awe"), {"好", "awe"}, np.array(["好", "awe"]), ["awe", None, "好"]),
        *('["\\u597d", "awe"]', "['好', 'awe']", "['好' 'awe']", "('好', 'awe')", "{'好', 'awe'}"),
        *("[np.str_('好'), np.str_('awe')]", "[好, awe]", "{好,awe}"),
    ],
    ids=lambda cell: cell if isinstance(cell, str) else type(cell).__name__,
)
def test_a_list_of_several_labels_implies_multilabel(cell):
    assert get_sets(read_column([cell, "[]", None, "", "NULL"])) == [["awe", "好"], [], None, None, None]


def test_an_arrow_list_column_implies_multilabel():
    frame = pyarrow.table({"text": ["a", "b", "c"], "topics": [[4, 27], [], None]})
    posts = read_posts(frame, ReadOptions())
    assert (posts.tasks, posts.labels) == ({"topics": "multilabel"}, {"topics": ['["27", "4"]', "[]"]})


def test_lists_of_at_most_one_label_or_renamed_combinations_stay_multiclass():
    assert read_column([["a"], ["b", "b"], []]).labels == {"label": ["a", "b", ""]}
    assert read_column([["a"], ["a", "b"]], label_map={"a,b": "c"}).labels == {"label": ["a", "c"]}


@given(
    st.lists(st.sets(st.sampled_from(["a", "b c", "好", "4", "27"])), max_size=6),
    st.sampled_from([",", ", ", ";", " | ", "，", "；", "、", "｜", "\n"]),
)
def test_joined_labels_are_split_and_an_empty_cell_is_the_empty_set(label_sets, separator):
    label_sets = [["4", "a"], *map(sorted, label_sets)]
    assert get_sets(read_column(map(separator.join, label_sets), tasks=MULTILABEL)) == label_sets


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3 17", "5"], [["17", "3"], ["5"]]),
        (["joy", "awe", "joy awe", "joy calm"], [["joy"], ["awe"], ["awe", "joy"], ["calm", "joy"]]),
        (["a", "b", "a/b"], [["a"], ["b"], ["a", "b"]]),
        (["lost bag", "bag", "food#price"], [["lost bag"], ["bag"], ["food#price"]]),
        (["a", "b", "a b", "a,b,"], [["a"], ["b"], ["a b"], ["a", "b"]]),
        (["food, drink|seat", "seat，crew"], [["food, drink", "seat"], ["crew", "seat"]]),
        (["a,b", None, "NA", "a,NA"], [["a", "b"], [], None, ["a"]]),
        (["", None], [None, None]),
        ([[0, 1, 1], [0, 0, 0], "[1. 0. 0.]"], [["1", "2"], [], ["0"]]),
    ],
)
def test_cells_are_read_by_the_evidence_of_their_column(cells, expected):
    assert get_sets(read_column(cells, tasks=MULTILABEL)) == expected


def test_ambiguous_cells_are_rejected():
    cells = ["a", "b", "a b", "lost bag a", "lost bag"]
    with pytest.raises(InputError, match=r'"lost" and "bag" occur only side by side.*label_map=\{.lost.: .lost.\}'):
        read_column(cells, tasks=MULTILABEL)
    assert get_sets(read_column(cells, tasks=MULTILABEL, label_map={"lost": "lost"}))[-1] == ["bag", "lost"]
    with pytest.raises(InputError, match="lists of probabilities"):
        read_column([[0.2, 0.8], [1.0, 0.0]])


@pytest.mark.parametrize(("cell", "is_number"), [("4,27", True), ("0,050", True), ("4,27,3", False), ("4|5", False)])
def test_joined_labels_without_a_task_are_rejected_with_the_option(cell, is_number):
    with pytest.raises(InputError, match=r"tasks=\{'label': 'multilabel'\}") as error_info:
        read_column([cell, "4"])
    assert ("'regression'" in str(error_info.value)) == is_number


def test_label_map_applies_to_each_item_and_spellings_are_one_label():
    posts = read_column(["0,Joy", "joy,JOY.,skip", "skip", "joy,x"], tasks=MULTILABEL, label_map={"0": "x", "skip": ""})
    head = make_head(posts, "label")
    assert [label.lower() for label in head.labels] == ["joy", "x"]
    assert posts.encode_targets([head]).tolist() == [[1, 1], [1, 0], [0, 0], [1, 1]]


def test_a_model_supplies_the_task_and_labels_that_are_not_split():
    model = make_model("lost bag", "lost", "bag", "x, y", "NA")
    assert get_sets(read_column(["lost bag", "x, y", "NA", ""], model)) == [["lost bag"], ["x, y"], ["NA"], []]
    assert get_sets(read_column(["lost NA"], model)) == [["lost", "NA"]]
    with pytest.raises(InputError, match='head "label" is multilabel'):
        read_column(["1"], model, tasks={"label": "regression"})


def test_unknown_items_are_named_with_their_row_counts():
    head = Head(name="label", labels=["anger", "joy"], task="multilabel")
    with pytest.raises(InputError, match=r""""angre" \(2 rows\)\. .*label_map=\{'angre': 'anger'\}"""):
        read_column([["angre", "joy"], ["angre"]]).encode_targets([head])


def read_label_studio(tmp_path, *tasks):
    def make_annotation(choices):
        return {"result": [{"from_name": "topic", "value": {"choices": list(choices)}}] if choices else []}

    records = [{"data": {"text": "a"}, "annotations": list(map(make_annotation, task))} for task in tasks]
    (tmp_path / "export.json").write_text(json.dumps(records))
    return read_posts(tmp_path / "export.json", ReadOptions(), labels_required=False)


def test_label_studio_choices_are_sets_by_majority(tmp_path):
    posts = read_label_studio(tmp_path, ["ab"], ["a"], [""], [], ["ab", "bc", "b"])
    assert get_sets(posts) == [["a", "b"], ["a"], [], None, ["b"]]


def test_label_studio_annotators_who_disagree_do_not_imply_multilabel(tmp_path):
    with pytest.raises(InputError, match="each annotator chose one"):
        read_label_studio(tmp_path, ["a"], ["a", "b"])
