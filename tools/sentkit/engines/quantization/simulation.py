"""FP16 simulation on the CPU. ONNX Runtime computes an FP16 graph in FP32, so the rounding is added to the graph."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from sentkit.engines.onnx_model import clone_onnx, serialize_onnx
from sentkit.engines.quantization.fp16 import replace_dtype
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.choices import Precision
from sentkit.runtime.manifest import Manifest, Record
from sentkit.runtime.packing import ENGINE_OUTPUT, FloatArray, InputTensors

FP16_MAX = float(np.finfo(np.float16).max)
_PEAKS_OUTPUT = "fp16_peaks"
# These operators only copy or select values, which are rounded already.
_COPYING_OPERATORS = {
    *("Concat", "Constant", "ConstantOfShape", "Expand", "Gather", "Identity", "MaxPool", "Pad", "ReduceMax", "Relu"),
    *("Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "Where"),
}


class PeakValue(Record):
    """The largest absolute value that an operator wrote to an FP16 tensor."""

    value: float
    tensor: str


class Fp16SimulationRunner(OnnxRunner):
    """Runs each operator of an FP16 graph in FP32, and rounds its output to FP16.

    Args:
        manifest: The model's manifest.
        onnx_model: The FP16 graph.
        dtype: "int8" if its linear layers are quantised.
    """

    def __init__(self, manifest: Manifest, onnx_model: ir.Model, dtype: Precision = "fp16") -> None:
        simulated_model = clone_onnx(onnx_model)
        self._tensor_names = _insert_rounding(simulated_model)
        super().__init__(manifest, serialize_onnx(simulated_model), dtype=dtype)
        self._peaks = np.zeros(len(self._tensor_names), np.float32)

    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        self._check_open()
        logits, peaks = self.session.run([ENGINE_OUTPUT, _PEAKS_OUTPUT], input_tensors)
        self._peaks = np.fmax(self._peaks, peaks)
        return np.asarray(logits)

    def get_peak_value(self) -> PeakValue:
        """Return the peak over all batches so far. After an overflow, return the first one, which caused the rest."""
        index = int(np.argmax(np.minimum(self._peaks, np.nextafter(np.float32(FP16_MAX), np.float32(np.inf)))))
        return PeakValue(value=float(self._peaks[index]), tensor=self._tensor_names[index])


def _insert_rounding(onnx_model: ir.Model) -> list[str]:
    """Convert `onnx_model` to FP32 with a second output of peak values. Return the tensor name for each peak."""
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(onnx_model)
    replace_dtype(onnx_model, ir.DataType.FLOAT16, ir.DataType.FLOAT)
    graph, peaks = onnx_model.graph, {}
    first_axis = ir.tape.Tape(graph).initializer(ir.tensor([0]), "first_axis")
    for node in list(graph):
        exact, tape = node.outputs[0], ir.tape.Tape()
        if exact.dtype != ir.DataType.FLOAT16 or node.op_type in _COPYING_OPERATORS:
            continue
        uses = exact.uses()
        rounded = tape.op("Cast", [tape.op("Cast", [exact], {"to": ir.DataType.FLOAT16})], {"to": ir.DataType.FLOAT})
        for consumer, input_index in uses:
            consumer.replace_input_with(input_index, rounded)
        # Masked scores are near -10000 by design, and would hide the peak. The scores before the mask are tracked.
        if all(use.node.op_type != "Softmax" for use in uses):
            peak = tape.op("ReduceMax", [tape.op("Abs", [exact])], {"keepdims": 0})
            peaks[str(exact.name)] = tape.op("Unsqueeze", [peak, first_axis])
        graph.insert_after(node, tape.nodes)
    output = ir.val(_PEAKS_OUTPUT, ir.DataType.FLOAT)
    graph.outputs.append(ir.tape.Tape(graph).op("Concat", list(peaks.values()), {"axis": 0}, output=output))
    return list(peaks)
