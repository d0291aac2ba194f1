"""Folding of constant factors into ONNX Runtime's INT8 layers, each of which saves a pass over an activation.

The factors are the query's scale, the smoothing scales of the attention output, and those after a ReLU.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from sentkit.engines.onnx_model import Array, get_weight, set_weight

_WEIGHT_SCALES_INDEX, _BIAS_INDEX = 3, 6


def fold_multiplications(onnx_model: ir.Model) -> ir.Model:
    """Replace each foldable Mul of `onnx_model` with a change of a layer's scales and bias, in place."""
    for node in onnx_model.graph:
        match node.op_type, node.inputs:
            case "Mul", [ir.Value() as activation, ir.Value() as constant] if constant.is_initializer():
                if layer := _find_source_layer(activation, factors := get_weight(constant)):
                    for index in (_WEIGHT_SCALES_INDEX, _BIAS_INDEX):
                        parameter = layer.inputs[index]
                        assert parameter is not None
                        set_weight(parameter, get_weight(parameter) * factors)
                    node.outputs[0].replace_all_uses_with(activation)
                    onnx_model.graph.remove(node, safe=True)
    return RemoveUnusedNodesPass()(onnx_model).model


def _find_source_layer(value: ir.Value | None, factors: Array) -> ir.Node | None:
    """Return the INT8 layer whose output channels can be multiplied by `factors` instead of those of `value`."""
    while value and len(value.uses()) == 1 and (node := value.producer()):
        match node.op_type:
            case "MatMulIntegerToFloat":
                bias = node.inputs[_BIAS_INDEX]
                return node if bias and factors.shape in ((), get_weight(bias).shape) else None
            # Attention pads and unpads whole heads, and restores the order of the channels.
            case "Reshape" | "Gather":
                value = node.inputs[0]
            case "MatMul" if node.predecessors()[0].op_type == "Softmax":
                value = node.inputs[1]
            case "Relu" if (factors > 0).all():
                value = node.inputs[0]
            case _:
                break
    return None
