"""Print the version of the TensorRT library that this image's Triton loads, or check a package against it."""

import argparse
import ctypes
import ctypes.util
import json
import sys
from pathlib import Path


def get_tensorrt_version(library_path: str | None) -> str:
    """Return `major.minor.patch.build` of `library_path`, which defaults to the system's libnvinfer."""
    library_path = library_path or ctypes.util.find_library("nvinfer")
    if not library_path:
        sys.exit("The base image has no TensorRT library (libnvinfer). Set TRITON_IMAGE to a `YY.MM-py3` Triton image.")
    library = ctypes.CDLL(library_path)
    return ".".join(str(library[f"getInferLib{part}Version"]()) for part in ("Major", "Minor", "Patch", "Build"))


def check_package(description_path: Path, library_path: str | None) -> None:
    """Exit with an error if the package has a plan that was built by another TensorRT than `library_path`."""
    description = json.loads(description_path.read_bytes())
    versions = {model["runtime_version"] for model in description.get("models", [description])}
    if not (plan_versions := {version for version in versions if version.startswith("tensorrt")}):
        return
    image_version = f"tensorrt {get_tensorrt_version(library_path)}"
    for package_version in sorted(plan_versions - {image_version}):
        sys.exit(
            f"The package's plan was built with {package_version}, but the base image has {image_version}, which "
            "cannot load it. Run `build-engine` and `package` in the builder image, with the same TRITON_IMAGE "
            "as the server image: see docs/deployment.md."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, metavar="FILE", help="the sentkit-package.json of the package to check")
    parser.add_argument("--library", metavar="FILE", help="the TensorRT shared library (default: libnvinfer)")
    arguments = parser.parse_args()
    if arguments.check:
        check_package(arguments.check, arguments.library)
    else:
        print(get_tensorrt_version(arguments.library))


if __name__ == "__main__":
    main()
