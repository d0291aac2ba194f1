"""The builders for TensorRT: of a plan on a GPU, and of its ONNX graph on any machine."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import onnx_ir as ir

from sentkit.engines.builders.base import BuildResult, EngineBuilder
from sentkit.engines.builders.compiled_plan import parse_build_log, parse_inspector_json, summarize_plan
from sentkit.engines.builders.graph_checks import check_for_tensorrt
from sentkit.engines.builders.onnxruntime import ONNXRUNTIME_VERSION
from sentkit.engines.builders.profile import make_profile
from sentkit.engines.builders.rtx_compiler import compile_layer_list, get_rtx_version
from sentkit.engines.builders.serving_image import check_serving_image, describe_unchecked_image
from sentkit.engines.linear_layers import LinearLayer, find_int8_matmuls
from sentkit.engines.onnx_model import get_weight, serialize_onnx
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.engines.quantization.scales import QuantizationParams, QuantizationScheme
from sentkit.engines.quantization.simulation import Fp16SimulationRunner
from sentkit.engines.quantization.writer import GraphWriter
from sentkit.io.progress import logger
from sentkit.modeling.architectures import get_max_length
from sentkit.modeling.storage import load_config
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.backends.tensorrt import TensorRTBackend
from sentkit.runtime.backends.tensorrt_host import prepare_cuda
from sentkit.runtime.choices import Precision
from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.runtime.gpu import get_gpu_name
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.runner import Runner


class _TensorRTWriter(GraphWriter):
    """Writes an FP16 graph in which each quantised layer is typed FP32, from its Q node to its bias.

    TensorRT may store a GEMM's integer sums in the MatMul's type and apply the scales in the next kernel.
    Those sums exceed 65504 on real posts, so the type must be FP32. The GEMM still reads INT8.
    """

    def _convert_float_operators(self, source_model: ir.Model) -> ir.Model:
        return convert_to_fp16(source_model)

    def _quantize_activation(self, name: str, activation: ir.Value, params: QuantizationParams) -> list[ir.Value]:
        activation = self._add_node("Cast", [activation], f"{name}/fp32", to=ir.DataType.FLOAT)
        inputs = super()._quantize_activation(name, activation, params)
        return [self._add_node("DequantizeLinear", [*inputs], f"{name}/int8/dequantized")]

    def _add_layer(
        self, activation: list[ir.Value], weight: ir.Value, scales: ir.Value, bias: ir.Value, layer: LinearLayer
    ) -> ir.Value:
        zero_points = self._add_constant(f"{weight.name}/zero_points", np.zeros_like(get_weight(scales), np.int8))
        weight = self._add_node("DequantizeLinear", [weight, scales, zero_points], f"{weight.name}/dequantized", axis=1)
        product_name = layer.product.name if layer.bias else f"{layer.product.name}/product"
        product = self._add_node("MatMul", [*activation, weight], product_name)
        biased = self._add_node("Add", [product, bias], f"{product.name}/biased")
        return self._add_node("Cast", [biased], layer.output.name, to=ir.DataType.FLOAT16)


def _prepare_graph(model_directory: ModelDirectory, onnx_model: ir.Model, precision: Precision) -> ir.Model:
    onnx_model = onnx_model if precision == "fp32" else convert_to_fp16(onnx_model)
    check_for_tensorrt(
        onnx_model, model_directory.manifest.text.max_length, get_max_length(load_config(model_directory))
    )
    return onnx_model


def build_plan(model_directory: ModelDirectory, onnx_model: ir.Model, precision: Precision) -> bytes:
    """Convert `onnx_model` to `precision`, check it, and return its serialised plan."""
    from sentkit.engines.builders.plan_compiler import compile_plan

    return compile_plan(model_directory, serialize_onnx(_prepare_graph(model_directory, onnx_model, precision)))


class _BaseTensorRTBuilder(EngineBuilder):
    description = "TensorRT on a GPU"
    scheme = QuantizationScheme(is_symmetric=True, max_quantized_weight=127)
    writer_class = _TensorRTWriter
    trial_basis = "simulated"  # a plan for each trial would take minutes

    def create_trial_runner(self, manifest: Manifest, onnx_model: ir.Model, is_timed: bool) -> Runner:
        return Fp16SimulationRunner(manifest, onnx_model, "int8")


class TensorRTGraphBuilder(_BaseTensorRTBuilder):
    """Builds TensorRT's ONNX graph with no GPU, and simulates its INT8 and FP16 rounding on the CPU."""

    basis = "simulated"

    def get_runtime_version(self) -> str:
        return ONNXRUNTIME_VERSION

    def build_graph(self, model_directory: ModelDirectory, onnx_model: ir.Model, precision: Precision) -> BuildResult:
        manifest, onnx_model = model_directory.manifest, _prepare_graph(model_directory, onnx_model, precision)
        content, plan = serialize_onnx(onnx_model), None
        if compiler := get_rtx_version():
            logger.info("Compiling the graph with %s", compiler)
            layers = parse_build_log(compile_layer_list(content, make_profile(manifest)))
            plan = summarize_plan(compiler, layers, onnx_model)
        runner = (
            OnnxRunner(manifest, content)
            if precision == "fp32"
            else Fp16SimulationRunner(manifest, onnx_model, precision)
        )
        return BuildResult(
            content, ".onnx", runner, plan.int8_matmuls if plan else len(find_int8_matmuls(onnx_model)), plan
        )


@dataclass
class TensorRTBuilder(_BaseTensorRTBuilder):
    """Builds a plan on the first GPU."""

    backend: TensorRTBackend

    uses_prepared_graph = True

    def __post_init__(self) -> None:
        if not (gpu_name := get_gpu_name()):
            raise ParameterError(
                "runtime",
                self.backend.name,
                f"needs an NVIDIA GPU, and none was found. Use {format_parameter('runtime', 'auto')}, or set "
                f"{format_parameter('graph_only', True)} to prepare the graph here and build it on the GPU's machine.",
            )
        logger.info("Building for TensorRT on %s", gpu_name)
        prepare_cuda()
        if not check_serving_image(version := self.get_runtime_version()):
            logger.warning("%s", describe_unchecked_image(version))

    @classmethod
    def find_host_error(cls) -> str | None:
        if not get_gpu_name():
            return "there is no NVIDIA GPU"
        is_installed = find_spec("tensorrt") and find_spec("polygraphy")
        return None if is_installed else "TensorRT is not installed (pip install '.[tensorrt]')"

    def get_runtime_version(self) -> str:
        from sentkit.runtime.backends.tensorrt_runner import get_tensorrt_version

        return get_tensorrt_version()

    def build_graph(self, model_directory: ModelDirectory, onnx_model: ir.Model, precision: Precision) -> BuildResult:
        logger.info("Building the %s plan with %s, which can take minutes", precision, self.get_runtime_version())
        content = build_plan(model_directory, onnx_model, precision)
        runner = self.backend.create_runner(model_directory.manifest, content, precision)
        plan = summarize_plan(self.get_runtime_version(), parse_inspector_json(runner.describe_layers()), onnx_model)
        return BuildResult(content, self.backend.file_suffix, runner, plan.int8_matmuls, plan)


ENGINE_BUILDER, GRAPH_BUILDER = TensorRTBuilder, TensorRTGraphBuilder
