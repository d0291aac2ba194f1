import datetime
import gzip
import json
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from filelock import FileLock

import sentkit
from sentkit.data.sources import open_table
from sentkit.data.writer import write_rows
from sentkit.runtime.errors import InputError
from sentkit.serving.files import predict_files
from sentkit_client import Client, ModelInfo

KILL_BEFORE_RENAME = """
import os, signal, sys
from sentkit.cli.app import main

def kill_at_rename(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "out.csv":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_rename)
main()
"""


class FakeClassifier:
    """Predicts "good" for a text with that word. It calls `on_classify` with each batch, and records the texts."""

    def __init__(self, on_classify=lambda texts: None, release="r1"):
        self.on_classify, self.release, self.texts = on_classify, release, []

    def info(self):
        return ModelInfo({"label": ["bad", "good"]}, self.release, 8, 100)

    def classify(self, texts):
        self.on_classify(texts)
        self.texts += texts
        labels = [["good" if "good" in text else "bad"] for text in texts]
        probabilities = [[0.25, 0.75] if "good" in text else [0.875, 0.125] for text in texts]
        return self.info().build_results(labels, probabilities, [len(text) > 10 for text in texts], 0)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")


def read_tree():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def read_records(path):
    table = open_table(path)
    return [dict(zip(table.columns, row, strict=True)) for row in table.iter_rows()]


def read_cells(path, *columns):
    return [tuple(record[column] for column in columns) for record in read_records(path)]


def write_posts(path, row_count):
    write_rows(
        path,
        ["id", "text"],
        lambda: ([row_index, tiny.SAMPLE.texts[row_index % 200]] for row_index in range(row_count)),
    )
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_killed_run_resumes_with_no_row_lost_or_doubled(cli, server, tmp_path, suffix):
    input_path, output_path = write_posts(tmp_path / f"in{suffix}", 20_000), tmp_path / f"out{suffix}"
    arguments = ["predict", "--input", input_path, "--output", output_path, "--url", server.url]
    journal = tmp_path / f".{output_path.name}.journal"
    with subprocess.Popen([sys.executable, "-m", "sentkit", *arguments]) as process:
        while process.poll() is None and not (journal.exists() and journal.stat().st_size > 20_000):
            time.sleep(0.005)
        process.kill()
    assert not output_path.exists()
    with journal.open("ab") as file:
        file.write(b'["cut sho')

    assert "Resuming after row" in cli(*arguments).err
    with Client(server.url) as client:
        labels = [result.label for result in client.classify(tiny.SAMPLE.texts)]
    assert [(int(row[0]), row[2]) for row in open_table(output_path).iter_rows()] == [
        (row_index, labels[row_index % 200]) for row_index in range(20_000)
    ]
    assert {path.name for path in tmp_path.iterdir()} == {input_path.name, output_path.name, f".out{suffix}.receipt"}


def test_the_journal_of_another_input_or_model_is_not_used(cli, server, tmp_path):
    (tmp_path / ".out.jsonl.journal").write_text('["another job"]\n["stale", 1, "stale", 1, null]\n')
    cli(
        "predict",
        "--input",
        write_posts(tmp_path / "in.csv", 3),
        "--output",
        tmp_path / "out.jsonl",
        "--url",
        server.url,
    )
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [row["predicted_label"] in ("positive", "negative") for row in rows] == [True] * 3


def test_two_runs_cannot_write_one_file(server, tmp_path):
    input_path = write_posts(tmp_path / "in.csv", 3)
    with (
        FileLock(tmp_path / ".out.csv.lock"),
        Client(server.url) as client,
        pytest.raises(InputError, match="being written by another run"),
    ):
        predict_files(client, input_path, tmp_path / "out.csv")


