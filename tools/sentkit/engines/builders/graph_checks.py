"""Checks for errors that TensorRT's parser accepts, and that would give wrong predictions on a GPU."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from sentkit.engines.onnx_model import get_weight
from sentkit.runtime.errors import CheckError, format_parameter

_QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def check_for_tensorrt(onnx_model: ir.Model, max_length: int, position_count: int) -> None:
    """Raise CheckError if `onnx_model` is unsafe, or if `max_length` exceeds its `position_count` embeddings."""
    errors = list(_find_constant_errors(onnx_model.graph))
    errors += [error for node in onnx_model.graph if node.op_type in _QDQ_OPERATORS for error in _find_qdq_errors(node)]
    if max_length > position_count:
        errors.append(f"texts may have {max_length} tokens, and the position table ends at {position_count}")
    if errors:
        raise CheckError(
            f"The graph is not safe to build with TensorRT: {'; '.join(errors[:3])}. "
            f"Try a higher {format_parameter('precision')}, or create the model directory again."
        )


def _find_constant_errors(graph: ir.Graph) -> Iterator[str]:
    weights = {name: get_weight(value) for name, value in graph.initializers.items()}
    attributes = {
        node.outputs[0].name: attribute.value.numpy()
        for node in graph
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    }
    is_fp16 = any(array.dtype == np.float16 for array in weights.values())
    # Half of FP16's range: a mask of the largest FP16 value overflows as soon as a score is added to it.
    limit = np.finfo(np.float16).max / 2 if is_fp16 else np.finfo(np.float32).max
    for name, array in (*weights.items(), *attributes.items()):
        if array.dtype.kind == "f" and not (np.abs(array) <= limit).all():
            yield f"the constant {name} overflows {'FP16' if is_fp16 else 'FP32'}"


def _find_qdq_errors(node: ir.Node) -> Iterator[str]:
    weight, scale, zero_point = (
        get_weight(value) if value and value.is_initializer() else None for value in [*node.inputs, None][:3]
    )
    # With no zero point, QuantizeLinear outputs uint8.
    if zero_point is None or zero_point.dtype != np.int8 or zero_point.any():
        yield f"{node.name} is not symmetric int8"
    if scale is None or not (scale > 0).all():
        yield f"{node.name} has a scale that is not a positive constant"
        return
    if scale.dtype != np.float32:
        yield f"{node.name} has a {scale.dtype} scale, so the GEMM's integer sums can overflow FP16"
    axis = node.attributes.get_int("axis", 1)
    if scale.size > 1 and (weight is None or axis % weight.ndim != 1 or scale.size != weight.shape[1]):
        yield f"{node.name} has scales that are not on a weight's output axis"
