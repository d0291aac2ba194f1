"""Generated training pairs for a model that takes aspects.

A pair keeps one post's aspect, and a run of its clauses that has the aspect. Half of the pairs also get clauses of
another post, whose sentiment the student must learn to attribute to something else.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tokenizers
from numpy.typing import NDArray
from torch import Tensor

from sentkit.distillation.augmentation import TextGenerator
from sentkit.runtime.aspects import TextPair, clean_pair
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.packing import IntArray, PackedBatch
from sentkit.runtime.tokenizer import Tokenizer

# Unicode noncharacters, which delimit each marked aspect until its offsets are known.
_SPAN_START, _SPAN_END = "\ufdd0", "\ufdd1"
_DELIMITER = re.compile(f"[{_SPAN_START}{_SPAN_END}]")


class PairGenerator:
    """Generates pairs like `pairs`. The separators, the aspect and its marked occurrences are never split or replaced.

    Args:
        pairs: The posts.
        tokenizer_json: The definition of the model's tokenizer.
        settings: The model's text settings, which have an `aspect`.
        clause_end_ids: The tokens that end a clause.
        embeddings: The teacher's token embeddings, which define the neighbours of a token.
    """

    def __init__(
        self,
        pairs: Sequence[TextPair],
        tokenizer_json: str,
        settings: TextSettings,
        clause_end_ids: list[int],
        embeddings: Tensor,
    ) -> None:
        assert settings.aspect is not None
        self._pairs, self._settings, self._clause_end_ids = pairs, settings, clause_end_ids
        self._markers, self._separator_id = settings.aspect.markers or ("", ""), settings.aspect.separator_id
        self._offset_tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._offset_tokenizer.no_padding()
        self._offset_tokenizer.no_truncation()
        self._offset_tokenizer.encode_special_tokens = True
        unmarked_settings = settings.model_copy(update={"aspect": settings.aspect.model_copy(update={"markers": None})})
        self._unmarked_tokens = tokens = Tokenizer(tokenizer_json, unmarked_settings)(pairs)
        self._suffix_starts = tokens.find_token(self._separator_id)
        marker_ids = [
            token_id
            for marker in filter(None, map(str.strip, self._markers))
            for text in (marker, f" {marker}")
            for token_id in self._offset_tokenizer.encode(text, add_special_tokens=False).ids
        ]
        self._text_generator = TextGenerator(
            replace(tokens, lengths=self._suffix_starts + 1),
            clause_end_ids,
            embeddings,
            settings.max_length,
            marker_ids,
        )

    def generate_texts(self, count: int, rng: np.random.Generator) -> PackedBatch:
        """Return the token ids of `count` pairs."""
        rows = rng.integers(len(self._pairs), size=count)
        posts = self._unmarked_tokens[rows]
        suffix_starts = self._suffix_starts[rows]
        suffixes = PackedBatch(posts.ids, posts.offsets + suffix_starts, posts.lengths - suffix_starts)
        max_lengths = self._settings.max_length - 1 - suffixes.lengths
        runs = [
            self._select_run(*self._encode_text(self._pairs[row]), max_length, rng)
            for row, max_length in zip(rows, max_lengths, strict=True)
        ]
        ids, is_protected = map(np.concatenate, zip(*runs, strict=True))
        lengths = np.array([len(run_ids) for run_ids, _ in runs])
        ids = np.where(is_protected, ids, self._text_generator.replace_tokens(ids, lengths, rng))
        other_texts = self._text_generator.generate_texts(count, rng)
        sequences = []
        for index, body in enumerate(np.split(ids, lengths.cumsum()[:-1])):
            start_id, *other_ids, _ = other_texts[index : index + 1].flatten_ids().tolist()
            # The other texts at even indices are single runs.
            parts: list[list[int]] = [body.tolist(), [] if index % 2 else other_ids[: max_lengths[index] - len(body)]]
            first, second = parts if rng.random() < 0.5 else parts[::-1]
            sequences.append([start_id, *first, *second, *suffixes[index : index + 1].flatten_ids().tolist()])
        return PackedBatch.from_sequences(sequences)

    def _encode_text(self, pair: TextPair) -> tuple[IntArray, IntArray]:
        """Return the ids of the marked text, and for each the 1-based index of its occurrence of the aspect, or 0."""
        markers = (_SPAN_START + self._markers[0], self._markers[1] + _SPAN_END)
        pair = pair._replace(text=_DELIMITER.sub("", pair.text))
        segments = _DELIMITER.split(clean_pair(pair, self._settings.cleaner, markers).text)
        text = "".join(segments)
        occurrences = [(index + 1) // 2 * (index % 2) for index, segment in enumerate(segments) for _ in segment]
        encoding = self._offset_tokenizer.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        # A byte-level token of spaces has an empty range, after them.
        ranges = [(start - (start == end), end) for start, end in encoding.offsets]
        token_occurrences = np.array([max(occurrences[start:end], default=0) for start, end in ranges], int)
        return ids[ids != self._separator_id], token_occurrences[ids != self._separator_id]

    def _select_run(
        self, ids: IntArray, occurrences: IntArray, max_length: int, rng: np.random.Generator
    ) -> tuple[IntArray, NDArray[np.bool_]]:
        """Return up to `max_length` of `ids` around an occurrence of the aspect, and a mask of the protected ones."""
        if not len(ids):
            return ids, occurrences > 0
        is_end = np.isin(ids, self._clause_end_ids)
        can_split = np.r_[True, (occurrences[1:] != occurrences[:-1]) | (occurrences[1:] == 0), True]
        splits = np.flatnonzero(can_split)
        boundaries = np.flatnonzero(can_split & np.r_[True, is_end[:-1] & ~is_end[1:], True])
        # An aspect that is not in its text, such as "service", can be about any clause.
        anchor = rng.choice(np.flatnonzero(occurrences) if occurrences.any() else len(ids))
        anchor_start, anchor_end = splits[splits <= anchor][-1], splits[splits > anchor][0]
        if (spare_length := max_length - (anchor_end - anchor_start)) < 0:
            return ids[:0], occurrences[:0] > 0
        start = rng.choice(boundaries[boundaries <= anchor_start])
        end = rng.choice(boundaries[boundaries >= anchor_end])
        # A run that is too long is cropped on both sides of the anchor.
        start = splits[splits >= max(start, min(anchor_start - spare_length // 2, end - max_length))][0]
        end = splits[splits <= min(end, start + max_length)][-1]
        return ids[start:end], occurrences[start:end] > 0
