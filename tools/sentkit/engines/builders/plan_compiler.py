"""Compilation of an ONNX graph into a TensorRT plan."""

import hashlib

from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network, network_from_onnx_bytes

from sentkit.engines.builders.profile import make_profile
from sentkit.runtime.backends.tensorrt_runner import get_tensorrt_version, translate_tensorrt_errors, trt
from sentkit.runtime.gpu import get_gpu_name
from sentkit.runtime.model_directory import ModelDirectory


def compile_plan(model_directory: ModelDirectory, onnx_content: bytes) -> bytes:
    """Return the plan for the serialised graph `onnx_content`, and update the timing cache in `model_directory`.

    The network is strongly typed: the graph's types and Q/DQ nodes determine every precision.
    """
    profile = Profile()
    for name, shapes in make_profile(model_directory.manifest).items():
        profile.add(name, *shapes)
    # TensorRT rejects a timing cache from another GPU or version.
    host_key = hashlib.sha256(f"{get_gpu_name()} {get_tensorrt_version()}".encode()).hexdigest()[:12]
    cache_path = model_directory.path / "engines" / f"timing-{host_key}.cache"
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    config = CreateConfig(
        profiles=[profile],
        load_timing_cache=str(cache_path) if cache_path.exists() else None,
        profiling_verbosity=trt.ProfilingVerbosity.DETAILED,  # for counting the INT8 layers afterwards
    )
    with translate_tensorrt_errors("build the engine"):
        network = network_from_onnx_bytes(onnx_content, strongly_typed=True)
        return bytes(engine_bytes_from_network(network, config, save_timing_cache=str(cache_path)))
