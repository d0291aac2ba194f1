"""Cleaning, tokenization, truncation and windows of a text with an aspect."""

from functools import cache

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.aspects import TextPair, clean_pair
from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import AspectSettings, TextSettings
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.runtime.windows import Windows

ARCHITECTURES = st.sampled_from(["distilbert", "roberta", "xlm-roberta"])
WORDS = st.lists(st.sampled_from(["food", "the", "service", "好", "!"]), min_size=1, max_size=30).map(" ".join)


@cache
def create_tokenizers(architecture, max_length=512, truncation="head"):
    stock = tiny._TOKENIZER_FACTORIES[architecture]()
    aspect = AspectSettings(column="target", separator_id=stock.sep_token_id)
    settings = TextSettings(
        tokenizer_sha256="", max_length=max_length, truncation=truncation, resegment_words=True, aspect=aspect
    )
    return Tokenizer(stock.backend_tokenizer.to_str(), settings), settings, stock


@pytest.mark.parametrize(
    ("platform", "text", "aspect", "expected"),
    [
        ("twitter", "@A lost my bag, so glad I flew @B home", "A", ("<A> lost my bag, so glad I flew home", "A")),
        ("twitter", "@A lost my bag, so glad I flew @B home", "@b", ("lost my bag, so glad I flew <B> home", "b")),
        ("twitter", "RT @USAirways: @us late", "US Airways", ("RT <USAirways>: late", "US Airways")),
        ("twitter", "@DeltaAssist thanks", "Delta", ("<DeltaAssist> thanks", "Delta")),
        ("twitter", "nice rice, bad ice, more Ice", "ice", ("nice rice, bad <ice>, more <Ice>", "ice")),
        ("twitter", "love C++ (a lot)", "C++ (a", ("love <C++ (a> lot)", "C++ (a")),
        ("twitter", "slow waiters", "service", ("slow waiters", "service")),
        ("twitter", "see it", "https://t.co/abc", ("see it", "https://t.co/abc")),
        ("weibo", "@小米 发热 @华为 流畅", "華為", ("发热 <华为> 流畅", "华为")),
    ],
)
def test_the_cleaner_keeps_and_marks_only_the_aspect(platform, text, aspect, expected):
    cleaner = Cleaner(version=2, plain_forms=True, platform=platform, simplified=platform == "weibo")
    assert clean_pair(TextPair(text, aspect), cleaner, ("<", ">")) == expected


@given(ARCHITECTURES, WORDS, WORDS)
def test_a_pair_has_the_ids_of_the_stock_tokenizer(architecture, text, aspect):
    tokenizer, _, stock = create_tokenizers(architecture, 1024)
    assert tokenizer([TextPair(text, aspect)]).ids.tolist() == stock(text, aspect).input_ids


@given(ARCHITECTURES, WORDS, st.sampled_from(["head", "head-tail", "window"]))
def test_truncation_and_every_window_keep_the_aspect(architecture, text, truncation):
    tokenizer, settings, stock = create_tokenizers(architecture, 20, truncation)
    tokens, truncated = tokenizer.encode_texts([TextPair("a", "the"), TextPair(f"{text} [SEP] </s>", "food")])
    windows = Windows.from_texts(tokens, settings)
    suffix = stock("", "food").input_ids[1:]
    for row in range(1, len(windows.tokens)):
        ids = windows.tokens[row : row + 1].flatten_ids().tolist()
        assert (ids[0], ids[-len(suffix) :]) == (stock.cls_token_id, suffix)
        assert stock.sep_token_id not in ids[: -len(suffix)]
        assert len(ids) <= 20
    assert truncated[1] == (
        create_tokenizers(architecture, 1024)[0]([TextPair(f"{text} [SEP] </s>", "food")]).lengths[0]
        > settings.max_text_tokens
    )


def test_an_oversized_aspect_leaves_room_for_the_text():
    tokenizer, _, stock = create_tokenizers("distilbert", 16)
    tokens = stock.convert_ids_to_tokens(tokenizer([TextPair("the " * 20, "and " * 20)]).ids)
    assert tokens == ["[CLS]", *["the"] * 3, "[SEP]", *["and"] * 10, "[SEP]"]


def test_a_known_aspect_does_not_hide_an_unknown_text():
    tokenizer = create_tokenizers("distilbert")[0]
    assert tokenizer.compute_unknown_fractions(tokenizer([TextPair("ฉัน", "the food service")])).tolist() == [1]


def test_a_text_without_its_aspect_is_refused():
    with pytest.raises(InputError, match="takes an aspect"):
        create_tokenizers("distilbert")[0](["good"])
