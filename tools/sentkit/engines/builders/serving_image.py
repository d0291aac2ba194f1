"""The check that a plan built on this machine loads in the TensorRT of Triton's native backend."""

import re
from pathlib import Path

from sentkit.runtime.backends.tensorrt_host import SYSTEM_LIBRARY_DIRECTORIES
from sentkit.runtime.errors import InputError

TRITON_TENSORRT_BACKEND = Path("/opt/tritonserver/backends/tensorrt")


def check_serving_image(runtime_version: str) -> bool:
    """Compare `runtime_version`, such as "tensorrt 11.1.0.106", with the TensorRT that Triton's backend loads.

    Returns:
        False outside a Triton image, where there is nothing to compare with.

    Raises:
        InputError: The versions differ.
    """
    image_versions = [
        path.name.removeprefix("libnvinfer.so.")
        for directory in SYSTEM_LIBRARY_DIRECTORIES
        for path in Path(directory).glob("libnvinfer.so.*.*.*")
    ]
    if not (image_versions and TRITON_TENSORRT_BACKEND.is_dir()):
        return False
    if not any(re.search(rf" {re.escape(version)}(\.|$)", runtime_version) for version in image_versions):
        raise InputError(
            f"Python has {runtime_version}, and this image's Triton loads TensorRT {image_versions[0]}, which would "
            f"reject the plan. Run: pip install 'tensorrt=={image_versions[0]}.*'"
        )
    return True


def describe_unchecked_image(runtime_version: str) -> str:
    """Return the warning for a plan of `runtime_version` that is built outside a Triton image."""
    return (
        f"A plan built here loads only in {runtime_version}, and this is not a Triton image, so the serving image's "
        "TensorRT may differ. For a container, run `build-engine` in the builder image of build/Dockerfile."
    )
