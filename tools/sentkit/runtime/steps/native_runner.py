"""An engine in one of Triton's native backends, called from the engine step."""

import triton_python_backend_utils as triton

from ..backends import BACKENDS
from ..errors import CheckError
from ..manifest import Manifest
from ..packing import ENGINE_OUTPUT, FloatArray, InputTensors
from ..runner import Runner
from .errors import UnloadedError


class NativeRunner(Runner):
    """Runs each batch as one request to the Triton model `model_name`.

    A native backend cannot validate a request, so that model has no batcher. A request that a caller sends to it
    directly runs alone, and cannot change another's logits.
    """

    def __init__(self, manifest: Manifest, model_name: str) -> None:
        engine = manifest.engines[-1]
        super().__init__(manifest, BACKENDS[engine.runtime].get_device(engine), engine.precision)
        self._model_name = model_name

    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        response = triton.InferenceRequest(
            model_name=self._model_name,
            inputs=[triton.Tensor(name, array) for name, array in input_tensors.items()],
            requested_output_names=[ENGINE_OUTPUT],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            error = response.error()
            # The ensemble keeps its steps loaded for a pending request, but not this model. The caller can retry.
            is_unloaded = error.code() in (triton.TritonError.NOT_FOUND, triton.TritonError.UNAVAILABLE)
            raise (UnloadedError if is_unloaded else CheckError)(f"{self._model_name} failed: {error.message()}")
        logits: FloatArray = response.output_tensors()[0].as_numpy().copy()  # the original is in shared memory
        return logits
