"""Texts for comparing two forms of a model when the user's texts are unavailable or must not be stored."""

from sentkit.data.posts import get_bundled_sample_path, read_posts
from sentkit.data.sampling import sample_posts
from sentkit.data.settings import ReadOptions
from sentkit.runtime.aspects import ModelInput, TextPair
from sentkit.runtime.manifest import TextSettings

# They differ in script and in token count, and most do not occur in the texts.
_PROBE_ASPECTS = ("service", "服务", "delivery time", "@brand", "the price of a second checked bag")


def make_probe_texts(per_language: int) -> list[str]:
    """Return `per_language` bundled posts in each language, edge cases, and texts below and above any length limit."""
    texts = [
        text
        for language in ("en", "zh")
        for text in sample_posts(read_posts(get_bundled_sample_path(language), ReadOptions()), per_language).texts
    ]
    long_text, oversized_text = " ".join(texts[:4]), (" ".join(texts) * 20)[:3000]
    return [*texts, "", "ok", "a [SEP] b <pad> c </s> 😂", long_text, oversized_text]


def make_probe_inputs(per_language: int, text_settings: TextSettings) -> list[ModelInput]:
    """Return the texts of `make_probe_texts`, each with an aspect if `text_settings` takes aspects."""
    texts = make_probe_texts(per_language)
    if text_settings.aspect is None:
        return list(texts)
    return [TextPair(text, _PROBE_ASPECTS[index % len(_PROBE_ASPECTS)]) for index, text in enumerate(texts)]
