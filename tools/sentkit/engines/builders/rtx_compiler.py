"""Compilation of a graph with TensorRT-RTX, which needs no GPU, to read its layer list.

The compiler runs in a child process, so that a process can also load the full TensorRT, whose symbols are the same.
"""

import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence

Profile = Mapping[str, Sequence[Sequence[int]]]
"""The minimum, optimal and maximum shape of each input."""


def get_rtx_version() -> str | None:
    """Return the compiler's name and version, or None if `tensorrt-rtx` is not installed."""
    try:
        return f"tensorrt_rtx {importlib.metadata.version('tensorrt-rtx')}"
    except importlib.metadata.PackageNotFoundError:
        return None


def compile_layer_list(onnx_content: bytes, profile: Profile) -> str:
    """Compile the serialised graph `onnx_content` for `profile`, and return the layer list that the compiler logs."""
    from sentkit.runtime.errors import CheckError  # the child process does not import sentkit

    command = [sys.executable, "-P", __file__, json.dumps(profile)]
    child = subprocess.run(command, input=onnx_content, capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise CheckError(
            f"TensorRT-RTX could not compile the graph: {cause}. Try the version in sentkit's constraints.txt."
        )
    return child.stdout.decode(errors="replace")


def _print_layer_list(onnx_content: bytes, profile: Profile) -> None:
    import tensorrt_rtx as trt

    layer_lists, errors = [], []

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: int, message: str) -> None:
            if message.startswith("Layers:"):
                layer_lists.append(message)
            elif severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                errors.append(" ".join(message.split()))

    builder = trt.Builder(logger := Logger())
    network, config = builder.create_network(0), builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    optimization_profile = builder.create_optimization_profile()
    for name, shapes in profile.items():
        optimization_profile.set_shape(name, *shapes)
    config.add_optimization_profile(optimization_profile)
    parser = trt.OnnxParser(network, logger)
    if not (parser.parse(onnx_content) and builder.build_serialized_network(network, config) and layer_lists):
        sys.exit(errors[-1] if errors else "it logged no layer list")
    sys.stdout.buffer.write(layer_lists[-1].encode())


if __name__ == "__main__":
    _print_layer_list(sys.stdin.buffer.read(), json.loads(sys.argv[1]))
