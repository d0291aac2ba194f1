import csv
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import typer

from sentkit.cli.app import app
from sentkit.cli.parameters import _format_option, _iter_parameters


def test_the_whole_path_from_a_csv_to_predictions(cli, tmp_path, base, posts_file):
    model = tmp_path / "model"
    trained = cli(
        "train",
        posts_file,
        "--valid",
        posts_file,
        "--out",
        model,
        "--base",
        base,
        "--epochs",
        12,
        "--batch-size=32",
        "--learning-rate",
        3e-3,
    )
    assert (trained.status, trained.out.splitlines()[-1]) == (0, f"Saved {model}")
    assert "Epoch 12: loss" in trained.err
    before = cli("evaluate", model, posts_file, "--json").json()
    assert before["runner"] == "pytorch fp32"
    assert Path(cli("export", model).out.strip()).stat().st_size > 10_000

    report = cli("build-engine", model, "--runtime", "onnxruntime", "--eval", posts_file, "--json").json()
    assert (report["runtime"], report["precision"], report["passed"]) == ("onnxruntime", "int8", True)
    assert report["heads"]["label"]["drop_points"] <= 1
    assert [row["name"] for row in report["speeds"]] == ["pytorch fp32", "onnxruntime fp32", "onnxruntime int8"]
    page = Path(report["page"]).read_text(encoding="utf-8")
    assert page.count("<circle") == 3
    assert not re.search(r"src=|href=|url\(", page)

    after = cli("evaluate", model, posts_file, "--json").json()
    assert after["runner"] == "onnxruntime int8"
    assert after["heads"]["label"]["macro_f1"] > 0.95


def test_evaluate_gives_the_same_scores_over_grpc(cli, int8_model, server, posts_file, exported_model):
    local, served = (
        cli("evaluate", int8_model.path, posts_file, "--json", *url).json() for url in ([], ["--url", server.url])
    )
    assert served["heads"] == local["heads"]
    assert "macro-F1" in cli("evaluate", int8_model.path, posts_file).out
    assert "runs no engine of" in cli("evaluate", exported_model.path, posts_file, "--url", server.url).err


@pytest.mark.no_gpu
def test_a_rejected_engine_exits_1_after_its_report_and_auto_logs_its_runtime(cli, model):
    result = cli("build-engine", model.path, "--max-drop", -50, "--no-search")
    assert result.status == 1
    assert "onnxruntime int8: failed" in result.out
    assert "Drop in points (95% interval)" in result.out
    assert "ONNX Runtime on the CPU, because there is no NVIDIA GPU" in result.err


def test_predict_gives_the_same_labels_in_process_and_over_grpc(cli, int8_model, server):
    texts = ["I love this phone", "\x1b[2J讨厌"]
    local, served = (
        cli("predict", *texts, *target, "--json").json()
        for target in (["--model", int8_model.path], ["--url", server.url])
    )
    assert [row["text"] for row in served] == texts
    assert [row["label"] for row in served] == [row["heads"]["label"]["label"] for row in local]
    lines = cli("predict", *texts, "--url", server.url).out
    assert lines.count("\n") == 2
    assert "\x1b" not in lines


def test_predict_output_keeps_every_row_and_column(cli, server, tmp_path):
    rows = [["7", "讨厌", "a"], ["8", "", "b"], ["9", "好" * 30_000, "c"], ["10", "=1+1", ""]]
    with (tmp_path / "in.csv").open("w", encoding="gbk", newline="") as file:
        csv.writer(file).writerows([["id", "评论", "note"], *rows])
    for name in ("out.csv", "out.jsonl"):
        assert (
            cli("predict", "--input", tmp_path / "in.csv", "--output", tmp_path / name, "--url", server.url).status == 0
        )

    header, *written = csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines())
    assert header[:5] == ["\ufeffid", "评论", "note", "predicted_label", "confidence_label"]
    assert [row[:3] for row in written] == [*rows[:3], ["10", "'=1+1", ""]]
    assert [(bool(row[3]), row[-1]) for row in written] == [
        (True, ""),
        (False, "no text"),
        (False, "over 65536 bytes"),
        (True, ""),
    ]
    assert json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()[3])["评论"] == "=1+1"


def test_the_demo_imports_builds_serves_and_classifies(cli, tmp_path, reuse_trace, imported_model):
    reuse_trace(imported_model)
    result = cli("demo", "--base", tiny.save_checkpoint(tmp_path / "original"))
    assert result.status == 0
    assert "Drop in points" in result.out
    assert len(re.findall(r"^(?:positive|negative)\t\d\.\d{3}\t", result.out, re.MULTILINE)) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent.csv --out new", "absent.csv does not exist"),
        ("train POSTS --out new --text-column body", "(columns: id, text, label, 语言)"),
        ("train POSTS --out new --label-map a", "Write OLD=NEW"),
        ("train POSTS --out POSTS/inside", "Check the path"),
        ("import . --out new", "has no config.json"),
        ("import ./absent/folder --out new", "not a local directory"),
        ("train POSTS --out .", "the working directory"),
        ("serve MODEL --host 0.0.0.0", "vulnerabilities"),
        ("bench --input POSTS --concurrency 1:4", "like 1,4,16"),
        ("export absent", "absent is not a model directory"),
        ("serve .", "it has no sentkit.json"),
        ("serve MODEL --port 0 --tritonserver absent", "absent is not an executable"),
        ("evaluate MODEL POSTS --label-column id", "one column for each head"),
        ("evaluate MODEL POSTS --encoding klingon", "cannot be read as text"),
        ("build-engine MODEL --calibration absent.txt --runtime onnxruntime", "absent.txt does not exist"),
        ("build-engine MODEL --runtime onnxruntime --precision fp16", "--precision fp16 needs TensorRT"),
        pytest.param("build-engine MODEL --runtime tensorrt", "needs an NVIDIA GPU", marks=pytest.mark.no_gpu),
        ("predict hello", "either --model DIRECTORY or --url"),
        ("predict --model MODEL", "either texts or --input"),
        ("predict --model MODEL --input POSTS --output out.xlsx", "End its name in .csv"),
        ("predict hello --url localhost", "HOST:PORT"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, int8_model, posts_file, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    result = cli(
        *(word.replace("POSTS", str(posts_file)).replace("MODEL", str(int8_model.path)) for word in command.split())
    )
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert list(tmp_path.iterdir()) == []


def test_every_parameter_is_named_in_a_message_as_in_the_help():
    root = typer.main.get_command(app)
    for parameter in _iter_parameters(root):
        context = SimpleNamespace(
            command=SimpleNamespace(params=[parameter]), find_root=lambda: SimpleNamespace(command=root)
        )
        expected = parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar
        assert _format_option(context, parameter.name, "value") == f"{expected} value"


def test_help_imports_nothing_heavy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sentkit", "--help"], capture_output=True, text=True
    )
    assert "build-engine" in process.stdout
    assert not re.search(r"\| +(numpy|torch|grpc|pydantic|onnx\w*)$", process.stderr, re.MULTILINE)
