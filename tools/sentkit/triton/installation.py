"""The `tritonserver` to run, with its backends and libraries."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from sentkit.runtime.errors import InputError, ParameterError, format_parameter


@dataclass(frozen=True)
class Installation:
    binary: Path
    backend_directory: Path
    library_directories: tuple[Path, ...] = ()

    @property
    def backend_names(self) -> tuple[str, ...]:
        return tuple(path.name for path in self.backend_directory.glob("*/"))

    def check_host(self, host: str) -> None:
        """Reject a non-loopback `host` before Triton 2.59.1 (container 25.07): CVE-2025-23310, CVE-2025-23319."""
        version_path = self.binary.parent.with_name("TRITON_VERSION")
        version_parts = re.findall(r"\d+", version_path.read_text(encoding="utf-8")) if version_path.is_file() else []
        if host not in ("127.0.0.1", "localhost") and tuple(map(int, version_parts)) < (2, 59, 1):
            raise ParameterError(
                "host",
                host,
                "is not allowed: this Triton is older than 2.59.1 and has remote code execution vulnerabilities, "
                "so it listens on 127.0.0.1 only. Use `sentkit package` and the container in build/, or set "
                f"{format_parameter('tritonserver')} to a newer one.",
            )

    def build_environment(self) -> dict[str, str]:
        """Return the environment variables of the Triton process."""

        def prepend_paths(variable: str, *paths: Path) -> str:
            return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))

        return {
            **os.environ,
            # The Python backend finds its packages through the first `python3` on the PATH.
            "PATH": prepend_paths("PATH", Path(sys.executable).parent),
            "LD_LIBRARY_PATH": prepend_paths("LD_LIBRARY_PATH", *self.library_directories),
            "OPENBLAS_NUM_THREADS": "1",
        }


def locate_installation(binary: Path) -> Installation:
    """Return the installation of `binary`, which has the layout of NVIDIA's container: `bin/` beside `backends/`."""
    if not (executable := shutil.which(binary)):
        raise ParameterError("tritonserver", binary, "is not an executable. Use the path of a `tritonserver`.")
    binary = Path(executable).resolve()
    return Installation(binary, binary.parent.parent / "backends")


def prepare_bundled_installation(workspace: Path) -> Installation:
    """Return the Triton of NVIDIA's `nvidia-pytriton` wheel, with a backend directory created in `workspace`."""
    if sys.platform != "linux":
        raise InputError("Triton runs on Linux only. Use WSL 2, or `sentkit predict --model` with no server.")
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'pytriton'", name="pytriton")
    if not importlib.metadata.version("numpy").startswith("1."):
        raise InputError("The bundled Triton crashes on numpy 2. Run: pip install 'numpy<2'.")
    root = Path(package.origin).with_name("tritonserver")
    stub = root / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    if not stub.exists():
        raise InputError(f"The bundled Triton has no backend for Python {stub.parent.name}. Use 3.11 or 3.12.")
    backend = workspace / "backends/python"
    backend.mkdir(parents=True)
    for file in (stub, *(root / "backends/python").glob("*.*")):
        (backend / file.name).symlink_to(file)
    libraries = (Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR")))
    return Installation(
        root / "bin/tritonserver", backend.parent, (*libraries, root.parent.with_name("nvidia_pytriton.libs"))
    )
