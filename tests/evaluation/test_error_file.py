"""`evaluate --errors`, and `data correct` with the edited file."""

import csv
import json
import shlex

import pytest
from fake_models import LABEL_HEAD, SCORE_HEAD, SET_HEAD, FakeModel

from sentkit.data.corrections import write_corrected_posts
from sentkit.data.label_files import check_label_file_destination
from sentkit.data.posts import read_posts
from sentkit.data.settings import CorrectSettings, ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.writer import write_rows
from sentkit.runtime.errors import InputError
from sentkit.serving.error_file import write_error_file
from sentkit.serving.evaluate import score_posts


def read_records(path):
    table = open_table(path)
    return [dict(zip(table.columns, row, strict=True)) for row in table.iter_rows()]


def write_records(path, records):
    write_rows(path, list(records[0]), lambda: (list(record.values()) for record in records))
    return path


def write_errors(model, source, path, max_row_count=100, **options):
    destination = check_label_file_destination("errors_path", path, [], overwrite=True)
    return write_error_file(destination, score_posts(model, source, ReadOptions(**options)), max_row_count)


@pytest.fixture
def single_head(tmp_path):
    """A model that always predicts "up", with the confidence that ends the text, and its posts with numeric labels."""
    model = FakeModel(tmp_path / "model", lambda _: ["up"], get_confidence=lambda text: float(text[-3:]))
    rows = [("a 0.6", 0), ("=b 😀 0.9", 0), ("c 0.9", 1), ("a  0.6", 0), ("d 0.7", 0), ("e 0.8", None)]
    records = [{"id": index, "text": text, "sentiment": label} for index, (text, label) in enumerate(rows)]
    source, label_map = write_records(tmp_path / "posts.jsonl", records), {"0": "down", "1": "up"}
    write_errors(model, source, tmp_path / "errors.csv", label_map=label_map)
    return model, source, label_map


def test_file_has_each_text_once_with_the_label_of_the_data_and_the_most_confident_first(single_head, tmp_path):
    model, source, label_map = single_head
    records = read_records(path := tmp_path / "errors.csv")
    assert list(records[0]) == ["text", "label", "predicted_label", "model_confidence", "original_label", "review_key"]
    assert [list(record.values())[:5] for record in records] == [
        [text, "down", "up", text[-3:], "down"] for text in ("=b 😀 0.9", "d 0.7", "a 0.6")
    ]
    assert read_posts(path, ReadOptions()).labels == {"label": ["down"] * 3}
    assert write_errors(model, source, path, 2, label_map=label_map).row_count == len(read_records(path)) == 2


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_model_without_errors_writes_a_file_with_no_rows(single_head, tmp_path, suffix):
    path = tmp_path / f"empty{suffix}"
    assert write_errors(single_head[0], [{"text": "a 0.9", "label": "up"}], path).row_count == 0
    assert path.exists()


def test_corrections_reach_every_row_with_the_text_in_the_notation_of_the_data(single_head, tmp_path):
    model, source, label_map = single_head
    emoji, _, repeated = records = read_records(tmp_path / "errors.csv")
    emoji |= {"text": "b ? 0.9", "label": ""}
    repeated["label"] = " UP"
    edited, output_path = write_records(tmp_path / "edited.tsv", records[::-1]), tmp_path / "corrected.jsonl"
    result = write_corrected_posts(source, edited, model.path, output_path, CorrectSettings(label_map=label_map))
    assert vars(result) == {"rows": 6, "corrected_rows": 3, "unmatched_corrections": 0}
    expected = zip(read_records(source), [1, None, 1, 1, 0, None], strict=True)
    assert read_records(output_path) == [record | {"sentiment": label} for record, label in expected]


@pytest.mark.parametrize(
    ("edit_records", "message"),
    [
        (lambda rows: [rows[0] | {"label": "upp"}], 'row 1: "upp" is not a label.*allow_new_labels'),
        (lambda rows: [rows[0] | {"label": label} for label in ("up", "")], "row 2 has the review_key of an earlier"),
        (lambda rows: [rows[0] | {"label": "up", "review_key": "t0"}], "No edited row"),
        (lambda _: [{"text": "a", "label": "up"}], 'needs exactly one column "review_key"'),
        (lambda _: [{"text": "a", "label": "up", "review_key": "t0"}], '"original_label"'),
    ],
    ids=["unknown label", "conflict", "other data", "no key", "no original"],
)
def test_invalid_corrections_write_nothing(single_head, tmp_path, edit_records, message):
    model, source, _ = single_head
    edited = write_records(tmp_path / "edited.csv", edit_records(read_records(tmp_path / "errors.csv")))
    with pytest.raises(InputError, match=message):
        write_corrected_posts(source, edited, model.path, tmp_path / "corrected.csv")
    assert not (tmp_path / "corrected.csv").exists()


