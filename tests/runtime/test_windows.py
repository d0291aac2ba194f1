import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.errors import NotFiniteError
from sentkit.runtime.manifest import MAX_WINDOWED_TOKENS, Head, Manifest, TextSettings
from sentkit.runtime.model_directory import TOKENIZER
from sentkit.runtime.packing import PackedBatch
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.runtime.windows import Windows

START_ID, END_ID = -1, -2
HEADS = (Head(name="a", labels=("x", "y")), Head(name="b", labels=("x", "y", "z")))


def make_settings(max_length):
    return TextSettings(tokenizer_sha256="", max_length=max_length, truncation="window")


def split_texts(token_counts, max_length):
    """Return the windows of each text, whose token ids are their positions, without the special tokens."""
    texts = PackedBatch.from_sequences([[START_ID, *range(count), END_ID] for count in token_counts[::-1]])
    windows = Windows.from_texts(texts[::-1], make_settings(max_length))  # a view, whose offsets are not ascending
    sequences = (windows.tokens[row : row + 1].flatten_ids().tolist() for row in range(len(windows.tokens)))
    windows_by_text = [[next(sequences) for _ in range(count)] for count in windows.counts]
    assert {(ids[0], ids[-1]) for text in windows_by_text for ids in text} == {(START_ID, END_ID)}
    return [[ids[1:-1] for ids in text] for text in windows_by_text]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=4), st.integers(3, 80))
def test_windows_cover_every_token_within_max_length_at_a_linear_cost(token_counts, max_length):
    for token_count, windows in zip(token_counts, split_texts(token_counts, max_length), strict=True):
        assert (len(windows) == 1) == (token_count + 2 <= max_length)
        assert {position for window in windows for position in window} == set(range(token_count))
        assert all(len(window) + 2 <= max_length and (np.diff(window) == 1).all() for window in windows)
        assert sum(map(len, windows)) <= 1.5 * token_count + max_length


def test_a_stored_model_keeps_its_window_layout():
    """If this fails, the predictions of users' models have changed."""
    layouts = [[(window[0], len(window)) for window in text] for text in split_texts([511, 1200], 512)]
    assert layouts == [[(0, 287), (224, 287), (447, 64)], [(0, 442), (379, 442), (758, 442), (1136, 64)]]
    assert (make_settings(512).max_text_tokens, MAX_WINDOWED_TOKENS) == (4096, 4096)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.sampled_from([1, 300]))
def test_pooling_averages_each_heads_probabilities_and_keeps_a_single_window(counts, scale):
    manifest = Manifest(base="base", text=make_settings(8), heads=HEADS)
    logits = np.random.default_rng(0).normal(0, scale, (sum(counts), 5)).astype(np.float32)
    pooled = Windows(None, np.array(counts)).pool_logits(manifest, logits)
    for text_logits, window_logits in zip(pooled, np.split(logits, np.cumsum(counts)[:-1]), strict=True):
        expected = compute_probabilities(manifest, window_logits).mean(0)
        np.testing.assert_allclose(compute_probabilities(manifest, text_logits[None])[0], expected, atol=1e-5)
        assert len(window_logits) > 1 or (text_logits == window_logits[0]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_pooling_does_not_hide_a_logit_that_is_not_finite(value):
    manifest, logits = Manifest(base="base", text=make_settings(8), heads=HEADS), np.zeros((3, 5), np.float32)
    logits[1, 0] = value
    with pytest.raises(NotFiniteError):
        compute_probabilities(manifest, Windows(None, np.array([3])).pool_logits(manifest, logits))


def test_a_text_past_the_limit_is_flagged_and_keeps_its_end(imported_model):
    tokenizer = Tokenizer(imported_model.require_file(TOKENIZER).read_text("utf-8"), make_settings(16))
    tokens, truncated = tokenizer.encode_texts(["good " * (MAX_WINDOWED_TOKENS - 3) + end for end in ("bad", "a bad")])
    assert (tokens.lengths.tolist(), truncated) == ([MAX_WINDOWED_TOKENS] * 2, [False, True])
    assert tokens.ids[-3:].tolist() == tokenizer(["a bad"]).ids[1:].tolist()
