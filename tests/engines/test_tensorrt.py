"""With no GPU, these tests run NVIDIA's real parser and builder from TensorRT-RTX."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tiny

from sentkit.data.settings import ReadOptions
from sentkit.engines.build import build_engine
from sentkit.engines.builders import select_builder
from sentkit.engines.builders.graph_checks import check_for_tensorrt
from sentkit.engines.builders.tensorrt import build_plan
from sentkit.engines.candidate import make_candidate
from sentkit.engines.datasets import Datasets
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import clone_onnx, get_weight, serialize_onnx
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.engines.settings import BuildSettings
from sentkit.engines.store import describe_artifact, save_graph
from sentkit.runtime.errors import CheckError
from sentkit.runtime.model_directory import ModelDirectory


def make_default_candidate(model, settings):
    return make_candidate(model, Datasets(model, settings, ReadOptions()), settings, select_builder(settings))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_build_plan_returns_a_plan_and_stores_a_timing_cache(model, float_graph, qdq_graph, precision):
    assert len(build_plan(model, qdq_graph if precision == "int8" else float_graph, precision)) > 10_000
    assert len(list((model.path / "engines").glob("timing-*.cache"))) == 1


def test_build_plan_translates_a_parser_error(model, float_graph):
    with pytest.raises(CheckError, match="TensorRT could not build the engine"):
        build_plan(model, tiny.add_unknown_operator(float_graph), "fp32")


def test_the_qdq_graph_is_fp16_with_fp32_logits(qdq_graph):
    check_for_tensorrt(qdq_graph, 96, 96)
    graph = qdq_graph.graph
    dtypes = {get_weight(value).dtype.name for value in graph.initializers.values()}
    assert dtypes == {"float16", "float32", "int8", "int64"}
    (logits,) = graph.outputs
    assert (logits.producer().op_type, logits.name, logits.dtype) == ("Cast", "logits", ir.DataType.FLOAT)
    assert convert_to_fp16(qdq_graph) is qdq_graph


def move_scales_to_input_axis(onnx_model):
    variant = clone_onnx(onnx_model)
    node = next(node for node in variant.graph if node.op_type == "DequantizeLinear" and node.attributes)
    node.attributes["axis"] = ir.AttrInt64("axis", 0)
    return variant


def transform_weights(onnx_model, suffix, transform):
    return tiny.replace_weights(onnx_model, lambda name, array: transform(array) if name.endswith(suffix) else array)


@pytest.mark.parametrize(
    ("corrupt_graph", "message"),
    [
        (move_scales_to_input_axis, "not on a weight's output axis"),
        (partial(transform_weights, suffix="/zero_point", transform=np.uint8), "not symmetric"),
        (partial(transform_weights, suffix="/scale", transform=np.zeros_like), "not a positive"),
        (tiny.convert_to_fp16_scales, "float16 scale, so the GEMM's integer sums can overflow"),
        (partial(tiny.replace_mask_value, value=-np.inf), "overflows FP16"),
        (partial(tiny.replace_mask_value, value=np.finfo(np.float16).min), "overflows FP16"),
    ],
)
def test_build_plan_rejects_unsafe_graphs_that_the_parser_accepts(model, qdq_graph, corrupt_graph, message):
    with pytest.raises(CheckError, match=message):
        build_plan(model, corrupt_graph(qdq_graph), "int8")


def test_build_plan_rejects_a_max_length_beyond_the_position_table(model, float_graph):
    text_settings = model.manifest.text.model_copy(update={"max_length": 97})
    model.manifest = model.manifest.model_copy(update={"text": text_settings})
    with pytest.raises(CheckError, match="position table ends at 96"):
        build_plan(model, float_graph, "fp16")


def test_a_prepared_graph_is_simulated_and_then_built_unless_calibration_is_requested(model, posts_file, fake_gpu):
    settings = BuildSettings("tensorrt", evaluation=posts_file)
    report = build_engine(model, replace(settings, graph_only=True))
    assert (report.passed, report.basis, report.int8_matmuls, report.speeds) == (True, "simulated", 10, [])
    assert report.plan.int8_matmuls == 10
    assert 0 < report.fp16_peak.value < 1000
    model = ModelDirectory(model.path)
    assert [engine.name for engine in model.manifest.engines] == ["onnxruntime int8"]
    graph_path = model.path / model.manifest.graphs["tensorrt-int8"].file
    # Graphs of earlier releases have their metadata here.
    assert list(json.loads(onnx.load(graph_path).doc_string)) == ["calibration", "tuned_on"]

    candidate = make_default_candidate(model, settings)
    assert serialize_onnx(candidate.onnx_model) == graph_path.read_bytes()
    assert len(candidate.posts) == report.texts == 100  # the half that did not calibrate
    assert len(build_plan(model, candidate.onnx_model, "int8")) > 10_000
    assert make_default_candidate(model, replace(settings, calibration_texts=8)).calibration.calibration_texts == 8


def test_graphs_of_an_older_version_are_not_built(model, qdq_graph, fake_gpu, reuse_trace):
    reuse_trace(model)
    old_content = serialize_onnx(tiny.convert_to_fp16_scales(qdq_graph))
    for name in ("tensorrt-int8", "fp32"):
        artifact = describe_artifact(model, name, ".onnx", old_content).model_copy(update={"graph_version": 1})
        save_graph(model, name, artifact, old_content)
    candidate = make_default_candidate(model, BuildSettings("tensorrt"))
    assert export_onnx(model).read_bytes() != old_content
    check_for_tensorrt(candidate.onnx_model, 96, 96)