def test_parquet_keeps_its_types_and_a_missing_text_keeps_its_row(server, tmp_path):
    input_table = pyarrow.table({"day": [datetime.date(2020, 2, 8)] * 2, "tags": [["a"], []], "text": ["讨厌", None]})
    pyarrow.parquet.write_table(input_table, tmp_path / "in.parquet")
    with Client(server.url) as client:
        for name in ("out.parquet", "out.jsonl"):
            predict_files(client, tmp_path / "in.parquet", tmp_path / name)
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(input_table.column_names).equals(input_table)
    assert written["unscored_reason"].to_pylist() == [None, "no text"]
    assert written.schema.field("confidence_label").type == pyarrow.float64()
    assert json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])["day"] == "2020-02-08"


def test_memory_does_not_grow_with_the_file(server, tmp_path):
    def measure_peak_memory(row_count):
        input_path = write_posts(tmp_path / "in.jsonl", row_count)
        tracemalloc.start()
        try:
            predict_files(client, input_path, tmp_path / "out.csv")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with Client(server.url) as client:
        assert (
            measure_peak_memory(21_000) < measure_peak_memory(2100) + 3e6
        )  # keeping the rows would take 4 MB more, and the results 15 MB


def test_memory_does_not_grow_with_the_count_of_json_arrays():
    def measure_peak_memory(file_count):
        content = json.dumps([{"text": "good", "note": "x" * 20_000}] * 20)
        write_files({f"in/{index}.json": content for index in range(file_count)})
        tracemalloc.start()
        try:
            predict_files(FakeClassifier(), "in", "out.jsonl")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(2) + 2e6 > measure_peak_memory(12)  # ten more arrays take 4 MB


def test_one_output_unites_the_columns_and_names_each_source_file():
    write_files({"a.csv": "id,text\n1,good tea\n2,\n", "b.jsonl": '{"text": "cold tea", "city": "Xi\'an", "id": 3}'})
    assert predict_files(FakeClassifier(), ["a.csv", Path("b.jsonl")], "out.csv") == {Path("out.csv"): 3}
    assert Path("out.csv").read_text().splitlines() == [
        "id,text,city,source_file,predicted_label,confidence_label,unscored_reason",
        "1,good tea,,a.csv,good,0.75,",
        "2,,,a.csv,,,no text",
        "3,cold tea,Xi'an,b.jsonl,bad,0.875,",
    ]


def test_one_output_keeps_columns_of_the_same_name_apart():
    write_files({"a.csv": "text,tag,tag,source_file\nx,1,2,old\n", "b.csv": "tag,text\n3,y\n"})
    predict_files(FakeClassifier(), "?.csv", "out.csv")
    assert [line.rsplit(",", 2)[0] for line in Path("out.csv").read_text().splitlines()] == [
        "text,tag,tag,source_file,sentkit_source_file",
        "x,1,2,old,a.csv",
        "y,3,,,b.csv",
    ]


def test_one_parquet_output_keeps_the_types_on_which_its_inputs_agree():
    day = datetime.date(2021, 5, 4)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x"], "id": [1], "tags": [["a"]]}), "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["y"], "id": ["b2"], "day": [day]}), "b.parquet")
    predict_files(FakeClassifier(), ["a.parquet", "b.parquet"], "out.parquet")
    written = pyarrow.parquet.read_table("out.parquet", columns=["id", "tags", "day"])
    assert written.to_pydict() == {"id": ["1", "b2"], "tags": [["a"], None], "day": [None, day]}


@pytest.mark.parametrize(
    ("input_path", "expected_names"),
    [
        ("in", ["[1].csv", "a.csv", "b.tsv", "deep/er/c.csv"]),
        ("in/*.csv", ["[1].csv", "a.csv"]),
        ("i?/**/[ac].csv", ["a.csv", "deep/er/c.csv"]),
        (["in/b.tsv", "in/[1].csv", "in/*.tsv", "in/deep/../b.tsv"], ["b.tsv", "[1].csv"]),
    ],
)
def test_directories_and_globs_give_each_visible_file_once(input_path, expected_names):
    names = ["a.csv", "b.tsv", "[1].csv", "deep/er/c.csv", ".hidden.csv", "README.md", ".cache/a.csv"]
    write_files({f"in/{name}": f"text\nof {name}\n" for name in names})
    Path("in/deep/cycle").symlink_to("..")
    predict_files(FakeClassifier(), input_path, "out.csv")
    assert read_cells("out.csv", "source_file", "text") == [(f"in/{name}", f"of {name}") for name in expected_names]


