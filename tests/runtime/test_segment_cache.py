import json
import string

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from sentkit.runtime import segment_cache
from sentkit.runtime import tokenizer as text_tokenizer
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.model_directory import TOKENIZER
from sentkit.runtime.segment_cache import SegmentCache

SPECIAL_TOKENS = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = "abeAσςΣé好吃\u9fff\u4dff\ua000\u3400。の"
PIECES = [*LETTERS, *string.punctuation, "ab", "abe", "好吃", "a.b", "♡", "a b"]
FRAGMENTS = [*PIECES, *SPECIAL_TOKENS, *" \t\n\0\x01\x1c\x7f\x85\xa0\u0301\u0327\u200b\u3000\ufffd😀İ坏", "a" * 20]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(exclude_categories=["Cs"]), max_size=30).map("".join)


def make_tokenizer(added_tokens=(), **normalizer_options):
    tokens = [*SPECIAL_TOKENS, *PIECES, *(f"##{piece}" for piece in PIECES if piece != "♡")]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=30))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizer_options)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(list(added_tokens))
    return tokenizer


@settings(max_examples=200)
@given(
    st.lists(TEXTS, max_size=6),
    st.fixed_dictionaries(dict.fromkeys(["lowercase", "clean_text", "strip_accents"], st.booleans())),
    st.lists(st.sampled_from([*"😀坏A` ", "a.b", "好吃", "a b"]), unique=True, max_size=3),
    st.booleans(),
    st.booleans(),
)
@example([f"a{fragment}b" for fragment in FRAGMENTS], {}, [], False, False)
@example([f"a{fragment}b" for fragment in FRAGMENTS], {}, [" ", "好吃"], True, True)
def test_cached_ids_equal_those_of_the_stock_tokenizer(texts, normalizer_options, contents, parse_special, resegment):
    added_tokens = [AddedToken(content, normalized=False) for content in contents]
    definition = make_tokenizer(added_tokens, **normalizer_options).to_str()
    text_settings = TextSettings(
        tokenizer_sha256="", max_length=24, parse_special_tokens=parse_special, resegment_words=resegment
    )
    cached, stock = (text_tokenizer.Tokenizer(definition, text_settings) for _ in range(2))
    assert cached._segment_cache is not None
    stock._segment_cache = None
    (tokens, truncated), (expected_tokens, expected_truncated) = cached.encode_texts(texts), stock.encode_texts(texts)
    assert tokens.ids.tolist() == expected_tokens.ids.tolist()
    assert (tokens.lengths.tolist(), truncated) == (expected_tokens.lengths.tolist(), expected_truncated)


@pytest.mark.parametrize(
    "update",
    [
        pytest.param({"normalizer": None}, id="no-normalizer"),
        pytest.param({"pre_tokenizer": {"type": "WhitespaceSplit"}}, id="other-pre-tokenizer"),
        pytest.param({"post_processor": None}, id="no-special-tokens"),
    ],
)
def test_another_pipeline_gets_no_cache(update):
    definition = json.loads(make_tokenizer().to_str()) | update
    assert SegmentCache.from_tokenizer(Tokenizer.from_str(json.dumps(definition))) is None


def test_a_tokenizer_whose_segments_depend_on_their_context_gets_no_cache():
    for tokenizer in (
        make_tokenizer(handle_chinese_chars=False),
        make_tokenizer([AddedToken("A.B", normalized=True)]),
        make_tokenizer([AddedToken("坏", normalized=False, single_word=True)]),
    ):
        assert SegmentCache.from_tokenizer(tokenizer) is None


def test_a_trained_model_gets_a_cache(exported_model):
    assert SegmentCache.from_tokenizer(Tokenizer.from_file(str(exported_model.require_file(TOKENIZER)))) is not None


def test_the_cache_is_bounded_in_segment_count_and_length(monkeypatch):
    monkeypatch.setattr(segment_cache, "_MAX_SEGMENT_COUNT", 4)
    tokenizer, text = make_tokenizer(), " ".join("a" * length for length in range(1, 30))
    cache = SegmentCache(tokenizer)
    assert cache.encode_text(text) == tokenizer.encode(text).ids
    assert 0 < len(cache) <= 4
    assert max(map(len, cache)) == segment_cache._MAX_SEGMENT_LENGTH
