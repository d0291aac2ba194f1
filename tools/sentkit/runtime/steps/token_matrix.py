"""The tensor between the preprocess and engine steps. It is one tensor, because Triton's cost is per tensor.

    tokens  int32 [texts, 4 + at least the maximum sequence length]

A row has its request's ticket (3 columns), and its text's token count, token ids and padding. Any caller can send this
tensor to the engine step, so it is validated before it is merged with others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..packing import IntArray, PackedBatch, compute_offsets
from .admission import CLOCK_PERIOD_US

TOKEN_MATRIX = "tokens"
_MIN_LENGTH = 2  # the special tokens of an empty text


class Ticket(NamedTuple):
    """What the engine step needs to schedule a request. It affects no prediction."""

    token_count: int
    slot: int
    arrival_us: int

    def compute_wait_us(self, now_us: int) -> int:
        """Return the microseconds from the request's arrival to `now_us`."""
        return (now_us - self.arrival_us) % CLOCK_PERIOD_US


_LENGTH_COLUMN = len(Ticket._fields)
_HEADER_WIDTH = _LENGTH_COLUMN + 1


def build_matrix(tokens: PackedBatch, tickets: Sequence[tuple[int, int, int]], text_counts: Sequence[int]) -> IntArray:
    """Return the rows for `tokens`. Each of `tickets` is for the next `text_counts` texts."""
    is_token = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
    matrix = np.zeros((len(tokens), _HEADER_WIDTH + is_token.shape[1]), np.int32)
    matrix[:, :_LENGTH_COLUMN] = np.array(tickets, np.int32).repeat(text_counts, axis=0)
    matrix[:, _LENGTH_COLUMN] = tokens.lengths
    matrix[:, _HEADER_WIDTH:][is_token] = tokens.flatten_ids()
    return matrix


def read_ticket(matrix: IntArray) -> Ticket:
    """Return the ticket of the request `matrix`. Raise InputError if it has no text."""
    if not len(matrix) or matrix.shape[1] < _HEADER_WIDTH + _MIN_LENGTH:
        raise _create_error(f"has the shape {list(matrix.shape)}")
    return Ticket._make(matrix[0, :_LENGTH_COLUMN].tolist())


def merge_matrices(matrices: Sequence[IntArray], max_length: int, vocabulary_size: int) -> PackedBatch:
    """Return the texts of `matrices`, whose widths may differ. Each must have passed `read_ticket`.

    Raises:
        InputError: A text is longer than its row or than `max_length`, or an id is outside the vocabulary.
    """
    values = np.concatenate(matrices, axis=None)
    row_counts, widths = np.array([matrix.shape for matrix in matrices]).T
    row_widths = widths.repeat(row_counts)
    row_offsets = compute_offsets(row_widths)
    lengths = values[row_offsets + _LENGTH_COLUMN]
    if lengths.min() < _MIN_LENGTH or (lengths > np.minimum(row_widths - _HEADER_WIDTH, max_length)).any():
        raise _create_error(f"has a token count that exceeds its row, or is outside {_MIN_LENGTH} to {max_length}")
    ids = PackedBatch(values, row_offsets + _HEADER_WIDTH, lengths).flatten_ids()
    if ids.view(np.uint32).max() >= vocabulary_size:  # a negative id is large when unsigned
        raise _create_error(f"has a token id outside 0 to {vocabulary_size - 1}")
    return PackedBatch(ids, compute_offsets(lengths), lengths)


def check_pairs(tokens: PackedBatch, separator_id: int, max_length: int) -> None:
    """Raise InputError unless each of `tokens` has `separator_id`, and an aspect that fits a window of `max_length`."""
    if not np.logical_or.reduceat(tokens.ids == separator_id, tokens.offsets).all():
        raise _create_error(f"has a text without the separator token {separator_id}")
    if (tokens.lengths - tokens.find_token(separator_id)).max() > max_length - _MIN_LENGTH:
        raise _create_error(f"has an aspect that leaves none of {max_length} tokens to its text")


def _create_error(problem: str) -> InputError:
    return InputError(f"The input `{TOKEN_MATRIX}` {problem}. This model is a step: send TEXT to the ensemble instead.")