@pytest.mark.parametrize("output_path", ["out", "out.v2/"])
def test_an_output_directory_gets_a_distinct_file_for_each_input(output_path):
    outputs_by_input = {
        "may/a.csv": "may/a.predictions.csv",
        "june/a.csv": "june/a.predictions.csv",
        "june/a.tsv": "june/a.predictions.tsv",
        "june/a.txt": "june/a.txt.predictions.csv",
    }
    write_files({name: f"text\nof {name}\n" for name in outputs_by_input})
    row_counts = predict_files(FakeClassifier(), ["may/a.csv", "june"], output_path)
    assert row_counts == {Path(output_path, name): 1 for name in outputs_by_input.values()}
    for input_name, output_name in outputs_by_input.items():
        expected = {"text": f"of {input_name}", "predicted_label": "bad", "confidence_label": "0.875"}
        assert read_records(Path(output_path, output_name)) == [expected]


@pytest.mark.parametrize(
    ("contents", "input_path", "message"),
    [
        ({"in/z.jsonl": '{"text": "cut'}, "in", "z.jsonl"),
        ({"in/z.csv": "text,predicted_label\nx,y\n"}, "in", 'already a column "predicted_label" in in/z.csv'),
        ({"in/b.txt": "x\n", "in/b.txt.csv": "text\ny\n"}, "in", "would both be written to"),
        ({"in/z.csv": "text\nx\n", "out/z.predictions.csv": "mine"}, "in", "already exists"),
        ({}, ["in", "absent.csv"], "absent.csv does not exist"),
        ({}, ["in", "in/*.tsv"], "has no files"),
        ({"x.csv": "text\n", "y.csv": ""}, "?.csv", "None of the 2 input files has rows"),
        ({}, [], "is empty"),
    ],
)
def test_a_bad_input_or_output_is_an_error_before_any_work(contents, input_path, message):
    write_files({"in/a.csv": "text\ngood\n"} | contents)
    classifier, files_before = FakeClassifier(), read_tree()
    with pytest.raises(InputError, match=message):
        predict_files(classifier, input_path, "out")
    assert (classifier.texts, read_tree()) == ([], files_before)


def test_too_many_united_columns_are_rejected_before_any_work(monkeypatch):
    monkeypatch.setattr("sentkit.serving.outputs.MAX_COLUMN_COUNT", 2)
    write_files({"in/a.csv": "text,a\nx,1\n", "in/b.csv": "text,b\ny,2\n"})
    classifier = FakeClassifier()
    with pytest.raises(InputError, match="3 different columns, over the limit of 2"):
        predict_files(classifier, "in", "out.csv")
    assert classifier.texts == []
    assert len(predict_files(classifier, "in", "out")) == 2


def test_compressed_files_and_a_file_for_each_label_are_read_file_by_file():
    write_files({"in/pos.txt": "good tea\ngood rice\n"})
    Path("in/neg.txt.gz").write_bytes(gzip.compress(b"cold tea\n"))
    predict_files(FakeClassifier(), "in", "out.csv")
    expected = [("in/neg.txt.gz", "cold tea"), ("in/pos.txt", "good tea"), ("in/pos.txt", "good rice")]
    assert read_cells("out.csv", "source_file", "text") == expected


