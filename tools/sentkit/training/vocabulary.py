"""Tokens for the emoji and rare characters that a pretrained vocabulary lacks, and their initial embeddings."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import emoji
import torch
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedModel

from sentkit.runtime.unknown_tokens import find_unknown_token_id

_MAX_ADDED_CHARACTERS = 5000
SENTENCE_ENDS = frozenset("。.!?;！？；…")


def add_missing_characters(tokenizer_json: str, texts: Iterable[str]) -> str:
    """Return `tokenizer_json` with a token for each unknown emoji and character of `texts`."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    # Private-use characters are the emoji of old phones. Marks and controls are left to the tokenizer.
    candidates = [char for char, _ in counts.most_common() if unicodedata.category(char).startswith((*"LNPS", "Co"))]
    tokenizer, unknown_id = Tokenizer.from_str(tokenizer_json), find_unknown_token_id(tokenizer_json)

    def find_unknown_characters(characters: Iterable[str]) -> list[str]:
        encoded = ((char, tokenizer.encode(char, add_special_tokens=False).ids) for char in characters)
        return [char for char, ids in encoded if not ids or unknown_id in ids]

    missing_characters = {
        *find_unknown_characters(candidates)[:_MAX_ADDED_CHARACTERS],
        *find_unknown_characters(char for char in emoji.EMOJI_DATA if len(char) == 1),
    }
    tokenizer.add_tokens([AddedToken(char, normalized=False) for char in sorted(missing_characters)])
    return str(tokenizer.to_str())


@torch.no_grad()
def embed_added_tokens(encoder: PreTrainedModel, base_json: str, tokenizer_json: str, language: str) -> None:
    """Initialise the embeddings in `encoder` of the tokens that `tokenizer_json` adds to those of `base_json`.

    An emoji gets the mean embedding of its name in `language`, so it is meaningful even if no training post has it.
    """
    tokenizer, base_tokenizer = Tokenizer.from_str(tokenizer_json), Tokenizer.from_str(base_json)
    token_count, unknown_id = max(base_tokenizer.get_vocab().values()) + 1, find_unknown_token_id(base_json) or 0
    if tokenizer.get_vocab_size() > encoder.config.vocab_size:
        encoder.resize_token_embeddings(tokenizer.get_vocab_size(), mean_resizing=False)
    embeddings = encoder.get_input_embeddings().weight
    median_norm = embeddings[:token_count].norm(dim=1).median()
    for token_id in range(token_count, tokenizer.get_vocab_size()):
        name = emoji.demojize(str(tokenizer.id_to_token(token_id)), ("", ""), language).replace("_", " ").lower()
        name_embedding = embeddings[base_tokenizer.encode(name, add_special_tokens=False).ids or [unknown_id]].mean(
            dim=0
        )
        embeddings[token_id] = torch.nn.functional.normalize(name_embedding, dim=0) * median_norm


def find_sentence_end_ids(tokenizer_json: str, characters: frozenset[str] = SENTENCE_ENDS) -> list[int]:
    """Return the ids of the tokens of `tokenizer_json` that consist of `characters`, which end a sentence."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    decoded_tokens = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
    return [
        token_id for token_id, text in enumerate(decoded_tokens) if text.strip() and set(text.strip()) <= characters
    ]
