"""A TensorRT plan on the GPU, through Polygraphy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from polygraphy import cuda, mod
from polygraphy.backend.trt import TrtRunner, engine_from_bytes
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER
from polygraphy.mod.trt_importer import lazy_import_trt

from ..choices import Device, DType
from ..errors import CheckError, InputError
from ..manifest import Manifest
from ..packing import ENGINE_OUTPUT, FloatArray, InputTensors, PackedBatch, build_input_tensors
from ..runner import Runner

trt = lazy_import_trt()

# By default Polygraphy logs to stdout, which is reserved for results.
G_LOGGER.use_python_logging_system = True
G_LOGGER.module_severity = G_LOGGER.ERROR


def get_tensorrt_version() -> str:
    """Return the name and version, such as "tensorrt 11.1.0.106". Raise InputError if it is missing or too old."""
    if not trt.is_installed():
        raise InputError("TensorRT is not installed. Install the extra: pip install '.[tensorrt]'.")
    version = ".".join(re.findall(r"\d+", trt.__version__)[:4])
    if trt.__name__ == "tensorrt" and mod.version(version) < mod.version("10.12"):
        raise InputError(f"TensorRT {version} is too old for strongly typed networks. Install 10.12 or later.")
    return f"{trt.__name__} {version}"


@contextmanager
def translate_tensorrt_errors(action: str) -> Iterator[None]:
    """Convert a Polygraphy exception within the block to a CheckError that names `action`."""
    try:
        yield
    except PolygraphyException as error:
        raise CheckError(f"TensorRT could not {action}: {error}. Its log messages above have the cause.") from error


def set_cuda_device(device_index: int) -> None:
    """Make GPU `device_index` the calling thread's current device, which TensorRT and Polygraphy use."""
    cuda_runtime = cuda.wrapper()
    cuda_runtime.check(cuda_runtime.handle.cudaSetDevice(device_index))


class TensorRTRunner(Runner):
    """Runs the serialized engine `plan` on the visible GPU `device_index`."""

    supported_devices = ("cuda",)

    def __init__(
        self, manifest: Manifest, plan: bytes, *, device: Device = "cuda", dtype: DType = "fp32", device_index: int = 0
    ) -> None:
        super().__init__(manifest, device, dtype)
        self._device_index = device_index
        with translate_tensorrt_errors("load the engine"):
            set_cuda_device(device_index)
            self._engine = engine_from_bytes(plan)
            self._runner = TrtRunner(self._engine)
            self._runner.activate()
        # Run the maximum and minimum shapes, so that a profile that disagrees with the manifest fails at load time.
        for text_count, length in ((manifest.max_batch_size, manifest.text.max_length), (1, 2)):
            self.run_batch(build_input_tensors(PackedBatch.from_sequences([[1] * length] * text_count)))

    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        self._check_open()
        with translate_tensorrt_errors("run the engine"):
            set_cuda_device(self._device_index)
            # Polygraphy writes the next batch's output into the same buffer.
            logits: FloatArray = self._runner.infer(input_tensors, check_inputs=False)[ENGINE_OUTPUT].copy()
        return logits

    def close(self) -> None:
        super().close()
        if self._runner.is_active:
            self._runner.deactivate()
        self._engine = None

    def describe_layers(self) -> str:
        """Return the engine inspector's JSON for the layers that TensorRT built."""
        return str(self._engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
