import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import xlsxwriter

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.modeling.importer import import_checkpoint

TEXTS, LABELS = tiny.SAMPLE.texts, tiny.SAMPLE.labels["label"]
SPLIT_NAMES = ("train", "valid", "test")


def write_csv(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    return import_checkpoint(tiny.save_checkpoint(directory / "original"), directory / "model").path


def test_inspect_counts_labels_duplicates_conflicts_and_overlap(cli, tmp_path):
    path_a = write_csv(
        tmp_path / "a.csv",
        ["text", "label"],
        *([TEXTS[0], "neutral"], [TEXTS[0].upper(), "sad"], [f"RT @a: {TEXTS[0]}", "Neutral"]),
        *([TEXTS[1], "neutral"], [TEXTS[1], ""], ["", "sad"], ["\x1b[2J", "sad"], ["\x1b[2J", "neutral"]),
    )
    path_b = write_csv(
        tmp_path / "b.csv", ["文本", "标签"], [TEXTS[0], "neural"], [f"{TEXTS[1]}!", "sad"], ["新的", "sad"]
    )
    result = cli("data", "inspect", path_a, path_b, "--no-tokens", "--json")
    file, other_file = result.json()["files"]
    assert (file["posts"], file["left_out"], file["duplicates"], file["near_duplicates"]) == (7, {"no text": 1}, 3, 1)
    column = file["labels"]["label"]
    assert (column["counts"], column["missing"]) == ({"neutral": 4, "sad": 2}, 1)
    assert (column["conflicting_texts"], column["conflicting_posts"]) == (2, 4)
    lengths = other_file["characters"]
    assert (lengths["min"], lengths["max"]) == (2, max(len(TEXTS[0]), len(TEXTS[1]) + 1))
    assert result.json()["overlaps"] == [
        {"file": str(path_b), "also_in": str(path_a), "duplicates": 1, "near_duplicates": 1, "share": 2 / 3}
    ]
    assert "--label-map neural=neutral" in result.err
    stdout = cli("data", "inspect", path_a, path_b, "--no-tokens").out
    assert "3 (42.9%) exact" in stdout
    assert "\x1b" not in stdout


def test_inspect_counts_tokens_for_a_model_or_a_base_encoder(cli, tmp_path, model_path, base):
    path = write_csv(tmp_path / "a.csv", ["text"], ["the 龘"], ["the the"], ["the " * 200], ["the"])
    tokens = cli("data", "inspect", path, "--model", model_path, "--json").json()["files"][0]["tokens"]
    assert (tokens["unk_post_share"], tokens["truncated_share"]) == (0.25, 0.25)
    assert (tokens["lengths"]["min"], tokens["unk_token_share"]) == (3, 1 / (4 + 4 + 96 + 3))
    markup_path = write_csv(tmp_path / "b.csv", ["text"], ["@someone the https://t.co/abc"])
    assert "): 3 to 3" in cli("data", "inspect", markup_path, "--base", base).out


def test_inspect_omits_tokens_if_the_default_encoder_is_unavailable(posts_file, tmp_path):
    offline_environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "sentkit", "data", "inspect", posts_file, "--json"]
    result = subprocess.run(command, env=os.environ | offline_environment, capture_output=True, text=True, check=True)
    (file,) = json.loads(result.stdout)["files"]
    assert (file["posts"], file["tokens"]) == (200, None)
    assert "Tokens were not counted" in result.stderr
    assert "--base" in result.stderr


@pytest.mark.parametrize(("flags", "suffix"), [([], ".jsonl"), (["--parquet"], ".parquet")])
def test_split_keeps_all_columns_and_each_user_in_one_split(cli, tmp_path, flags, suffix):
    texts = ['=1+1, "so"\r\n-_-', *TEXTS[1:]]
    rows = [[f"{row:03}", f"u{row // 2}", text, LABELS[row], "", "x"] for row, text in enumerate(texts)]
    path = write_csv(tmp_path / "posts.csv", ["id", "user", "text", "label", "", ""], *rows, ["", "u0", "no label"])
    result = cli("data", "split", path, "--out", tmp_path / "splits", "--group-column", "user", "--json", *flags).json()
    splits = [list(open_table(tmp_path / "splits" / f"{name}{suffix}").iter_rows()) for name in SPLIT_NAMES]
    assert sorted(row for split in splits for row in split) == rows
    assert sum(len({row[1] for row in split}) for split in splits) == 100
    assert [len(split) for split in splits] == [result["parts"][name]["posts"] for name in SPLIT_NAMES]
    assert [len(split) for split in splits] == pytest.approx([160, 20, 20], abs=16)
    assert result["left_out"] == {"no label": 1}


def test_split_applies_the_label_map_and_requires_overwrite(cli, tmp_path, posts_file):
    output_directory = tmp_path / "splits"
    command = ("data", "split", "--out", output_directory)
    stdout = cli(*command, posts_file).out
    row_count = len(read_posts(output_directory / "train.jsonl", ReadOptions()))
    assert f"train.jsonl: {row_count} ({row_count / 200:.1%})" in stdout
    arguments = (*command, posts_file, "--ratios", "0.75：0.25：0", "--label-map", "Positive=good")
    assert "add --overwrite" in cli(*arguments).err
    assert "would replace" in cli(*command, output_directory / "train.jsonl", "--overwrite").err
    assert cli(*arguments, "--overwrite").status == 0
    valid = read_posts(output_directory / "valid.jsonl", ReadOptions())
    assert (len(valid), (output_directory / "test.jsonl").exists()) == (pytest.approx(50, abs=12), False)
    assert set(valid.labels["label"]) == set(LABELS) - {"positive"} | {"good"}


