"""The builder for ONNX Runtime, whose engine file is the ONNX graph itself."""

import onnx_ir as ir
import onnxruntime

from sentkit.engines.builders.base import BuildResult, EngineBuilder
from sentkit.engines.linear_layers import LinearLayer, find_int8_matmuls
from sentkit.engines.onnx_model import clone_onnx, serialize_onnx
from sentkit.engines.quantization.folding import fold_multiplications
from sentkit.engines.quantization.scales import ParamsByActivation, QuantizationScheme
from sentkit.engines.quantization.writer import GraphWriter
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.choices import Precision
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.runner import Runner

ONNXRUNTIME_VERSION = f"onnxruntime {onnxruntime.__version__}"
_CONTRIB_DOMAIN = "com.microsoft"


class _OnnxRuntimeWriter(GraphWriter):
    """Writes an FP32 graph with one fused operator for each quantised layer."""

    def quantize_layers(self, params_by_activation: ParamsByActivation) -> ir.Model:
        return fold_multiplications(super().quantize_layers(params_by_activation))

    def _convert_float_operators(self, source_model: ir.Model) -> ir.Model:
        onnx_model = clone_onnx(source_model)
        onnx_model.opset_imports[_CONTRIB_DOMAIN] = 1
        for node in onnx_model.graph:
            if node.op_type == "Gelu":
                # The tanh approximation is faster, and its error of under 5e-4 is far below that of INT8.
                node.domain, node.op_type = _CONTRIB_DOMAIN, "FastGelu"
                node.attributes.clear()
        return onnx_model

    def _add_layer(
        self, activation: list[ir.Value], weight: ir.Value, scales: ir.Value, bias: ir.Value, layer: LinearLayer
    ) -> ir.Value:
        quantized, scale, zero_point = activation
        inputs = [quantized, weight, scale, scales, zero_point, None, bias]
        return self._add_node("MatMulIntegerToFloat", inputs, layer.output.name, _CONTRIB_DOMAIN)


class OnnxRuntimeBuilder(EngineBuilder):
    description = "ONNX Runtime on the CPU"
    # Without VNNI, a CPU adds pairs of uint8 x int8 products in 16 bits. Seven-bit weights cannot overflow that.
    scheme = QuantizationScheme(is_symmetric=False, max_quantized_weight=63)
    writer_class = _OnnxRuntimeWriter

    def get_runtime_version(self) -> str:
        return ONNXRUNTIME_VERSION

    def create_trial_runner(self, manifest: Manifest, onnx_model: ir.Model, is_timed: bool) -> Runner:
        content = serialize_onnx(onnx_model)
        # The backend's runner is faster, but loads the weights twice.
        return (
            self.backend.create_runner(manifest, content, "int8")
            if is_timed
            else OnnxRunner(manifest, content, dtype="int8")
        )

    def build_graph(self, model_directory: ModelDirectory, onnx_model: ir.Model, precision: Precision) -> BuildResult:
        content = serialize_onnx(onnx_model)
        runner = self.backend.create_runner(model_directory.manifest, content, precision)
        return BuildResult(content, self.backend.file_suffix, runner, len(find_int8_matmuls(onnx_model)))


ENGINE_BUILDER = OnnxRuntimeBuilder
