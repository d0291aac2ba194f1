"""A model's inputs as its tokenizer receives them, in the form that `transformers.pipeline` takes."""

from collections.abc import Iterable

from sentkit.runtime.aspects import TextPair, join_inputs
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer

CleanedInput = str | dict[str, str]


def clean_texts(
    model_directory: ModelDirectory, texts: str | Iterable[str], aspects: str | Iterable[str] | None
) -> CleanedInput | list[CleanedInput]:
    """Return each of `texts` after the model's cleaner: a string, or with `aspects` a dict of "text" and "text_pair".

    A string in `aspects` applies to every text. The result is a list unless `texts` is a string.
    """
    if (aspects is None) != (model_directory.manifest.text.aspect is None):
        problem = "takes an aspect with each text. Set" if aspects is None else "takes no aspects. Omit"
        raise InputError(f"{model_directory.path} {problem} {format_parameter('aspects')}.")
    text_list = [texts] if isinstance(texts, str) else list(texts)
    aspect_list = [aspects] * len(text_list) if isinstance(aspects, str) else None if aspects is None else list(aspects)
    if aspect_list is not None and len(aspect_list) != len(text_list):
        raise InputError(f"Expected {len(text_list)} aspects, one for each text, got {len(aspect_list)}.")
    for name, values in (("texts", text_list), ("aspects", aspect_list or ())):
        for index, value in enumerate(values):
            if not isinstance(value, str):
                raise InputError(f"{name}[{index}] must be a string, got {type(value).__name__}.")
    cleaned: list[CleanedInput] = [
        {"text": item.text, "text_pair": item.aspect} if isinstance(item, TextPair) else item
        for item in Tokenizer.from_directory(model_directory).clean_texts(join_inputs(text_list, aspect_list))
    ]
    return cleaned[0] if isinstance(texts, str) else cleaned
