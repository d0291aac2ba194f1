"""Conversion of BERTweet's tokenizer, which transformers implements in Python, into a `tokenizers` definition."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from sentkit.runtime.errors import InputError

_WORD_END, _CONTINUATION = "</w>", "@@"
# The original keeps a newline as the last character of the word before it. Python's white space includes 0x1C to 0x1F.
_WORD = r"[^\s\x1c-\x1f]+\n?"


def convert_bertweet_tokenizer(original: Any) -> Tokenizer:
    """Return a tokenizer that splits a text as the `BertweetTokenizer` `original` does without `normalization`.

    Every piece in the vocabulary keeps its id. The merges also produce pieces that it lacks, which the original maps to
    <unk>. `tokenizers` needs an id for each, so they get ids from `len(original)` on, and need the embedding of <unk>.
    """
    original.bpe_ranks = {merge: rank for rank, merge in enumerate(_read_merges(Path(original.merges_file)))}
    original.cache.clear()
    merges = sorted(original.bpe_ranks, key=original.bpe_ranks.get)
    added_tokens = dict(sorted(original.added_tokens_decoder.items()))
    vocabulary = {
        piece.removesuffix(_CONTINUATION) if piece.endswith(_CONTINUATION) else piece + _WORD_END: token_id
        for piece, token_id in original.encoder.items()
        if token_id not in added_tokens
    }
    if conflict := next((token.content for token in added_tokens.values() if token.content in vocabulary), None):
        raise InputError(
            f'The added token "{conflict}" of {original.name_or_path} is also the start of a word in its vocabulary, '
            "which sentkit cannot represent. Remove it from the tokenizer."
        )
    vocabulary |= {token.content: token_id for token_id, token in added_tokens.items()}
    pieces = dict.fromkeys(piece for first, second in merges for piece in (first, second, first + second))
    unknown_pieces = [piece for piece in pieces if piece not in vocabulary]
    vocabulary |= {piece: token_id for token_id, piece in enumerate(unknown_pieces, len(original))}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=original.unk_token, end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    tokenizer.post_processor = processors.RobertaProcessing(
        (original.sep_token, original.sep_token_id), (original.cls_token, original.cls_token_id), trim_offsets=False
    )
    tokenizer.decoder = decoders.BPEDecoder(_WORD_END)
    tokenizer.add_tokens(list(added_tokens.values()))
    return tokenizer


def _read_merges(path: Path) -> list[tuple[str, str]]:
    """Some releases of transformers save the merges without their counts, and then take the second piece for one."""
    rows = [line.split() for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    if any(len(row) < 2 for row in rows):
        raise InputError(
            f"{path} is damaged: a merge has only one piece. Restore it from the pretrained BERTweet model."
        )
    return [(row[0], row[1]) for row in rows]
