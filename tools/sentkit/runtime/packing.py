"""Packed (padding-free) batches of token ids, and the input tensors of an engine.

ids, positions  The token ids, concatenated, and each token's position in its text.
spans           [texts, 2]: each text's token count, without and with the padding, which follows the last text.
ruler, width    Shape-only inputs: their size is the maximum sequence length.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.integer[Any]]
FloatArray = NDArray[np.floating[Any]]
InputTensors = dict[str, IntArray]
Rows = TypeVar("Rows", NDArray[Any], list[Any])

ENGINE_INPUTS = ("ids", "positions", "ruler", "spans", "width")
ENGINE_OUTPUT = "logits"


def compute_offsets(lengths: IntArray) -> IntArray:
    """Return where each of the consecutive segments of `lengths` starts."""
    offsets: IntArray = lengths.cumsum() - lengths
    return offsets


def _compute_positions(lengths: IntArray) -> IntArray:
    token_offsets = compute_offsets(lengths).repeat(lengths)
    return np.arange(len(token_offsets)) - token_offsets


def split_rows(rows: Rows, row_counts: Iterable[int]) -> list[Rows]:
    """Return consecutive slices of `rows`, of the lengths `row_counts`. `np.split` takes several times as long."""
    return [rows[start:end] for start, end in pairwise(accumulate(row_counts, initial=0))]


@dataclass(frozen=True)
class PackedBatch:
    """The concatenated token ids of a batch. Text i is `ids[offsets[i] : offsets[i] + lengths[i]]`."""

    ids: IntArray
    offsets: IntArray
    lengths: IntArray

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int]]) -> Self:
        """Pack `sequences`, which has the token ids of each text."""
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        return cls(np.fromiter(chain.from_iterable(sequences), np.int32), compute_offsets(lengths), lengths)

    @classmethod
    def from_batches(cls, batches: Sequence["PackedBatch"]) -> Self:
        """Concatenate `batches`."""
        lengths = np.concatenate([batch.lengths for batch in batches])
        return cls(np.concatenate([batch.flatten_ids() for batch in batches]), compute_offsets(lengths), lengths)

    @classmethod
    def from_input_tensors(cls, input_tensors: InputTensors) -> Self:
        """Recover the texts from an engine's `input_tensors`."""
        return cls(input_tensors["ids"], compute_offsets(input_tensors["spans"][:, 1]), input_tensors["spans"][:, 0])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: IntArray | slice) -> Self:
        return type(self)(self.ids, self.offsets[rows], self.lengths[rows])

    def compute_token_indices(self) -> IntArray:
        """Return the index into `ids` of each token of this batch's texts, in order."""
        return self.offsets.repeat(self.lengths) + _compute_positions(self.lengths)

    def find_token(self, token_id: int) -> IntArray:
        """Return the position of the first `token_id` in each text, all of which have one."""
        indices = np.flatnonzero(self.ids == token_id)
        return np.asarray(indices[indices.searchsorted(self.offsets)] - self.offsets)

    def flatten_ids(self) -> IntArray:
        """Return the token ids of this batch's texts in order, without padding."""
        return self.ids.take(self.compute_token_indices())


def build_input_tensors(tokens: PackedBatch, multiple: int = 1) -> InputTensors:
    """Return the engine's inputs for `tokens`, with the total token count padded to a multiple of `multiple`."""
    positions = _compute_positions(tokens.lengths)
    ids = tokens.ids.take(tokens.offsets.repeat(tokens.lengths) + positions)
    spans = tokens.lengths.astype(np.int32)[:, None].repeat(2, axis=1)
    if padding_count := -len(ids) % multiple:
        spans[-1, 1] += padding_count
        # Position 0 marks the start of a text in the graph, so padding has position 1.
        padding = np.ones(padding_count, np.int32)
        ids, positions = np.append(ids, padding), np.append(positions, padding)
    max_seqlen = np.zeros(tokens.lengths.max(), np.int32)
    return {
        "ids": ids.astype(np.int32, copy=False),
        "positions": positions.astype(np.int32),
        "ruler": max_seqlen,
        "spans": spans,
        "width": max_seqlen,
    }


def batch_by_length(lengths: IntArray, max_tokens: int, max_texts: int) -> list[IntArray]:
    """Return batches of row indices, sorted by `lengths`, within `max_texts` rows and `max_tokens` padded tokens."""
    order = np.argsort(-lengths, kind="stable")
    batches: list[IntArray] = []
    start = 0
    while start < len(order):
        batch_size = min(max_texts, max(1, max_tokens // int(lengths[order[start]])))
        batches.append(order[start : start + batch_size])
        start += batch_size
    return batches


def split_by_token_count(lengths: IntArray, batch_count: int) -> list[IntArray]:
    """Return at most `batch_count` batches of row indices, longest text first, with about equal token counts."""
    order = np.argsort(-lengths, kind="stable")
    midpoints = np.cumsum(lengths[order]) - lengths[order] / 2
    boundaries = np.searchsorted(midpoints, np.arange(1, batch_count) * lengths.sum() / batch_count)
    return [rows for rows in np.split(order, boundaries) if len(rows)]
