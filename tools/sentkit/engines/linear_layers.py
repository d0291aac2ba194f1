"""The encoder's linear layers in an ONNX graph, before and after quantisation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class LinearLayer:
    """The values of `product = MatMul(activation, weight)` and `output = Add(product, bias)`."""

    activation: ir.Value
    weight: ir.Value
    product: ir.Value
    bias: ir.Value | None
    """If it is None, `output` is `product`."""
    output: ir.Value


def find_linear_layers(onnx_model: ir.Model) -> dict[str, list[LinearLayer]]:
    """Return the encoder's linear layers that are not quantised, by the name of their input activation.

    A layer whose input is constant, as DeBERTa's position embeddings are, is left out: a runtime computes it once.
    """
    layers: dict[str, list[LinearLayer]] = {}
    variables = set(onnx_model.graph.inputs)
    for node in onnx_model.graph:
        if not variables.isdisjoint(node.inputs):
            variables.update(node.outputs)
        match node.op_type, node.inputs:
            case "MatMul", [ir.Value() as activation, ir.Value() as weight] if (
                activation in variables and weight.is_initializer()
            ):
                product = node.outputs[0]
                bias, output = _find_bias(product) or (None, product)
                if bias or _is_encoder_weight(weight):
                    layer = LinearLayer(activation, weight, product, bias, output)
                    layers.setdefault(str(activation.name), []).append(layer)
    return layers


def _is_encoder_weight(value: ir.Value) -> bool:
    return value.is_initializer() and str(value.name).startswith("encoder.")


def _find_bias(product: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Return the encoder's bias that is added to `product`, and the sum."""
    match product.consumers():
        case [ir.Node(op_type="Add", inputs=[_, ir.Value() as bias]) as node] if _is_encoder_weight(bias):
            return bias, node.outputs[0]
    return None


def format_layer_names(layers: Sequence[LinearLayer]) -> str:
    """Return the PyTorch name of `layers`, which share an input, such as "layer.0.attention.self.query+key+value"."""
    first_path, *other_paths = (str((layer.bias or layer.weight).name).rpartition(".")[0] for layer in layers)
    first_path = re.sub(r"^(encoder\.|transformer\.)+", "", first_path)
    return "+".join([first_path, *(path.rpartition(".")[2] for path in other_paths)])


def find_int8_matmuls(onnx_model: ir.Model) -> list[ir.Node]:
    """Return the nodes that multiply in INT8, or whose dequantised inputs request that of a compiler."""
    return [
        node
        for node in onnx_model.graph
        if node.op_type == "MatMulIntegerToFloat"
        or (node.op_type == "MatMul" and [source.op_type for source in node.predecessors()] == 2 * ["DequantizeLinear"])
    ]
