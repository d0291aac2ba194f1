"""Text normalization before tokenization, identical in training and in serving."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import chain
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict

from . import markup, markup_v1
from .choices import Convention, Platform, Preset
from .conventions import apply_convention
from .phrases import ALPHABETIC_CHARACTERS, LATIN_CHARACTERS, PhraseReplacer

LATEST_CLEANER_VERSION: Final = 2
HALF_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_PLAIN_FORMS = HALF_WIDTH | str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "…": "...", "—": "-"})
# Control characters, zero-width marks, variation selectors and emoji skin tone modifiers.
_INVISIBLE_RANGES = ((0, 9), (0x0E, 0x1C), (0x200B, 0x2010), (0xFE00, 0xFE10), (0xFEFF, 0xFF00), (0x1F3FB, 0x1F400))
# The pattern starts with a character class, so that `re` skips to the next candidate character.
_PUNCTUATION_RUN = re.compile(r"([!-/:-@^-`{-~。、·])(?:\1{3,}+|(?<=[!?])[!?]{3,}+)")
_NUMBER = re.compile(r"(?<![A-Za-z0-9])[0-9]++(?:[.,][0-9]++)*+")


@cache
def _build_normalization_table() -> dict[int, str | int]:
    """Return NFKC as a `str.translate` table, because on a whole text it is quadratic in a run of combining marks."""
    candidates = map(chr, chain(range(0xA0, 0x3400), range(0xF900, 0x10000), range(0x1D400, 0x1F300)))
    nfkc = {ord(char): form for char in candidates if (form := unicodedata.normalize("NFKC", char)) != char}
    invisible = {code: "" for bounds in _INVISIBLE_RANGES for code in range(*bounds)}
    # NFKC turns the spacing accents of kaomoji into a space and a combining mark.
    forms = {code: form for code, form in nfkc.items() if form == " " or form[0] != " "}
    # A character that is not in the table costs a KeyError, so the common ones map to themselves.
    identities = {code: code for code in chain(range(0x80), range(0x4E00, 0xA000))}
    return {**identities, **forms, **_PLAIN_FORMS, **invisible}


@cache
def _load_simplifier() -> Callable[[str], str]:
    import opencc

    convert: Callable[[str], str] = opencc.OpenCC("t2s").convert
    return convert


class Cleaner(BaseModel):
    """The normalization rules. Its fields are keys of the manifest, and enter the model's fingerprint."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1, 2] = 1
    """The version of the rules. Version 1 removes some words along with markup, and is kept for stored models."""
    plain_forms: bool = False
    """Full-width characters and typographic punctuation become ASCII, and any run of white space one space."""
    lowercase: bool = False
    platform: Platform | None = None
    """Removes markup, mentions and repost markers, applies NFKC, and limits runs of punctuation to three."""
    simplified: bool = False
    """Converts traditional Chinese to simplified."""
    number: str | None = None
    """The placeholder that replaces each number."""
    replacements: dict[str, str] = {}
    stop_words: tuple[str, ...] = ()
    convention: Convention | None = None
    """Writes mentions and links as they were in the training texts of a family of models."""
    protected_tokens: tuple[str, ...] = ()
    """Added tokens of the tokenizer, such as "[BRAND]", that the other rules would change and must not."""

    @classmethod
    def from_preset(cls, preset: Preset, **rules: Any) -> Self:
        """Return the cleaner that `preset` names, with further `rules`. The caller resolves "auto"."""
        presets: dict[Preset, dict[str, Any]] = {
            "weibo": {"plain_forms": True, "platform": "weibo", "simplified": True},
            "twitter": {"plain_forms": True, "platform": "twitter"},
            "cardiffnlp": {"convention": "cardiffnlp"},
            "bertweet": {"convention": "bertweet"},
            "none": {},
        }
        return cls(version=LATEST_CLEANER_VERSION, **presets[preset], **rules)

    @property
    def removes_mentions(self) -> bool:
        """Whether a mention loses its name."""
        return bool(self.platform or self.convention)

    def protect_tokens(self, tokens: Iterable[str]) -> Self:
        """Return a cleaner with these rules that leaves each of `tokens` unchanged."""
        changed_tokens = tuple(
            token
            for token in tokens
            if token.strip() and any(token not in self._apply_rules(text) for text in (token, f"a {token} b"))
        )
        return self.model_validate(self.model_dump() | {"protected_tokens": changed_tokens})

    def __call__(self, text: str) -> str:
        """Return the normalized form of `text`."""
        # A lone surrogate becomes "?", as it does in the client.
        text = text.encode("utf-8", "replace").decode("utf-8")
        if not self.protected_tokens:
            return self._apply_rules(text)
        parts = self._protected_token_pattern.split(text)
        parts[::2] = map(self._apply_rules, parts[::2])
        strips_spaces = self.plain_forms or self.convention == "bertweet"
        return (" " if strips_spaces else "").join(filter(None, parts))

    def _apply_rules(self, text: str) -> str:
        text = self._normalize_text(text)
        if self.convention:
            text = apply_convention(text, self.convention)
        for replacer in self._replacers:
            text = replacer(text)
        if self.number is not None:
            text = _NUMBER.sub(self.number.replace("\\", r"\\"), text)
        if self.plain_forms:
            text = " ".join(text.split())
        return text.lower() if self.lowercase else text

    def _normalize_text(self, text: str) -> str:
        if self.platform:
            rules = markup_v1 if self.version == 1 else markup
            # URLs are stripped before NFKC, or a full-width question mark after one would become a part of it.
            text = rules.strip_web_markup(text).translate(_build_normalization_table())
            text = _PUNCTUATION_RUN.sub(lambda run: run[0][:3], rules.strip_platform_markup(text, self.platform))
        elif self.plain_forms:
            text = text.translate(_PLAIN_FORMS)
        return _load_simplifier()(text) if self.simplified and not text.isascii() else text

    @cached_property
    def _protected_token_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.protected_tokens, key=len, reverse=True)))})")

    @cached_property
    def _replacers(self) -> list[PhraseReplacer]:
        """The phrases are normalized as posts are, so that they match in any width or script."""
        replacements = {self._normalize_text(phrase).strip(): target for phrase, target in self.replacements.items()}
        stop_words = [self._normalize_text(word).strip() for word in self.stop_words]
        word_characters = LATIN_CHARACTERS if self.version == 1 else ALPHABETIC_CHARACTERS
        replacers = [PhraseReplacer(replacements, word_characters)] if replacements else []
        return [*replacers, PhraseReplacer.from_stop_words(stop_words, word_characters)] if stop_words else replacers
