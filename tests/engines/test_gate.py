from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
from onnxruntime.quantization import quantize_dynamic

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.writer import write_rows
from sentkit.engines import validation
from sentkit.engines.build import build_candidate, build_engine
from sentkit.engines.candidate import Candidate
from sentkit.engines.comparison_page import BenchmarkResult
from sentkit.engines.invariance import check_batch_invariance
from sentkit.engines.onnx_model import serialize_onnx
from sentkit.engines.quantization.scales import choose_quantization_params
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation import gate
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.engine import load_engine
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.runtime.runner import Runner
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.recipe import Recipe
from sentkit.training.train import train


def read_stored_files(model):
    return {path.name: path.read_bytes() for path in [model.path / MANIFEST, *(model.path / "engines").iterdir()]}


def corrupt_scales(name, array):
    return array * np.float32(1000) if name.endswith("/scale") else array


def corrupt_bias(name, array):
    return np.array([np.inf, 0], np.float32) if name == "heads.0.output.bias" else array


@pytest.mark.parametrize(
    ("corrupt_weight", "has_labels", "reason"),
    [(corrupt_scales, True, "macro-F1"), (corrupt_scales, False, "disagreement"), (corrupt_bias, True, "not finite")],
)
def test_a_corrupt_engine_fails_and_the_stored_engine_is_unchanged(
    model, float_graph, statistics, cpu_builder, posts_file, corrupt_weight, has_labels, reason
):
    stored_files = read_stored_files(model)
    posts = read_posts(posts_file, ReadOptions())
    posts = replace(posts, texts=[f"<b>{text}" for text in posts.texts], labels=posts.labels if has_labels else {})
    params = choose_quantization_params(float_graph, statistics, cpu_builder.scheme, "minmax", 0)
    corrupt_graph = tiny.replace_weights(cpu_builder.quantize_graph(float_graph, params), corrupt_weight)
    report = build_candidate(model, Candidate(corrupt_graph, posts), cpu_builder, BuildSettings())
    assert (report.verdict, report.passed) == ("failed", False)
    assert reason in report.failures[0]
    assert read_stored_files(model) == stored_files
    page = (model.path / "reports/onnxruntime-int8-refused.html").read_text(encoding="utf-8")
    assert reason in page
    assert "&lt;b&gt;" not in page  # the model directory holds no posts
    page = report.to_page().render_html("page.html.jinja")
    assert "<b>" not in page
    assert ("&lt;b&gt;" in page) == (corrupt_weight is corrupt_scales)


def test_batch_invariance_check_detects_dynamic_quantization(exported_model, float_graph, tokens, tmp_path):
    (tmp_path / "fp32.onnx").write_bytes(serialize_onnx(float_graph))
    quantize_dynamic(tmp_path / "fp32.onnx", tmp_path / "int8.onnx", ["MatMul"], reduce_range=True)
    runner = OnnxRunner(exported_model.manifest, tmp_path / "int8.onnx", dtype="int8")
    (failure,) = check_batch_invariance(runner, tokens)
    assert "depends on its batch" in failure
    assert "beside other texts of the same lengths" in failure


def test_batch_invariance_check_detects_attention_to_trailing_padding(exported_model, float_graph, tokens):
    class PaddingReadingRunner(OnnxRunner):
        def run_batch(self, input_tensors):
            return super().run_batch(input_tensors | {"spans": input_tensors["spans"][:, [1, 1]]})

    with PaddingReadingRunner(exported_model.manifest, serialize_onnx(float_graph)) as runner:
        (failure,) = check_batch_invariance(runner, tokens)
    assert "in a padded batch" in failure


def test_batch_invariance_check_detects_attention_to_padding(exported_model, float_graph, tokens):
    runner = OnnxRunner(exported_model.manifest, serialize_onnx(tiny.replace_mask_value(float_graph, 0)))
    assert "beside a text of the maximum length" in " ".join(check_batch_invariance(runner, tokens))


