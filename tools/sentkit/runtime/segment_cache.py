"""A cache of token ids by word, which is several times faster than a WordPiece tokenizer on whole texts.

BERT's normalizer and pre-tokenizer end a word at each space, ASCII punctuation mark and CJK ideograph, whatever its
context. The ids of a text are therefore the concatenated ids of its segments. Every id comes from the stock tokenizer.
"""

import re
from itertools import chain
from typing import Self

from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

_ISOLATED_CHARACTERS = r"\u4e00-\u9fff!-/:-@\[-`{-~"
# On Chinese text, one match for a whole run of isolated characters is faster than one match for each.
_WORD_OR_RUN = re.compile(f"([^ {_ISOLATED_CHARACTERS}]+)|([{_ISOLATED_CHARACTERS}]+)")
# A full cache takes about 10 MB for words, and 40 MB for the worst input.
_MAX_SEGMENT_COUNT, _MAX_SEGMENT_LENGTH = 50_000, 16


class SegmentCache(dict[str, tuple[int, ...]]):
    """Maps each segment to its token ids, and calls `tokenizer` on a miss. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._first_id, self._last_id = tokenizer.encode("").ids
        contents = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        # An added token such as "[SEP]" spans several segments.
        patterns = [re.escape(content) for content in contents if len(content) > 1 or content == " "]
        self._spanning_token = re.compile("|".join(patterns) or "(?!)")

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> Self | None:
        """Return a cache for `tokenizer`, or None if the ids of a segment may depend on its context."""
        is_context_free = (
            isinstance(tokenizer.model, WordPiece)
            and isinstance(tokenizer.pre_tokenizer, BertPreTokenizer)
            and isinstance(tokenizer.normalizer, BertNormalizer)
            and tokenizer.normalizer.handle_chinese_chars
            and not any(
                token.normalized or token.single_word for token in tokenizer.get_added_tokens_decoder().values()
            )
            and len(tokenizer.encode("").ids) == 2
        )
        return cls(tokenizer) if is_context_free else None

    def __missing__(self, segment: str) -> tuple[int, ...]:
        ids = tuple(self._tokenizer.encode(segment, add_special_tokens=False).ids)
        if len(segment) <= _MAX_SEGMENT_LENGTH:
            if len(self) >= _MAX_SEGMENT_COUNT:
                self.clear()
            self[segment] = ids
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Return the ids that the tokenizer gives `text`, including the special tokens around it."""
        if self._spanning_token.search(text):
            return list(self._tokenizer.encode(text).ids)
        ids = [self._first_id]
        for word, characters in _WORD_OR_RUN.findall(text):
            ids += self[word] if word else chain.from_iterable(map(self.__getitem__, characters))
        ids.append(self._last_id)
        return ids
