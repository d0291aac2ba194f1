"""PyTorch on an NVIDIA GPU, or on the CPU. It runs the training code's network, so its runner is in `modeling`."""

import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ..choices import Device, Precision
from ..manifest import Engine, Manifest
from ..runner import Runner
from .base import Backend
from .pytorch_host import find_cuda_error, find_precision_error

_RUNNER_MODULE = "modeling.engine_runner"


class PyTorchBackend(Backend):
    name = "pytorch"
    device = "cuda"
    precisions = ("fp32", "bf16", "fp16", "fp8")
    file_suffix = ".safetensors"
    builder_module = "sentkit.engines.builders.pytorch"
    is_portable = True
    requirements = ("safetensors", "torch", "transformers")

    def get_device(self, engine: Engine) -> Device:
        return engine.device_type or self.device

    def list_requirements(self, engine: Engine) -> list[str]:
        return [*super().list_requirements(engine), *(["torchao"] if engine.precision == "fp8" else [])]

    def read_runner_sources(self) -> dict[str, str]:
        """Follow the runner's imports within `modeling`, and rename them for the release's package."""
        sources, pending_modules = {}, [_RUNNER_MODULE]
        while pending_modules:
            if (name := pending_modules.pop().replace(".", "/") + ".py") not in sources:
                source = (Path(__file__).parents[2] / name).read_text(encoding="utf-8")
                pending_modules += re.findall(r"from sentkit\.(modeling\.\w+) import", source)
                sources[name] = re.sub(r"from sentkit(\.runtime)?\b", "from sentkit_runtime", source)
        return sources | {"modeling/__init__.py": ""}

    def find_host_error(self, engine: Engine, device_index: int = 0) -> str | None:
        """An engine runs on any device of the type that built it. Its golden texts show whether it is correct there."""
        if missing_packages := [name for name in self.requirements if not find_spec(name)]:
            return f"{missing_packages[0]} is not installed (pip install '.[train]')"
        if (device := self.get_device(engine)) == "cuda" and (cause := find_cuda_error(device_index)):
            return f"it was built for a GPU, and {cause}"
        return find_precision_error(device, engine.precision, device_index)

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
        # The top-level package is `sentkit`, or `sentkit_runtime` in a release.
        module = import_module(f"{__name__.partition('.')[0]}.{_RUNNER_MODULE}")
        runner: Runner = module.TorchEngineRunner(
            manifest, engine_file, threads, device=device or self.device, dtype=precision, device_index=device_index
        )
        return runner
