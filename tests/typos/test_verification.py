import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.typos.candidates import Candidate, Occurrence
from sentkit.typos.proposals import remove_redundant_typos
from sentkit.typos.verification import MAX_CHECK_COUNT, Typo, select_occurrences, verify_candidates


class FakeLanguageModel:
    """Gives each occurrence, whose text starts with its index, the pair at that index in `probabilities`."""

    def __init__(self, probabilities):
        self.probabilities, self.texts = probabilities, []

    def compute_probabilities(self, texts, description):
        self.texts += texts
        return [self.probabilities[int(text.left[0])] for text in texts]


def make_candidate(phrase, corrections, count=1):
    occurrences = [Occurrence(f"{index}{phrase}了", 1, False) for index in range(count)]
    return Candidate(phrase, dict.fromkeys(corrections, 0), occurrences)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        pytest.param([(0.9, 1e-6)], True, id="one_decisive_occurrence"),
        pytest.param([(0.9, 0.0)], True, id="written_character_has_no_token"),
        pytest.param([(0.9, 1e-4)], False, id="one_weak_occurrence"),
        pytest.param([(0.9, 1e-4), (0.1, 1e-3)], True, id="two_weak_occurrences"),
        pytest.param([(0.9, 1e-9), (0.1, 0.05)], False, id="valid_in_one_occurrence"),
        pytest.param([(0.01, 1e-9)], False, id="improbable_correction"),
    ],
)
def test_verify_candidates_requires_evidence_from_every_checked_occurrence(probabilities, expected):
    candidate = make_candidate("因该", ["应该"], len(probabilities))
    assert verify_candidates([candidate], FakeLanguageModel(probabilities)) == [(candidate, "应该")] * expected


def test_verify_candidates_masks_the_changed_character_and_needs_lower_odds_for_a_long_phrase():
    model = FakeLanguageModel([(0.9, 1e-4)])
    assert verify_candidates([make_candidate("图书管", ["图书馆"])], model)
    assert model.texts == [("0图书", "了", ("馆", "管"))]


def test_verify_candidates_stops_checking_after_a_failure():
    model = FakeLanguageModel([(0.1, 0.1)] * 9)
    assert verify_candidates([make_candidate("因该", ["应该"], 9)], model) == []
    assert len(model.texts) == 1


def test_verify_candidates_rejects_a_phrase_with_two_confirmed_corrections():
    assert verify_candidates([make_candidate("同食", ["同事", "同时"])], FakeLanguageModel([(0.4, 1e-9)])) == []


@given(st.lists(st.booleans(), min_size=1, max_size=40).map(lambda flags: [*flags, False]))
def test_select_occurrences_returns_distinct_ones_and_starts_with_an_overlap(overlap_flags):
    selected = select_occurrences([Occurrence("", *item) for item in enumerate(overlap_flags)])
    assert 0 < len(set(selected)) == len(selected) <= MAX_CHECK_COUNT
    assert (selected[0].overlaps_word, selected[-1].overlaps_word) == (any(overlap_flags), False)


def test_remove_redundant_typos_keeps_only_the_shortest_phrase_of_a_correction():
    pairs = {"男盆友": "男朋友", "盆友": "朋友", "图书管": "图书馆"}
    typos = [Typo(make_candidate(phrase, [word]), word) for phrase, word in pairs.items()]
    assert remove_redundant_typos(typos) == typos[1:]
