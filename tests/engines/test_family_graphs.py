"""The graphs of ModernBERT, which has rotary positions and no biases, and of DeBERTa, on the padded path."""

import numpy as np
import pytest
import tiny

from sentkit.engines.builders import select_builder
from sentkit.engines.export import export_onnx
from sentkit.engines.invariance import check_batch_invariance
from sentkit.engines.linear_layers import find_linear_layers, format_layer_names
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.engines.quantization.scales import choose_quantization_params
from sentkit.engines.quantization.simulation import Fp16SimulationRunner
from sentkit.engines.quantization.statistics import collect_statistics
from sentkit.engines.settings import BuildSettings
from sentkit.modeling.importer import import_checkpoint
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer

MAX_LENGTH = 512
TEXTS = [*tiny.SAMPLE.texts[::13], "", " ".join(tiny.SAMPLE.texts)]


@pytest.mark.parametrize(
    ("architecture", "overrides", "matmul_count"),
    [
        ("modernbert", {"classifier_pooling": "cls"}, 8),
        ("deberta-v2", {"position_buckets": 256}, 12),
    ],
    ids=["modernbert", "deberta-v2"],
)
def test_the_graph_matches_transformers_in_each_precision(tmp_path, architecture, overrides, matmul_count):
    name = tiny.save_checkpoint(tmp_path / "original", architecture, max_position_embeddings=MAX_LENGTH, **overrides)
    model = import_checkpoint(name, tmp_path / "model")
    manifest, tokens = model.manifest, Tokenizer.from_directory(model)(TEXTS)
    expected, graph = tiny.compute_stock_probabilities(name, TEXTS, MAX_LENGTH), load_onnx(export_onnx(model))
    assert expected[:, 0].std() > 0.02

    def compute_errors(runner):
        with runner:
            return np.abs(compute_probabilities(manifest, runner.compute_logits(tokens)) - expected)

    assert compute_errors(OnnxRunner(manifest, export_onnx(model))).max() < 1e-5
    fp16_graph = convert_to_fp16(graph)
    assert compute_errors(Fp16SimulationRunner(manifest, fp16_graph)).max() < 5e-3
    for node in fp16_graph.graph:
        assert node.op_type not in ("Sin", "Cos", "Log") or node.name.endswith("/position")

    statistics = collect_statistics(manifest, graph, tokens)
    assert {item.row_count for item in statistics.values()} == {tokens.lengths.sum()}
    if architecture == "modernbert":
        assert format_layer_names(next(iter(find_linear_layers(graph).values()))) == "layers.0.attn.Wqkv"
    for settings in (BuildSettings("onnxruntime", "int8"), BuildSettings("tensorrt", "int8", graph_only=True)):
        builder = select_builder(settings)
        params = choose_quantization_params(graph, statistics, builder.scheme, "minmax", 0.8)
        engine = builder.build_graph(model, builder.quantize_graph(graph, params), "int8")
        assert engine.int8_matmuls == matmul_count
        if not settings.graph_only:
            assert list(check_batch_invariance(engine.runner, tokens[:6])) == []
        assert compute_errors(engine.runner).mean() < 0.02
    assert engine.plan
