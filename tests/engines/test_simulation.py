import numpy as np
import onnxruntime
import pytest
import tiny
from packaging.version import Version

from sentkit.data.posts import Posts
from sentkit.engines.build import build_candidate, build_engine
from sentkit.engines.builders import tensorrt
from sentkit.engines.candidate import Candidate
from sentkit.engines.linear_layers import find_linear_layers
from sentkit.engines.onnx_model import serialize_onnx
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.engines.quantization.simulation import FP16_MAX, Fp16SimulationRunner
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.backends.onnx_runner import OnnxRunner


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """The simulation must work without the optional TensorRT-RTX."""
    monkeypatch.setattr(tensorrt, "get_rtx_version", lambda: None)


def add_to_biases(onnx_model, layers, offset):
    names = {layer.bias.name for layer in layers}
    return tiny.replace_weights(onnx_model, lambda name, array: array + np.float32(offset) if name in names else array)


def test_an_fp16_graph_reports_a_simulated_drop_and_a_peak(model, posts_file):
    report = build_engine(model, BuildSettings("tensorrt", "fp16", evaluation=posts_file, graph_only=True))
    head, summary = report.heads["label"], str(report.to_page().lines)
    assert (report.verdict, report.basis, report.texts, head.drop_points) == ("passed", "simulated", 200, 0)
    assert 1e-6 < head.largest_probability_change < 0.01
    assert 1 < report.fp16_peak.value < 1000
    assert "of at most 65,504" in summary
    assert "pip install tensorrt-rtx" in summary


@pytest.mark.skipif(Version(onnxruntime.__version__) < Version("1.27"), reason="its FP32 LayerNorm gives NaN at 4096")
def test_the_simulation_rounds_intermediate_values(exported_model, float_graph, tokens):
    # LayerNorm removes a constant offset. FP16 has a spacing of 4 at 4096, which erases the values added to it.
    manifest = exported_model.manifest
    shifted_graph = add_to_biases(float_graph, list(find_linear_layers(float_graph).values())[1], 4096)
    expected = OnnxRunner(manifest, serialize_onnx(float_graph)).compute_logits(tokens)
    fp32_logits = OnnxRunner(manifest, serialize_onnx(shifted_graph)).compute_logits(tokens)
    fp16_logits = Fp16SimulationRunner(manifest, convert_to_fp16(shifted_graph)).compute_logits(tokens)
    assert np.abs(fp32_logits - expected).mean() < 0.01
    assert np.abs(fp16_logits - expected).mean() > 0.05


@pytest.mark.parametrize(("bias", "overflows"), [(120, False), (200, True)])
def test_attention_scores_overflow_only_after_scaling(model, float_graph, graph_builder, bias, overflows):
    # With heads of size 8, the unscaled scores are 8 * bias**2, and the scaled ones sqrt(8) * bias**2.
    assert 8 * bias**2 > FP16_MAX
    query_and_key = next(iter(find_linear_layers(float_graph).values()))[:2]
    candidate = Candidate(add_to_biases(float_graph, query_and_key, bias), Posts("sample", tiny.SAMPLE.texts, {}))
    report = build_candidate(model, candidate, graph_builder, BuildSettings("tensorrt", "fp16", graph_only=True))
    assert report.fp16_peak.value == pytest.approx(8**0.5 * bias**2, rel=0.1)
    assert any("overflows FP16" in failure for failure in report.failures) == overflows
