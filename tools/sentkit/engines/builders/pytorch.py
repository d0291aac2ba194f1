"""The builder for PyTorch, whose engine file holds the model's weights. It needs no ONNX graph and no calibration."""

from dataclasses import dataclass, field

import torch

from sentkit.engines.builders.base import BaseBuilder, BuildResult
from sentkit.io.progress import logger
from sentkit.modeling.engine_file import list_fp8_layers, list_linear_layers, serialize_engine
from sentkit.modeling.engine_runner import TorchEngineRunner
from sentkit.modeling.storage import load_network
from sentkit.runtime.backends.pytorch_host import find_cuda_error, find_precision_error
from sentkit.runtime.choices import Device, Precision
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.model_directory import ModelDirectory


def _select_device() -> Device:
    return "cpu" if find_cuda_error() else "cuda"


@dataclass
class PyTorchBuilder(BaseBuilder):
    """Builds on the first GPU, or on the CPU if PyTorch can use none."""

    device: Device = field(default_factory=_select_device)

    description = "PyTorch"

    def __post_init__(self) -> None:
        if self.device == "cpu":
            logger.warning(
                "The engine will run on the CPU, where ONNX Runtime is faster, because %s", find_cuda_error()
            )

    @classmethod
    def find_host_error(cls) -> str | None:
        return find_cuda_error()

    @classmethod
    def find_precision_error(cls, precision: Precision) -> str | None:
        return find_precision_error(_select_device(), precision)

    def get_default_precision(self) -> Precision:
        return "fp16" if self.device == "cuda" else "fp32"

    def get_runtime_version(self) -> str:
        return f"torch {torch.__version__}"

    def build_engine(self, model_directory: ModelDirectory, precision: Precision) -> BuildResult:
        network = load_network(model_directory)
        if precision == "fp8" and not list_fp8_layers(network):
            problem = (
                f"is not supported: {model_directory.path} has no layer whose sizes are multiples of 16. Use fp16."
            )
            raise ParameterError("precision", precision, problem)
        content = serialize_engine(network, precision)
        runner = TorchEngineRunner(model_directory.manifest, content, device=self.device, dtype=precision)
        return BuildResult(content, self.backend.file_suffix, runner, 0, matmuls=len(list_linear_layers(network)))


ENGINE_BUILDER = PyTorchBuilder