def test_one_parquet_output_keeps_the_class_names_of_each_input():
    for name, class_names in (("a", ["sad", "glad"]), ("b", ["glad", "sad"])):
        feature = {"_type": "ClassLabel", "names": class_names}
        metadata = {"huggingface": json.dumps({"info": {"features": {"mood": feature, name: [feature]}}})}
        table = pyarrow.table({"text": ["x"], "mood": [0], name: [[1]]}, metadata=metadata)
        pyarrow.parquet.write_table(table, f"{name}.parquet")
    predict_files(FakeClassifier(), "?.parquet", "out.parquet")
    assert read_cells("out.parquet", "mood", "a", "b") == [("sad", ["glad"], None), ("glad", None, '["sad"]')]


def test_a_broken_link_in_an_input_directory_is_an_error():
    write_files({"in/a.csv": "text\ngood\n"})
    Path("in/b.csv").symlink_to("absent.csv")
    with pytest.raises(InputError, match=r"b\.csv does not exist"):
        predict_files(FakeClassifier(), "in", "out.csv")


def test_a_file_with_only_a_header_does_not_reject_the_others(caplog):
    write_files({"in/a.csv": "id,text\n", "in/b.csv": "id,text\n1,good\n"})
    assert predict_files(FakeClassifier(), "in", "out.csv") == {Path("out.csv"): 1}
    assert "Skipped in/a.csv, which has no rows" in caplog.text


@pytest.mark.parametrize("output_path", ["in/out.csv", "in", "in/scored"])
def test_an_interrupted_run_repeats_no_finished_file_and_reads_none_of_its_own(output_path):
    def interrupt_at_last_file(texts):
        if "c0" in texts:
            raise KeyboardInterrupt

    write_files({f"in/{name}.csv": f"text\n{name}0\n{name}1\n" for name in "abc"})
    with pytest.raises(KeyboardInterrupt):
        predict_files(FakeClassifier(interrupt_at_last_file), "in", output_path)
    write_files({"in/0.csv": "text\nnew\n"})
    classifier = FakeClassifier()
    for _ in range(2):
        row_counts = predict_files(classifier, "in", output_path)
        assert classifier.texts == ["new", "c0", "c1"]
        texts = [text for path in row_counts for (text,) in read_cells(path, "text")]
        assert texts == ["new", "a0", "a1", "b0", "b1", "c0", "c1"]
    assert not list(Path().rglob("*journal*"))


def test_a_rerun_replaces_its_own_output_when_the_input_release_or_settings_change():
    write_files({"in.csv": "text,title\ngood,bad\n"})
    predict_files(FakeClassifier(), "in.csv", "out.csv")
    write_files({"in.csv": "text,title\npoor,good\n"})
    for release, keywords, expected in [
        ("r1", {}, {"predicted_label": "bad"}),
        ("r1", {"details": True}, {"release": "r1"}),
        ("r2", {"details": True}, {"release": "r2"}),
        ("r2", {"details": True, "text_column": "title"}, {"predicted_label": "good"}),
    ]:
        predict_files(FakeClassifier(release=release), "in.csv", "out.csv", **keywords)
        assert expected.items() <= read_records("out.csv")[0].items()


def test_an_input_that_changes_during_the_run_gives_no_output():
    def replace_first_file(texts):
        if texts == ["b"]:
            write_files({"in/a.csv": "text\ngood\n"})

    write_files({"in/a.csv": "text\na\n", "in/b.csv": "text\nb\n"})
    with pytest.raises(InputError, match=r"a\.csv changed while it was read"):
        predict_files(FakeClassifier(replace_first_file), "in", "out.csv")
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("input_path", ["in/a.csv", "in", "in/*.csv"])
@pytest.mark.parametrize("output_path", ["in/a.csv", "symbolic.csv", "hard.csv"])
def test_an_input_is_never_replaced(input_path, output_path):
    write_files({"in/a.csv": "text\ngood\n"})
    Path("symbolic.csv").symlink_to("in/a.csv")
    Path("hard.csv").hardlink_to("in/a.csv")
    files_before = read_tree()
    with pytest.raises(InputError, match="which is an input"):
        predict_files(FakeClassifier(), input_path, output_path, overwrite=True)
    assert read_tree() == files_before


