"""Checks of the driver and the CUDA runtime. They run before TensorRT is loaded, which can crash on an old driver."""

import os
import sys
from importlib import metadata
from pathlib import Path

from ..errors import InputError
from ..gpu import get_driver_cuda_version

SYSTEM_LIBRARY_DIRECTORIES = ("/usr/local/cuda/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu")
_MIN_DRIVER_RELEASES = {12: 525, 13: 580}  # by CUDA major version
_WHEEL_LIBRARY_DIRECTORIES = ("nvidia/cu[0-9]*/lib", "nvidia/cuda_runtime/lib")


def _get_required_cuda_major() -> int | None:
    """Return the CUDA major version in the name of the TensorRT wheel, or None if TensorRT is not from a wheel."""
    for major in sorted(_MIN_DRIVER_RELEASES, reverse=True):
        if any(metadata.distributions(name=f"tensorrt_cu{major}_libs")):
            return major
    return None


def check_driver() -> tuple[int, int]:
    """Return the driver's CUDA version. Raise InputError if the installed TensorRT needs a higher one."""
    cuda_version, required_major = get_driver_cuda_version(), _get_required_cuda_major()
    if cuda_version is None:
        raise InputError("No NVIDIA driver was found. Check `nvidia-smi`. In Docker, add --gpus all.")
    if required_major and cuda_version[0] < required_major:
        raise InputError(
            f"The NVIDIA driver supports CUDA {cuda_version[0]}.{cuda_version[1]}, and the installed TensorRT needs "
            f"CUDA {required_major}, which is driver {_MIN_DRIVER_RELEASES[required_major]} or later. Upgrade the "
            f"driver, or replace the tensorrt-cu{required_major} packages with tensorrt-cu{cuda_version[0]}."
        )
    return cuda_version


def find_cuda_runtime(max_major: int) -> Path:
    """Return the path of the newest libcudart whose major version is at most `max_major`."""
    directories = [
        *(path for root in sys.path for pattern in _WHEEL_LIBRARY_DIRECTORIES for path in Path(root).glob(pattern)),
        *map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))),
        *map(Path, SYSTEM_LIBRARY_DIRECTORIES),
    ]
    for major in range(max_major, min(_MIN_DRIVER_RELEASES) - 1, -1):
        for directory in directories:
            if (library := directory / f"libcudart.so.{major}").exists():
                return library
    package = "nvidia-cuda-runtime" if max_major >= 13 else f"nvidia-cuda-runtime-cu{max_major}"
    raise InputError(
        f"libcudart for CUDA {max_major} is not in the Python environment or on LD_LIBRARY_PATH. "
        f"Run: pip install {package}"
    )


def prepare_cuda() -> None:
    """Check the driver, and make libcudart visible to Polygraphy, which does not search the CUDA 13 wheels."""
    driver_major, _ = check_driver()
    if sys.platform == "linux":
        directory = str(find_cuda_runtime(driver_major).parent)
        other_directories = [
            path for path in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if path not in ("", directory)
        ]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([directory, *other_directories])
