"""The interface of a backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from ..choices import Device, Precision, Runtime
from ..manifest import Engine, Manifest
from ..model_directory import TOKENIZER
from ..runner import Runner


@dataclass(frozen=True)
class NativeBackend:
    """A built-in backend of Triton, which runs an engine file with no Python."""

    name: str
    """Its directory under Triton's `backends/`."""
    platform: str
    model_file: str
    """The name under which it expects the engine file."""
    instance_kind: str


class Backend(ABC):
    """All that depends on the runtime. Its implementations import the runtime's library only to use it."""

    name: Runtime
    device: Device
    """Where its engines run, unless `get_device` returns another."""
    precisions: tuple[Precision, ...]
    """From the highest to the lowest."""
    file_suffix: str
    builder_module: str
    """The module that builds its engines. A release does not hold it, because it needs the training stack."""
    is_portable: bool
    """Whether an engine runs on other hardware and library versions than those that built it."""
    requirements: tuple[str, ...]
    """The packages that the engine step needs in Triton's Python backend."""
    native: NativeBackend | None = None

    def get_device(self, engine: Engine) -> Device:
        """Return the type of device that `engine` runs on."""
        return self.device

    def get_instance_kind(self, engine: Engine) -> str:
        """Return the kind of the Python engine step. With KIND_GPU, Triton starts an instance on each GPU."""
        return "KIND_GPU" if self.get_device(engine) == "cuda" else "KIND_CPU"

    def list_release_files(self, engine: Engine) -> list[str]:
        """Return the files of the model directory that the Python engine step needs to run `engine`."""
        return [TOKENIZER, engine.file]

    def list_requirements(self, engine: Engine) -> list[str]:
        """Return the packages that the Python engine step needs to run `engine`."""
        return list(self.requirements)

    def read_runner_sources(self) -> dict[str, str]:
        """Return the source of each module that the engine step needs beyond this package, by its path within it."""
        return {}

    @abstractmethod
    def find_host_error(self, engine: Engine, device_index: int = 0) -> str | None:
        """Return why this machine cannot run `engine` (on GPU `device_index`, if it uses one), or None if it can."""

    @abstractmethod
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
        """Load `engine_file`, a path or its content, which was built for `precision`.

        `threads` limits CPU use. `device_index` selects one of the visible GPUs, and a CPU engine ignores it.
        `device` defaults to the backend's.
        """
