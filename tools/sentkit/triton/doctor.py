"""This machine's capabilities, and how to install the missing ones."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from sentkit.engines.builders.serving_image import check_serving_image, describe_unchecked_image
from sentkit.runtime.backends import BACKENDS, pytorch_host, tensorrt_host
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.errors import InputError
from sentkit.runtime.gpu import get_gpu_name
from sentkit.triton import installation
from sentkit.triton.perf_analyzer import PERF_ANALYZER_INSTALL_HINT, find_perf_analyzer

_MIN_SHARED_MEMORY_BYTES = 128 << 20


@dataclass(frozen=True)
class Capability:
    task: str
    possible: bool
    detail: str
    """The hardware or packages that provide it, or else how to install them."""


def _check_packages(task: str, extra: str, *packages: str) -> Capability:
    try:
        return Capability(task, True, ", ".join(f"{name} {metadata.version(name)}" for name in packages))
    except metadata.PackageNotFoundError as error:
        return Capability(task, False, f"{error.name} is missing. In sentkit's checkout: pip install '.[{extra}]'")


def check_triton() -> Capability:
    """Return whether the bundled Triton runs on this machine."""
    packages = _check_packages("Serve on Triton", "serve", "nvidia-pytriton", "onnxruntime", "tokenizers")
    if not packages.possible and sys.platform == "linux":
        return packages
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            triton = installation.prepare_bundled_installation(Path(temporary_directory))
        except InputError as error:
            return Capability(packages.task, False, str(error))
        stub = triton.backend_directory / "python/triton_python_backend_stub"
        process = subprocess.run([stub], env=triton.build_environment(), capture_output=True, text=True)
    if "shared libraries" in process.stderr:
        library = process.stderr.partition("shared libraries: ")[2].partition(":")[0]
        return Capability(
            packages.task, False, f"{library} is missing. Install it, or use a Python built with --enable-shared."
        )
    if shutil.disk_usage("/dev/shm").free < _MIN_SHARED_MEMORY_BYTES:
        return Capability(packages.task, False, "/dev/shm has under 128 MB free. In Docker, add --shm-size=1g.")
    return packages


def _check_perf_analyzer() -> Capability:
    program = find_perf_analyzer()
    is_runnable = program is not None and subprocess.run([program, "--version"], capture_output=True).returncode == 0
    return Capability("Benchmark", is_runnable, program if program and is_runnable else PERF_ANALYZER_INSTALL_HINT)


def _check_tensorrt_host() -> Iterator[Capability]:
    """Yield the result of each check that `build-engine` makes before it loads TensorRT."""
    task = "Use the NVIDIA driver"
    try:
        major, minor = tensorrt_host.check_driver()
        yield Capability(task, True, f"CUDA {major}.{minor}")
        task = "Load the CUDA runtime"
        if sys.platform == "linux":
            yield Capability(task, True, str(tensorrt_host.find_cuda_runtime(major)))
        task = "Build plans for the serving image"
        version = f"tensorrt {metadata.version('tensorrt')}"
        matches = check_serving_image(version)
        yield Capability(task, matches, version if matches else describe_unchecked_image(version))
    except InputError as error:
        yield Capability(task, False, str(error))
    except metadata.PackageNotFoundError:
        yield Capability(task, False, "TensorRT is not installed.")


def _check_pytorch_host() -> Capability:
    packages = _check_packages("Build and run PyTorch engines on a GPU", "train", "torch", "transformers")
    if not packages.possible:
        return packages
    if cause := pytorch_host.find_cuda_error():
        return Capability(packages.task, False, f"PyTorch cannot use a GPU: {cause}.")
    precisions = [
        name for name in BACKENDS["pytorch"].precisions if not pytorch_host.find_precision_error("cuda", name)
    ]
    return Capability(packages.task, True, f"{packages.detail}: {', '.join(precisions)}")


def check_machine() -> list[Capability]:
    """Return whether each of sentkit's tasks is possible on this machine."""
    gpu = get_gpu_name()
    tensorrt = _check_packages("Build and run TensorRT engines", "tensorrt", "tensorrt", "polygraphy")
    no_gpu_message = "No NVIDIA GPU was found. `sentkit build-engine MODEL --graph-only` prepares the graph for one."
    return [
        Capability("Run on the CPU", True, get_cpu_name()),
        Capability("Run on a GPU", bool(gpu), gpu or "No NVIDIA driver reports a GPU. Check `nvidia-smi`."),
        _check_packages("Call a server", "", "tritonclient", "grpcio"),
        _check_packages("Predict in process", "runtime", "onnxruntime", "tokenizers"),
        _check_packages("Train, import, build engines", "train", "torch", "transformers", "onnx", "onnxscript"),
        _check_pytorch_host(),
        tensorrt if gpu else Capability(tensorrt.task, False, no_gpu_message),
        *(_check_tensorrt_host() if gpu else ()),
        _check_packages("Inspect TensorRT's plan with no GPU", "tensorrt-rtx", "tensorrt-rtx"),
        check_triton(),
        _check_packages("Inspect and split data", "data", "scikit-learn"),
        _check_packages("Monitor topics", "monitor", "sqlalchemy"),
        _check_packages("Read and write Parquet", "parquet", "pyarrow"),
        _check_perf_analyzer(),
    ]
