import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.errors import NotFiniteError
from sentkit.runtime.postprocess import compute_probabilities, predict_labels
from sentkit.runtime.tokenizer import Tokenizer


def test_cleaner_converts_full_width_and_typographic_forms_to_ascii():
    assert Cleaner(plain_forms=True, lowercase=True)("ＯＫ，“好”…") == 'ok,"好"...'


@given(st.text(st.characters(exclude_categories=())))
def test_cleaner_is_idempotent_and_returns_valid_utf8(text):
    cleaner = Cleaner(plain_forms=True, lowercase=True)
    assert cleaner(cleaner(text)) == cleaner(text).encode().decode()


def test_tokenizer_of_a_trained_model_does_not_parse_special_tokens(exported_model):
    cls_id, *content_ids, sep_id = Tokenizer.from_directory(exported_model)(["a [SEP] b [CLS]"]).flatten_ids()
    assert sep_id not in content_ids
    assert cls_id not in content_ids


def test_tokenizer_gives_the_same_ids_across_chunks(exported_model):
    tokenizer = Tokenizer.from_directory(exported_model)
    texts = ["good", "", "好吃 " * 200, "lone surrogate \ud83d"]
    tokens = tokenizer(texts * 600)
    assert tokens.flatten_ids().tolist() == tokenizer(texts).flatten_ids().tolist() * 600
    assert tokens.lengths.max() == exported_model.manifest.text.max_length


def test_postprocessing_applies_a_separate_softmax_to_each_head(exported_model):
    probabilities = compute_probabilities(exported_model.manifest, np.array([[1000.0, 1000.0, -3.0, 50.0]]))
    np.testing.assert_allclose(probabilities, [[0.5, 0.5, 0, 1]], atol=1e-6)
    assert predict_labels(exported_model.manifest, probabilities) == [("negative", '英文 "en"')]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_compute_probabilities_rejects_a_logit_that_is_not_finite(exported_model, value):
    with pytest.raises(NotFiniteError):
        compute_probabilities(exported_model.manifest, np.array([[0, value, 0, 0]]))
