"""Static INT8 quantisation of the encoder's linear layers. Each builder subclasses the writer for its runtime."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from sentkit.engines.linear_layers import LinearLayer, find_linear_layers
from sentkit.engines.onnx_model import Array, get_weight
from sentkit.engines.quantization.scales import ParamsByActivation, QuantizationParams


class GraphWriter(ABC):
    """Writes one INT8 variant of the FP32 `source_model`, in the form that a runtime fuses into INT8 kernels."""

    def __init__(self, source_model: ir.Model) -> None:
        self._source_model, self._model = source_model, self._convert_float_operators(source_model)
        self._tape = ir.tape.Tape(self._model.graph)

    def quantize_layers(self, params_by_activation: ParamsByActivation) -> ir.Model:
        """Return the variant in which the layers that read an activation in `params_by_activation` are INT8."""
        source_layers, layers = find_linear_layers(self._source_model), find_linear_layers(self._model)
        for name, params in params_by_activation.items():
            activation = self._quantize_activation(name, layers[name][0].activation, params)
            for source_layer, layer in zip(source_layers[name], layers[name], strict=True):
                weight = get_weight(source_layer.weight)
                quantized_weight, weight_scales = params.quantize_weight(weight)
                # Rounding shifts the mean of each output channel. The bias corrects that.
                mean_error = params.dequantized_mean @ quantized_weight * weight_scales - params.mean @ weight
                bias = get_weight(source_layer.bias) - mean_error if source_layer.bias else -mean_error
                output = self._add_layer(
                    activation,
                    self._add_constant(f"{layer.product.name}/weight", quantized_weight.astype(np.int8)),
                    self._add_constant(f"{layer.product.name}/scales", weight_scales),
                    self._add_constant(f"{layer.product.name}/bias", bias),
                    layer,
                )
                layer.output.replace_all_uses_with(output)
        self._model.graph.sort()
        return RemoveUnusedNodesPass()(self._model).model

    def _add_constant(self, name: str, array: Array) -> ir.Value:
        return self._tape.initializer(ir.tensor(array), name)

    def _add_node(
        self, op_type: str, inputs: list[ir.Value | None], output_name: str | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        name = f"{output_name}/{op_type}"
        return self._tape.op(op_type, inputs, attributes, domain=domain, name=name, output=ir.val(output_name))

    def _quantize_activation(self, name: str, activation: ir.Value, params: QuantizationParams) -> list[ir.Value]:
        """Quantise the FP32 `activation` once for all its layers. Return the result, its scale and its zero point."""
        if (params.smoothing_scales != 1).any():
            smoothing_scales = self._add_constant(f"{name}/smoothing_scales", params.smoothing_scales)
            activation = self._add_node("Mul", [activation, smoothing_scales], f"{name}/smoothed")
        scale = self._add_constant(f"{name}/scale", params.scale)
        dtype = np.int8 if params.scheme.is_symmetric else np.uint8
        zero_point = self._add_constant(f"{name}/zero_point", np.array(params.zero_point, dtype))
        return [self._add_node("QuantizeLinear", [activation, scale, zero_point], f"{name}/int8"), scale, zero_point]

    @abstractmethod
    def _convert_float_operators(self, source_model: ir.Model) -> ir.Model:
        """Return a clone of `source_model` in the form that the operators outside the INT8 layers will have."""

    @abstractmethod
    def _add_layer(
        self, activation: list[ir.Value], weight: ir.Value, scales: ir.Value, bias: ir.Value, layer: LinearLayer
    ) -> ir.Value:
        """Add the INT8 form of `layer`, and return its output. `activation` is from `_quantize_activation`."""
