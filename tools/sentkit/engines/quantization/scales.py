"""The scales, zero points and SmoothQuant scales that map activations and weights to eight bits."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sentkit.engines.linear_layers import find_linear_layers
from sentkit.engines.onnx_model import get_weight
from sentkit.engines.quantization.statistics import ActivationStatistics
from sentkit.runtime.choices import RangeMethod
from sentkit.runtime.packing import FloatArray

_ALPHAS = (0.6, 0.7, 0.8, 0.9, 1.0)
_ERROR_SAMPLE_TOKENS, _ERROR_SAMPLE_CHANNELS = 384, 128
_PERCENTILE = 99.999
_BIN_COUNT = 2048
_MIN_SCALE = 1e-8  # TensorRT rejects a scale of zero, and a product of two scales must not be subnormal in FP32


@dataclass(frozen=True)
class QuantizationScheme:
    """The integer formats that a runtime's kernels accept."""

    is_symmetric: bool
    """Whether activations are int8 with a zero point of 0. Otherwise they are uint8."""
    max_quantized_weight: int


@dataclass(frozen=True)
class QuantizationParams:
    """An activation `x` is quantised as `round(x * smoothing_scales / scale) + zero_point`."""

    scheme: QuantizationScheme
    smoothing_scales: FloatArray
    scale: FloatArray
    zero_point: int
    mean: FloatArray
    """Of each channel, on the calibration sample."""
    dequantized_mean: FloatArray
    """The same after smoothing and rounding."""

    def quantize_weight(self, weight: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the integer values of the smoothed [inputs, outputs] `weight`, and each output channel's scale."""
        smoothed, max_value = weight / self.smoothing_scales[:, None], self.scheme.max_quantized_weight
        scales = _compute_scale(np.abs(smoothed).max(axis=0), max_value)
        return np.rint(smoothed / scales).clip(-max_value, max_value), scales


ParamsByActivation = Mapping[str, QuantizationParams]


def _compute_scale(float_range: FloatArray | float, integer_range: int) -> FloatArray:
    return np.asarray(np.maximum(np.asarray(float_range) / integer_range, _MIN_SCALE), np.float32)


def _fake_quantize(values: FloatArray, scheme: QuantizationScheme, scale: FloatArray, zero_point: int) -> FloatArray:
    min_value = -128 if scheme.is_symmetric else -zero_point
    return np.asarray(np.rint(values / scale).clip(min_value, min_value + 255) * scale)


def compute_entropy_threshold(magnitudes: FloatArray) -> float:
    """Return the clipping threshold that minimises the KL divergence of the quantised histogram of `magnitudes`."""
    counts, edges = np.histogram(magnitudes, _BIN_COUNT, (0, float(magnitudes.max()) or 1.0))
    counts[0] = counts[1]  # the peak at zero is exact at any scale, and would dominate the divergence

    def compute_divergence(bin_count: int) -> float:
        clipped, quantized_bins = counts[:bin_count].astype(float), np.arange(bin_count) * 128 // bin_count
        clipped[-1] += counts[bin_count:].sum()
        is_nonzero = clipped > 0
        density = np.bincount(quantized_bins, counts[:bin_count]) / np.maximum(
            np.bincount(quantized_bins, is_nonzero), 1
        )
        p, q = clipped[is_nonzero] / max(1.0, clipped.sum()), np.maximum(density[quantized_bins][is_nonzero], 1e-6)
        return float((p * np.log(p * q.sum() / q)).sum())

    return float(edges[min(range(_BIN_COUNT, 127, -16), key=compute_divergence)])


def compute_quantization_params(
    statistics: ActivationStatistics,
    weight_amax: FloatArray,
    scheme: QuantizationScheme,
    method: RangeMethod,
    alpha: float,
) -> QuantizationParams:
    """Return the parameters for one activation.

    Args:
        statistics: The activation's calibration statistics.
        weight_amax: The largest absolute weight of each input channel, over the layers that read the activation.
        scheme: The integer formats.
        method: How the activation's range is clipped.
        alpha: How far SmoothQuant (Xiao et al., 2023) moves a channel's outliers into the weights. 0 disables it.
    """
    amax = np.maximum(np.maximum(statistics.channel_max, -statistics.channel_min), 1e-3)
    smoothing_scales = np.maximum(weight_amax, 1e-3) ** (1 - alpha) / amax**alpha if alpha else np.ones_like(amax)
    smoothing_scales = (smoothing_scales / np.median(smoothing_scales)).clip(1e-3, 1e3)
    smoothed = statistics.sample * smoothing_scales
    min_value = float((statistics.channel_min * smoothing_scales).min())
    max_value = float((statistics.channel_max * smoothing_scales).max())
    if method != "minmax":
        magnitudes = np.abs(smoothed)
        threshold = (
            compute_entropy_threshold(magnitudes)
            if method == "entropy"
            else float(np.percentile(magnitudes, _PERCENTILE))
        )
        min_value, max_value = max(min_value, -threshold), min(max_value, threshold)
    scale = (
        _compute_scale(max(-min_value, max_value), 127)
        if scheme.is_symmetric
        else _compute_scale(max_value - min_value, 255)
    )
    zero_point = 0 if scheme.is_symmetric else min(255, round(-min_value / float(scale)))
    means = statistics.sample.mean(axis=0), _fake_quantize(smoothed, scheme, scale, zero_point).mean(axis=0)
    return QuantizationParams(scheme, smoothing_scales, scale, zero_point, *means)


def _compute_output_error(params: QuantizationParams, inputs: FloatArray, weight: FloatArray) -> float:
    """Each token's error is relative to its output, so that the few tokens with outliers do not dominate the mean."""
    quantized_weight, weight_scales = params.quantize_weight(weight)
    exact = inputs @ weight
    rounded_inputs = _fake_quantize(inputs * params.smoothing_scales, params.scheme, params.scale, params.zero_point)
    errors = rounded_inputs @ (quantized_weight * weight_scales) - exact
    return float((np.square(errors - errors.mean(axis=0)).sum(axis=1) / (np.square(exact).sum(axis=1) + 1e-12)).mean())


def choose_quantization_params(
    onnx_model: ir.Model,
    statistics: Mapping[str, ActivationStatistics],
    scheme: QuantizationScheme,
    method: RangeMethod,
    alpha: float | None,
) -> ParamsByActivation:
    """Return the parameters for the input of each linear layer of the FP32 `onnx_model`.

    If `alpha` is None, each activation gets the alpha that minimises the output error of its layers.
    """
    params_by_activation = {}
    for name, layers in find_linear_layers(onnx_model).items():
        weight, sample = np.hstack([get_weight(layer.weight) for layer in layers]), statistics[name].sample
        weight_amax = np.abs(weight).max(axis=1)
        inputs = sample[:: max(1, len(sample) // _ERROR_SAMPLE_TOKENS)]
        weight_sample = weight[:, :: max(1, weight.shape[1] // _ERROR_SAMPLE_CHANNELS)].copy()
        candidates = [
            compute_quantization_params(statistics[name], weight_amax, scheme, method, candidate_alpha)
            for candidate_alpha in (_ALPHAS if alpha is None else [alpha])
        ]
        errors = [_compute_output_error(params, inputs, weight_sample) for params in candidates]
        params_by_activation[name] = candidates[np.argmin(errors)]
    return params_by_activation
