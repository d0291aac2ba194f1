"""The fixed input shapes of the PyTorch engine. A CUDA graph replays one shape, so each batch is padded to a bucket."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from sentkit.runtime.packing import IntArray, PackedBatch, build_input_tensors

Buffer = TypeVar("Buffer", IntArray, Tensor)

# Below about 1,000 tokens, a GPU's time depends little on the token count. Above it, padding is at most a third.
_TOKEN_COUNTS = (64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
# The attention kernel starts a thread block for each 128 tokens of `max_seqlen` in every sequence, even an empty one.
# So a bucket has either many sequences or long ones.
_SHORT_SEQLEN = 128
_TOKENS_PER_SHORT_TEXT = 16


@dataclass(frozen=True)
class Bucket:
    """The upper limits of a batch. Its input is one int32 buffer, which takes one copy to the GPU."""

    token_count: int
    max_seqlen: int
    text_count: int

    @property
    def buffer_size(self) -> int:
        padding_sequence_count = -(-self.token_count // self._padding_seqlen)
        return 2 * self.token_count + self.text_count + padding_sequence_count + 1

    @property
    def _padding_seqlen(self) -> int:
        return min(_SHORT_SEQLEN, self.max_seqlen)

    def split_buffer(self, buffer: Buffer) -> tuple[Buffer, Buffer, Buffer]:
        """Return the views of `buffer` that hold the token ids, their positions, and the cumulative lengths."""
        count = self.token_count
        return buffer[:count], buffer[count : 2 * count], buffer[2 * count :]

    def fill_buffer(self, buffer: IntArray, tokens: PackedBatch) -> None:
        """Write `tokens` to `buffer`. The texts are followed by sequences of padding, and then by empty sequences.

        Every token is in a sequence, because the attention kernels leave the output of any other uninitialised.
        """
        ids, positions, cu_seqlens = self.split_buffer(buffer)
        input_tensors = build_input_tensors(tokens)
        used_count = len(input_tensors["ids"])
        buffer.fill(0)
        ids[:used_count], positions[:used_count] = input_tensors["ids"], input_tensors["positions"]
        lengths = np.full(len(cu_seqlens) - 1, self._padding_seqlen)
        lengths[: len(tokens)] = tokens.lengths
        cu_seqlens[1:] = np.minimum(lengths.cumsum(), self.token_count)


class BucketSet:
    """The `buckets`, from the smallest, for texts of up to `max_length` tokens in batches of about `max_batch_size`."""

    def __init__(self, max_length: int, max_batch_size: int) -> None:
        self.buckets: list[Bucket] = []
        for token_count in sorted({*_TOKEN_COUNTS, max(max_length, _TOKEN_COUNTS[-1])}):
            max_seqlen, text_count = min(token_count, max_length), min(token_count // 2, max_batch_size)
            short_text_count = max(text_count, token_count // _TOKENS_PER_SHORT_TEXT)
            self.buckets.append(Bucket(token_count, min(max_seqlen, _SHORT_SEQLEN), short_text_count))
            if max_seqlen > _SHORT_SEQLEN:
                self.buckets.append(Bucket(token_count, max_seqlen, text_count))

    def select_bucket(self, lengths: IntArray) -> Bucket:
        """Return the smallest bucket for texts of `lengths`, which are one batch of `plan_batches`."""
        token_count, max_seqlen, text_count = int(lengths.sum()), int(lengths.max()), len(lengths)
        return next(
            bucket
            for bucket in self.buckets
            if token_count <= bucket.token_count and max_seqlen <= bucket.max_seqlen and text_count <= bucket.text_count
        )

    def plan_batches(self, lengths: IntArray) -> list[IntArray]:
        """Return batches of row indices, longest text first. Each fills the largest bucket for its first text."""
        order = np.argsort(-lengths, kind="stable")
        largest_buckets = [bucket for bucket in self.buckets if bucket.token_count == self.buckets[-1].token_count]
        batches: list[IntArray] = []
        start = 0
        while start < len(order):
            bucket = next(bucket for bucket in largest_buckets if lengths[order[start]] <= bucket.max_seqlen)
            rows = order[start : start + bucket.text_count]
            batches.append(rows[lengths[rows].cumsum() <= bucket.token_count])
            start += len(batches[-1])
        return batches
