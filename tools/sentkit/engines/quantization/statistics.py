"""Statistics of the linear layers' inputs on the calibration texts. Every backend's scales derive from them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sentkit.engines.linear_layers import find_linear_layers
from sentkit.engines.onnx_model import clone_onnx, serialize_onnx
from sentkit.io.progress import track_progress
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import FloatArray, IntArray, PackedBatch, build_input_tensors
from sentkit.runtime.windows import Windows

_SAMPLE_TOKEN_COUNT = 1024


@dataclass(frozen=True)
class ActivationStatistics:
    """The range of each channel over all tokens, which includes zero, and a sample of the tokens."""

    channel_min: FloatArray
    channel_max: FloatArray
    sample: FloatArray
    """[tokens, channels]. Its size does not grow with the calibration set."""
    row_count: int = 1
    """The rows that the layers computed: one for each token or, in a last layer under `cls` heads, for each text."""


def remove_padding(values: FloatArray, lengths: IntArray) -> FloatArray:
    """Return the [tokens, channels] rows of the packed or padded `values`, for a batch of texts of `lengths`."""
    if values.shape[:-1] == (len(lengths), lengths.max()):
        return values[np.arange(lengths.max()) < lengths[:, None]]
    return values.reshape(-1, values.shape[-1])


def collect_statistics(
    manifest: Manifest, onnx_model: ir.Model, tokens: PackedBatch
) -> dict[str, ActivationStatistics]:
    """Run the FP32 `onnx_model` on `tokens`, and return the statistics of each linear layer's input, by its name."""
    tokens = Windows.from_texts(tokens, manifest.text).tokens
    instrumented_model = clone_onnx(onnx_model)
    activations = {name: layers[0].activation for name, layers in find_linear_layers(instrumented_model).items()}
    for activation in activations.values():
        activation.type = ir.TensorType(ir.DataType.FLOAT)
        instrumented_model.graph.outputs.append(activation)
    names, rng = list(activations), np.random.default_rng(0)
    minima: dict[str, FloatArray] = {}
    maxima: dict[str, FloatArray] = {}
    samples: dict[str, list[FloatArray]] = {name: [] for name in names}
    row_counts = dict.fromkeys(names, 0)
    with OnnxRunner(manifest, serialize_onnx(instrumented_model)) as runner:
        for rows in track_progress(runner.plan_batches(tokens), "Calibrating"):
            sample_size = int(np.ceil(_SAMPLE_TOKEN_COUNT * tokens.lengths[rows].sum() / tokens.lengths.sum()))
            outputs = runner.session.run(names, build_input_tensors(tokens[rows]))
            for name, output in zip(names, outputs, strict=True):
                values = remove_padding(output, tokens.lengths[rows])
                minima[name] = np.minimum(values.min(axis=0), minima.get(name, 0))
                maxima[name] = np.maximum(values.max(axis=0), maxima.get(name, 0))
                row_counts[name] += len(values)
                samples[name].append(values[rng.permutation(len(values))[:sample_size]])
    return {
        name: ActivationStatistics(minima[name], maxima[name], np.concatenate(samples.pop(name)), row_counts[name])
        for name in names
    }
