"""Rewrites of the exporter's graph that the INT8 and FP16 conversions rely on."""

import numpy as np
import onnx_ir as ir

from sentkit.engines.onnx_model import get_weight
from sentkit.modeling.attention import MASK_VALUE


def fold_weight_transposes(onnx_model: ir.Model) -> None:
    """Transpose, in place, each encoder weight that several layers share or that has no bias, and keep its name.

    The exporter's optimiser folds only a Transpose whose weight has one use, and it discards the weight's name.
    """
    graph = onnx_model.graph
    for name, weight in list(graph.initializers.items()):
        nodes = weight.consumers()
        if (
            name.startswith("encoder.")
            and nodes
            and all(node.op_type == "Transpose" for node in nodes)
            and (len(nodes) > 1 or f"{name.rpartition('.')[0]}.bias" not in graph.initializers)
            and (array := get_weight(weight)).ndim == 2
        ):
            weight.const_value, weight.shape = ir.tensor(np.ascontiguousarray(array.T)), ir.Shape(array.T.shape)
            for node in nodes:
                node.outputs[0].replace_all_uses_with(weight)
                graph.remove(node, safe=True)


def limit_mask_values(onnx_model: ir.Model) -> None:
    """Replace, in place, each scalar too low for FP16 with `MASK_VALUE`. Stock attention masks with FP32's minimum."""

    def is_mask_value(tensor: ir.TensorProtocol) -> bool:
        return tensor.dtype == ir.DataType.FLOAT and tensor.size == 1 and tensor.numpy().item() < 3 * MASK_VALUE

    def make_mask_value(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(np.full_like(tensor.numpy(), MASK_VALUE))

    for value in onnx_model.graph.initializers.values():
        if value.const_value is not None and is_mask_value(value.const_value):
            value.const_value = make_mask_value(value.const_value)
    for node in onnx_model.graph:
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR and is_mask_value(attribute.value):
                node.attributes[name] = ir.AttrTensor(name, make_mask_value(attribute.value))
