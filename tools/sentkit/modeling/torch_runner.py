"""The PyTorch model as a runner. In FP32 it is the reference that every engine is measured against."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sentkit.modeling.network import Network
from sentkit.runtime.choices import Device, DType
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import (
    FloatArray,
    InputTensors,
    IntArray,
    PackedBatch,
    batch_by_length,
    build_input_tensors,
)
from sentkit.runtime.runner import Runner

BF16_TOKEN_MULTIPLE = 64
"""A bf16 batch is padded to a multiple of this, because the CPU's bf16 kernels are compiled for each shape."""
_CPU_BATCH_TOKENS = 1024
_BF16_BATCH_TOKENS = 4096


def select_device() -> torch.device:
    """Return CUDA if it is available, or else the CPU. Also limit torch's threads to the CPU quota."""
    torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def convert_to_torch(input_tensors: InputTensors, device: torch.device) -> dict[str, torch.Tensor]:
    """Return a copy of `input_tensors` on `device`."""
    return {name: torch.tensor(array, device=device) for name, array in input_tensors.items()}


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute in IEEE FP32 on CUDA. cuDNN defaults to TF32, whose 10-bit mantissa is no more precise than FP16."""
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


class TorchRunner(Runner):
    """Runs `network` on `device`, by default CUDA where it is available. A `dtype` other than FP32 uses autocast."""

    def __init__(
        self, manifest: Manifest, network: Network, *, device: Device | None = None, dtype: DType = "fp32"
    ) -> None:
        device = device or ("cuda" if select_device().type == "cuda" else "cpu")
        super().__init__(manifest, device, dtype, _CPU_BATCH_TOKENS if device == "cpu" else None)
        self._autocast_dtype = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
        self._network = network.to(device).eval()

    def plan_batches(self, tokens: PackedBatch) -> list[IntArray]:
        if self.dtype == "bf16":
            return batch_by_length(tokens.lengths, _BF16_BATCH_TOKENS, _BF16_BATCH_TOKENS)
        return super().plan_batches(tokens)

    @torch.no_grad()
    @disable_tf32()
    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        self._check_open()
        if self.dtype == "bf16":
            input_tensors = build_input_tensors(PackedBatch.from_input_tensors(input_tensors), BF16_TOKEN_MULTIPLE)
        with torch.autocast(self.device, self._autocast_dtype, enabled=self._autocast_dtype is not None):
            logits: torch.Tensor = self._network(**convert_to_torch(input_tensors, torch.device(self.device)))
        return logits.float().cpu().numpy()

    def close(self) -> None:
        super().close()
        vars(self).pop("_network", None)
