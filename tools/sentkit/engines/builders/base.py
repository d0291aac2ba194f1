"""The interface of a builder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import onnx_ir as ir

from sentkit.engines.builders.compiled_plan import PlanSummary
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.quantization.scales import ParamsByActivation, QuantizationScheme
from sentkit.engines.quantization.writer import GraphWriter
from sentkit.runtime.backends.base import Backend
from sentkit.runtime.choices import Precision
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.runner import Runner

Basis = Literal["measured", "simulated"]


@dataclass(frozen=True)
class BuildResult:
    """The content of an engine file, and an open runner for it, which the caller must close."""

    content: bytes
    file_suffix: str
    runner: Runner
    int8_matmuls: int
    plan: PlanSummary | None = None
    matmuls: int = 0
    """The encoder's MatMuls that have a weight, if there is no ONNX graph to count them in."""


@dataclass
class BaseBuilder(ABC):
    """Builds the engines of `backend`. The constructor raises InputError if this machine cannot."""

    backend: Backend

    description: ClassVar[str]
    """The runtime and its hardware, for messages."""
    basis: ClassVar[Basis] = "measured"
    """Whether the runner of a `BuildResult` is the served one, or a simulation of it."""

    @classmethod
    def find_host_error(cls) -> str | None:
        """Return why the runtime "auto" skips this builder on this machine, or None if it does not."""
        return None

    @classmethod
    def find_precision_error(cls, precision: Precision) -> str | None:
        """Return why this machine cannot build `precision`, which is one of the backend's, or None if it can."""
        return None

    def get_default_precision(self) -> Precision:
        """Return the precision of a build whose settings have none."""
        return self.backend.precisions[-1]

    @abstractmethod
    def get_runtime_version(self) -> str:
        """Return the name and version of the library that runs a `BuildResult`."""

    @abstractmethod
    def build_engine(self, model_directory: ModelDirectory, precision: Precision) -> BuildResult:
        """Build the model of `model_directory` in a `precision` that needs no calibration."""


class EngineBuilder(BaseBuilder):
    """Builds from the model's ONNX graph, which can be quantised to INT8."""

    scheme: ClassVar[QuantizationScheme]
    writer_class: ClassVar[type[GraphWriter]]
    trial_basis: ClassVar[Basis] = "measured"
    """As `basis`, for `create_trial_runner`."""
    uses_prepared_graph: ClassVar[bool] = False
    """Whether an INT8 build starts from the graph that `graph_only` stored, if there is a current one."""

    def build_engine(self, model_directory: ModelDirectory, precision: Precision) -> BuildResult:
        return self.build_graph(model_directory, load_onnx(export_onnx(model_directory)), precision)

    def quantize_graph(self, onnx_model: ir.Model, params_by_activation: ParamsByActivation) -> ir.Model:
        """Return a variant of the FP32 `onnx_model` whose layers with an input in `params_by_activation` are INT8."""
        return self.writer_class(onnx_model).quantize_layers(params_by_activation)

    @abstractmethod
    def create_trial_runner(self, manifest: Manifest, onnx_model: ir.Model, is_timed: bool) -> Runner:
        """Return a runner for a result of `quantize_graph`. Unless `is_timed`, it may trade speed for load time."""

    @abstractmethod
    def build_graph(self, model_directory: ModelDirectory, onnx_model: ir.Model, precision: Precision) -> BuildResult:
        """Build `onnx_model`, which is the FP32 graph or, if `precision` is "int8", a result of `quantize_graph`."""
