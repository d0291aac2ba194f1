"""An ONNX graph on the CPU."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..choices import Device, DType
from ..cpu import get_cpu_count
from ..manifest import Manifest
from ..packing import (
    ENGINE_OUTPUT,
    FloatArray,
    InputTensors,
    IntArray,
    PackedBatch,
    batch_by_length,
    build_input_tensors,
    split_by_token_count,
)
from ..runner import Runner
from .onnx_session import create_session, create_shared_sessions

# Small batches keep the activations in the CPU cache, and minimise the padding in attention.
_BATCH_TOKENS = 1024
_MIN_TOKENS_PER_CORE, _MAX_TOKENS_PER_CORE = 128, 384


class OnnxRunner(Runner):
    """Runs `graph`, a path or its content, in one session with `threads` threads: by default, one per core."""

    supported_devices = ("cpu",)

    def __init__(
        self,
        manifest: Manifest,
        graph: Path | bytes,
        threads: int | None = None,
        *,
        device: Device = "cpu",
        dtype: DType = "fp32",
    ) -> None:
        super().__init__(manifest, device, dtype, _BATCH_TOKENS)
        self._thread_count = threads or get_cpu_count()
        self._load_graph(graph)

    def _load_graph(self, graph: Path | bytes) -> None:
        self.session = create_session(graph, self._thread_count)

    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        self._check_open()
        logits: FloatArray = self.session.run([ENGINE_OUTPUT], input_tensors)[0]
        return logits

    def close(self) -> None:
        super().close()
        vars(self).pop("session", None)


class ParallelOnnxRunner(OnnxRunner):
    """Runs a stored engine: small inputs with intra-op parallelism, and large ones with one batch per thread."""

    def __init__(
        self,
        manifest: Manifest,
        graph: Path | bytes,
        threads: int | None = None,
        *,
        device: Device = "cpu",
        dtype: DType = "fp32",
    ) -> None:
        super().__init__(manifest, graph, threads, device=device, dtype=dtype)
        self._pool = ThreadPoolExecutor(self._thread_count)

    def _load_graph(self, graph: Path | bytes) -> None:
        if self._thread_count == 1:
            self.session = self._single_thread_session = create_session(graph, 1)
        else:  # a session's thread count is fixed
            self.session, self._single_thread_session = create_shared_sessions(graph, [self._thread_count, 1])

    def plan_batches(self, tokens: PackedBatch) -> list[IntArray]:
        if not self._can_saturate_threads(tokens):
            return super().plan_batches(tokens)
        small_batches = batch_by_length(tokens.lengths, _MAX_TOKENS_PER_CORE, self.manifest.max_batch_size)
        # Each thread gets the same number of equal batches, so that none is idle at the end of a request.
        balanced_batches = split_by_token_count(
            tokens.lengths, -(-len(small_batches) // self._thread_count) * self._thread_count
        )
        max_padded_tokens = max(len(rows) * tokens.lengths[rows[0]] for rows in balanced_batches)
        return balanced_batches if max_padded_tokens <= _BATCH_TOKENS else small_batches

    def close(self) -> None:
        self._pool.shutdown()
        vars(self).pop("_single_thread_session", None)
        super().close()

    def _can_saturate_threads(self, tokens: PackedBatch) -> bool:
        return 1 < self._thread_count <= min(len(tokens), int(tokens.lengths.sum()) // _MIN_TOKENS_PER_CORE)

    def _run_batches(self, tokens: PackedBatch, batches: list[IntArray]) -> Iterator[FloatArray]:
        if not self._can_saturate_threads(tokens):
            return super()._run_batches(tokens, batches)
        return self._pool.map(
            lambda rows: self._single_thread_session.run([ENGINE_OUTPUT], build_input_tensors(tokens[rows]))[0], batches
        )
