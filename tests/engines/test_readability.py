import pytest
import tiny

from sentkit.data.posts import Posts
from sentkit.engines.readability import ReadabilityFilter
from sentkit.modeling.importer import import_checkpoint

NO_POSTS = Posts("", [], {})
RUSSIAN_TEXTS = [f"очень плохой сервис номер {index}" for index in range(40)]


@pytest.mark.parametrize("option", ["--calibration", "--eval"])
def test_a_file_that_the_model_cannot_read_is_rejected(cli, model, tmp_path, option):
    (tmp_path / "posts.txt").write_text("\n".join(RUSSIAN_TEXTS + tiny.SAMPLE.texts[:30]), "utf-8")
    result = cli("build-engine", model.path, "--runtime=onnxruntime", option, tmp_path / "posts.txt")
    assert (result.status, result.out) == (2, "")
    assert "cannot read 40 of the 70 texts" in result.err


def test_a_minority_of_unreadable_texts_is_dropped(exported_model):
    posts = Posts("mixed", ["", "!!!", *RUSSIAN_TEXTS, *tiny.SAMPLE.texts], {})
    assert ReadabilityFilter(exported_model, NO_POSTS).drop_unreadable_posts(posts).texts == tiny.SAMPLE.texts


def test_byte_fragments_are_unreadable_unless_the_model_was_trained_on_them(tmp_path):
    model = import_checkpoint(tiny.save_checkpoint(tmp_path / "original", "roberta"), tmp_path / "model")
    posts = Posts("mixed", ["late again 😡", "太难吃了"], {})
    assert ReadabilityFilter(model, NO_POSTS).find_readable_rows(posts) == [0]
    assert ReadabilityFilter(model, posts).find_readable_rows(posts) == [0, 1]
