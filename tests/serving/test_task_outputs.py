"""Predictions for files, frames and arguments by a model with aspects and a head of each task."""

import csv
import json

import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from scipy.special import logit

import sentkit
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.runtime.errors import InputError
from sentkit.serving.explain import explain
from sentkit.serving.files import predict_files
from sentkit.serving.frames import predict_frame
from sentkit_client import ModelInfo

ROWS = [
    {"text": "good food and a bad view", "brand": "food", "other": "view"},
    {"text": "good food and a bad view", "brand": "view", "other": "view"},
    {"text": "nothing at all", "brand": "view", "other": "food"},
    {"text": "good", "brand": " ", "other": "food"},
    {"text": "good", "brand": "a" * 257, "other": "food"},
]
EXPECTED_COLUMNS = {
    "predicted_topics": [["food"], ["view"], [], None, None],
    "predicted_rating": [2.5e-8, 1.5e-8, -1e-8, None, None],
    "unscored_reason": [None, None, None, "no aspect", "aspect over 256 bytes"],
}


class FakeClassifier:
    """Predicts the aspect as the topic if the text names it, and a tiny score that adds up the words."""

    def __init__(self, max_call_count=100):
        self.inputs, self._max_call_count = [], max_call_count

    def info(self):
        heads, tasks = (
            {"topics": ("food", "view"), "rating": ("score",)},
            {"topics": "multilabel", "rating": "regression"},
        )
        return ModelInfo(heads, "r1", 8, 100, tasks=tasks, aspect_column="brand")

    def classify(self, texts):
        if (max_call_count := self._max_call_count - 1) < 0:
            raise KeyboardInterrupt
        self.inputs, self._max_call_count = [*self.inputs, *texts], max_call_count
        labels, outputs = [], []
        for text, aspect in texts:
            topics = [aspect] * (aspect in text)
            score = 1e-8 * (2.5 * ("good" in text) - (aspect == "view"))
            labels.append([json.dumps(topics), f"{score:.6g}"])
            outputs.append([*(0.75 if name in topics else 0.125 for name in ("food", "view")), score])
        return self.info().build_results(labels, outputs, [False] * len(texts), 0)


