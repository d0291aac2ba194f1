"""The phrases of a corpus that may be typos, and that are safe to replace without context. No model is involved."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import rjieba

from sentkit.runtime.cleaner import Cleaner
from sentkit.typos.lexicon import (
    HAN_RUN,
    MAX_PHRASE_LENGTH,
    MIN_PHRASE_LENGTH,
    HomophoneIndex,
    count_in_dictionary,
    load_person_names,
    load_word_frequencies,
)

# A correction has one of these: a frequency in the dictionary, or a count in the posts.
_MIN_CORRECTION_FREQUENCY, _MIN_CORRECTION_COUNT = 300, 3
# The dictionary lists common typos too. An entry can be one if it is rare, and much rarer than its correction.
_MAX_TYPO_FREQUENCY, _MIN_FREQUENCY_RATIO = 50, 20
# Bounds on a phrase's occurrences that overlap another word, and on those expected by chance, as fractions of all.
_MAX_OVERLAP_FRACTION, _MAX_CHANCE_FRACTION = 0.1, 0.25
# The dictionary predicts chance matches for at least this many words, or any phrase of a small corpus would pass.
_MIN_WORD_COUNT = 300_000
# A phrase that occurs this often, and in this ratio to its correction, is a name, a term or slang.
_MIN_DELIBERATE_COUNT, _MIN_DELIBERATE_RATIO = 3, 0.5
# Negations decide a post's polarity, and the pronouns are all valid in the same contexts.
_PROTECTED_CHARACTERS = frozenset("不没无非未别莫勿否他她它")
# Puns that have a sentiment which the standard spelling lacks.
_PUN = re.compile(
    "砖家|妓者|霉体|照骗|猪协|公务猿|程序猿|程序媛|研究僧|向钱看|气管炎|妻管严|负翁|性奋|核平|菌男|霉女|笑果|钱途"
)


class Occurrence(NamedTuple):
    text: str
    start: int
    overlaps_word: bool
    """Whether the phrase starts or ends inside a word of `text`."""


@dataclass(frozen=True)
class Candidate:
    phrase: str
    correction_counts: Mapping[str, int]
    """The count in the posts of each word that `phrase` may be a typo of."""
    occurrences: Sequence[Occurrence]


def find_changed_index(phrase: str, correction: str) -> int:
    """Return the index of the one character in which `phrase` and `correction` differ."""
    return next(index for index, character in enumerate(phrase) if character != correction[index])


def _split_words(text: str) -> list[str]:
    # Without the HMM, an unknown word is split into characters, so each longer token is a dictionary word.
    words: list[str] = rjieba.cut(text, False)
    return words


def _iter_phrases(words: Sequence[str]) -> Iterator[str]:
    """Yield each run of whole `words` that has the length of a phrase."""
    for start in range(len(words)):
        for phrase in accumulate(words[start : start + MAX_PHRASE_LENGTH]):
            if len(phrase) > MAX_PHRASE_LENGTH:
                break
            if len(phrase) >= MIN_PHRASE_LENGTH:
                yield phrase


class _BoundaryModel:
    """Chance matches of a phrase in a text of `word_count` words, each drawn at random from `word_counts`."""

    def __init__(self, word_counts: Mapping[str, int], word_count: int) -> None:
        self._scale: float = word_count / sum(word_counts.values()) ** 2
        self._prefix_counts: Counter[str] = Counter()
        self._suffix_counts: Counter[str] = Counter()
        for word, count in word_counts.items():
            for length in range(1, min(len(word) + 1, MAX_PHRASE_LENGTH)):
                self._prefix_counts[word[:length]] += count
                self._suffix_counts[word[-length:]] += count

    def estimate_match_count(self, phrase: str) -> float:
        """Return the expected number of word boundaries that `phrase` spans."""
        products = (
            self._suffix_counts[phrase[:index]] * self._prefix_counts[phrase[index:]] for index in range(1, len(phrase))
        )
        return self._scale * sum(products)


def _find_occurrences(texts: Sequence[str], phrases: Collection[str]) -> dict[str, list[Occurrence]]:
    """Return every match of each of `phrases`, since the cleaner replaces them regardless of word boundaries."""
    prefixes = {phrase[:MIN_PHRASE_LENGTH] for phrase in phrases}
    occurrences = defaultdict(list)
    for text in texts:
        starts = [start for start in range(len(text)) if text[start : start + MIN_PHRASE_LENGTH] in prefixes]
        boundaries = {0, *accumulate(map(len, _split_words(text)))} if starts else set()
        for start in starts:
            for end in range(start + MIN_PHRASE_LENGTH, min(start + MAX_PHRASE_LENGTH, len(text)) + 1):
                if text[start:end] in phrases:
                    occurrences[text[start:end]].append(Occurrence(text, start, not {start, end} <= boundaries))
    return occurrences


def _is_plausible_correction(phrase: str, word: str, phrase_counts: Counter[str]) -> bool:
    frequencies, count = load_word_frequencies(), phrase_counts[phrase]
    index = find_changed_index(phrase, word)
    return (
        _PROTECTED_CHARACTERS.isdisjoint((phrase[index], word[index]))
        and frequencies[word] >= _MIN_FREQUENCY_RATIO * frequencies.get(phrase, 0)
        and (count < _MIN_DELIBERATE_COUNT or count < _MIN_DELIBERATE_RATIO * phrase_counts[word])
    )


def _build_homophone_index(words: Iterable[str]) -> HomophoneIndex:
    """Return an index of those `words` that can be a correction: of a phrase's length, and in simplified Chinese."""
    simplify_text = Cleaner(simplified=True)
    return HomophoneIndex(
        word
        for word in words
        if MIN_PHRASE_LENGTH <= len(word) <= MAX_PHRASE_LENGTH
        and HAN_RUN.fullmatch(word)
        and simplify_text(word) == word
    )


