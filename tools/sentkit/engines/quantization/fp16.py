"""Conversion of an FP32 graph to FP16. A strongly typed network takes its precision from the graph alone."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from sentkit.engines.onnx_model import clone_onnx, get_weight, map_constants
from sentkit.runtime.packing import ENGINE_OUTPUT

_FP16_OUTPUT = f"{ENGINE_OUTPUT}/fp16"
_INTEGER_DTYPES = (ir.DataType.INT32, ir.DataType.INT64)


def replace_dtype(onnx_model: ir.Model, source: ir.DataType, target: ir.DataType) -> None:
    """Change the constants and casts of type `source` in `onnx_model` to `target`, in place."""
    with np.errstate(over="ignore"):  # the graph checks name the constant that overflowed
        map_constants(
            onnx_model, lambda array: array.astype(target.numpy()) if array.dtype == source.numpy() else array
        )
    for node in onnx_model.graph:
        if node.attributes.get_int("to") == source:
            node.attributes["to"] = ir.AttrInt64("to", target)


def convert_to_fp16(onnx_model: ir.Model) -> ir.Model:
    """Return an FP16 variant of `onnx_model`, or `onnx_model` itself if it is one.

    The logits and the arithmetic on positions stay FP32, and LayerNormalization still computes its statistics in FP32.
    """
    if any(value and value.name == _FP16_OUTPUT for value in onnx_model.graph[-1].inputs):
        return onnx_model
    fp16_model = clone_onnx(onnx_model)
    replace_dtype(fp16_model, ir.DataType.FLOAT, ir.DataType.FLOAT16)
    _restore_position_arithmetic(onnx_model, fp16_model)
    graph, logits = fp16_model.graph, fp16_model.graph.outputs[0]
    output = ir.val(ENGINE_OUTPUT, ir.DataType.FLOAT, logits.shape)
    logits.name, logits.type = _FP16_OUTPUT, None
    graph.outputs[0] = ir.tape.Tape(graph).op("Cast", [logits], {"to": ir.DataType.FLOAT}, output=output)
    return fp16_model


def _find_position_arithmetic(graph: ir.Graph) -> list[ir.Node]:
    """Return, in order, the nodes that compute a sine, a cosine or an integer from floats that depend on no weight."""
    depends_on_weights, depends_on_floats, sinks = set(), set(), []
    for name, value in graph.initializers.items():
        if get_weight(value).dtype == np.float32:
            depends_on_floats.add(value)
            if name.endswith(".weight"):
                depends_on_weights.add(value)
    for node in graph:
        if node.op_type == "Shape":
            continue
        if not depends_on_weights.isdisjoint(node.inputs):
            depends_on_weights.update(node.outputs)
        elif not depends_on_floats.isdisjoint(node.inputs):
            if node.op_type in ("Sin", "Cos") or node.attributes.get_int("to") in _INTEGER_DTYPES:
                sinks.append(node)
            else:
                depends_on_floats.update(node.outputs)
        elif node.attributes.get_int("to") == ir.DataType.FLOAT:
            depends_on_floats.update(node.outputs)
    ancestors = set(sinks)
    for node in reversed(graph):
        if node in ancestors:
            ancestors.update(filter(None, (value.producer() for value in depends_on_floats.intersection(node.inputs))))
    return [node for node in graph if node in ancestors]


def _restore_position_arithmetic(source_model: ir.Model, fp16_model: ir.Model) -> None:
    """Compute rotary angles and relative-position buckets in `fp16_model` with FP32 nodes from `source_model`.

    FP16 rounds an angle of 500 by up to 0.125, and moves a logarithm into the next bucket.
    """
    if not (nodes := _find_position_arithmetic(source_model.graph)):
        return
    graph, tape = fp16_model.graph, ir.tape.Tape(fp16_model.graph)
    values = ir.convenience.create_value_mapping(graph)
    copies: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for value in filter(None, node.inputs):
            if value not in copies and value.is_initializer():
                copies[value] = tape.initializer(ir.tensor(get_weight(value)), f"{value.name}/position")
        inputs = [value and copies.get(value, values[str(value.name)]) for value in node.inputs]
        outputs = [ir.val(f"{value.name}/position") for value in node.outputs]
        graph.append(ir.node(node.op_type, inputs, node.attributes, outputs=outputs, name=f"{node.name}/position"))
        copies.update(zip(node.outputs, outputs, strict=True))
        if node.op_type in ("Sin", "Cos"):
            rounded = ir.val(f"{outputs[0].name}/fp16")
            tape.op("Cast", outputs, {"to": ir.DataType.FLOAT16}, name=f"{node.name}/fp16", output=rounded)
            values[str(node.outputs[0].name)].replace_all_uses_with(rounded)
        elif node.attributes.get_int("to") in _INTEGER_DTYPES:
            values[str(node.outputs[0].name)].replace_all_uses_with(outputs[0])
    graph.sort()
    RemoveUnusedNodesPass()(fp16_model)
