"""The cleaner, the tokenizer and the default encoder of a new model."""

import hashlib
import re
from collections.abc import Sequence

from sentkit.modeling.checkpoint import Checkpoint
from sentkit.runtime.aspects import ModelInput, get_text
from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.manifest import TextSettings
from sentkit.training.aspect_markers import MARKERS, add_markers
from sentkit.training.max_length import select_max_length
from sentkit.training.recipe import Recipe
from sentkit.training.vocabulary import add_missing_characters
from sentkit.training.word_lists import read_replacements, read_stop_words

_HAN_PATTERN = re.compile("[\u4e00-\u9fff]")


def is_mostly_chinese(texts: Sequence[str]) -> bool:
    """Return whether more than half of `texts` contain a Chinese character."""
    return 2 * sum(1 for text in texts if _HAN_PATTERN.search(text)) > len(texts)


def select_default_base(texts: Sequence[str]) -> str:
    """Return the hub name of the default encoder for the language of `texts`."""
    return "google-bert/bert-base-chinese" if is_mostly_chinese(texts) else "FacebookAI/roberta-base"


def prepare_text(
    checkpoint: Checkpoint, inputs: Sequence[ModelInput], recipe: Recipe, aspect_column: str | None = None
) -> tuple[str, TextSettings]:
    """Return the JSON of `checkpoint`'s tokenizer, extended for `inputs`, and the text settings for `recipe`.

    With `aspect_column`, `inputs` are text pairs.
    """
    preset, texts = recipe.cleaner, list(map(get_text, inputs))
    if preset == "auto":
        preset = "bertweet" if checkpoint.is_bertweet else "weibo" if is_mostly_chinese(texts) else "twitter"
    is_cleaning_enabled = preset != "none"
    cleaner = checkpoint.make_cleaner(
        preset,
        # Even without cleaning: a vocabulary with no capitals would map each capitalised word to [UNK].
        lowercase=checkpoint.needs_lowercase,
        number=recipe.number,
        replacements=read_replacements(recipe.replacements),
        stop_words=read_stop_words(recipe.stop_words),
    )
    settings = checkpoint.make_text_settings(
        recipe.max_length, cleaner=cleaner, truncation=recipe.truncation or "head", resegment_words=True
    )
    tokenizer_json = checkpoint.tokenizer_json
    if is_cleaning_enabled:
        tokenizer_json = add_missing_characters(tokenizer_json, map(cleaner, texts))
    if aspect_column:
        markers = MARKERS if is_cleaning_enabled else None
        settings = settings.model_copy(update={"aspect": checkpoint.make_aspect_settings(aspect_column, markers)})
        tokenizer_json = add_markers(tokenizer_json) if markers else tokenizer_json
    return tokenizer_json, settings.model_copy(
        update={
            "tokenizer_sha256": _hash_tokenizer(tokenizer_json),
            "max_length": recipe.max_length
            or select_max_length(tokenizer_json, settings, inputs, checkpoint.max_length),
        }
    )


def extend_text(
    tokenizer_json: str, settings: TextSettings, texts: Sequence[str], recipe: Recipe, encoder_limit: int
) -> tuple[str, TextSettings]:
    """Return a model's `tokenizer_json` with the unknown characters of `texts`, and its `settings` after `recipe`."""
    if recipe.max_length is not None and recipe.max_length > encoder_limit:
        raise ParameterError("max_length", recipe.max_length, f"must be from 3 to {encoder_limit} for {recipe.base}.")
    cleaner = settings.cleaner
    rules = cleaner.model_dump(include={"lowercase", "protected_tokens"}) | {
        "number": cleaner.number if recipe.number is None else recipe.number,
        "replacements": cleaner.replacements | read_replacements(recipe.replacements),
        "stop_words": tuple(dict.fromkeys((*cleaner.stop_words, *read_stop_words(recipe.stop_words)))),
    }
    cleaner = (
        Cleaner.model_validate(cleaner.model_dump() | rules)
        if recipe.cleaner == "auto"
        else Cleaner.from_preset(recipe.cleaner, **rules)
    )
    if cleaner.platform:  # otherwise the model tokenizes as the checkpoint from which it was imported
        tokenizer_json = add_missing_characters(tokenizer_json, map(cleaner, texts))
    return tokenizer_json, settings.model_copy(
        update={
            "cleaner": cleaner,
            "tokenizer_sha256": _hash_tokenizer(tokenizer_json),
            "max_length": recipe.max_length or settings.max_length,
            "truncation": recipe.truncation or settings.truncation,
        }
    )


def _hash_tokenizer(tokenizer_json: str) -> str:
    return hashlib.sha256(tokenizer_json.encode("utf-8")).hexdigest()
