"""A second tokenizer, for the few texts in which the stock one maps words to a special token.

Its stricter pre-tokenizer takes about a fifth more time, so other texts do not go through it. Stored models depend on
these rules: a change needs a new manifest field.
"""

import string
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer
from tokenizers.models import WordPiece
from tokenizers.pre_tokenizers import Sequence, Split

_ASCII_ALPHANUMERICS = frozenset(string.ascii_letters + string.digits)


def get_special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Return the special tokens of `tokenizer`, including [UNK], by id."""
    return {index: token.content for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def create_resegmenting_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer with the vocabulary of `tokenizer`, which splits a word that would become a special token."""
    result = Tokenizer(tokenizer.model)  # shared, because a multilingual vocabulary takes hundreds of megabytes
    result.normalizer, result.post_processor = tokenizer.normalizer, tokenizer.post_processor
    # A typed special token hides the added tokens inside it, so it is registered only if it needs an id of its own.
    result.add_tokens(
        [
            token
            for _, token in sorted(tokenizer.get_added_tokens_decoder().items())
            if not (token.special and tokenizer.encode_special_tokens) or result.token_to_id(token.content) is None
        ]
    )
    result.encode_special_tokens = tokenizer.encode_special_tokens
    split = _split_unknown_words if isinstance(tokenizer.model, WordPiece) else _split_special_tokens
    result.pre_tokenizer = Sequence([step for step in (tokenizer.pre_tokenizer, split(tokenizer)) if step is not None])
    return result


def _split_unknown_words(tokenizer: Tokenizer) -> Split:
    """WordPiece maps a whole word to [UNK] if it has no piece for one character, or if the word is too long."""
    model, vocabulary = tokenizer.model, tokenizer.get_vocab(with_added_tokens=False)
    known = {token for token in vocabulary if len(token) == 1} | _ASCII_ALPHANUMERICS
    joinable = {char for char in known if model.continuing_subword_prefix + char in vocabulary} | _ASCII_ALPHANUMERICS
    known_class, joinable_class = _escape_characters(sorted(known)), _escape_characters(sorted(joinable))
    pattern = f"[^{known_class}]+|[^{joinable_class}]|[{joinable_class}]{{{model.max_input_chars_per_word}}}"
    return Split(Regex(pattern), "isolated")


def _split_special_tokens(tokenizer: Tokenizer) -> Split:
    """A SentencePiece vocabulary has the special tokens as ordinary pieces, so a typed "</s>" matches one."""
    tokens = get_special_tokens(tokenizer).values()
    pattern = "|".join(f"{_escape_characters(token[0])}(?={_escape_characters(token[1:])})" for token in tokens)
    return Split(Regex(pattern), "merged_with_previous")


def _escape_characters(characters: Iterable[str]) -> str:
    """Return `characters` as literals in the syntax of Oniguruma, the regular expression engine of `tokenizers`."""
    return "".join(f"\\x{{{ord(char):x}}}" for char in characters)
