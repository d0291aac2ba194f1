"""Assertions on the layer list of NVIDIA's real compiler, TensorRT-RTX."""

import json

import pytest
import tiny
import transformers

from sentkit.data.posts import Posts
from sentkit.distillation.distill import distill
from sentkit.distillation.settings import DistillSettings
from sentkit.engines.build import build_candidate, build_engine
from sentkit.engines.builders import tensorrt
from sentkit.engines.builders.compiled_plan import parse_inspector_json, summarize_plan
from sentkit.engines.candidate import Candidate
from sentkit.engines.linear_layers import find_int8_matmuls
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.errors import CheckError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.training.recipe import Recipe
from sentkit.training.train import train

GRAPH_ONLY = BuildSettings("tensorrt", graph_only=True, search=False, calibration_texts=64)


@pytest.mark.parametrize(
    ("kind", "matmul_count", "full_layer_count"), [("cls", 16, 2), ("student", 16, 2), ("bigru", 18, 3)]
)
def test_the_int8_plan_has_int8_gemms_without_overflow_and_fused_attention(
    tmp_path, posts_file, kind, matmul_count, full_layer_count
):
    # Attention heads of size 64, as in every base model.
    config = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 256}
    base = tiny.save_checkpoint(tmp_path / "base", "bert", transformers.AutoModel, initializer_range=0.05, **config)
    recipe = Recipe(base=base, head=kind.replace("student", "cls"), epochs=1, batch_size=32)
    model = train([posts_file], tmp_path / "model", recipe)
    if kind == "student":
        settings = DistillSettings(
            hidden_size=64, neurons=32, bigrams=True, epochs=1, generated_per_post=0, max_drop=100
        )
        distill(model, [posts_file], tmp_path / "student", settings)
        model = ModelDirectory(tmp_path / "student")
    report = build_engine(model, GRAPH_ONLY)
    plan = report.plan
    assert (report.matmuls, plan.int8_matmuls, plan.unscaled_fp16_matmuls) == (matmul_count, matmul_count, 0)
    assert (plan.full_layers, plan.fused_attention, plan.fused_qkv) == (full_layer_count,) * 3
    assert f"attention is fused in {full_layer_count} of {full_layer_count} full layers" in str(report.to_page().lines)


def test_a_plan_that_stores_unscaled_sums_as_fp16_fails(model, qdq_graph, graph_builder, monkeypatch):
    monkeypatch.setattr(tensorrt, "check_for_tensorrt", lambda *_: None)  # it rejects this graph before the compiler
    candidate = Candidate(tiny.convert_to_fp16_scales(qdq_graph), Posts("sample", tiny.SAMPLE.texts, {}))
    report = build_candidate(model, candidate, graph_builder, GRAPH_ONLY)
    assert (report.verdict, report.plan.unscaled_fp16_matmuls, report.file) == ("failed", 10, None)
    assert "unscaled integer sums" in report.failures[0]


def test_a_compiler_error_is_raised_with_its_message(exported_model, float_graph, graph_builder):
    with pytest.raises(CheckError, match=r"could not compile the graph: .*(NoSuchOp|[Pp]lugin)"):
        graph_builder.build_graph(exported_model, tiny.add_unknown_operator(float_graph), "fp32")


@pytest.mark.parametrize("dtype_key", ["Datatype", "Format/Datatype"])
def test_the_inspector_json_counts_only_layers_that_read_int8(qdq_graph, dtype_key):
    names = [node.name for node in find_int8_matmuls(qdq_graph)]
    layers = [
        {"Name": "fused", "Metadata": f"[ONNX Layer: {name}]", "Inputs": [{"Name": "x/int8", dtype_key: dtype}]}
        for name, dtype in zip(names, ["Int8", "Half"], strict=False)
    ]
    assert summarize_plan("", parse_inspector_json(json.dumps({"Layers": layers})), qdq_graph).int8_matmuls == 1
