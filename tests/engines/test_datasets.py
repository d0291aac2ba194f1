import pytest
import tiny

from sentkit.data.settings import ReadOptions
from sentkit.engines.datasets import Datasets
from sentkit.engines.settings import BuildSettings
from sentkit.io.model_files import PRIVATE_ID_FILE
from sentkit.runtime.errors import ParameterError


@pytest.fixture
def text_file(tmp_path):
    """The texts of `posts_file` with no labels, in a form that is equal only after cleaning."""
    (tmp_path / "posts.txt").write_text("\n".join(tiny.SAMPLE.texts).upper().replace(",", "，"), encoding="utf-8")
    return tmp_path / "posts.txt"


@pytest.mark.parametrize("has_stored_splits", [True, False])
@pytest.mark.parametrize("file_settings", [("calibration",), ("evaluation",), ("calibration", "evaluation")])
def test_evaluation_and_tuning_posts_are_disjoint(model, text_file, posts_file, has_stored_splits, file_settings):
    if not has_stored_splits:
        (model.path / PRIVATE_ID_FILE).unlink()
    files = {name: {"calibration": text_file, "evaluation": posts_file}[name] for name in file_settings}
    datasets = Datasets(model, BuildSettings(calibration_texts=50, **files), ReadOptions())
    evaluation, tuning = datasets.split_evaluation_and_tuning()
    assert len(tuning.calibration) == 50
    assert len(evaluation) >= 20

    def normalize_texts(posts):
        return {text.lower().replace("，", ",") for text in posts.texts}

    assert not normalize_texts(evaluation) & (normalize_texts(tuning.calibration) | normalize_texts(tuning.selection))


def test_datasets_default_to_the_stored_splits(model):
    evaluation, tuning = Datasets(model, BuildSettings(), ReadOptions()).split_evaluation_and_tuning()
    assert (len(evaluation), len(tuning.calibration), list(evaluation.labels)) == (20, 180, ["label", "语言"])


def test_int8_without_posts_requires_calibration_posts(model):
    (model.path / PRIVATE_ID_FILE).unlink()
    with pytest.raises(ParameterError, match=r'precision="int8" needs .* Pass them as calibration'):
        Datasets(model, BuildSettings(), ReadOptions()).split_evaluation_and_tuning()


def test_a_calibration_file_may_have_other_labels_or_lack_the_label_column(model, tmp_path, posts_file):
    (tmp_path / "other.csv").write_text(
        "text,label\n" + "".join(f"{'good ' * count},neutral\n" for count in range(1, 10))
    )
    for options in (ReadOptions(), ReadOptions(label_columns=["label", "语言"])):
        settings = BuildSettings(calibration=tmp_path / "other.csv", evaluation=posts_file)
        assert len(Datasets(model, settings, options).split_evaluation_and_tuning()[1].calibration) == 9
