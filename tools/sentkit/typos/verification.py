"""The verification of candidates, by a masked language model on a few of their occurrences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sentkit.typos.candidates import Candidate, Occurrence, find_changed_index
from sentkit.typos.language_model import MaskedLanguageModel, MaskedText

MAX_CHECK_COUNT = 5
_CONTEXT_LENGTH = 8  # characters on each side of the mask
# The odds are P(corrected character) / P(written character). Each checked occurrence needs `_MIN_ODDS`.
_MIN_ODDS = 10
# The bounds on the product of the odds. A phrase of two characters is more often valid in some other context.
_MIN_TOTAL_ODDS_SHORT, _MIN_TOTAL_ODDS_LONG = 1e5, 1e3
# The correction needs this probability once, or the written character is merely rare, as in a name.
_MIN_PROBABILITY = 0.3
# Stands for the probability of a character that is not in the model's vocabulary.
_PROBABILITY_EPSILON = 1e-12


class Typo(NamedTuple):
    candidate: Candidate
    correction: str


@dataclass
class _Hypothesis:
    """That `correction` is the intended word of `candidate`, with the model's evidence so far."""

    candidate: Candidate
    correction: str
    occurrences: Sequence[Occurrence]
    probabilities: list[float] = field(default_factory=list)
    odds: list[float] = field(default_factory=list)

    def mask_occurrence(self, check_index: int) -> MaskedText:
        """Return occurrence `check_index` with its changed character masked. The corrected character is first."""
        text, start, _ = self.occurrences[check_index]
        offset = find_changed_index(self.candidate.phrase, self.correction)
        index = start + offset
        left, right = text[max(0, index - _CONTEXT_LENGTH) : index], text[index + 1 : index + 1 + _CONTEXT_LENGTH]
        return MaskedText(left, right, (self.correction[offset], text[index]))

    @property
    def is_confirmed(self) -> bool:
        min_total_odds = _MIN_TOTAL_ODDS_SHORT if len(self.correction) == 2 else _MIN_TOTAL_ODDS_LONG
        return max(self.probabilities) >= _MIN_PROBABILITY and math.prod(self.odds) >= min_total_odds


def select_occurrences(occurrences: Sequence[Occurrence]) -> list[Occurrence]:
    """Return those to check: two that overlap a word, being the likeliest false matches, and others evenly spaced."""
    overlapping = [occurrence for occurrence in occurrences if occurrence.overlaps_word][:2]
    others = [occurrence for occurrence in occurrences if not occurrence.overlaps_word]
    count = min(MAX_CHECK_COUNT - len(overlapping), len(others))
    return overlapping + [others[index * len(others) // count] for index in range(count)]


def _iter_hypotheses(candidates: Sequence[Candidate]) -> Iterator[_Hypothesis]:
    for candidate in candidates:
        occurrences = select_occurrences(candidate.occurrences)
        yield from (_Hypothesis(candidate, word, occurrences) for word in candidate.correction_counts)


def verify_candidates(candidates: Sequence[Candidate], model: MaskedLanguageModel) -> list[Typo]:
    """Return those `candidates` for which `model` confirms exactly one correction, in their order."""
    hypotheses = list(_iter_hypotheses(candidates))
    # Each pass checks one more occurrence. Most hypotheses fail the first, and cost no further inference.
    for check_index in range(MAX_CHECK_COUNT):
        pending = [hypothesis for hypothesis in hypotheses if check_index < len(hypothesis.occurrences)]
        texts = [hypothesis.mask_occurrence(check_index) for hypothesis in pending]
        results = model.compute_probabilities(texts, f"Verifying, pass {check_index + 1} of {MAX_CHECK_COUNT}")
        for hypothesis, (corrected_probability, written_probability) in zip(pending, results, strict=True):
            hypothesis.probabilities.append(corrected_probability)
            hypothesis.odds.append(corrected_probability / max(written_probability, _PROBABILITY_EPSILON))
        hypotheses = [hypothesis for hypothesis in hypotheses if hypothesis.odds[-1] >= _MIN_ODDS]
    typos_by_phrase: dict[str, list[Typo]] = {}
    for hypothesis in (hypothesis for hypothesis in hypotheses if hypothesis.is_confirmed):
        typo = Typo(hypothesis.candidate, hypothesis.correction)
        typos_by_phrase.setdefault(typo.candidate.phrase, []).append(typo)
    return [typos[0] for typos in typos_by_phrase.values() if len(typos) == 1]
