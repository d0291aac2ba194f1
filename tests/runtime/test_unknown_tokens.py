import numpy as np
import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import sentkit
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.runtime.unknown_tokens import MAX_UNKNOWN_FRACTION
from sentkit_client import ModelInfo, results


def make_wordpiece_tokenizer(ideographs="", added_tokens=""):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "!", *ideographs, *map(str, range(200))]
    stock = transformers.BertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)})
    stock.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added_tokens])
    settings = TextSettings(tokenizer_sha256="", max_length=64, parse_special_tokens=True)
    return Tokenizer(stock.backend_tokenizer.to_str(), settings)


def compute_fractions(tokenizer, *texts):
    return tokenizer.compute_unknown_fractions(tokenizer(texts)).tolist()


TOKENIZER = make_wordpiece_tokenizer()


@given(st.lists(st.lists(st.sampled_from(["good", "!", "😍", "плохо", "[SEP]"]), max_size=9), min_size=1, max_size=6))
def test_fractions_count_unknown_among_ordinary_tokens_in_a_batch_and_in_a_view_of_it(texts):
    unknown_counts = [words.count("😍") + words.count("плохо") for words in texts]
    expected = np.array(unknown_counts) / [max(1, len(words) - words.count("[SEP]")) for words in texts]
    tokens = TOKENIZER([" ".join(words) for words in texts])
    for batch, order in ((tokens, 1), (tokens[::-1], -1)):
        fractions = TOKENIZER.compute_unknown_fractions(batch)
        assert fractions.dtype == np.float32
        np.testing.assert_allclose(fractions, expected[::order], rtol=1e-6)


def test_an_empty_batch_has_no_fractions():
    assert compute_fractions(TOKENIZER) == []


def test_ideographs_are_unknown_only_in_a_vocabulary_that_has_too_few_for_chinese():
    assert compute_fractions(make_wordpiece_tokenizer("下大"), "下大雨!") == [0.75]
    assert compute_fractions(make_wordpiece_tokenizer("下大", added_tokens="雨"), "下大雨!") == [0.5]
    assert compute_fractions(make_wordpiece_tokenizer("下大一二三四五六七八九十"), "下大雨!") == [0.25]


@pytest.mark.parametrize(("architecture", "expected"), [("xlm-roberta", [1, 0]), ("roberta", [0, 0])])
def test_a_sentencepiece_space_is_not_counted_and_bytes_are_never_unknown(tmp_path, architecture, expected):
    checkpoint = Checkpoint(tiny.save_checkpoint(tmp_path, architecture))
    tokenizer = Tokenizer(checkpoint.tokenizer_json, checkpoint.make_text_settings(None))
    assert compute_fractions(tokenizer, "🦤🦤 🦤", "good") == expected


def test_a_result_is_uncertain_if_over_half_of_its_tokens_are_unknown():
    assert results.MAX_UNKNOWN_FRACTION == MAX_UNKNOWN_FRACTION
    info, rows = ModelInfo({"label": ("a", "b")}, "r1", 64, 100), ([["a"]] * 2, [[0.99, 0.01]] * 2, [False] * 2, 0)
    half, most = info.build_results(*rows, [0.5, 0.51])
    assert (half.uncertain, most.uncertain, most.heads["label"].uncertain) == (False, True, True)
    assert [(result.unknown_token_fraction, result.uncertain) for result in info.build_results(*rows)] == [
        (0, False)
    ] * 2


def test_every_output_of_predict_reports_a_text_of_unknown_tokens(cli, imported_model, tmp_path):
    texts, warning = ["good", "🦤🦤🦤"], "1 text is mostly unknown tokens"
    (tmp_path / "posts.txt").write_text("\n".join(texts), "utf-8")
    with sentkit.load_model(imported_model.path) as model:
        frame = model.predict_frame([{"text": text} for text in texts], details=True)
    for source in (texts, ["--input", tmp_path / "posts.txt"]):
        result = cli("predict", *source, "--model", imported_model.path, "--json")
        assert warning in result.err
        for rows in (frame, result.json()):
            assert [(row["unknown_token_fraction"], row["uncertain"]) for row in rows] == [(0, False), (1, True)]
    assert "unknown" not in cli("predict", "good", "--model", imported_model.path).err
