"""The windows in which a text longer than `max_length` is scored, and the pooling of their logits.

A long text is covered by the fewest overlapping windows of equal length. One more, short window holds its end: a
verdict in the last sentences is otherwise outweighed by the rest of its window. Stored models depend on this layout,
so a change needs a new manifest field.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .manifest import Manifest, TextSettings
from .packing import FloatArray, IntArray, PackedBatch, compute_offsets
from .tasks import create_task

_OVERLAP_DIVISOR, _END_DIVISOR, _MAX_END_LENGTH = 8, 4, 64


def _plan_windows(token_count: int, max_count: int) -> list[tuple[int, int]]:
    """Return the start and length of each window of up to `max_count` of `token_count` tokens, none of them special."""
    if token_count <= max_count:
        return [(0, token_count)]
    overlap = max_count // _OVERLAP_DIVISOR
    window_count = -(-(token_count - overlap) // (max_count - overlap))
    length = overlap + -(-(token_count - overlap) // window_count)
    end_length = min(_MAX_END_LENGTH, max(1, max_count // _END_DIVISOR))
    starts = [index * (token_count - length) // (window_count - 1) for index in range(window_count)]
    return [*((start, length) for start in starts), (token_count - end_length, end_length)]


def needs_windows(tokens: PackedBatch, settings: TextSettings) -> bool:
    """Return whether `settings` score a text of `tokens` in several windows."""
    return settings.truncation == "window" and bool(tokens.lengths.max(initial=0) > settings.max_length)


@dataclass(frozen=True)
class Windows:
    """The sequences that an encoder takes for a batch of texts. Text i has `counts[i]` consecutive ones in `tokens`."""

    tokens: PackedBatch
    counts: IntArray

    @classmethod
    def from_texts(cls, texts: PackedBatch, settings: TextSettings) -> Self:
        """Split each of `texts` that exceeds the `max_length` of `settings`.

        Each window has its text's first token, and its suffix: the last token, with any aspect.
        """
        if not needs_windows(texts, settings):
            return cls(texts, np.ones(len(texts), int))
        suffix_starts = texts.find_token(settings.aspect.separator_id) if settings.aspect else texts.lengths - 1
        plans = [
            _plan_windows(start - 1, settings.max_length - 1 - (length - start))
            for start, length in zip(suffix_starts.tolist(), texts.lengths.tolist(), strict=True)
        ]
        counts = np.array(list(map(len, plans)))
        starts, content_lengths = np.array([window for plan in plans for window in plan]).T
        text_offsets = texts.offsets.repeat(counts)
        part_offsets = np.stack(
            [text_offsets, text_offsets + 1 + starts, text_offsets + suffix_starts.repeat(counts)], 1
        )
        part_lengths = np.stack(
            [np.ones_like(starts), content_lengths, (texts.lengths - suffix_starts).repeat(counts)], 1
        )
        ids = PackedBatch(texts.ids, part_offsets.ravel(), part_lengths.ravel()).flatten_ids()
        lengths = part_lengths.sum(axis=1, dtype=np.int32)
        return cls(PackedBatch(ids, compute_offsets(lengths), lengths), counts)

    def pool_logits(self, manifest: Manifest, logits: FloatArray) -> FloatArray:
        """Return the [texts, labels] logits for the [windows, labels] `logits`. A single window's are unchanged."""
        offsets, is_split = self.counts.cumsum() - self.counts, self.counts > 1
        text_logits: FloatArray = logits[offsets]
        with np.errstate(invalid="ignore"):
            logits = np.where(np.isfinite(logits), logits, np.nan)  # so that pooling cannot hide an overflow
            for head, columns in zip(manifest.heads, manifest.head_slices, strict=True):
                pooled_logits = create_task(head).pool_logits(logits[:, columns], self.counts)
                text_logits[is_split, columns] = pooled_logits[is_split]
        return text_logits
