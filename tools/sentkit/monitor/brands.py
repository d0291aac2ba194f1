"""Brands, and the words by which a post names them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import regex

from sentkit.data.decoding import TextFile
from sentkit.monitor.source import Post
from sentkit.monitor.topics import ASPECT_LIMITS, Aspect, exceeds_aspect_limits
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.markup import decode_entities
from sentkit.runtime.tasks.labels import normalize_name

# A letter of a script that separates words with spaces. Korean attaches particles to a name, so it is excluded too.
_LETTER = r"[\p{L}--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]]"
# The path of a shortened link is random letters.
_URL_PATH = regex.compile(r"(https?://[\w.-]+)/[!-~]*")
_NON_ALPHANUMERIC = regex.compile(r"[\W_]+")
_DEFINITION_HINT = "Write NAME=word,word, or the path of a file with one such line for each brand."


class BrandMatcher:
    """Finds the brands of `definitions` in texts. Each is "NAME=word,word", or the path of a file of such lines."""

    def __init__(self, definitions: Sequence[str]) -> None:
        self._names: dict[str, str] = {}
        self._words: list[tuple[str, regex.Pattern[str], Aspect]] = []
        for definition in definitions:
            for location, line in _iter_definition_lines(definition):
                name, separator, listing = (" ".join(part.split()) for part in line.replace("＝", "=").partition("="))
                words = (
                    [word.strip() for word in regex.split("[,，、]", listing) if word.strip()] if separator else [name]
                )
                if not name or not words:
                    raise ParameterError("brands", definition, f"has no name or no word{location}. {_DEFINITION_HINT}")
                if any(map(exceeds_aspect_limits, (name, *words))):
                    problem = f"has a name or a word over {ASPECT_LIMITS}{location}. Shorten it."
                    raise ParameterError("brands", definition, problem)
                name = self._names.setdefault(normalize_name(name), name)
                self._words += [(normalize_name(word), _compile_word(word), Aspect(name, word)) for word in words]

    def find_brands(self, text: str) -> list[Aspect]:
        """Return the brands that `text` names.

        A brand's term is its name if `text` contains that, and otherwise the first of its words that `text` has, since
        a model cannot relate an aspect to a text that calls it something else.
        """
        if not self._words:
            return []
        text, brands = _URL_PATH.sub(r"\1", normalize_name(decode_entities(text))), {}
        for word, pattern, brand in self._words:
            if brand.topic not in brands and word in text and pattern.search(text):
                name_key = _NON_ALPHANUMERIC.sub("", normalize_name(brand.topic))
                has_name = name_key in _NON_ALPHANUMERIC.sub("", word) or _compile_word(brand.topic).search(text)
                brands[brand.topic] = Aspect(brand.topic, brand.topic) if has_name else brand
        return list(brands.values())

    def add_brands(self, post: Post, takes_aspects: bool) -> Post:
        """Return `post` with the brands that it names, which are also its aspects if the model `takes_aspects`."""
        if not (brands := self.find_brands(post.text)):
            return post
        aspects = (*post.aspects, *brands) if takes_aspects else ()
        return replace(post, brands=tuple(brand.topic for brand in brands), aspects=aspects)


def _iter_definition_lines(definition: str) -> Iterator[tuple[str, str]]:
    """Yield each brand's line in `definition`, after its location for an error message."""
    if "=" in definition or "＝" in definition:
        yield "", definition
        return
    if not (path := Path(definition)).is_file():
        raise ParameterError("brands", definition, f'has no "=", and is not a file. {_DEFINITION_HINT}')
    with TextFile.from_path(path).open() as file:
        lines = [(f" in line {number}", line) for number, line in enumerate(file, 1) if regex.match(r"\s*[^\s#]", line)]
    if not lines:
        raise ParameterError("brands", definition, f"has no brands. {_DEFINITION_HINT}")
    yield from lines


@cache
def _compile_word(word: str) -> regex.Pattern[str]:
    """Return the pattern of `word` where no letter extends a letter of it, and no digit a digit."""
    word = normalize_name(word)
    before = "".join(f"(?<!{kind})" for kind in (_LETTER, r"\d") if regex.match(kind, word[0], regex.V1))
    after = "".join(f"(?!{kind})" for kind in (_LETTER, r"\d") if regex.match(kind, word[-1], regex.V1))
    return regex.compile(before + regex.escape(word) + after, regex.V1)
