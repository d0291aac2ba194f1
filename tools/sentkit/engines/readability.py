"""Texts that a model's vocabulary cannot represent. They can neither calibrate an engine nor test one."""

import unicodedata
from collections import Counter
from copy import copy
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from sentkit.data.posts import Posts
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.model_directory import TOKENIZER, ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.runtime.unknown_tokens import find_unknown_token_id, is_script_covered

# An English vocabulary has a few hundred CJK, Cyrillic and Arabic characters, and almost no words in those scripts.
_MIN_SCRIPT_WORD_PIECES = 100
_MAX_UNREADABLE_FRACTION = 0.5
_UNKNOWN_SCRIPT = "unknown"


class ReadabilityFilter:
    """A text is readable if most of its word tokens are in a script that the vocabulary covers."""

    def __init__(self, model_directory: ModelDirectory, training_sample: Posts) -> None:
        """The tokens of `training_sample` count as readable in any script, since the model was trained on them."""
        text_only_directory = copy(model_directory)  # an aspect makes no text readable, and a post may have none yet
        text_settings = model_directory.manifest.text.model_copy(update={"aspect": None})
        text_only_directory.manifest = model_directory.manifest.model_copy(update={"text": text_settings})
        self._tokenizer = Tokenizer.from_directory(text_only_directory)
        tokenizer_json = model_directory.require_file(TOKENIZER).read_text(encoding="utf-8")
        self._is_word, self._is_readable = _classify_tokens(tokenizer_json)
        self._is_readable[self._tokenizer(training_sample.texts).ids] = True
        if (unknown_id := find_unknown_token_id(tokenizer_json)) is not None:
            self._is_word[unknown_id], self._is_readable[unknown_id] = True, False

    def find_readable_rows(self, posts: Posts) -> list[int]:
        """Return the row indices of the readable texts of `posts`."""
        tokens = self._tokenizer(posts.texts)
        is_word = self._is_word[tokens.ids]
        word_counts, readable_counts = (
            np.add.reduceat(mask, tokens.offsets, dtype=int)
            for mask in (is_word, is_word & self._is_readable[tokens.ids])
        )
        rows: list[int] = np.flatnonzero(readable_counts > (1 - _MAX_UNREADABLE_FRACTION) * word_counts).tolist()
        return rows

    def drop_unreadable_posts(self, posts: Posts) -> Posts:
        """Return the readable posts. Raise InputError if most of `posts` are unreadable."""
        rows = self.find_readable_rows(posts)
        unreadable_count = len(posts) - len(rows)
        if unreadable_count > _MAX_UNREADABLE_FRACTION * len(posts):
            raise InputError(
                f"The model cannot read {unreadable_count} of the {len(posts)} texts of {posts.source}: most of their "
                "tokens are unknown, or in a script that its vocabulary does not cover. Such texts can neither "
                "calibrate an engine nor measure its accuracy. Pass posts in the model's language, and check "
                f"{format_parameter('text_column')} and {format_parameter('encoding')}."
            )
        if unreadable_count:
            logger.warning(
                "%s: dropped %d texts that the model's vocabulary does not cover", posts.source, unreadable_count
            )
        return posts.select_rows(rows)


def _get_script(piece: str) -> str | None:
    """Return the script of a token's first letter, such as "LATIN" or "CJK", or None if it has no letter."""
    if "\N{REPLACEMENT CHARACTER}" in piece:  # a byte-level vocabulary splits an unknown character into bytes
        return _UNKNOWN_SCRIPT
    return next((unicodedata.name(letter, "").partition(" ")[0] for letter in piece if letter.isalpha()), None)


def _classify_tokens(tokenizer_json: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return, by token id, whether a token is part of a word, and whether the vocabulary covers its script."""
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    pieces = tokenizer.decode_batch([[token_id] for token_id in range(max(tokenizer.get_vocab().values()) + 1)])
    scripts = [_get_script(piece) for piece in pieces]
    word_piece_counts = Counter(
        script for script, piece in zip(scripts, pieces, strict=True) if sum(map(str.isalpha, piece)) > 1
    )
    covered_scripts = {
        script
        for script, token_count in Counter(scripts).items()
        if is_script_covered(token_count, len(pieces)) or word_piece_counts[script] >= _MIN_SCRIPT_WORD_PIECES
    } - {_UNKNOWN_SCRIPT}
    is_word = np.array([script is not None for script in scripts])
    return is_word, np.array([script in covered_scripts for script in scripts])
