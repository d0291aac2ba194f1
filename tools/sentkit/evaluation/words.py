"""Word segmentation of a post, for explanations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import emoji
import rjieba

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
# `\w` excludes combining accents and the vowel signs of Arabic, Indic and Thai scripts.
_LETTER = rf"(?:(?![{_HAN}])[\w\u0300-\u036f\u064b-\u065f\u0900-\u0eff])"
_WORD = re.compile(
    rf"""
    https?://[!-~]+
    | \[\w{{1,8}}\]                             # a Weibo emoticon
    | (?P<han>[{_HAN}]+)
    | [:;=]['-]?[()DPp]+(?!{_LETTER})           # a smiley
    | [@\#]?{_LETTER}+(?:(?:['’-]|(?<=\d)[.,:](?=\d)){_LETTER}+)*
    | (?P<mark>\S)(?P=mark)*
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Word:
    text: str
    start: int
    """The character offset in the post."""

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def segment_words(text: str) -> list[Word]:
    """Return the words of `text` in order. Together they cover every character except whitespace."""
    words, offset = [], 0
    for match in emoji.emoji_list(text):
        start, end = match["match_start"], match["match_end"]
        words += [*_iter_words(text, offset, start), Word(text[start:end], start)]
        offset = end
    return [*words, *_iter_words(text, offset, len(text))]


def _iter_words(text: str, start: int, end: int) -> Iterator[Word]:
    """Yield the words of `text[start:end]`, which contains no emoji."""
    for match in _WORD.finditer(text, start, end):
        offset = match.start()
        for word in rjieba.cut(match[0]) if match["han"] else [match[0]]:
            yield Word(word, offset)
            offset += len(word)
