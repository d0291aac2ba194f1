"""Cleaning, tokenization and truncation, identical in training, calibration and serving."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from .aspects import ModelInput, clean_pair, get_text, require_pairs
from .errors import InputError
from .hashing import compute_sha256
from .manifest import TextSettings
from .model_directory import TOKENIZER, ModelDirectory
from .packing import PackedBatch
from .resegmentation import create_resegmenting_tokenizer, get_special_tokens
from .segment_cache import SegmentCache
from .unknown_tokens import UnknownTokenCounter

# An `Encoding` takes about 100 times the memory of its ids, so texts are encoded in chunks.
_CHUNK_SIZE = 2048


class Tokenizer:
    """Converts texts to token ids, with the tokenizer JSON `definition` and a model's text `settings`."""

    def __init__(self, definition: str, settings: TextSettings) -> None:
        self._cleaner, self._max_length = settings.cleaner, settings.max_text_tokens
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = not settings.parse_special_tokens
        self._special_ids = frozenset(get_special_tokens(self._tokenizer))
        self._resegmenter = create_resegmenting_tokenizer(self._tokenizer) if settings.resegment_words else None
        self._segment_cache = SegmentCache.from_tokenizer(self._tokenizer)
        self._aspect_settings, self._truncation = settings.aspect, settings.truncation
        # An aspect leaves a quarter of each window to the text.
        self._max_aspect_length = settings.max_length - 1 - max(2, settings.max_length // 4)
        self._pair_separator_ids = self._tokenizer.encode("", "").ids[2:-1] if settings.aspect else []

    @classmethod
    def from_directory(cls, model_directory: ModelDirectory) -> Self:
        """Load the tokenizer of `model_directory`. Raise InputError if its hash differs from the manifest's."""
        path = model_directory.require_file(TOKENIZER)
        if compute_sha256(path) != model_directory.manifest.text.tokenizer_sha256:
            raise InputError(
                f"{path} is not the tokenizer that this model was made with. "
                "Restore it from a copy of the model directory."
            )
        return cls(path.read_text(encoding="utf-8"), model_directory.manifest.text)

    def __call__(self, texts: Sequence[ModelInput]) -> PackedBatch:
        """Return the token ids of `texts`."""
        return self.encode_texts(texts)[0]

    def encode_texts(self, texts: Sequence[ModelInput]) -> tuple[PackedBatch, list[bool]]:
        """Return the token ids of `texts`, and whether each text was truncated to `max_text_tokens`.

        A model that takes aspects needs a `TextPair` for each text. Any other ignores the aspect of one.
        """
        batches, truncated = [], []
        for start in range(0, len(texts) or 1, _CHUNK_SIZE):
            cleaned = self.clean_texts(texts[start : start + _CHUNK_SIZE])
            sequences = self._encode_cleaned_texts(list(map(get_text, cleaned)))
            if self._aspect_settings:
                suffixes = self._encode_aspects([pair.aspect for pair in require_pairs(cleaned)])
                rows = [
                    (ids, suffix, self._max_length - len(suffix))
                    for ids, suffix in zip(sequences, suffixes, strict=True)
                ]
                truncated += [len(ids) > max_length for ids, _, max_length in rows]
                sequences = [self._truncate_ids(ids, max_length) + suffix for ids, suffix, max_length in rows]
            else:
                truncated += [len(ids) > self._max_length for ids in sequences]
                sequences = [self._truncate_ids(ids, self._max_length) for ids in sequences]
            batches.append(PackedBatch.from_sequences(sequences))
        return batches[0] if len(batches) == 1 else PackedBatch.from_batches(batches), truncated

    def clean_texts(self, texts: Sequence[ModelInput]) -> Sequence[ModelInput]:
        """Return `texts` as the tokenizer receives them."""
        if self._aspect_settings:
            return [clean_pair(pair, self._cleaner, self._aspect_settings.markers) for pair in require_pairs(texts)]
        return [self._cleaner(get_text(text)) for text in texts]

    def compute_vocabulary_size(self) -> int:
        """Return one more than the largest token id."""
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def compute_unknown_fractions(self, tokens: PackedBatch) -> NDArray[np.float32]:
        """Return the fraction of unknown tokens in each text of `tokens`, and 0 for an empty one.

        Special tokens do not count. The first call builds a table of the vocabulary.
        """
        if self._aspect_settings:  # only the text counts
            tokens = replace(tokens, lengths=tokens.find_token(self._aspect_settings.separator_id) + 1)
        return self._unknown_token_counter.compute_fractions(tokens)

    @cached_property
    def _unknown_token_counter(self) -> UnknownTokenCounter:
        return UnknownTokenCounter(self._tokenizer)

    def _encode_cleaned_texts(self, texts: list[str]) -> list[list[int]]:
        if self._segment_cache is None:
            sequences = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        else:
            sequences = list(map(self._segment_cache.encode_text, texts))
        if self._resegmenter and (
            rows := [row for row, ids in enumerate(sequences) if not self._special_ids.isdisjoint(ids[1:-1])]
        ):
            encodings = self._resegmenter.encode_batch_fast([texts[row] for row in rows])
            for row, encoding in zip(rows, encodings, strict=True):
                sequences[row] = encoding.ids
        return sequences

    def _encode_aspects(self, aspects: list[str]) -> list[list[int]]:
        """Return, for each of the cleaned `aspects`, the ids that follow those of its text in a text pair."""
        distinct_aspects = list(dict.fromkeys(aspects))
        suffixes = {
            aspect: [*self._pair_separator_ids, *ids[1:-1]][: max(0, self._max_aspect_length - 1)] + ids[-1:]
            for aspect, ids in zip(distinct_aspects, self._encode_cleaned_texts(distinct_aspects), strict=True)
        }
        return [suffixes[aspect] for aspect in aspects]

    def _truncate_ids(self, ids: list[int], max_length: int) -> list[int]:
        if len(ids) <= max_length:
            return ids
        # Every supported tokenizer puts one special token before a text and one after it.
        tail_length = 1 + {"head": 0, "tail": max_length - 2}.get(self._truncation, (max_length - 2) // 5)
        return ids[: max_length - tail_length] + ids[-tail_length:]
