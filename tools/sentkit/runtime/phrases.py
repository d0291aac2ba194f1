"""User-defined phrase replacement and stop word removal."""

import re
from collections.abc import Iterable, Mapping

# Negations and intensifiers carry sentiment, so they are never removed as stop words.
_PROTECTED_CHINESE = (
    "不 没 沒 无 無 非 未 别 別 莫 勿 否 甭 很 太 最 极 極 超 更 挺 真 好 蛮 巨 贼 "
    "非常 特别 十分 相当 格外 尤其 简直 实在 完全 绝对 根本 有点 稍微 这么 那么 多么 毫无 但 却 可是"
)
_PROTECTED_ENGLISH = (
    "no not nor never none nothing nobody nowhere neither without cannot hardly barely scarcely but against "
    "dont doesnt didnt isnt wasnt arent werent wont cant couldnt wouldnt shouldnt hasnt havent hadnt aint t "
    "don doesn didn isn wasn aren weren won couldn wouldn shouldn hasn haven hadn mustn needn mightn shan ain "
    "very so too really quite extremely absolutely totally completely utterly highly super such most more less least"
)
_PROTECTED = re.compile(
    "|".join([*_PROTECTED_CHINESE.split(), *(rf"\b{word}\b" for word in _PROTECTED_ENGLISH.split())])
)
LATIN_CHARACTERS = "A-Za-z0-9\u00c0-\u024f"
ALPHABETIC_CHARACTERS = LATIN_CHARACTERS + (
    "\u0250-\u05f2\u0620-\u0669\u066e-\u06d3\u06d5-\u0963\u0966-\u0dff\u10a0-\u10ff\u1e00-\u1fff\uac00-\ud7a3"
)
"""The letters and marks of the scripts that separate words with spaces, from Greek to Sinhala, Georgian and Hangul."""
EMOTICON = re.compile(r"\[\w{1,10}\]")


class PhraseReplacer:
    """Applies `replacements` in one pass, the longest match first, ignoring case.

    A match neither starts nor ends inside a run of `word_characters`, the content of a character class.
    """

    def __init__(self, replacements: Mapping[str, str], word_characters: str = ALPHABETIC_CHARACTERS) -> None:
        letter = f"[{word_characters}]"
        self._word_interior = re.compile(f"(?<={letter})'?{letter}|(?<={letter}'){letter}")
        self._replacements = {phrase.lower(): replacement for phrase, replacement in replacements.items() if phrase}
        self._lengths = sorted({len(phrase) for phrase in self._replacements}, reverse=True)
        initials = re.escape("".join({phrase[0] for phrase in self._replacements}))
        self._candidate = re.compile(f"{EMOTICON.pattern}|[{initials}]", re.IGNORECASE) if initials else EMOTICON

    @classmethod
    def from_stop_words(cls, stop_words: Iterable[str], word_characters: str) -> "PhraseReplacer":
        """Return a replacer that removes `stop_words`, except negations, intensifiers and their substrings."""
        protected = {word: word for word in _PROTECTED_CHINESE.split()}
        return cls(
            {word: " " for word in stop_words if not _PROTECTED.search(word.lower())} | protected, word_characters
        )

    def __call__(self, text: str) -> str:
        """Return `text` with each phrase replaced. Emoticons such as "[泪]" match only as a whole."""
        parts, copied_end, search_start = [], 0, 0
        while candidate := self._candidate.search(text, search_start):
            start, search_start = candidate.span()
            if not self._word_interior.match(text, start) and (end := self._find_match_end(text, start)):
                parts += [text[copied_end:start], self._replacements[text[start:end].lower()]]
                copied_end = search_start = end
        return "".join(parts) + text[copied_end:]

    def _find_match_end(self, text: str, start: int) -> int | None:
        for length in self._lengths:
            end = min(start + length, len(text))
            if text[start:end].lower() in self._replacements and not self._word_interior.match(text, end):
                return end
        return None
