"""A text with an aspect: the entity or topic toward which its sentiment is asked.

Stored models depend on how a pair is cleaned, so a change needs a new manifest field.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .cleaner import HALF_WIDTH, Cleaner
from .errors import InputError

_MENTION = re.compile(r"(?<![A-Za-z0-9_])[@＠]([\w·-]{1,30}+)")
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_MIN_PARTIAL_MATCH_BYTES = 4


class TextPair(NamedTuple):
    """The input of a model that takes aspects."""

    text: str
    aspect: str


ModelInput = str | TextPair


def join_inputs(texts: Iterable[str], aspects: Iterable[str] | None) -> list[ModelInput]:
    """Return each of `texts` with its entry in `aspects`, or alone if `aspects` is None."""
    return list(texts) if aspects is None else [TextPair(*pair) for pair in zip(texts, aspects, strict=True)]


def get_text(model_input: ModelInput) -> str:
    """Return the text of `model_input`."""
    return model_input if isinstance(model_input, str) else model_input.text


def get_aspect(model_input: ModelInput) -> str | None:
    """Return the aspect of `model_input`, or None if it has none."""
    return None if isinstance(model_input, str) else model_input.aspect


def require_pairs(inputs: Sequence[ModelInput]) -> list[TextPair]:
    """Return `inputs`. Raise InputError if one has no aspect."""
    if len(pairs := [item for item in inputs if isinstance(item, TextPair)]) < len(inputs):
        raise InputError("This model takes an aspect with each text, and got a text without one.")
    return pairs


def clean_pair(pair: TextPair, cleaner: Cleaner, markers: tuple[str, str] | None = None) -> TextPair:
    """Return `pair` after `cleaner`, which keeps a mention of the aspect. `markers` enclose it in the text."""
    name = pair.aspect.strip().lstrip("@＠") or pair.aspect
    # A rule can remove a whole aspect, such as a URL or a stop word.
    aspect = cleaner(name).strip() or Cleaner(lowercase=cleaner.lowercase)(name)
    if not cleaner.platform:
        text, aspect = cleaner(pair.text), cleaner(pair.aspect).strip() or aspect
    else:
        text = cleaner(
            _unwrap_mentions(pair.text, name, aspect) if "@" in pair.text or "＠" in pair.text else pair.text
        )
    return TextPair(_mark_aspect(text, aspect, markers) if markers else text, aspect)


def _make_name_key(name: str) -> str:
    return _NON_ALPHANUMERIC.sub("", name.translate(HALF_WIDTH).casefold())


def _unwrap_mentions(text: str, *names: str) -> str:
    """Remove the "@" of each mention of one of `names`: "@USAirways" of "US Airways", or "@DeltaAssist" of "Delta"."""
    keys = [key for name in names if (key := _make_name_key(name))]

    def matches_handle(key: str, handle_key: str) -> bool:
        if len(key.encode("utf-8", "replace")) >= _MIN_PARTIAL_MATCH_BYTES:
            return key in handle_key
        # Chinese has no spaces, so the words after a Latin name are part of the handle.
        return bool(re.match(rf"{key}(?![a-z0-9])", handle_key))

    def unwrap_mention(mention: re.Match[str]) -> str:
        handle_key = _make_name_key(mention[1])
        return f" {mention[1]}" if any(matches_handle(key, handle_key) for key in keys) else mention[0]

    return _MENTION.sub(unwrap_mention, text)


def _mark_aspect(text: str, aspect: str, markers: tuple[str, str]) -> str:
    """Enclose each word of `text` that is `aspect`, or else each that starts with it, in any case and spacing."""
    if not (words := aspect.split()):
        return text
    pattern = ("(?<![A-Za-z0-9])" if words[0][0].isascii() else "") + r"[\s_]?".join(map(re.escape, words))
    for ending in ("(?![A-Za-z0-9])", "[A-Za-z0-9]*") if words[-1][-1].isascii() else ("",):
        marked_text, count = re.subn(
            pattern + ending, lambda match: f"{markers[0]}{match[0]}{markers[1]}", text, flags=re.IGNORECASE
        )
        if count:
            return marked_text
    return text
