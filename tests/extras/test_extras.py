"""Each extra's main commands, in an environment that has only the wheel and that extra."""

import csv
import json
import re
import subprocess
from pathlib import Path

import pytest
import xlsxwriter
from tiny import SAMPLE

pytestmark = pytest.mark.network


def run_program(path, *arguments, expected_status=0):
    result = subprocess.run([path, *arguments], capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr
    return result


def assert_extra_is_requested(extra, path, *arguments):
    assert f"pip install '.[{extra}]'" in run_program(path, *arguments, expected_status=2).stderr


def count_lines(path):
    return len(Path(path).read_text("utf-8").splitlines())


def test_base_install_predicts_over_grpc_from_csv_and_excel(install_extra, server, int8_model, posts_file):
    sentkit = install_extra() / "sentkit"
    with xlsxwriter.Workbook("posts.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, ["text", *SAMPLE.texts])
    Path("gbk.csv").write_text(posts_file.read_text("utf-8"), "gb18030")
    for path in (posts_file, "gbk.csv", "posts.xlsx"):
        assert run_program(sentkit, "predict", "--input", path, "--url", server.url).stdout.count("\n") == 200
    assert "pip install '.[train]'" in run_program(sentkit, "doctor").stdout
    assert_extra_is_requested("runtime", sentkit, "predict", "hello", "--model", int8_model.path)


def test_data_extra_inspects_splits_and_compares(install_extra, posts_file):
    sentkit = install_extra("data") / "sentkit"
    assert "200" in run_program(sentkit, "data", "inspect", posts_file).stdout
    run_program(sentkit, "data", "split", posts_file, "--out", "splits")
    assert sum(map(count_lines, Path("splits").glob("*.jsonl"))) == 200
    run_program(sentkit, "data", "drift", "splits/train.jsonl", posts_file)
    Path("labels.csv").write_text("text,a,b\n" + "".join(f"post {i},x{i % 2},x{i % 4 // 3}\n" for i in range(20)))
    run_program(sentkit, "data", "agreement", "labels.csv", "--label-column", "a", "--label-column", "b")


def test_runtime_extra_predicts_in_process_without_scipy_or_torch(install_extra, int8_model, posts_file):
    bin_directory = install_extra("runtime")
    sentkit, model_option = bin_directory / "sentkit", f"--model={int8_model.path}"
    run_program(sentkit, "predict", model_option, "--input", posts_file, "--output", "scored.jsonl")
    assert count_lines("scored.jsonl") == 200
    assert "weight" in run_program(sentkit, "predict", "这家店太好吃了", model_option, "--explain", "--json").stdout
    run_program(sentkit, "package", int8_model.path, "--out", "package")
    code = """
import importlib.util, sys, sentkit
assert not any(map(importlib.util.find_spec, ["scipy", "sklearn", "torch"]))
model = sentkit.load_model(sys.argv[1])
assert model.predict_frame([{"text": "好吃"}])[0]["predicted_label"] == model.classify("好吃").label
"""
    run_program(bin_directory / "python", "-c", code, int8_model.path)
    assert_extra_is_requested("data", sentkit, "evaluate", int8_model.path, posts_file)


def test_serve_extra_serves_releases_and_rolls_back(install_extra, int8_model, imported_model):
    sentkit = install_extra("serve") / "sentkit"
    with subprocess.Popen([sentkit, "serve", int8_model.path, "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url_option = "--url=" + re.search(r"127\.0\.0\.1:\d+", server.stdout.readline())[0]
            run_program(sentkit, "release", imported_model.path, url_option, "--allow-new-labels")
            (result,) = json.loads(run_program(sentkit, "predict", "hello", "--json", url_option).stdout)
            assert result["label"] in ("up", "down")
            run_program(sentkit, "rollback", url_option)
        finally:
            server.terminate()


def test_train_extra_trains_builds_evaluates_and_distills(install_extra, base, posts_file):
    sentkit = install_extra("train") / "sentkit"
    options = ["--base", base, "--epochs=10", "--set=learning_rate=3e-3"]
    run_program(sentkit, "train", posts_file, "--out=model", *options)
    run_program(sentkit, "build-engine", "model", "--runtime=onnxruntime", "--eval", posts_file, "--max-drop=20")
    assert "onnxruntime int8" in run_program(sentkit, "evaluate", "model", posts_file, "--html=report.html").stdout
    run_program(sentkit, "distill", "model", posts_file, "--out=student", "--layers=1", "--epochs=1", "--max-drop=100")
    assert Path("student/sentkit.json").is_file()


def test_typos_extra_proposes_replacements(install_extra):
    Path("posts.csv").write_text("text\n银行发行了新版人命币纸币\n", "utf-8")
    run_program(install_extra("typos") / "sentkit", "data", "typos", "posts.csv", "--out=typos.csv")
    assert "人命币,人民币" in Path("typos.csv").read_text("utf-8")


def test_parquet_extra_writes_and_reads_parquet(install_extra, server, posts_file):
    sentkit = install_extra("parquet") / "sentkit"
    run_program(sentkit, "predict", "--input", posts_file, "--output=scored.parquet", "--url", server.url)
    assert run_program(sentkit, "predict", "--input=scored.parquet", "--url", server.url).stdout.count("\n") == 200


def test_monitor_extra_ingests_reports_checks_and_reviews(install_extra, server):
    sentkit = install_extra("monitor") / "sentkit"
    with Path("posts.csv").open("w", encoding="utf-8", newline="") as file:
        rows = ([f"2024-03-{1 + index % 28:02} 09:30", f"#food# {text}"] for index, text in enumerate(SAMPLE.texts))
        csv.writer(file).writerows([["time", "text"], *rows])
    run_program(sentkit, "monitor", "ingest", "posts.csv", "--db=posts.db", "--url", server.url, "--timezone=UTC")
    run_program(sentkit, "monitor", "report", "--db=posts.db", "--out=report.html")
    assert "food" in Path("report.html").read_text("utf-8")
    run_program(sentkit, "monitor", "check", "--db=posts.db", "--until=2024-03-29")
    run_program(sentkit, "monitor", "review", "--db=posts.db", "--out=review.csv")
    assert count_lines("review.csv") > 1
