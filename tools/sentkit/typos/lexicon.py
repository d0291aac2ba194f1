"""pycorrector's dictionary, and the words in it that are homophones of a phrase."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from pypinyin import lazy_pinyin

MIN_PHRASE_LENGTH, MAX_PHRASE_LENGTH = 2, 4
_DEFAULT_FREQUENCY = 3  # the dictionary has this for most of its entries, as a placeholder
HAN_RUN = re.compile("[\u4e00-\u9fff]+")
# The fuzzy matching of pinyin input methods: zh, ch and sh equal z, c and s, and -ing and -eng equal -in and -en.
_FUZZY_LETTERS = re.compile("(?<=^[zcs])h|(?<=[ie]n)g$")


def _get_data_directory() -> Path:
    # pycorrector is not imported: that loads all of its models' code, and creates a directory in the user's home.
    if (spec := find_spec("pycorrector")) is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'pycorrector'", name="pycorrector")
    return Path(spec.origin).parent / "data"


@cache
def load_word_frequencies() -> dict[str, int]:
    """Return the frequency of each word in pycorrector's dictionary, which has both scripts."""
    with (_get_data_directory() / "word_freq.txt").open(encoding="utf-8") as file:
        return {fields[0]: int(fields[1]) for fields in map(str.split, file) if len(fields) > 1}


def count_in_dictionary(phrases: Collection[str]) -> Counter[str]:
    """Return the total frequency of the dictionary's words that equal or contain each of `phrases`."""
    totals: Counter[str] = Counter()
    initials = {phrase[0] for phrase in phrases}
    for word, frequency in load_word_frequencies().items():
        if frequency > _DEFAULT_FREQUENCY and not initials.isdisjoint(word):
            substrings = {
                word[start : start + length]
                for length in range(MIN_PHRASE_LENGTH, MAX_PHRASE_LENGTH + 1)
                for start in range(len(word) - length + 1)
            }
            for phrase in filter(phrases.__contains__, substrings):
                totals[phrase] += frequency
    return totals


@cache
def load_person_names() -> frozenset[str]:
    """Return the names of persons in pycorrector's list."""
    with (_get_data_directory() / "person_name.txt").open(encoding="utf-8") as file:
        return frozenset(fields[0] for fields in map(str.split, file) if fields)


@cache
def get_syllables(phrase: str) -> tuple[str, ...]:
    """Return the most common pinyin of each character of `phrase`, without tones and fuzzy letters."""
    return tuple(_FUZZY_LETTERS.sub("", syllable) for syllable in lazy_pinyin(phrase))


class HomophoneIndex:
    """Finds those of `words` that differ from a phrase in one character, and have the same pinyin."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words_by_pattern: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for word in words:
            for index, syllable in enumerate(get_syllables(word)):
                self._words_by_pattern[word[:index], syllable, word[index + 1 :]].append(word)

    def find_homophones(self, phrase: str) -> list[str]:
        """Return the homophones of `phrase`, other than itself, in sorted order."""
        words = {
            word
            for index, character in enumerate(phrase)
            for syllable in get_syllables(character)
            for word in self._words_by_pattern.get((phrase[:index], syllable, phrase[index + 1 :]), ())
        }
        return sorted(words - {phrase})
