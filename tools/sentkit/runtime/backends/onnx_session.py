"""ONNX Runtime sessions on the CPU, and the sharing of their weights."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions

# On a CPU, this fused kernel takes over twice the time of an Add and a LayerNormalization.
_DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]
# ONNX Runtime aligns only the tensors above 1 MiB in a weights file, and its FP32 kernels need aligned weights.
_MIN_SHARED_BYTES = 2**20 + 1


def create_session(graph: Path | bytes, threads: int, options: SessionOptions | None = None) -> InferenceSession:
    """Load `graph`, a path or its content, for `threads` intra-op threads. `options` has further settings."""
    options = options or SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = max(3, options.log_severity_level)
    # A memory pattern is traced and kept for each input shape, and few batches have the same shape.
    options.enable_mem_pattern = False
    # Threads that spin between runs would take CPU time from the other Triton steps.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Q/DQ pairs are TensorRT's form. Left unfused they simulate it, and cannot saturate without VNNI.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], disabled_optimizers=_DISABLED_OPTIMIZERS
    )


def create_shared_sessions(graph: Path | bytes, thread_counts: Sequence[int]) -> list[InferenceSession]:
    """Return a session of `graph` for each of `thread_counts`. Those of a file share its large weights, if possible.

    The sessions memory-map one temporary file with the weights as this CPU's kernels pack them. The file is unlinked
    at once, which needs POSIX. Before version 1.21, ONNX Runtime shares only unpacked weights, such as embeddings.
    """
    if isinstance(graph, Path) and graph.stat().st_size >= _MIN_SHARED_BYTES and os.name == "posix":
        # The temporary directory may be missing or full. An error in `graph` itself is raised again below.
        with suppress(Exception), TemporaryDirectory(prefix="sentkit-weights-") as directory:
            _write_packed_graph(graph, packed_graph := Path(directory, "graph.onnx"))
            return [_load_packed_graph(packed_graph, threads) for threads in thread_counts]
    return [create_session(graph, threads) for threads in thread_counts]


def _write_packed_graph(graph: Path, output_path: Path) -> None:
    options = SessionOptions()
    options.log_severity_level = 4  # a failure is not an error for the caller
    options.optimized_model_filepath = str(output_path)
    for name, value in {
        "optimized_model_external_initializers_file_name": "weights.bin",
        "optimized_model_external_initializers_min_size_in_bytes": str(_MIN_SHARED_BYTES),
        "save_external_prepacked_constant_initializers": "1",
    }.items():
        options.add_session_config_entry(f"session.{name}", value)
    create_session(graph, 1, options)


def _load_packed_graph(packed_graph: Path, threads: int) -> InferenceSession:
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL  # it is optimized already
    return create_session(packed_graph, threads, options)
