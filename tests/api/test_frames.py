import datasets
import numpy as np
import pandas
import polars
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sentkit
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions

FRAME_FACTORIES = {
    "pandas": pandas.DataFrame,
    "pandas nullable": lambda records: pandas.DataFrame(records).convert_dtypes(),
    "pandas categorical": lambda records: pandas.DataFrame(records).astype("category"),
    "polars": polars.DataFrame,
    "polars lazy": polars.LazyFrame,
    "arrow": pyarrow.Table.from_pylist,
    "dataset": datasets.Dataset.from_list,
    "records": list,
    "generator": iter,
}
RECORDS = [{"id": 7, "评论": "讨厌"}, {"id": 8, "评论": None}, {"id": 9, "评论": "I love this phone"}]


@pytest.fixture(scope="module")
def loaded_model(int8_model):
    return sentkit.load_model(int8_model.path)


def convert_to_records(frame):
    if isinstance(frame, pandas.DataFrame):
        frame = pyarrow.Table.from_pandas(frame, preserve_index=False)
    return (
        frame.to_dicts() if isinstance(frame, polars.DataFrame) else getattr(frame, "to_pylist", lambda: list(frame))()
    )


@pytest.mark.parametrize("kind", FRAME_FACTORIES)
@given(
    st.lists(
        st.tuples(st.sampled_from(["好吃", "nan", "None", " ", None]), st.sampled_from(["a", "None", None])), max_size=5
    )
)
def test_every_kind_of_frame_gives_the_rows_that_have_a_text_and_a_label(kind, rows):
    rows = [("first", "a"), *rows]
    posts = read_posts(FRAME_FACTORIES[kind]([{"Text": text, "标签": label} for text, label in rows]), ReadOptions())
    expected = [(text, label) for text, label in rows if text and text.strip() and label]
    assert list(zip(posts.texts, posts.labels["标签"], strict=True)) == expected


@pytest.mark.parametrize("kind", FRAME_FACTORIES)
def test_predict_frame_keeps_every_row_and_column(loaded_model, kind):
    records = convert_to_records(loaded_model.predict_frame(FRAME_FACTORIES[kind](RECORDS)))
    first, last = loaded_model.classify(["讨厌", "I love this phone"])
    assert [{key: record[key] for key in ("id", "评论")} for record in records] == RECORDS
    assert [record["predicted_label"] for record in records] == [first.label, None, last.label]
    assert [record["confidence_label"] for record in records] == pytest.approx(
        [first.confidence, None, last.confidence], abs=1e-6
    )
    assert [record["unscored_reason"] for record in records] == [None, "no text", None]


def test_predict_frame_keeps_a_repeated_index_and_leaves_its_argument_unchanged(loaded_model):
    frame = pandas.DataFrame({0: ["讨厌", "I love this phone"], 1: [1, 2]}, index=["x", "x"])
    scored = loaded_model.predict_frame(frame, text_column=0)
    assert (list(scored.index), list(frame.columns)) == (["x", "x"], [0, 1])
    assert list(scored.columns) == [0, 1, "predicted_label", "confidence_label", "predicted_语言", "confidence_语言"]
    assert scored["predicted_label"].tolist() == [result.label for result in loaded_model.classify(frame[0])]
    assert loaded_model.predict_frame(frame[:0], text_column=0).shape == (0, 6)


def test_a_datasets_class_labels_are_read_by_name():
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, -1, 0]}, features)
    assert read_posts(dataset.select([2, 1, 0]).with_format("numpy"), ReadOptions()).labels == {
        "label": ["bad", "good"]
    }


def test_integer_labels_with_gaps_are_named_as_integers():
    frame = pandas.DataFrame({"text": ["a", "b", "c"], "label": [0, np.nan, 1]})
    assert read_posts(frame, ReadOptions()).labels == {"label": ["0", "1"]}
    assert read_posts(frame, ReadOptions(label_map={0: "bad"})).labels == {"label": ["bad", "1"]}


def test_frames_and_files_can_be_combined(posts_file):
    posts = read_posts([pandas.DataFrame({"text": ["a"], "label": ["positive"]}), str(posts_file)], ReadOptions())
    assert (len(posts), posts.source) == (201, f"the DataFrame, {posts_file}")


@pytest.mark.parametrize(
    ("posts", "message"),
    [
        (pandas.DataFrame({"body_": ["a"]}), r"the DataFrame.*body_"),
        (pandas.DataFrame({"text": []}), "no rows"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns of one name"),
        (["good food", "so slow. " * 100], 'record: {"text"'),
        (["Good food. So slow."], 'record: {"text"'),
        (["absent.csv"], "absent.csv does not exist"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), "DatasetDict with the keys train"),
        ([("good", "positive")], "Item 0 of the posts is a tuple"),
        (None, "from a NoneType"),
    ],
)
def test_unusable_posts_are_rejected_with_the_cause(posts, message):
    with pytest.raises(sentkit.InputError, match=message):
        read_posts(posts, ReadOptions())


@pytest.mark.parametrize("kind", FRAME_FACTORIES)
def test_predict_frame_adds_details_on_request(loaded_model, kind):
    scored, unscored, _ = convert_to_records(loaded_model.predict_frame(FRAME_FACTORIES[kind](RECORDS), details=True))
    result = loaded_model.classify("讨厌")
    for head, prediction in result.heads.items():
        probabilities = {label: scored[f"probability_{head}_{label}"] for label in prediction.probabilities}
        assert probabilities == pytest.approx(prediction.probabilities, abs=1e-5)
    assert (scored["truncated"] is False, scored["release"]) == (True, result.release)
    assert (unscored["truncated"], unscored["release"], unscored["probability_label_positive"]) == (None, None, None)
