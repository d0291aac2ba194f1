"""The runner of the PyTorch engine. Its releases hold this module, and those in `modeling` that it imports."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sentkit.modeling.attention import AttentionMetadata
from sentkit.modeling.buckets import Bucket, BucketSet
from sentkit.modeling.cuda_graphs import CudaGraphs
from sentkit.modeling.engine_file import ENCODER_DTYPES, load_engine_network, quantize_to_fp8
from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import convert_to_torch, disable_tf32
from sentkit.modeling.varlen_attention import AttentionKernel, VarlenMetadata, select_kernel
from sentkit.runtime.choices import Device, Precision
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.errors import CheckError
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import FloatArray, InputTensors, IntArray, PackedBatch, build_input_tensors
from sentkit.runtime.runner import Runner

# The host prepares a batch while the GPU runs the previous ones, and waits only after this many.
_BATCHES_PER_SYNCHRONIZATION = 16


def encode_bucket(network: Network, kernel: AttentionKernel, bucket: Bucket, buffer: Tensor) -> Tensor:
    """Return the encoder's output for the `buffer` of `bucket`. This is the function that a CUDA graph records."""
    ids, positions, cu_seqlens = bucket.split_buffer(buffer)
    metadata = VarlenMetadata(kernel, cu_seqlens, bucket.max_seqlen, bucket.text_count)
    return network.encode_tokens(ids.long(), positions.long(), metadata)


def classify_bucket(network: Network, bucket: Bucket, buffer: Tensor, packed: Tensor, lengths: IntArray) -> Tensor:
    """Return the logits of the texts of `lengths`, from the result `packed` of `encode_bucket`.

    The heads are outside the graph, where a recurrent one would run every step up to the bucket's `max_seqlen`.
    """
    if network.first_tokens_only:
        return network.classify_first_tokens(packed[: len(lengths)].float())
    token_count, (ids, positions, cu_seqlens) = int(lengths.sum()), bucket.split_buffer(buffer.long())
    spans = cu_seqlens[: len(lengths) + 1].diff()[:, None].expand(-1, 2)
    metadata = AttentionMetadata.from_inputs(positions[:token_count], spans, 1, int(lengths.max()))
    return network.classify_tokens(packed[:token_count].float(), ids[:token_count], spans, metadata)


class TorchEngineRunner(Runner):
    """Runs `engine_file`, a path or its content, on GPU `device_index` in CUDA graphs, or on `threads` CPU threads.

    An encoder on the padded path runs without graphs, because its stock code may synchronise with the host.
    """

    def __init__(
        self,
        manifest: Manifest,
        engine_file: Path | bytes,
        threads: int | None = None,
        *,
        device: Device,
        dtype: Precision,
        device_index: int = 0,
    ) -> None:
        super().__init__(manifest, device, dtype)
        self._cuda_index = device_index if device == "cuda" else -1  # a negative index selects no GPU
        self._bucket_set = BucketSet(manifest.text.max_length, manifest.max_batch_size)
        self._lock = threading.Lock()  # a graph has one input and one output buffer
        self._graphs: CudaGraphs[Bucket] | None = None
        torch.set_num_threads(threads or min(torch.get_num_threads(), get_cpu_count()))
        with self._enter_device():
            self._network = network = load_engine_network(manifest, engine_file).to(device)
            config, capability = (
                network.encoder.config,
                torch.cuda.get_device_capability() if device == "cuda" else None,
            )
            self._kernel = select_kernel(
                capability, ENCODER_DTYPES[dtype], config.hidden_size // config.num_attention_heads
            )
            if dtype == "fp8":
                quantize_to_fp8(network)
            self._is_packed = network.is_packed
            if device == "cuda" and network.is_packed:
                example = PackedBatch.from_sequences([[0, 0]])
                inputs = {bucket: self._build_buffer(bucket, example) for bucket in self._bucket_set.buckets[::-1]}
                self._graphs = CudaGraphs(self._encode_bucket, inputs)

    def plan_batches(self, tokens: PackedBatch) -> list[IntArray]:
        return self._bucket_set.plan_batches(tokens.lengths) if self._is_packed else super().plan_batches(tokens)

    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        """Return the logits for `input_tensors`. A batch that exceeds the largest bucket takes several passes."""
        return self.compute_logits(PackedBatch.from_input_tensors(input_tensors))

    def close(self) -> None:
        with self._lock:
            super().close()
            self._graphs = None
            vars(self).pop("_network", None)
        if self.device == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def _enter_device(self) -> Iterator[None]:
        try:
            with self._lock, torch.cuda.device(self._cuda_index), torch.no_grad(), disable_tf32():
                self._check_open()
                yield
        except torch.OutOfMemoryError as error:
            raise CheckError(
                f"GPU {self._cuda_index} is out of memory. Stop other processes that use it (see `nvidia-smi`), "
                "or select another GPU with CUDA_VISIBLE_DEVICES."
            ) from error

    def _build_buffer(self, bucket: Bucket, tokens: PackedBatch) -> Tensor:
        # PyTorch caches pinned memory, and reuses a block only after the copies that read it have finished.
        buffer = torch.empty(bucket.buffer_size, dtype=torch.int32, pin_memory=self.device == "cuda")
        bucket.fill_buffer(buffer.numpy(), tokens)
        return buffer

    def _encode_bucket(self, bucket: Bucket, buffer: Tensor) -> Tensor:
        return encode_bucket(self._network, self._kernel, bucket, buffer)

    def _enqueue_batch(self, tokens: PackedBatch) -> Tensor:
        if not self._is_packed:
            logits: Tensor = self._network(**convert_to_torch(build_input_tensors(tokens), torch.device(self.device)))
            return logits
        bucket = self._bucket_set.select_bucket(tokens.lengths)
        buffer = self._build_buffer(bucket, tokens)
        if self._graphs:
            buffer, packed = self._graphs.replay_graph(bucket, buffer)
        else:
            packed = self._encode_bucket(bucket, buffer)
        return classify_bucket(self._network, bucket, buffer, packed, tokens.lengths)

    def _run_batches(self, tokens: PackedBatch, batches: list[IntArray]) -> Iterator[FloatArray]:
        for start in range(0, len(batches), _BATCHES_PER_SYNCHRONIZATION):
            group = batches[start : start + _BATCHES_PER_SYNCHRONIZATION]
            with self._enter_device():
                logits = torch.cat([self._enqueue_batch(tokens[rows]) for rows in group]).cpu().numpy()
            yield from np.split(logits, np.cumsum([len(rows) for rows in group[:-1]], dtype=int))