def _find_corrections(word_counts: Counter[str], phrase_counts: Counter[str]) -> dict[str, dict[str, int]]:
    """Return the phrases that may be typos and seldom occur by chance, each with the counts of its corrections."""
    frequencies, names = load_word_frequencies(), load_person_names()
    frequent_words = {word: count for word, count in frequencies.items() if count >= _MIN_CORRECTION_FREQUENCY}
    repeated_words = {word for word, count in word_counts.items() if count >= _MIN_CORRECTION_COUNT}
    homophone_index = _build_homophone_index(frequent_words.keys() | (repeated_words & frequencies.keys()))
    boundary_models = (
        _BoundaryModel(word_counts, word_counts.total()),
        _BoundaryModel(frequent_words, max(word_counts.total(), _MIN_WORD_COUNT)),
    )
    corrections = {}
    for phrase, count in phrase_counts.items():
        if frequencies.get(phrase, 0) > _MAX_TYPO_FREQUENCY or phrase in names or _PUN.search(phrase):
            continue
        homophones = homophone_index.find_homophones(phrase)
        words = [word for word in homophones if _is_plausible_correction(phrase, word, phrase_counts)]
        if words and all(
            model.estimate_match_count(phrase) <= _MAX_CHANCE_FRACTION * count for model in boundary_models
        ):
            corrections[phrase] = {word: phrase_counts[word] for word in words}
    # A phrase would also be replaced inside a longer word, such as 之见 in 门户之见, which the posts may lack.
    frequencies_in_words = count_in_dictionary(corrections)
    return {
        phrase: counts for phrase, counts in corrections.items() if frequencies_in_words[phrase] <= _MAX_TYPO_FREQUENCY
    }


def find_candidates(texts: Sequence[str]) -> list[Candidate]:
    """Return the possible typos in the cleaned `texts`, the most frequent first."""
    word_counts: Counter[str] = Counter()
    phrase_counts: Counter[str] = Counter()
    for text in texts:
        for run in HAN_RUN.findall(text):
            word_counts.update(words := _split_words(run))
            phrase_counts.update(_iter_phrases(words))
    corrections = _find_corrections(word_counts, phrase_counts) if word_counts else {}
    candidates = [
        Candidate(phrase, corrections[phrase], occurrences)
        for phrase, occurrences in _find_occurrences(texts, corrections).items()
        if sum(occurrence.overlaps_word for occurrence in occurrences) <= _MAX_OVERLAP_FRACTION * len(occurrences)
    ]
    return sorted(
        candidates, key=lambda item: (-len(item.occurrences), -max(item.correction_counts.values()), item.phrase)
    )