@pytest.mark.parametrize(("input_suffix", "suffix"), [(".csv", ".csv"), (".csv", ".parquet"), (".parquet", ".parquet")])
def test_each_task_is_ranked_and_corrected_for_its_aspect(tmp_path, input_suffix, suffix):
    heads = (LABEL_HEAD, SET_HEAD, SCORE_HEAD)
    model = FakeModel(tmp_path / "model", lambda _: ["up", ["food"], 1.0], heads, aspect_column="brand")
    is_csv = input_suffix == ".csv"
    rows = [
        ("a", "Acme", "down", "food" if is_csv else ["food"], 1.0123456789),
        ("a", "Zenith", None, "food|price" if is_csv else ["food", "price"], 1.0),
        ("b", "Acme", "up", "food" if is_csv else ["food"], 9.0),
        ("c", "Acme", "down", "" if is_csv else [], 1.0),
        ("d", "Acme", "up", "food" if is_csv else ["food"], 1.1),
    ]
    columns = ["text", "brand", "label", "topics", "rating"]
    write_rows(source := tmp_path / f"posts{input_suffix}", columns, lambda: map(list, rows))
    write_errors(model, source, tmp_path / "errors.csv")
    records = read_records(tmp_path / "errors.csv")
    assert [record["disagreeing_head"] for record in records] == ["label", "topics", "rating", "label"]
    records[1]["topics"], records[2]["rating"] = "PRICE", "2,5"
    edited = write_records(tmp_path / "edited.csv", records)
    assert read_posts(edited, ReadOptions(), model.manifest).labels["label"] == ["down", "", "up", "down"]
    result = write_corrected_posts(source, edited, model.path, output_path := tmp_path / f"corrected{suffix}")
    assert result.corrected_rows == 2
    assert read_posts(output_path, ReadOptions(), model.manifest).labels == {
        "label": ["down", "", "up", "down", "up"],
        "topics": ['["food"]', '["price"]', '["food"]', "[]", '["food"]'],
        "rating": ["1.0123456789", "1.0", "2.5", "1.0", "1.1"],
    }


def test_command_prints_a_working_correction_command_and_protects_its_files(cli, int8_model, posts_file, tmp_path):
    records = [{"text": record["text"], "label": record["label"][:3]} for record in read_records(posts_file)[:40]]
    for record in records[::10]:
        record["label"] = {"pos": "neg", "neg": "pos"}[record["label"]]
    source, path = write_records(tmp_path / "my posts.jsonl", records), tmp_path / "errors.csv"
    command = ["evaluate", int8_model.path, source, "--label-map=pos=positive", "--label-map=neg=negative"]
    printed_command = shlex.split(cli(*command, "--errors", path).out.splitlines()[-1])
    with path.open(encoding="utf-8-sig", newline="") as file:
        errors = [row | {"label": row["predicted_label"]} for row in csv.DictReader(file)]
    content = write_records(path, errors).read_bytes()
    assert cli(*printed_command[1:], "--json").json()["corrected_rows"] == len(errors) > 1
    command[2] = tmp_path / "my posts-corrected.jsonl"
    assert json.loads(cli(*command, "--json").out)["heads"]["label"]["accuracy"] == 1
    for options, message in (
        (["--errors", path], "already exists"),
        (["--errors", command[2], "--overwrite"], "which is an input"),
        (["--errors", tmp_path / "a.xlsx"], "--errors"),
        (["--errors", tmp_path / "a.csv", "--html", tmp_path / "a.csv"], "is also --html"),
        (["--max-errors=5"], "requires --errors"),
    ):
        result = cli(*command, *options)
        assert (result.status, message in result.err) == (2, True)
    assert path.read_bytes() == content
