import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

from sentkit.evaluation.words import segment_words
from sentkit.serving.explain import _join_words, explain
from sentkit.serving.local import LocalModel

TEXTS = st.text(
    st.sampled_from([*"ab1 \n[]泪好吃,.!':)#@\u200d\ufe0f\ud83d", "👍", "🏽", "👨", "🇨", "🇳"]) | st.characters()
)


class CountingModel(LocalModel):
    """A real model that counts the texts that it classifies in batches."""

    text_count = 0

    def classify(self, texts):
        self.text_count += 0 if isinstance(texts, str) else len(texts)
        return super().classify(texts)


@pytest.fixture
def local_model(biased_model):
    return CountingModel(biased_model[0].path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("服务态度非常糟糕[泪][泪]😭!!!", "服务态度 非常 糟糕 [泪] [泪] 😭 !!!"),
        ("新买的iPhone不错👍🏽👨‍👩‍👧", "新买 的 iPhone 不错 👍🏽 👨‍👩‍👧"),
        ("@sam didn't pay 3.50,#fail :( http://t.co/a?b=1", "@sam didn't pay 3.50 , #fail :( http://t.co/a?b=1"),
    ],
)
def test_segment_words_splits_chinese_emoji_and_markup(text, expected):
    assert [word.text for word in segment_words(text)] == expected.split()


@given(TEXTS)
def test_segment_words_covers_every_non_whitespace_character(text):
    words = segment_words(text)
    assert all(word.text == text[word.start : word.end] != "" for word in words)
    assert "".join(word.text for word in words) == "".join(text.split())
    assert _join_words(text, words) == text.rstrip()


@pytest.mark.parametrize(
    ("text", "removed_index", "expected"),
    [("not so good", 1, "not good"), ("not good", 0, "good"), ("good,bad", 1, "good bad"), ("我很开心", 1, "我开心")],
)
def test_removing_a_word_creates_no_new_word_or_double_space(text, removed_index, expected):
    words = segment_words(text)
    del words[removed_index]
    assert _join_words(text, words) == expected


@pytest.mark.parametrize("text", ["the food was terrible today", "terrible"])
def test_explain_weight_is_the_drop_in_log_odds_without_the_word(local_model, text):
    result = local_model.classify(text)
    for name, words in explain(local_model, text, result).items():
        assert words
        assert (np.diff([abs(item.weight) for item in words]) <= 0).all()
        for item in words:
            ablated_head = local_model.classify(" ".join(word for word in text.split() if word != item.word)).heads[
                name
            ]
            head = result.heads[name]
            expected = logit(head.confidence) - logit(ablated_head.probabilities[head.label])
            assert item.weight == pytest.approx(expected, abs=0.005)


def test_explain_bounds_its_work_on_a_long_text_and_omits_truncated_words(local_model):
    text = "terrible service " + "the flight was on time and " * 2000
    words = explain(local_model, text, local_model.classify(text))["label"]
    assert local_model.text_count <= 1 + 2 * 129
    assert "terrible" in [item.word for item in words]
    assert max(min(item.start, len(text) - item.end) for item in words) < 500
