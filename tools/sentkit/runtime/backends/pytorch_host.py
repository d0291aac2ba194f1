"""Checks of whether PyTorch can run an engine on this machine. They create no CUDA context."""

import re
from collections.abc import Iterable
from importlib.util import find_spec

from ..choices import Device, Precision
from ..gpu import get_gpu_name

_MIN_CAPABILITIES: dict[Precision, tuple[int, int]] = {"bf16": (8, 0), "fp8": (8, 9)}


def has_kernels(architectures: Iterable[str], capability: tuple[int, int]) -> bool:
    """Return whether a build for `architectures`, such as "sm_80" and "compute_90", runs at compute `capability`."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    # Machine code runs within its major version, and PTX on any later GPU.
    return any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )


def find_cuda_error(device_index: int = 0) -> str | None:
    """Return why the installed PyTorch cannot use GPU `device_index`, or None if it can."""
    if not (gpu_name := get_gpu_name(device_index)):
        return "there is no NVIDIA GPU"
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} is not built for a CUDA version that the driver supports"
    if not has_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability(device_index)):
        return f"torch {torch.__version__} has no kernels for {gpu_name} (install a build for another CUDA version)"
    return None


def find_precision_error(device: Device, precision: Precision, device_index: int = 0) -> str | None:
    """Return why the usable `device` cannot run `precision`, or None if it can."""
    if device == "cpu":
        return "FP8 needs an NVIDIA GPU" if precision == "fp8" else None
    import torch

    major, minor = _MIN_CAPABILITIES.get(precision, (0, 0))
    if torch.cuda.get_device_capability(device_index) < (major, minor):
        return (
            f"{precision.upper()} needs compute capability {major}.{minor}, and the GPU is {get_gpu_name(device_index)}"
        )
    if precision == "fp8" and not find_spec("torchao"):
        return "FP8 needs torchao (pip install '.[fp8]')"
    return None
