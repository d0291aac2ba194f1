import numpy as np
import pytest

from sentkit.engines.builders import onnxruntime
from sentkit.engines.onnx_model import clone_onnx, serialize_onnx
from sentkit.engines.quantization.folding import fold_multiplications
from sentkit.engines.quantization.scales import choose_quantization_params
from sentkit.runtime.backends.onnx_runner import OnnxRunner


def count_multiplications(onnx_model):
    return sum(node.op_type == "Mul" for node in onnx_model.graph)


# Of the two layers, both scale their query, and the first has full attention.
@pytest.mark.parametrize(("activation", "expected_count"), [("Gelu", 3), ("Relu", 5)])
def test_folding_removes_multiplications_and_keeps_the_logits(
    exported_model, float_graph, statistics, tokens, cpu_builder, monkeypatch, activation, expected_count
):
    source_graph = clone_onnx(float_graph)
    for node in source_graph.graph:
        if node.op_type == "Gelu":
            node.op_type = activation
            node.attributes.clear()
    params = choose_quantization_params(source_graph, statistics, cpu_builder.scheme, "minmax", 1)
    folded_graph = cpu_builder.quantize_graph(source_graph, params)
    monkeypatch.setattr(onnxruntime, fold_multiplications.__name__, lambda onnx_model: onnx_model)
    unfolded_graph = cpu_builder.quantize_graph(source_graph, params)
    assert count_multiplications(unfolded_graph) - count_multiplications(folded_graph) == expected_count
    logits, expected = (
        OnnxRunner(exported_model.manifest, serialize_onnx(graph)).compute_logits(tokens)
        for graph in (folded_graph, unfolded_graph)
    )
    # A difference in the last bit rounds a few activations to the next level.
    assert np.median(np.abs(logits - expected)) < 1e-5
