"""TensorRT on an NVIDIA GPU."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..choices import Device, Precision
from ..gpu import get_gpu_name
from ..manifest import Engine, Manifest
from .base import Backend, NativeBackend
from .tensorrt_host import prepare_cuda

if TYPE_CHECKING:
    from .tensorrt_runner import TensorRTRunner


class TensorRTBackend(Backend):
    name = "tensorrt"
    device = "cuda"
    precisions = ("fp32", "fp16", "int8")
    file_suffix = ".plan"
    builder_module = "sentkit.engines.builders.tensorrt"
    is_portable = False
    requirements = ("polygraphy", "tensorrt")
    native = NativeBackend("tensorrt", "tensorrt_plan", "model.plan", "KIND_GPU")

    def find_host_error(self, engine: Engine, device_index: int = 0) -> str | None:
        """A plan runs only on the GPU model and the TensorRT version that built it."""
        if (gpu_name := get_gpu_name(device_index)) != engine.device:
            hardware = gpu_name or "no GPU (here, use the runtime onnxruntime)"
            return f"it was built for {engine.device}, and this machine has {hardware}"
        prepare_cuda()
        from .tensorrt_runner import get_tensorrt_version

        version, expected = get_tensorrt_version(), engine.runtime_version
        return None if version == expected else f"it was built with {expected}, not {version}"

    def create_runner(
        self,
        manifest: Manifest,
        engine_file: Path | bytes,
        precision: Precision,
        threads: int | None = None,
        *,
        device_index: int = 0,
        device: Device | None = None,
    ) -> "TensorRTRunner":
        from .tensorrt_runner import TensorRTRunner

        plan = engine_file.read_bytes() if isinstance(engine_file, Path) else engine_file
        return TensorRTRunner(manifest, plan, device=device or self.device, dtype=precision, device_index=device_index)