def test_split_depends_on_the_seed_but_not_on_the_hash_seed(cli, tmp_path, posts_file):
    for name in "12":
        command = [sys.executable, "-m", "sentkit", "data", "split", posts_file, "--out", tmp_path / name]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": name}, capture_output=True, check=True)
    cli("data", "split", posts_file, "--out", tmp_path / "3", "--seed", 1)
    contents = [(tmp_path / name / "test.jsonl").read_bytes() for name in "123"]
    assert contents[0] == contents[1] != contents[2]


def test_drift_detects_a_marker_token_and_no_drift_between_random_halves(cli, tmp_path):
    even, odd = (write_csv(tmp_path / f"{offset}.csv", ["text"], *zip(TEXTS[offset::2])) for offset in (0, 1))
    marked = write_csv(
        tmp_path / "marked.csv", ["text"], *([f"@u{row} {text}"] for row, text in enumerate(TEXTS[1::2]))
    )
    result = cli("data", "drift", even, marked, "--json")
    assert (result.status, result.json()["drifted"]) == (0, True)
    assert result.json()["features"][0] == {"text": "@", "shares": [pytest.approx(0, abs=0.05), 1]}
    assert "over 0.8" in result.err
    assert not cli("data", "drift", even, odd, "--json").json()["drifted"]
    assert "AUC 0.500" in cli("data", "drift", even, even).out


def test_agreement_skips_missing_labels_and_needs_no_text_column(cli, tmp_path):
    rows = [["yes", "Yes"]] * 20 + [["yes", "no"]] * 5 + [["no", "yes"]] * 10 + [["no", "no"]] * 15 + [["yes", ""]] * 7
    path = write_csv(tmp_path / "labels.csv", ["Round 1"], ["a", "b", "c"], *([*row, row[1]] for row in rows))
    arguments = ("data", "agreement", path, "--label-column", "a", "--label-column", "b")
    result = cli(*arguments, "--json").json()
    # 70% agree, and 50% would by chance.
    assert (result["method"], result["kappa"], result["rows"]) == ("Cohen", pytest.approx(0.4), 50)
    assert result["left_out"] == {"fewer than two labels": 7}
    assert result["disagreements"] == [{"labels": ["no", "yes"], "count": 15}]
    fleiss_result = cli(*arguments, "--label-column", "c", "--json").json()
    assert fleiss_result["method"] == "Fleiss"
    assert [pair["kappa"] for pair in fleiss_result["pairs"]] == pytest.approx([0.4, 0.4, 1])
    assert "Kappa (Cohen) undefined" in cli(*arguments, "--label-map", "no=yes").out


def test_predict_reads_a_workbook(cli, tmp_path, model_path):
    with xlsxwriter.Workbook(tmp_path / "posts.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate([["编号", "内容"], [1, "好吃"], [2, None]]):
            sheet.write_row(row_index, 0, row)
    cli("predict", "--input", tmp_path / "posts.xlsx", "--output", tmp_path / "output.csv", "--model", model_path)
    scored, unscored = open_table(tmp_path / "output.csv").iter_rows()
    assert (scored[:2], scored[2] in ("positive", "negative"), unscored[-1]) == (["1", "好吃"], True, "no text")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect absent.csv", "does not exist"),
        ("inspect POSTS --base absent/local/path", "absent/local/path"),
        ("inspect POSTS --model absent", "absent is not a model"),
        ("inspect POSTS --model a --base b", "only one of --model, --base and --no-tokens"),
        ("split POSTS --out new --ratios 8:1", "train:valid:test"),
        ("split POSTS --out new --ratios 8:-1:nan", "--ratios 8:-1:nan is invalid"),
        ("split POSTS --out new --ratios 1:0:0", "Only one of valid and test"),
        ("split POSTS --out new --group-column user", "--group-column user is not in"),
        ("split small.csv --out new", "too few distinct texts"),
        ("split small.csv --out new --group-column user", "--group-column user is empty in every row of small.csv"),
        ("split POSTS --out small.csv", "is not a split"),
        ("split POSTS --out new --seed -1", "--seed -1 is invalid"),
        ("drift POSTS --encoding klingon POSTS", "--encoding klingon is invalid"),
        ("agreement POSTS", "--label-column must name at least two"),
        ("drift POSTS small.csv", "too few distinct posts in small.csv"),
        ("agreement POSTS --label-column label", "two different columns"),
        ("agreement POSTS --label-column label --label-column LABEL", "two different columns"),
        ("agreement POSTS --label-column absent --label-column label", "Set --label-column to one of these"),
        ("agreement POSTS --label-column label --label-column text", "the limit is 200 labels"),
        ("agreement small.csv --label-column label --label-column user", "has a label in two"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(cli, posts_file, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    small_file = write_csv(Path("small.csv"), ["text", "label", "user"], ["fine", "x"], ["slow", "y"])
    result = cli("data", *(word.replace("POSTS", str(posts_file)) for word in command.split()))
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert list(Path().iterdir()) == [small_file]
