"""Loading a checkpoint's tokenizer as it was when the model was trained, as a `tokenizers` definition."""

import json
import re
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from sentkit.io.progress import logger
from sentkit.modeling.bertweet import convert_bertweet_tokenizer
from sentkit.modeling.checkpoint_files import CheckpointFiles
from sentkit.runtime.errors import InputError

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
_TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_CONTROL_TOKEN = re.compile(r"[\[<](?:/?s|pad|unk|mask|cls|sep)[\]>]", re.IGNORECASE)
_CAPITALIZED_TOKEN, _IDEOGRAPH_TOKEN = re.compile(r"(?:##|▁)?[A-Z]"), re.compile(r"(?:##|▁)?[\u4e00-\u9fff]")
_MIN_CASED_FRACTION = 0.02


class LoadedTokenizer(NamedTuple):
    """A tokenizer of transformers, and its serialised `tokenizers` form, which has `token_count` ids."""

    stock: Any
    definition: str
    token_count: int
    content_tokens: tuple[str, ...]
    """The added tokens that are meant to occur in a text."""
    has_added_template: bool
    """Whether the stored tokenizer lacked the special tokens around a text, which this one adds."""


def is_bertweet_tokenizer(stock: Any) -> bool:
    """Return whether the tokenizer `stock` is BERTweet's."""
    return type(stock).__name__ == "BertweetTokenizer"


def load_tokenizer(files: CheckpointFiles, config: PreTrainedConfig) -> LoadedTokenizer:
    """Return the tokenizer in `files`, for the encoder `config`. Raise InputError if sentkit cannot serve it."""
    settings = files.read_json("tokenizer_config.json") or {}
    if settings.get("auto_map"):
        raise InputError(
            f"{files.name} has a tokenizer with code of its own, which sentkit never runs. If a stock tokenizer gives "
            "the same tokens, remove auto_map from tokenizer_config.json in a local copy."
        )
    with files.translate_errors("tokenizer"):
        stock = AutoTokenizer.from_pretrained(files.name, revision=files.commit, config=config, trust_remote_code=False)
        if len(stock) <= len(stock.all_special_tokens):
            raise InputError(f"{files.name} has no vocabulary. Add it with `tokenizer.save_pretrained(directory)`.")
        if is_bertweet_tokenizer(stock):
            backend = convert_bertweet_tokenizer(stock)
        elif hasattr(stock, "backend_tokenizer"):
            backend = stock.backend_tokenizer
            _restore_stored_steps(files, stock, settings)
        else:
            raise InputError(
                f"{files.name} has a tokenizer written in Python ({type(stock).__name__}), which sentkit "
                "cannot serve. Choose a model that has a tokenizer.json or a standard vocabulary file."
            )
        backend.no_padding()
        backend.no_truncation()
        if has_added_template := not _encloses_text(backend):
            _add_template(files.name, stock, backend)
        content_tokens = _find_content_tokens(stock, backend, config)
    definition, contents = _serialize_tokenizer(backend, content_tokens), tuple(map(str, content_tokens.values()))
    return LoadedTokenizer(stock, definition, backend.get_vocab_size(), contents, has_added_template)


def _restore_stored_steps(files: CheckpointFiles, stock: Any, settings: dict[str, Any]) -> None:
    """A class such as BertTokenizer takes only the vocabulary from tokenizer.json, and builds its own other steps."""
    backend, path = stock.backend_tokenizer, files.find_file("tokenizer.json")
    stock_lowercases = _lowercases(backend)
    if path and type(stock) is not PreTrainedTokenizerFast:
        stored = Tokenizer.from_file(str(path))
        backend.model, backend.normalizer, backend.pre_tokenizer = stored.model, stored.normalizer, stored.pre_tokenizer
        if stored.num_special_tokens_to_add(False):
            backend.post_processor = stored.post_processor
        # Every release of transformers applies these settings over the file.
        if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and settings.get("add_prefix_space"):
            backend.pre_tokenizer.add_prefix_space = True
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            backend.normalizer.handle_chinese_chars &= bool(settings.get("tokenize_chinese_chars", True))
            if settings.get("strip_accents") is not None:
                backend.normalizer.strip_accents = settings["strip_accents"]
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    else:
        _match_vocabulary_case(backend, stock_lowercases, is_case_stored=bool(path) or "do_lower_case" in settings)
    if (lowercases := _lowercases(backend)) != stock_lowercases:
        logger.warning(
            "The vocabulary or tokenizer.json of %s needs do_lower_case=%s, so sentkit uses that. transformers loads "
            "it with do_lower_case=%s, and predicts differently for a text with capitals.",
            *(files.name, lowercases, stock_lowercases),
        )


