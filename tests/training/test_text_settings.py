"""The tokenizer and the length limit that `prepare_text` gives a new model."""

import copy

import pytest
import tokenizers
import transformers

from sentkit.data.posts import Posts
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.runtime.manifest import Head, TextSettings
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe
from sentkit.training.text import prepare_text

WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "tasty", "ha", "##ha", "☆", "é", "##é", *"tasy"]


@pytest.fixture(scope="module")
def checkpoint(base):
    return Checkpoint(base)


def replace_tokenizer(checkpoint, tokenizer):
    variant = copy.copy(checkpoint)
    variant.tokenizer, variant.tokenizer_json, variant.max_length = tokenizer, tokenizer.backend_tokenizer.to_str(), 150
    return variant


def tokenize_text(definition, settings, text):
    ids = Tokenizer(definition, settings)(["", text])[1:].flatten_ids().tolist()
    return list(map(tokenizers.Tokenizer.from_str(definition).id_to_token, ids[1:-1]))


@pytest.mark.parametrize("cleaner", ["twitter", "none"])
def test_new_model_keeps_a_word_that_wordpiece_maps_to_unknown(checkpoint, cleaner):
    vocabulary = {token: token_id for token_id, token in enumerate(WORD_PIECES)}
    variant = replace_tokenizer(checkpoint, transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False))
    definition, settings = prepare_text(variant, ["tasty 囧"], Recipe(cleaner=cleaner))
    expected_tokens = {
        "tasty🇫🇷": ["tasty", "[UNK]"],
        "♤tasty☆": ["[UNK]", "tasty", "☆"],
        "Tastyé♤ 囧": ["tasty", "##é", "[UNK]", "[UNK]" if cleaner == "none" else "囧"],
        "ha" * 51: ["ha", *["##ha"] * 49, "ha"],
        "[PAD]": ["[UNK]"] * 3,
    }
    assert {text: tokenize_text(definition, settings, text) for text in expected_tokens} == expected_tokens
    assert tokenize_text(definition, TextSettings(tokenizer_sha256="", max_length=9), "tasty☆") == ["[UNK]"]


@pytest.mark.parametrize(("cleaner", "missing"), [("twitter", " /"), ("none", " ")])
def test_new_model_keeps_a_typed_sentencepiece_special_token_as_text(checkpoint, cleaner, missing):
    special_tokens, text = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "<s>ok</s> <pad> <mask><unk>"
    pieces = [(token, 0.0) for token in special_tokens] + [
        (char, -1.0) for char in sorted(set(text) - set(missing) | {"▁"})
    ]
    variant = replace_tokenizer(checkpoint, transformers.XLMRobertaTokenizer(vocab=pieces))
    definition, settings = prepare_text(variant, [text], Recipe(cleaner=cleaner))
    assert [token for token in tokenize_text(definition, settings, text) if token != "▁"] == list(text.replace(" ", ""))
    assert "</s>" in tokenize_text(definition, TextSettings(tokenizer_sha256="", max_length=64), text)


@pytest.mark.parametrize(
    ("long_count", "word_count", "max_length", "expected"),
    [(4, 300, None, 192), (10, 300, None, 320), (10, 600, None, 500), (10, 300, 50, 50)],
)
def test_default_max_length_fits_95_percent_of_the_posts(checkpoint, long_count, word_count, max_length, expected):
    variant = copy.copy(checkpoint)
    variant.max_length = 500
    texts = ["the " * word_count] * long_count + ["the"] * (100 - long_count)
    assert prepare_text(variant, texts, Recipe(cleaner="none", max_length=max_length))[1].max_length == expected


@pytest.mark.parametrize(
    ("word_count", "settings", "expected"),
    [
        (50, {"max_length": 16}, "truncated to 16 tokens. Set max_length=64 to truncate 0%."),
        (50, {"max_length": 64}, None),
        (200, {}, 'truncated to 96 tokens. That is the encoder\'s limit. Set truncation="window"'),
        (
            200,
            {"truncation": "head-tail"},
            'truncated to 96 tokens. That is the encoder\'s limit. Set truncation="window"',
        ),
        (200, {"truncation": "window"}, None),
        (5000, {"truncation": "window"}, "truncated to 4096 tokens. That is the limit for windows. Split them"),
    ],
)
def test_training_reports_the_truncated_fraction_and_the_fix(caplog, base, word_count, settings, expected):
    posts = Posts("posts", ["the " * word_count] * 3 + ["the"], {})
    FineTuning(posts, HeadPlan((Head(name="label", labels=("a", "b")),)), Recipe(base=base, cleaner="none", **settings))
    assert f"75% of the training posts are {expected}" in caplog.text if expected else "truncated" not in caplog.text
