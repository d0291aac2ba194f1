"""ONNX Runtime on the CPU."""

from pathlib import Path

from ..choices import Device, Precision
from ..manifest import Engine, Manifest
from ..runner import Runner
from .base import Backend


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    device = "cpu"
    precisions = ("fp32", "int8")
    file_suffix = ".onnx"
    builder_module = "sentkit.engines.builders.onnxruntime"
    is_portable = True
    requirements = ("onnxruntime",)

    def find_host_error(self, engine: Engine, device_index: int = 0) -> None:
        """An ONNX graph runs on any CPU. Its golden texts show whether it is correct there."""

    def create_runner(
        self,
        manifest: Manifest,
        engine_file: Path | bytes,
        precision: Precision,
        threads: int | None = None,
        *,
        device_index: int = 0,
        device: Device | None = None,
    ) -> Runner:
        from .onnx_runner import ParallelOnnxRunner

        return ParallelOnnxRunner(manifest, engine_file, threads, device=device or self.device, dtype=precision)
