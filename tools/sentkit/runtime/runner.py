"""The common interface of PyTorch, ONNX Runtime and TensorRT."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import numpy as np

from .choices import Device, DType
from .errors import ParameterError, SentkitError
from .manifest import Manifest
from .packing import FloatArray, InputTensors, IntArray, PackedBatch, batch_by_length, build_input_tensors
from .windows import Windows, needs_windows

BatchTracker = Callable[[Sequence[IntArray]], Iterator[IntArray]]
"""Iterates over batches of row indices, and may report progress."""


class Runner(ABC):
    """Computes a model's logits. As a context manager, it frees its threads and device memory on exit.

    Args:
        manifest: The model's manifest.
        device: Where the model runs.
        dtype: The precision of its matrix multiplications.
        max_batch_tokens: The maximum padded token count of one forward pass. By default, an engine's limit.
    """

    supported_devices: ClassVar[tuple[Device, ...]] = ("cpu", "cuda")
    _is_closed = False

    def __init__(self, manifest: Manifest, device: Device, dtype: DType, max_batch_tokens: int | None = None) -> None:
        if device not in self.supported_devices:
            raise ParameterError("device", device, f"is not supported. Use {' or '.join(self.supported_devices)}.")
        self.manifest, self.device, self.dtype = manifest, device, dtype
        self._max_batch_tokens = max_batch_tokens or manifest.max_batch_size * manifest.text.max_length

    @abstractmethod
    def run_batch(self, input_tensors: InputTensors) -> FloatArray:
        """Run one forward pass, and return its [texts, labels] logits."""

    def close(self) -> None:
        """Free the runner's resources. It cannot run afterwards. A subclass extends this, and may be closed twice."""
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def plan_batches(self, tokens: PackedBatch) -> list[IntArray]:
        """Return the row indices of each forward pass over `tokens`, none of which exceeds `max_length`."""
        return batch_by_length(tokens.lengths, self._max_batch_tokens, self.manifest.max_batch_size)

    def compute_logits(self, tokens: PackedBatch, tracker: BatchTracker = iter) -> FloatArray:
        """Return the [texts, labels] logits of any number of texts, in their order. `tracker` reports progress.

        With `truncation="window"`, a text longer than `max_length` gets the pooled logits of its windows.
        """
        self._check_open()
        if not needs_windows(tokens, self.manifest.text):
            return self._compute_sequence_logits(tokens, tracker)
        windows = Windows.from_texts(tokens, self.manifest.text)
        return windows.pool_logits(self.manifest, self._compute_sequence_logits(windows.tokens, tracker))

    def _compute_sequence_logits(self, tokens: PackedBatch, tracker: BatchTracker) -> FloatArray:
        logits = np.empty((len(tokens), self.manifest.label_count), np.float32)
        batches = self.plan_batches(tokens)
        batch_logits = self._run_batches(tokens, batches)
        for rows in tracker(batches):
            logits[rows] = next(batch_logits)
        return logits

    def _check_open(self) -> None:
        if self._is_closed:
            raise SentkitError(f"This {type(self).__name__} is closed. Load the model again.")

    def _run_batches(self, tokens: PackedBatch, batches: list[IntArray]) -> Iterator[FloatArray]:
        return (self.run_batch(build_input_tensors(tokens[rows])) for rows in batches)