@pytest.fixture
def posts_path(tmp_path):
    (path := tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return path


@pytest.fixture(scope="module")
def model(mixed_model):
    return sentkit.load_model(mixed_model.path, threads=1)


def select_columns(rows):
    return {name: [row[name] for row in rows] for name in EXPECTED_COLUMNS}


def read_jsonl(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv", ".tsv"])
def test_output_file_has_label_sets_and_scores_that_sentkit_reads_back(posts_path, suffix):
    path = posts_path.with_name(f"output{suffix}")
    predict_files(FakeClassifier(), posts_path, path, details=True)
    if suffix in (".csv", ".tsv"):
        rows = list(csv.DictReader(path.read_text().splitlines(), delimiter="," if suffix == ".csv" else "\t"))
        assert [row["predicted_topics"] for row in rows] == ['["food"]', '["view"]', "[]", "", ""]
    else:
        rows = read_jsonl(path) if suffix == ".jsonl" else pyarrow.parquet.read_table(path).to_pylist()
        assert select_columns(rows) == EXPECTED_COLUMNS
    assert [name for name in rows[0] if name.endswith(("topics", "rating", "food", "score"))] == [
        *("predicted_topics", "confidence_topics", "predicted_rating", "probability_topics_food")
    ]
    tasks = {"predicted_topics": "multilabel", "predicted_rating": "regression"}
    labels = read_posts(path, ReadOptions(label_columns=list(tasks), tasks=tasks)).labels
    assert labels["predicted_topics"][:3] == ['["food"]', '["view"]', "[]"]
    assert list(map(float, labels["predicted_rating"][:3])) == EXPECTED_COLUMNS["predicted_rating"][:3]


@pytest.mark.parametrize("make_frame", [list, polars.DataFrame, pyarrow.Table.from_pylist, pandas.DataFrame])
def test_frame_gets_label_sets_and_scores(make_frame):
    frame = predict_frame(FakeClassifier(), make_frame(ROWS))
    table = pyarrow.Table.from_pylist(frame) if isinstance(frame, list) else pyarrow.table(frame)
    assert select_columns(table.to_pylist()) == EXPECTED_COLUMNS


def test_column_of_empty_label_sets_is_a_list_of_strings(tmp_path):
    (tmp_path / "posts.jsonl").write_text(json.dumps(ROWS[2]))
    predict_files(FakeClassifier(), tmp_path / "posts.jsonl", tmp_path / "output.parquet")
    assert polars.read_parquet(tmp_path / "output.parquet").schema["predicted_topics"] == polars.List(polars.String)


def test_rerun_resumes_with_the_same_aspects_and_starts_again_with_others(posts_path, monkeypatch):
    def classify_file(classifier, **arguments):
        predict_files(classifier, posts_path, posts_path.with_name("output.jsonl"), **arguments)
        return [aspect for _, aspect in classifier.inputs]

    monkeypatch.setattr("sentkit.serving.bulk._CHUNK_ROWS", 1)
    with pytest.raises(KeyboardInterrupt):
        classify_file(FakeClassifier(max_call_count=1))
    assert classify_file(FakeClassifier()) == ["view", "view"]
    assert select_columns(read_jsonl(posts_path.with_name("output.jsonl"))) == EXPECTED_COLUMNS
    assert classify_file(FakeClassifier(), aspect_column="brand") == []
    assert classify_file(FakeClassifier(), aspect_column="other") == [row["other"] for row in ROWS]
    assert classify_file(FakeClassifier(), aspect="food") == ["food"] * 5
    assert classify_file(FakeClassifier(), aspect="view") == ["view"] * 5


def test_file_without_the_aspect_column_is_rejected_before_any_prediction(posts_path, tmp_path):
    (tmp_path / "second.csv").write_text("id,text\n1,good\n")
    with pytest.raises(InputError, match=r'its column "brand" is not in .*second\.csv'):
        predict_files(classifier := FakeClassifier(), [posts_path, tmp_path / "second.csv"], tmp_path / "output")
    assert classifier.inputs == []


@pytest.mark.parametrize(
    ("takes_aspects", "options", "message"),
    [
        (True, ["good"], "takes an aspect with each text. Set --aspect"),
        (True, ["good", "--aspect", " "], "--aspect ' ' is invalid"),
        (True, ["good", "--aspect", "a" * 257], "has 257 bytes"),
        (True, ["good", "--aspect-column", "brand"], "--aspect-column goes with --input"),
        (True, ["--input", "FILE", "--aspect", "a", "--aspect", "b"], "give one --aspect"),
        (True, ["--input", "FILE", "--aspect", "a", "--aspect-column", "brand"], "exclude each other"),
        (True, ["--input", "FILE", "--aspect-column", "text"], "is the text column"),
        (False, ["good", "--aspect", "food"], "--aspect food does not apply"),
        (
            False,
            ["--input", "FILE", "--aspect-column", "brand"],
            "--aspect-column brand does not apply",
        ),
    ],
    ids=range(9),
)
def test_predict_rejects_invalid_aspect_options(cli, model, int8_model, posts_path, takes_aspects, options, message):
    options = [posts_path if option == "FILE" else option for option in options]
    result = cli("predict", "--model", model.path if takes_aspects else int8_model.path, *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_predict_prints_each_text_for_each_aspect(cli, model):
    arguments = ["predict", "good", "so bad", "--aspect", "food", "--aspect", "view", "--model", model.path]
    pairs = [(text, aspect) for text in ("good", "so bad") for aspect in ("food", "view")]
    lines = [line.split("\t") for line in cli(*arguments).out.splitlines()]
    rows = json.loads(cli(*arguments, "--json", "--explain").out, parse_constant=pytest.fail)
    for cells, row, pair, result in zip(lines, rows, pairs, model.classify(pairs), strict=True):
        assert (row["text"], row["aspect"]) == (cells[6], cells[5]) == pair
        assert row["heads"]["topics"]["labels"] == json.loads(cells[2]) == result.heads["topics"].labels
        assert [row["heads"]["rating"]["score"], float(cells[4])] == pytest.approx(
            [result.heads["rating"].score] * 2, rel=1e-4
        )
        assert list(row["heads"]["rating"]["explanation"][0]) == ["word", "start", "end", "weight"]


def test_explain_keeps_the_aspect_and_weighs_each_predicted_label_and_a_tiny_score():
    classifier, text = FakeClassifier(), ROWS[0]["text"]
    explanation = explain(classifier, text, classifier.classify([(text, "view")])[0], aspect="view")
    assert {aspect for _, aspect in classifier.inputs} == {"view"}
    assert [(word.word, word.label, word.weight) for words in explanation.values() for word in words] == [
        ("view", "view", round(logit(0.75) - logit(0.125), 3)),
        ("good", None, 2.5e-8),
    ]
    assert explain(classifier, "good", classifier.classify([("good", "view")])[0], aspect="view")["topics"] == []


def test_predict_explains_each_predicted_label_on_its_own_line(cli, model, mixed_posts_file):
    posts = read_posts(mixed_posts_file, ReadOptions(), model.info())
    label_sets = [result.heads["topics"].labels for result in model.classify(posts.inputs)]
    (text, aspect), labels = max(zip(posts.inputs, label_sets, strict=True), key=lambda item: len(item[1]))
    assert len(labels) > 1
    assert list(dict.fromkeys(word.label for word in model.explain_prediction(text, aspect=aspect)["topics"])) == labels
    output = cli("predict", text, "--aspect", aspect, "--explain", "--model", model.path).out
    assert [line.split(":")[0] for line in output.splitlines()[2:-1]] == [f"  topics = {label}" for label in labels]
