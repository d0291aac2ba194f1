"""The lengths of posts, in characters and in the tokens of a model's cleaner and tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sentkit.data.posts import Posts
from sentkit.data.sampling import sample_texts
from sentkit.inspection.settings import StatisticsSettings
from sentkit.runtime.aspects import get_text
from sentkit.runtime.model_directory import TOKENIZER, ModelDirectory
from sentkit.runtime.packing import IntArray

_MAX_SAMPLE_SIZE = 50_000


@dataclass(frozen=True)
class LengthStatistics:
    min: int
    median: int
    mean: float
    p95: int
    max: int


@dataclass(frozen=True)
class TokenStatistics:
    posts: int
    """The sample size."""
    lengths: LengthStatistics
    """After truncation."""
    truncated_share: float
    unk_post_share: float
    unk_token_share: float


def summarize_lengths(lengths: IntArray) -> LengthStatistics:
    """Return the range, median, mean and 95th percentile of `lengths`."""
    minimum, median, p95, maximum = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf").tolist()
    return LengthStatistics(minimum, median, float(lengths.mean()), p95, maximum)


def count_tokens(datasets: Sequence[Posts], settings: StatisticsSettings) -> tuple[str, list[TokenStatistics]]:
    """Return the tokenizer's name, and the token statistics of a sample of each of `datasets`.

    The tokenizer is that of `settings.model`, or else the one that training on the first dataset would create.
    """
    # The other statistics need neither the extra "runtime" nor "train".
    from sentkit.runtime.tokenizer import Tokenizer
    from sentkit.runtime.unknown_tokens import find_unknown_token_id

    samples = [sample_texts(posts.inputs, _MAX_SAMPLE_SIZE, settings.seed) for posts in datasets]
    if settings.model:
        model_directory = ModelDirectory(settings.model)
        name, tokenizer = str(settings.model), Tokenizer.from_directory(model_directory)
        definition = model_directory.require_file(TOKENIZER).read_text(encoding="utf-8")
    else:
        from sentkit.modeling.checkpoint import Checkpoint
        from sentkit.training.recipe import Recipe
        from sentkit.training.text import prepare_text, select_default_base

        checkpoint = Checkpoint(str(settings.base or select_default_base(list(map(get_text, samples[0])))))
        definition, text_settings = prepare_text(checkpoint, samples[0], Recipe(), datasets[0].aspect_column)
        name, tokenizer = checkpoint.name, Tokenizer(definition, text_settings)
    unknown_token_id, statistics = find_unknown_token_id(definition), []  # None for a byte-level tokenizer
    for batch, is_truncated in map(tokenizer.encode_texts, samples):
        unknown_counts = np.add.reduceat(batch.ids == unknown_token_id, batch.offsets, dtype=int)
        statistics.append(
            TokenStatistics(
                posts=len(batch),
                lengths=summarize_lengths(batch.lengths),
                truncated_share=float(np.mean(is_truncated)),
                unk_post_share=float(np.mean(unknown_counts > 0)),
                unk_token_share=float(unknown_counts.sum() / batch.lengths.sum()),
            )
        )
    return name, statistics
