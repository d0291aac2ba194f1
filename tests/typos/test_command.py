import csv
import sys

import pytest
import tiny
import transformers
import xlsxwriter

import sentkit
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.word_lists import read_replacements
from sentkit.typos import lexicon

TEXTS = [
    '=1+1,"你因该早点休息",别熬夜了',
    "天气这么好，我们因該出去走走",
    "[MASK]银行发行了新版人命币纸币",
    "我从图书馆借到了那本书",
]
EXPECTED_REPLACEMENTS = {"因该": "应该", "人命币": "人民币"}


def write_texts(path, texts):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])
    return path


@pytest.fixture(scope="module")
def replacements_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("typos") / "typos.csv"
    report = sentkit.propose_replacements([{"text": text} for text in [*TEXTS, TEXTS[0], "hello"]], path)
    assert (report.post_count, report.changed_post_count, report.replacements) == (4, 3, EXPECTED_REPLACEMENTS)
    return path


@pytest.fixture(scope="module")
def rows(replacements_path):
    with replacements_path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.network
def test_file_has_a_byte_order_mark_counts_and_an_example_that_is_no_formula(rows):
    assert rows[:2] == [
        ["\ufeffold", "new", "old_count", "new_count", "example"],
        ["因该", "应该", "2", "0", f"'{TEXTS[0]}"],
    ]


@pytest.mark.network
@pytest.mark.parametrize(("encoding", "delimiter"), [("gbk", ","), ("utf-8-sig", ";"), ("utf-16", "\t"), (None, None)])
def test_file_is_read_after_excel_saved_it(tmp_path, rows, encoding, delimiter):
    path, rows = tmp_path / "saved", [["old", *rows[0][1:]], *rows[1:]]
    if encoding:
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
    else:
        with xlsxwriter.Workbook(path, {"strings_to_numbers": True}) as workbook:
            sheet = workbook.add_worksheet()
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    assert read_replacements(path) == EXPECTED_REPLACEMENTS


@pytest.mark.network
def test_trained_model_applies_the_file_in_the_tokenizer_of_the_server(tmp_path, cli, base, replacements_path):
    posts_path = tmp_path / "posts.tsv"
    lines = [f"你因该去{index}次\tyes\n别再借人命币{index}天\tno\n" for index in range(10)]
    posts_path.write_text("".join(["text\tlabel\n", *lines]), encoding="utf-8")
    options = ["--base", base, "--epochs=1", "--no-check", "--replacements", replacements_path]
    assert cli("train", posts_path, "--out", tmp_path / "model", *options).status == 0
    tokenizer = Tokenizer.from_directory(ModelDirectory(tmp_path / "model"))
    misspelt, correct, other = (list(tokenizer([text]).flatten_ids()) for text in ("你因該去", "你应该去", "你因为去"))
    assert misspelt == correct != other
    assert tokenizer.compute_unknown_fractions(tokenizer(["你因该去"])) == [0]


def test_command_writes_only_the_header_if_it_finds_no_typo(tmp_path, cli):
    model = tiny.save_checkpoint(tmp_path / "model", "bert", transformers.AutoModelForMaskedLM)
    output_path = tmp_path / "typos.tsv"
    output_path.write_text("reviewed")
    posts_path = write_texts(tmp_path / "posts.csv", TEXTS)
    result = cli("data", "typos", posts_path, "--out", output_path, "--model", model, "--overwrite", "--min-count=2")
    assert (result.status, "Candidates verified: 1.\nFound no typo" in result.out) == (0, True)
    assert output_path.read_text("utf-8-sig") == "old\tnew\told_count\tnew_count\texample\n"
    assert read_replacements(output_path) == {}


@pytest.mark.parametrize(
    ("texts", "arguments", "message"),
    [
        (["so good", "too slow"], ["--out=new.csv"], "posts.csv has no Chinese text"),
        (TEXTS, ["--out=reviewed.csv"], "already exists"),
        (TEXTS, ["--out=posts.csv", "--overwrite"], "which is an input"),
        (TEXTS, ["--out=new.jsonl"], "End its name in .csv or .tsv"),
        (TEXTS, ["--out=new.csv", "--model=bert"], "--model bert has no weights for cls."),
        (TEXTS, ["--out=new.csv", "--model=distilbert"], "--model distilbert is a classifier"),
        (TEXTS, ["--out=new.csv", "--model=roberta"], "no token for each Chinese character"),
    ],
)
def test_command_rejects_bad_input_and_changes_no_file(tmp_path, monkeypatch, cli, texts, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_texts(tmp_path / "posts.csv", texts)
    (tmp_path / "reviewed.csv").write_text("old,new\n")
    if (architecture := arguments[-1].removeprefix("--model=")) != arguments[-1]:
        auto_class = transformers.AutoModel if architecture == "bert" else transformers.AutoModelForTokenClassification
        tiny.save_checkpoint(tmp_path / architecture, architecture, auto_class)
    contents = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    result = cli("data", "typos", "posts.csv", *arguments)
    assert (result.status, message in result.err) == (2, True), result.err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == contents


def test_missing_pycorrector_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycorrector", None)
    monkeypatch.setattr("sentkit.typos.proposals.load_word_frequencies", lexicon.load_word_frequencies.__wrapped__)
    with pytest.raises(sentkit.InputError, match=r"needs pycorrector.*sentkit\[typos\]"):
        sentkit.propose_replacements([{"text": TEXTS[0]}], tmp_path / "typos.csv")
