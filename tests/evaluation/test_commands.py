import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
from tiny import SAMPLE

from sentkit.evaluation.floor import BASELINE_FILE
from sentkit.io.model_files import PRIVATE_ID_FILE
from sentkit.serving.local import LocalModel
from sentkit_client import Client

TEXTS = SAMPLE.texts[::19]


def test_triton_applies_the_temperature_and_thresholds_like_the_local_runners(
    biased_model, biased_server, exported_model
):
    model_directory, _ = biased_model
    expected_label = model_directory.manifest.heads[0].labels[1]
    with Client(biased_server.url) as client:
        served = client.classify(TEXTS)
    for model in (LocalModel(model_directory.path), LocalModel(model_directory.path, pytorch=True)):
        for served_result, local_result in zip(served, model.classify(TEXTS), strict=True):
            assert served_result.label == local_result.label == expected_label
            assert (
                served_result.confidence
                == served_result.probabilities[expected_label]
                == pytest.approx(local_result.confidence, abs=1e-4)
            )
    assert 0.3 < min(result.confidence for result in served) < 0.5  # the threshold overrides the most probable label
    assert max(result.confidence for result in LocalModel(exported_model.path, pytorch=True).classify(TEXTS)) > 0.8


def test_predict_explains_equally_in_process_and_over_grpc(cli, biased_model, biased_server):
    # The words have opposite labels, so that neither weight rounds to 0, which would omit the word.
    texts = ["terrible best", "太好吃了[泪]", ""]
    local, served = (
        cli("predict", *texts, "--explain", "--json", *options).json()
        for options in (["--model", biased_model[0].path], ["--url", biased_server.url])
    )
    assert {item["word"] for item in served[0]["explanation"]} == {"terrible", "best"}
    assert served[2]["explanation"] == []
    for local_result, served_result in zip(local, served, strict=True):
        assert served_result["confidence"] == served_result["probabilities"][served_result["label"]]
        for name, local_head in local_result["heads"].items():
            local_weights, served_weights = (
                {item["word"]: item["weight"] for item in head["explanation"]}
                for head in (local_head, served_result["heads"][name])
            )
            assert served_weights == pytest.approx(local_weights, abs=0.002)


def test_predict_explains_each_head_of_a_file_and_escapes_control_characters(cli, biased_model, tmp_path):
    source = tmp_path / "posts.jsonl"
    source.write_text("\n".join(json.dumps({"text": text}) for text in ("this album is a terrible mess \x1b[2J", " ")))
    stdout = cli("predict", "--model", biased_model[0].path, "--input", source, "--explain").out
    _, label_line, language_line, unscored = stdout.splitlines()
    assert label_line.startswith("  label = positive: ")
    assert language_line.startswith('  语言 = 英文 "en": ')
    assert re.search(r" terrible [+-]\d\.\d{3}", language_line)  # its rank and sign depend on the trained weights
    assert unscored.startswith("(no text)")
    assert "\x1b" not in stdout
    result = cli(
        "predict", "--model", biased_model[0].path, "--input", source, "--explain", "--output", tmp_path / "o.csv"
    )
    assert (result.status, "--json" in result.err) == (2, True)


def test_evaluation_and_build_reports_show_the_baseline(cli, biased_model, biased_server, posts_file, tmp_path):
    model_directory, report = biased_model
    page = tmp_path / "new" / "page.html"
    heads = cli("evaluate", model_directory.path, posts_file, "--json", "--url", biased_server.url).json()["heads"]
    for name, head in heads.items():
        assert head["floor"]["macro_f1"] == report.heads[name].floor_macro_f1 > 0.75
        assert head["macro_f1"] == report.heads[name].macro_f1
        assert head["macro_f1_interval"][0] <= head["macro_f1"] <= head["macro_f1_interval"][1]
        assert head["auc"] > 0.75
    assert heads["label"]["floor"]["lead_interval"][1] < 0
    table = cli("evaluate", model_directory.path, posts_file, "--html", page).out
    for output in (table, page.read_text(encoding="utf-8"), Path(report.page).read_text(encoding="utf-8")):
        assert "TF-IDF baseline" in output
        assert f"{heads['label']['floor']['macro_f1']:.4f}" in output


def test_evaluate_works_without_a_baseline(cli, biased_model, posts_file, tmp_path):
    path = shutil.copytree(
        biased_model[0].path, tmp_path / "model", ignore=shutil.ignore_patterns(BASELINE_FILE, PRIVATE_ID_FILE)
    )
    assert cli("evaluate", path, posts_file, "--json").json()["heads"]["label"]["floor"] is None
    stdout = cli("evaluate", path, posts_file).out
    assert "Macro-F1" in stdout
    assert "baseline" not in stdout.lower()


def test_evaluate_rejects_an_invalid_html_path_and_unscorable_posts(cli, biased_model, tmp_path):
    source, content = tmp_path / "posts.jsonl", json.dumps({"text": "long " * 20_000, "label": "positive"})
    source.write_text(content)
    for options, cause in (
        (["--html", source], "which is an input"),
        (["--html", source / "page.html"], "Check the path"),
        ([], "Check --text-column"),
    ):
        result = cli("evaluate", biased_model[0].path, source, *options)
        assert (result.status, result.out) == (2, "")
        assert cause in result.err
    assert source.read_text() == content


def test_evaluate_and_explain_import_no_training_dependency():
    modules = ", ".join(f"sentkit.serving.{name}" for name in ("evaluate", "evaluate_report", "explain", "local"))
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "transformers", "onnx", "safetensors"} & set(loaded_modules)


def test_evaluate_reports_each_task_and_quotes_the_aspect_of_an_error(cli, mixed_model, mixed_posts_file, tmp_path):
    heads = cli("evaluate", mixed_model.path, mixed_posts_file, "--json").json()["heads"]
    records = [json.loads(line) for line in mixed_posts_file.read_bytes().splitlines()]
    texts, aspects = ([record[key] for record in records] for key in ("text", "target"))
    pairs = list(zip(records, LocalModel(mixed_model.path).classify(texts, aspects=aspects), strict=True))
    errors = [abs(record["rating"] - result.heads["rating"].score) for record, result in pairs]
    matches = [set(record["topics"]) == set(result.heads["topics"].labels) for record, result in pairs]
    assert (heads["rating"]["mae"], heads["topics"]["accuracy"]) == pytest.approx(
        (mean(errors), mean(matches)), abs=0.01
    )
    for name, key in (("label", "macro_f1"), ("topics", "macro_f1"), ("topics", "jaccard"), ("rating", "pearson")):
        assert min(heads[name][key], heads[name]["floor"][key]) > 0.7
    assert "micro_f1" in heads["topics"]
    assert "macro_f1" not in heads["rating"]
    stdout = cli("evaluate", mixed_model.path, mixed_posts_file, "--html", tmp_path / "page.html").out
    assert f"rating: Pearson's r {heads['rating']['pearson']:.4f}, MAE" in stdout
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.search("The largest errors.*<th>Aspect</th>.*<td>(food|service)</td>", page, re.DOTALL)
