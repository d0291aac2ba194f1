import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.typos.candidates import find_candidates, find_changed_index
from sentkit.typos.lexicon import HomophoneIndex, get_syllables

TEXTS = [
    "你因该早点休息",
    "我们因该再等等",
    "大家都幸苦了",
    "我的盆友来了",
    "他迫不急待地打开了盒子",
    "我们明天在见",  # 在见 also occurs in 现在见面
    "现在见面太晚了",
    "我在也不来了",  # 在 and 也 are adjacent by chance in other posts
    "砖家又出来说话了",
    "这家店部错",
    "她们都到了",
    *(f"第{index}次去音悦台" for index in range(3)),
    "两家报纸之见有差距",
    "hello",
]


@pytest.fixture(scope="module")
def candidates():
    return {candidate.phrase: candidate for candidate in find_candidates(TEXTS)}


@pytest.mark.parametrize(
    ("phrase", "correction"),
    [("因该", "应该"), ("幸苦", "辛苦"), ("盆友", "朋友"), ("迫不急待", "迫不及待")],
    ids=["yin_for_ying", "xing_for_xin", "pen_for_peng", "typo_in_the_dictionary"],
)
def test_find_candidates_offers_the_homophone_of_a_typo(candidates, phrase, correction):
    assert correction in candidates[phrase].correction_counts


@pytest.mark.parametrize(
    "phrase",
    ["在见", "在也", "砖家", "部错", "她们", "音悦", "之见"],
    ids=["overlaps_a_word", "adjacent_by_chance", "pun", "negation", "pronoun", "frequent_name", "in_an_idiom"],
)
def test_find_candidates_skips_a_phrase_that_is_unsafe_to_replace(candidates, phrase):
    assert phrase not in candidates


def test_find_candidates_lists_every_occurrence_and_sorts_by_their_count(candidates):
    assert candidates["因该"].occurrences == [(TEXTS[0], 1, False), (TEXTS[1], 2, False)]
    counts = [len(candidate.occurrences) for candidate in candidates.values()]
    assert counts == sorted(counts, reverse=True)


PHRASES = st.text("因应该盖辛幸苦哭", min_size=2, max_size=3)


@given(st.sets(PHRASES, max_size=30), PHRASES)
def test_homophone_index_equals_an_exhaustive_search(words, phrase):
    expected = [
        word
        for word in sorted(words - {phrase})
        if len(word) == len(phrase)
        and word[(index := find_changed_index(phrase, word)) + 1 :] == phrase[index + 1 :]
        and (get_syllables(word)[index],) == get_syllables(phrase[index])
    ]
    assert HomophoneIndex(words).find_homophones(phrase) == expected
