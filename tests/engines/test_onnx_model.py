import weakref

import numpy as np
import onnx_ir as ir

from sentkit.engines.linear_layers import find_linear_layers
from sentkit.engines.onnx_model import get_weight, serialize_onnx
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.engines.quantization.scales import choose_quantization_params


def test_a_variant_shares_unchanged_weights_and_does_not_modify_its_source(float_graph, statistics, cpu_builder):
    content = serialize_onnx(float_graph)
    params = choose_quantization_params(float_graph, statistics, cpu_builder.scheme, "minmax", 0)
    variant, source_weights = cpu_builder.quantize_graph(float_graph, params), float_graph.graph.initializers
    replaced_names = source_weights.keys() - variant.graph.initializers.keys()
    assert replaced_names >= {
        layer.weight.name for group in find_linear_layers(float_graph).values() for layer in group
    }
    for name in source_weights.keys() - replaced_names:
        assert np.shares_memory(get_weight(variant.graph.initializers[name]), get_weight(source_weights[name]))
    convert_to_fp16(float_graph)
    assert serialize_onnx(float_graph) == content


def test_a_discarded_variant_frees_its_weights_without_garbage_collection(float_graph):
    variant = convert_to_fp16(float_graph)
    graph = variant.graph  # stands for the reference cycles that outlive the model
    arrays = [
        weakref.ref(get_weight(value))
        for value in graph.initializers.values()
        if value.const_value.dtype == ir.DataType.FLOAT16
    ]
    assert {array() is None for array in arrays} == {False}
    del variant
    assert {array() is None for array in arrays} == {True}
