"""The tokens that carry no meaning for a model, and their fraction of each text."""

import json

import numpy as np
import tokenizers
from numpy.typing import NDArray

from .packing import PackedBatch
from .resegmentation import get_special_tokens

MAX_UNKNOWN_FRACTION = 0.5
"""A text with a higher fraction is mostly unknown tokens. `sentkit_client.results` has the same value."""

_MIN_SCRIPT_TOKENS, _MIN_SCRIPT_FRACTION = 1000, 0.05
_IDEOGRAPHS = range(0x4E00, 0xA000)
_SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# One int64 holds both counts, so that one cumulative sum computes them.
_UNKNOWN_UNIT = 1 << 32


def find_unknown_token_id(definition: str) -> int | None:
    """Return the id of [UNK] in the tokenizer JSON `definition`. A byte-level tokenizer has none."""
    model = json.loads(definition)["model"]
    token = model.get("unk_token")
    token_id: int | None = (
        tokenizers.Tokenizer.from_str(definition).token_to_id(token) if token else model.get("unk_id")
    )
    return token_id


def is_script_covered(token_count: int, vocabulary_size: int) -> bool:
    """Return whether `token_count` tokens in one script suffice to write it, in a vocabulary of `vocabulary_size`."""
    return token_count >= min(_MIN_SCRIPT_TOKENS, _MIN_SCRIPT_FRACTION * vocabulary_size)


def _find_stray_ideograph_ids(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """Return the pretrained CJK ideographs of a vocabulary that has too few for Chinese.

    English BERT has 244, which give a quarter of a Chinese post's tokens. Those that training added are excluded.
    """
    token_ids = {token_id for token_id in map(tokenizer.token_to_id, map(chr, _IDEOGRAPHS)) if token_id is not None}
    if is_script_covered(len(token_ids), tokenizer.get_vocab_size()):
        return []
    return list(token_ids - tokenizer.get_added_tokens_decoder().keys())


class UnknownTokenCounter:
    """Counts [UNK] and stray ideographs among the ids of `tokenizer`. Special tokens and spaces are not counted."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        # An id beyond the table is clipped to its last entry, which is an ordinary token.
        self._increments = np.ones(max(tokenizer.get_vocab().values()) + 2, np.int64)
        self._increments[[*get_special_tokens(tokenizer), *tokenizer.encode("").ids]] = 0
        if (space_id := tokenizer.token_to_id(_SENTENCEPIECE_SPACE)) is not None:
            self._increments[space_id] = 0
        if (unknown_id := find_unknown_token_id(tokenizer.to_str())) is not None:
            self._increments[[unknown_id, *_find_stray_ideograph_ids(tokenizer)]] = _UNKNOWN_UNIT + 1

    def compute_fractions(self, tokens: PackedBatch) -> NDArray[np.float32]:
        """Return the fraction of unknown tokens in each text of `tokens`, which starts with a special token."""
        sums = self._increments.take(tokens.ids, mode="clip").cumsum()
        text_sums = sums.take(tokens.offsets + tokens.lengths - 1) - sums.take(tokens.offsets)
        unknown_counts, token_counts = np.divmod(text_sums, _UNKNOWN_UNIT)
        return np.asarray(unknown_counts / np.maximum(token_counts, 1), np.float32)
