"""Loading, cloning and serialising an `onnx_ir.Model` with a bounded use of memory.

A model from this module owns its weights: its nodes and values are valid only while the model is referenced.
"""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]


def load_onnx(path: Path) -> ir.Model:
    """Return the model at `path`, without the types of its intermediate values, which a rewrite would invalidate."""
    proto = onnx.load(path)
    proto.graph.ClearField("value_info")
    onnx_model = _bind_weight_lifetime(ir.from_proto(proto))
    # A tensor that is backed by `proto` would keep the whole file in memory, and be copied on each read.
    map_constants(onnx_model, lambda array: array)
    return onnx_model


def clone_onnx(onnx_model: ir.Model) -> ir.Model:
    """Return a copy of `onnx_model` that can be rewritten. The two share each weight until `set_weight` replaces it."""
    return _bind_weight_lifetime(onnx_model.clone())


def serialize_onnx(onnx_model: ir.Model) -> bytes:
    """Return the content of the ONNX file for `onnx_model`. Its runtime infers the intermediate types."""
    proto = ir.to_proto(onnx_model)
    proto.graph.ClearField("value_info")
    content: bytes = proto.SerializeToString()
    return content


def get_weight(value: ir.Value) -> Array:
    """Return the array of the initializer `value`, without a copy."""
    assert value.const_value is not None
    return value.const_value.numpy()


def set_weight(value: ir.Value, array: Array) -> None:
    """Make `array`, of any dtype and shape, the content of the initializer `value`."""
    value.const_value, value.type, value.shape = ir.tensor(array), None, None


def map_constants(onnx_model: ir.Model, transform: Callable[[Array], Array]) -> None:
    """Replace each initializer and each tensor attribute of `onnx_model` with the result of `transform`."""
    for value in onnx_model.graph.initializers.values():
        set_weight(value, transform(get_weight(value)))
    for node in onnx_model.graph:
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(transform(attribute.value.numpy())))


def _bind_weight_lifetime(onnx_model: ir.Model) -> ir.Model:
    # Nodes and values form reference cycles, so each discarded variant would hold its weights until a full collection.
    weakref.finalize(onnx_model, _release_weights, onnx_model.graph)
    return onnx_model


def _release_weights(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        value.const_value = None