def _lowercases(backend: Tokenizer) -> bool:
    return backend.normalizer is not None and "A" not in backend.normalizer.normalize_str("A")


def _match_vocabulary_case(backend: Tokenizer, stock_lowercases: bool, is_case_stored: bool) -> None:
    """Lowercase if the vocabulary has no capitals. Keep them if it has many, and only a default would remove them."""
    tokens = backend.get_vocab(with_added_tokens=False)
    is_cased = sum(map(bool, map(_CAPITALIZED_TOKEN.match, tokens))) > _MIN_CASED_FRACTION * len(tokens)
    is_bert_normalizer = isinstance(backend.normalizer, normalizers.BertNormalizer)
    if is_cased and is_bert_normalizer and not is_case_stored:
        backend.normalizer.lowercase = False
    elif not (is_cased or "A" in tokens or _lowercases(backend)) and "a" in tokens:
        # bert-base-chinese is published in this state, so the models that derive from it were trained in it.
        if not stock_lowercases and 2 * sum(map(bool, map(_IDEOGRAPH_TOKEN.match, tokens))) > len(tokens):
            return
        if is_bert_normalizer:
            backend.normalizer.lowercase = True
        else:
            steps = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([*steps, normalizers.Lowercase()])


def _encloses_text(backend: Tokenizer) -> bool:
    """Return whether `backend` puts one special token before a text and one after it, as the runtime assumes."""
    special_ids = backend.encode("").ids
    text_ids = backend.encode("a", add_special_tokens=False).ids
    return len(special_ids) == 2 and backend.encode("a").ids == [special_ids[0], *text_ids, special_ids[1]]


def _add_template(name: str, stock: Any, backend: Tokenizer) -> None:
    def find_token(*candidates: str | None) -> tuple[str, int]:
        for token in filter(None, candidates):
            if (token_id := backend.token_to_id(token)) is not None:
                return token, token_id
        raise InputError(
            f"The tokenizer of {name} does not put a special token at each end of a text, and has no [CLS] and [SEP] "
            "to put there. Set its cls_token and sep_token and save it again, or choose another model."
        )

    first = find_token(stock.cls_token, stock.bos_token, "[CLS]", "<s>")
    last = find_token(stock.sep_token, stock.eos_token, "[SEP]", "</s>")
    backend.post_processor = processors.BertProcessing(last, first)
    registered_ids = backend.get_added_tokens_decoder()
    backend.add_special_tokens([token for token, token_id in (first, last) if token_id not in registered_ids])


def _find_content_tokens(stock: Any, backend: Tokenizer, config: PreTrainedConfig) -> dict[int, AddedToken]:
    """Return, by id, the added tokens that are meant to occur in a text: "[BRAND]", but not "[SEP]"."""
    control_ids = {getattr(config, "pad_token_id", None), *backend.encode("", "").ids, *backend.encode("").ids}
    control_ids.update(getattr(stock, f"{role}_token_id") for role in _TOKEN_ROLES)

    def is_control_token(token_id: int, token: AddedToken) -> bool:
        return bool(stock.split_special_tokens or token_id in control_ids or _CONTROL_TOKEN.fullmatch(token.content))

    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    return {index: token for index, token in added_tokens if not (token.special and is_control_token(index, token))}


def _serialize_tokenizer(backend: Tokenizer, content_tokens: dict[int, AddedToken]) -> str:
    """None of `content_tokens` is marked special, so that they stay whole where a typed "[SEP]" is text."""
    if not any(token.special for token in content_tokens.values()):
        return str(backend.to_str())
    definition = json.loads(backend.to_str())
    for token in definition["added_tokens"]:
        token["special"] &= token["id"] not in content_tokens
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