@pytest.mark.parametrize("is_edited_output", [False, True])
def test_a_foreign_or_edited_file_is_replaced_only_with_overwrite(cli, server, is_edited_output):
    arguments = ["predict", "--input", write_posts(Path("in.csv"), 2), "--output", "out.csv", "--url", server.url]
    if is_edited_output:
        assert [cli(*arguments).status for _ in range(2)] == [0, 0]
    with Path("out.csv").open("a") as file:
        file.write("my,notes\n")
    files_before, result = read_tree(), cli(*arguments)
    assert (result.status, "add --overwrite" in result.err, read_tree()) == (2, True, files_before)
    assert cli(*arguments, "--overwrite").out == "Wrote 2 rows to out.csv\n"
    assert read_cells("out.csv", "id") == [("0",), ("1",)]


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_predictions():
    write_files({"in.csv": "text\ngood\n"})
    with pytest.raises(InputError, match=r"out\.sentkit-1\.csv"):
        predict_files(FakeClassifier(lambda _: write_files({"out.csv": "mine"})), "in.csv", "out.csv")
    assert (Path("out.csv").read_text(), read_cells("out.sentkit-1.csv", "predicted_label")) == ("mine", [("good",)])
    with pytest.raises(InputError, match="already exists"):
        predict_files(FakeClassifier(), "in.csv", "out.csv")


def test_a_kill_just_before_the_rename_keeps_the_earlier_output_and_the_predictions(cli, server):
    arguments = ["predict", "--input", write_posts(Path("in.csv"), 2), "--output", "out.csv", "--url", server.url]
    cli(*arguments)
    earlier_output = Path("out.csv").read_bytes()
    write_posts(Path("in.csv"), 3)
    process = subprocess.run([sys.executable, "-c", KILL_BEFORE_RENAME, *arguments], check=False)
    assert (process.returncode, Path("out.csv").read_bytes()) == (-signal.SIGKILL, earlier_output)
    assert "Resuming after row 3 of 3" in cli(*arguments).err
    assert read_cells("out.csv", "id") == [("0",), ("1",), ("2",)]


def test_details_add_each_probability_the_truncation_and_the_release():
    write_files({"in.csv": "text,truncated\ngood enough tea,no\n,no\n"})
    predict_files(FakeClassifier(), "in.csv", "out.jsonl", details=True)
    scored, unscored = read_records("out.jsonl")
    assert scored == {
        **{"text": "good enough tea", "truncated": "no", "predicted_label": "good", "confidence_label": 0.75},
        **{"probability_label_bad": 0.25, "probability_label_good": 0.75, "sentkit_truncated": True},
        **{"release": "r1", "unknown_token_fraction": 0, "uncertain": False, "unscored_reason": None},
    }
    assert list(unscored.values())[2:] == [*[None] * 8, "no text"]


def test_predict_file_and_predict_frame_give_the_same_details(int8_model):
    records = [{"text": "讨厌"}, {"text": "好" * 600}, {"text": ""}]
    write_files({"in/a.jsonl": "\n".join(map(json.dumps, records))})
    with sentkit.load_model(int8_model.path) as model:
        (output_path,) = model.predict_file("in", "out", details=True)
        assert read_records(output_path) == model.predict_frame(records, details=True)
    assert read_cells(output_path, "truncated") == [(False,), (True,), (None,)]


def test_predict_prints_the_rows_of_several_files_with_their_names(cli, server):
    write_files({"a.csv": "id,text\n1,good\n2,\n", "in/b.txt": "讨厌\n"})
    arguments = ["predict", "--input", "a.csv", "--input", "in", "--url", server.url]
    expected = [("a.csv", "good"), ("a.csv", ""), ("in/b.txt", "讨厌")]
    assert [(row["source_file"], row["text"]) for row in cli(*arguments, "--json").json()] == expected
    assert [(line.split("\t")[0], line.split("\t")[-1]) for line in cli(*arguments).out.splitlines()] == expected
    assert "add --json" in cli(*arguments, "--details").err
