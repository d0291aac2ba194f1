"""The precisions and fusions in a compiled TensorRT plan, parsed from its layer list."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from sentkit.engines.linear_layers import find_int8_matmuls
from sentkit.runtime.manifest import Record

_LOGGED_LAYER = re.compile(
    r"^Name: (?P<name>.*?), LayerType: .*?, Inputs: (?P<inputs>.*?)(?:, Constants: (?P<constants>.*?))?"
    r", Outputs: (?P<outputs>.*?), Metadata: (?P<metadata>.*)$",
    re.MULTILINE,
)
_LOGGED_TENSOR = re.compile(r"\{ Name: (?P<name>.*?), .*?Dimensions: (?P<shape>\[.*?\]), .*?Datatype: (?P<dtype>\w+)")


@dataclass(frozen=True)
class LayerTensor:
    name: str
    dtype: str
    """In lower case. Some TensorRT versions include the memory format."""
    shape: Sequence[int]


@dataclass(frozen=True)
class Layer:
    name: str
    metadata: str
    """Names the ONNX nodes that were fused into the layer."""
    inputs: list[LayerTensor]
    constants: list[LayerTensor]
    outputs: list[LayerTensor]

    def contains_node(self, node_name: str) -> bool:
        """Whether the ONNX node `node_name` was compiled into this layer."""
        return f"[ONNX Layer: {node_name}]" in self.metadata or node_name in self.name

    def reads_int8(self) -> bool:
        """Whether an input is INT8."""
        return any("int8" in tensor.dtype for tensor in self.inputs)

    def writes_unscaled_fp16(self) -> bool:
        """Whether an INT8 GEMM writes FP16 with neither a scale folded into its alpha nor a vector of scales."""
        has_default_alpha = any("MatMul_alpha" in tensor.name for tensor in self.constants)
        has_scales = any("int8" not in tensor.dtype and math.prod(tensor.shape) > 1 for tensor in self.constants)
        writes_fp16 = any(re.search("half|fp16", tensor.dtype) for tensor in self.outputs)
        return self.reads_int8() and writes_fp16 and has_default_alpha and not has_scales


class PlanSummary(Record):
    """Counts of the layers that `compiler` built."""

    compiler: str
    layer_count: int
    int8_matmuls: int
    """The encoder's weight MatMuls that were compiled into a GEMM that reads INT8."""
    unscaled_fp16_matmuls: int
    """Those of them whose integer sums are stored as FP16, where they can overflow."""
    full_layers: int
    """The encoder layers that attend from every token. Under `cls` heads, the last layer does not."""
    fused_attention: int
    fused_qkv: int


def parse_build_log(layer_list: str) -> list[Layer]:
    """Parse the message that starts with "Layers:" in TensorRT-RTX's verbose log."""

    def parse_tensors(text: str | None) -> list[LayerTensor]:
        matches = _LOGGED_TENSOR.finditer(text or "")
        return [LayerTensor(match["name"], match["dtype"].lower(), json.loads(match["shape"])) for match in matches]

    return [
        Layer(match["name"], match["metadata"], *map(parse_tensors, match.group("inputs", "constants", "outputs")))
        for match in _LOGGED_LAYER.finditer(layer_list)
    ]


def parse_inspector_json(engine_information: str) -> list[Layer]:
    """Parse the engine inspector's JSON for a plan that was built with detailed profiling verbosity."""
    layers = []
    for layer in json.loads(engine_information, strict=False)["Layers"]:
        tensors = [
            [
                LayerTensor(
                    tensor.get("Name", ""),
                    tensor.get("Datatype", tensor.get("Format/Datatype", "")).lower(),
                    tensor.get("Dimensions", ()),
                )
                for tensor in layer.get(key, [])
            ]
            for key in ("Inputs", "Constants", "Outputs")
        ]
        layers.append(Layer(layer["Name"], layer.get("Metadata", ""), *tensors))
    return layers


def summarize_plan(compiler: str, layers: Sequence[Layer], onnx_model: ir.Model) -> PlanSummary:
    """Count the fusions among `layers`, which `compiler` built from `onnx_model`."""
    int8_matmuls = find_int8_matmuls(onnx_model)

    def count_matmuls(selected_layers: Sequence[Layer]) -> int:
        return sum(any(layer.contains_node(str(node.name)) for layer in selected_layers) for node in int8_matmuls)

    qkv_groups = _find_qkv_groups(onnx_model, int8_matmuls)
    # The kernel after a GEMM also names its MatMuls, but has no matrix of weights.
    gemms = [layer for layer in layers if any(sorted([1, 1, *tensor.shape])[-2] > 1 for tensor in layer.constants)]
    return PlanSummary(
        compiler=compiler,
        layer_count=len(layers),
        int8_matmuls=count_matmuls([layer for layer in layers if layer.reads_int8()]),
        unscaled_fp16_matmuls=count_matmuls([layer for layer in layers if layer.writes_unscaled_fp16()]),
        full_layers=len(qkv_groups),
        fused_attention=sum("mha" in layer.name.lower() for layer in layers),
        fused_qkv=sum(any(all(map(layer.contains_node, group)) for layer in gemms) for group in qkv_groups),
    )


def _find_qkv_groups(onnx_model: ir.Model, int8_matmuls: Sequence[ir.Node]) -> list[list[str]]:
    """Return the node names of each three weight MatMuls that read the same activation."""
    weights = {*onnx_model.graph.initializers.values(), *(node.inputs[1] for node in int8_matmuls)}
    groups = (
        [str(node.name) for node in activation.consumers() if node.op_type == "MatMul" and node.inputs[1] in weights]
        for producer in onnx_model.graph
        for activation in producer.outputs
    )
    return [names for names in groups if len(names) == 3]
