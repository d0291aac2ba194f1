import shutil

import pytest

from sentkit.data.stored_splits import read_stored_split
from sentkit.data.trained_texts import TrainedTexts
from sentkit.io.model_files import TRAINED_TEXTS_FILE, get_private_directory
from sentkit.modeling.storage import load_network, save_model
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import TRAIN_SAMPLE, ModelDirectory


def test_lookup_ignores_letter_case_spacing_and_aspects():
    trained_texts = TrainedTexts.from_texts(["Cold  soup", TextPair("很好吃", "味道"), "cold soup"])
    queries = [" COLD soup", "很好吃", TextPair("cold soup", "food"), "cold soups", "味道"]
    assert (len(trained_texts), trained_texts.find_rows(queries).tolist()) == (2, [True, True, True, False, False])
    assert TrainedTexts.from_texts([]).find_rows(["a"]).tolist() == [False]


def test_hashes_equal_those_in_stored_records():
    assert TrainedTexts.from_texts(["Cold soup 很好吃"]).hashes.tolist() == [0xF19877377C87B989]


def test_union_is_complete_only_if_both_sets_are():
    first, second = TrainedTexts.from_texts(["a", "b"]), TrainedTexts.from_texts(["b", "c"], is_complete=False)
    assert first.merge_with(second).find_rows("abcd").tolist() == [True, True, True, False]
    assert [first.merge_with(other).is_complete for other in (first, second)] == [True, False]
    assert not second.merge_with(first).is_complete


@pytest.mark.parametrize("is_complete", [True, False])
def test_record_is_a_private_file_with_the_stored_sample_as_fallback(exported_model, tmp_path, is_complete):
    sample, record = read_stored_split(exported_model, TRAIN_SAMPLE), TrainedTexts.from_texts(["a"], is_complete)
    arguments = exported_model.manifest, load_network(exported_model), "{}", {TRAIN_SAMPLE: sample}
    model = save_model(tmp_path / "model", *arguments, trained_texts=record)

    def load_state(model_directory: ModelDirectory):
        loaded = TrainedTexts.load(model_directory)
        return *loaded.find_rows(["a", sample.texts[0]]).tolist(), loaded.is_complete

    assert load_state(model) == (True, False, is_complete)
    path = get_private_directory(model.path) / TRAINED_TEXTS_FILE
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match=r"trained_texts\.npz is damaged"):
        TrainedTexts.load(model)
    path.unlink()
    assert load_state(model) == (False, True, False)
    shutil.rmtree(get_private_directory(model.path))
    assert load_state(model) == (False, False, False)