@pytest.mark.parametrize(("distinct_count", "copy_count"), [(1, 1), (6, 1), (6, 50)])
def test_too_few_distinct_texts_are_inconclusive(cli, model, tmp_path, distinct_count, copy_count):
    stored_files = read_stored_files(model)
    (tmp_path / "few.txt").write_text("\n".join(tiny.SAMPLE.texts[:distinct_count] * copy_count), "utf-8")
    result = cli("build-engine", model.path, "--runtime=onnxruntime", "--eval", tmp_path / "few.txt", "--json")
    report = result.json()
    assert (result.status, report["verdict"], report["passed"]) == (1, "inconclusive", False)
    assert f"20 distinct texts, and there are {distinct_count}." in report["failures"][0]
    assert f"About {report['additional_texts']} more posts would settle it. They need no labels" in result.err
    assert read_stored_files(model) == stored_files


def test_an_int8_build_fails_if_no_layer_is_int8(model, float_graph, cpu_builder, posts_file):
    candidate = Candidate(float_graph, read_posts(posts_file, ReadOptions()))
    report = build_candidate(model, candidate, cpu_builder, BuildSettings(precision="int8"))
    assert report.verdict == "failed"
    assert "No weight MatMul runs in INT8" in report.failures[0]


def test_the_builder_measures_the_runner_that_is_served(int8_model, float_graph, cpu_builder):
    served_runner = load_engine(int8_model, int8_model.manifest.engines[-1], Tokenizer.from_directory(int8_model))
    assert type(cpu_builder.build_graph(int8_model, float_graph, "fp32").runner) is type(served_runner)


def test_the_gate_reads_label_columns_of_any_name(tmp_path, base):
    names = ("sentiment", "emotion", "text", "Text")
    rows = [[text, *[label] * 4] for text, label in zip(tiny.SAMPLE.texts, tiny.SAMPLE.labels["label"], strict=True)]
    write_rows(tmp_path / "posts.csv", ["body", *names], lambda: iter(rows))
    options = ReadOptions("body", names)
    model = train([tmp_path / "posts.csv"], tmp_path / "model", Recipe(base=base, layers=1, epochs=1), options=options)
    report = build_engine(model, BuildSettings("onnxruntime", "fp32"))
    assert report.passed
    assert {name: head.labelled_texts for name, head in report.heads.items()} == dict.fromkeys(names, 20)


def test_describe_missing_speedup_requires_a_gain_of_five_percent():
    float_result, slow_result, fast_result = (
        BenchmarkResult.model_construct(name="fp16", texts_per_second=throughput) for throughput in (100, 104, 106)
    )
    assert "no faster here than fp16" in validation.describe_missing_speedup(float_result, slow_result)[0]
    assert validation.describe_missing_speedup(float_result, fast_result) == []


def test_build_engine_replaces_the_same_precision_and_records_its_origin(model, posts_file):
    old_file = model.manifest.engines[-1].file
    build_engine(model, BuildSettings("onnxruntime", "fp32"))
    build_engine(model, BuildSettings("onnxruntime", evaluation=posts_file, method="percentile", seed=1, max_drop=5))
    manifest = ModelDirectory(model.path).manifest
    assert [engine.name for engine in manifest.engines] == ["onnxruntime fp32", "onnxruntime int8"]
    files = {f"engines/{path.name}" for path in (model.path / "engines").iterdir()}
    assert files == {artifact.file for artifact in (*manifest.engines, *manifest.graphs.values())}
    assert old_file not in files
    engine = manifest.engines[-1]
    assert engine.runtime_version.startswith("onnxruntime 1.")
    assert engine.device == get_cpu_name()
    assert engine.accuracy["label"].agreement > 0.9
    assert {golden.text for golden in engine.golden} & set(tiny.SAMPLE.texts)


def test_build_engine_closes_its_runners_and_bootstraps_distinct_texts_once(model, monkeypatch):
    runners, closed_runners, initialize_runner = [], [], Runner.__init__

    def record_runner(runner, *args):
        initialize_runner(runner, *args)
        runners.append(runner)
        runner.close = lambda: closed_runners.append(runner) or type(runner).close(runner)

    monkeypatch.setattr(Runner, "__init__", record_runner)
    monkeypatch.setattr(gate, "compare_heads", Mock(side_effect=AssertionError("a second bootstrap")))
    report = build_engine(model, BuildSettings("onnxruntime", search=False))
    assert list(report.disagreements) == ["label", "语言"]
    assert {runner.dtype for runner in runners} == {"fp32", "int8"}
    assert set(closed_runners) == set(runners)
