"""Aspects for posts that have none, so that unlabelled texts can calibrate, test or distil a model that takes them."""

import random
import re
from collections.abc import Iterable
from dataclasses import replace

from sentkit.data.posts import Posts
from sentkit.data.sampling import make_text_key
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.tasks.labels import normalize_name

# Thai, Lao, kana and Han have no spaces, so each of their characters counts as a word.
_UNSPACED_CHARACTERS = "\u0e00-\u0eff\u3041-\u30fa\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED_CHARACTERS}]|[^\W_{_UNSPACED_CHARACTERS}]+")
_MAX_SPAN_CHARACTERS = 48
_TWO_WORD_FRACTION = 0.25


class AspectGenerator:
    """Chooses aspects for texts: the known aspects that occur in a text, or else a span of it.

    Args:
        settings: The model's text settings. If it takes no aspects, none are added.
        known_posts: The posts whose aspects are the known ones.
        seed: With a text, it determines the choice.
    """

    def __init__(self, settings: TextSettings, known_posts: Iterable[Posts], seed: int) -> None:
        self._settings, self._seed = settings, seed
        aspects = dict.fromkeys(aspect for posts in known_posts for aspect in posts.aspects or ())
        self._aspects_by_key = {"".join(_split_words(aspect)): aspect for aspect in aspects}
        self._key_prefixes = {key[: end + 1] for key in self._aspects_by_key for end in range(len(key))}

    def add_aspects(self, posts: Posts, max_count: int = 1) -> Posts:
        """Return `posts` with up to `max_count` rows for each that has no aspect.

        Those rows have no labels, because a label holds only for the aspect that it was given for.
        """
        if not (missing_rows := set(find_rows_without_aspect(posts, self._settings))):
            return posts
        given_aspects = posts.aspects or []
        pairs = [
            (row, aspect)
            for row, text in enumerate(posts.texts)
            for aspect in (self._choose_aspects(text, max_count) if row in missing_rows else [given_aspects[row]])
        ]
        rows = [row for row, _ in pairs]
        labels = {
            name: ["" if row in missing_rows else column[row] for row in rows] for name, column in posts.labels.items()
        }
        return replace(posts.select_rows(rows), labels=labels, aspects=[aspect for _, aspect in pairs])

    def _choose_aspects(self, text: str, max_count: int) -> list[str]:
        rng = random.Random(f"{self._seed} {make_text_key(text)}")
        if aspects := self._find_known_aspects(text):
            return rng.sample(aspects, min(max_count, len(aspects)))
        return [_choose_span(self._settings.cleaner(text).strip() or text.strip(), rng)]

    def _find_known_aspects(self, text: str) -> list[str]:
        """Return the longest matches of whole words, in any case and spacing: "@USAirways" has "US Airways"."""
        words, aspects, start = _split_words(text), [], 0
        while start < len(words):
            key, match, next_start = "", None, start + 1
            for index in range(start, len(words)):
                if (key := key + words[index]) not in self._key_prefixes:
                    break
                if key in self._aspects_by_key:
                    match, next_start = self._aspects_by_key[key], index + 1
            aspects += [match] if match else []
            start = next_start
        return list(dict.fromkeys(aspects))


def find_rows_without_aspect(posts: Posts, settings: TextSettings) -> list[int]:
    """Return the indices of the rows of `posts` that lack an aspect, if the model of `settings` takes one."""
    if not settings.aspect:
        return []
    return [row for row, aspect in enumerate(posts.aspects or [""] * len(posts)) if not aspect]


def describe_generated_aspects(generated_count: int, settings: TextSettings, parameter: str) -> list[str]:
    """Return a note if a verdict rests on `generated_count` > 0 generated pairs. `parameter` passes other posts."""
    if not generated_count or not settings.aspect:
        return []
    return [
        f"{generated_count} of the evaluated posts have no aspect, so the verdict is on generated pairs: each has a "
        "known aspect that occurs in its text, or else a span of the text. To measure real pairs, pass posts with "
        f'the column "{settings.aspect.column}" as {format_parameter(parameter)}.'
    ]


def _split_words(text: str) -> list[str]:
    return _WORD.findall(normalize_name(text))


def _choose_span(text: str, rng: random.Random) -> str:
    """Return one or two consecutive words of `text`. Long words are preferred, since few are function words."""
    if not (words := list(_WORD.finditer(text))):
        return text[:_MAX_SPAN_CHARACTERS] or "?"
    [index] = rng.choices(range(len(words)), [len(word[0].encode()) ** 2 for word in words])
    start, end = words[index].span()
    if index + 1 < len(words):
        gap = text[end : words[index + 1].start()]
        if not gap or (gap == " " and rng.random() < _TWO_WORD_FRACTION):
            end = words[index + 1].end()
    return text[start:end][:_MAX_SPAN_CHARACTERS]
