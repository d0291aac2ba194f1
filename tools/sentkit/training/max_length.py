"""The default `max_length` of a new model, and the warning when it truncates many training posts."""

from collections.abc import Sequence

import numpy as np

from sentkit.data.sampling import sample_texts
from sentkit.io.progress import logger
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tokenizer import Tokenizer

_MIN_DEFAULT_LENGTH = 192
_LENGTH_MULTIPLE = 32
_MAX_TRUNCATED_FRACTION = 0.05
_SAMPLE_SIZE = 10_000


def select_max_length(
    tokenizer_json: str, settings: TextSettings, texts: Sequence[ModelInput], encoder_limit: int
) -> int:
    """Return the default `max_length`: 192, or more if that truncates over 5% of `texts`, up to `encoder_limit`."""
    if encoder_limit <= _MIN_DEFAULT_LENGTH or not texts:
        return min(_MIN_DEFAULT_LENGTH, encoder_limit)
    lengths = _count_tokens(tokenizer_json, settings, texts, encoder_limit)
    return min(max(_MIN_DEFAULT_LENGTH, _compute_sufficient_length(lengths)), encoder_limit)


def warn_about_truncation(
    tokenizer_json: str, settings: TextSettings, texts: Sequence[ModelInput], encoder_limit: int
) -> None:
    """Log a warning if `settings` truncate over 5% of `texts`, with the setting that keeps more of them."""
    lengths = _count_tokens(tokenizer_json, settings, texts, max(encoder_limit, settings.max_text_tokens))
    if (truncated_fraction := np.mean(lengths > settings.max_text_tokens)) <= _MAX_TRUNCATED_FRACTION:
        return
    if settings.truncation == "window":
        advice = "That is the limit for windows. Split them into shorter posts to train on all of their text."
    elif settings.max_length < encoder_limit:
        max_length = min(_compute_sufficient_length(lengths), encoder_limit)
        advice = f"Set {format_parameter('max_length', max_length)} to truncate {np.mean(lengths > max_length):.0%}."
    else:
        advice = f"That is the encoder's limit. Set {format_parameter('truncation', 'window')} to score more of them."
    logger.warning(
        "%.0f%% of the training posts are truncated to %d tokens. %s",
        100 * truncated_fraction,
        settings.max_text_tokens,
        advice,
    )


def _count_tokens(tokenizer_json: str, settings: TextSettings, texts: Sequence[ModelInput], limit: int) -> IntArray:
    """Return the token counts of a fixed sample of `texts`, capped at `limit + 1`."""
    tokenizer = Tokenizer(tokenizer_json, settings.model_copy(update={"max_length": limit + 1, "truncation": "head"}))
    return tokenizer(sample_texts(list(texts), _SAMPLE_SIZE)).lengths


def _compute_sufficient_length(lengths: IntArray) -> int:
    """Return the smallest multiple of 32 that at most 5% of `lengths` exceed."""
    length = int(np.quantile(lengths, 1 - _MAX_TRUNCATED_FRACTION, method="higher"))
    return -(-length // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
