import shutil

import pytest
import tiny

from sentkit.data.posts import get_bundled_sample_path
from sentkit.data.settings import ReadOptions
from sentkit.engines.build import build_engine
from sentkit.engines.datasets import Datasets
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.model_directory import ModelDirectory

TEXTS = [*(f"{text} ." for text in tiny.SAMPLE.texts[:38]), "🦤🦤🦤", "good " * 200 + "."]


def write_texts(path, texts):
    path.write_text("\n".join(texts), "utf-8")
    return path


def test_build_engine_stores_a_reference_once_with_the_unreadable_posts(imported_model, tmp_path):
    assert imported_model.manifest.reference is None  # its engine was measured on the bundled sample
    path = shutil.copytree(imported_model.path, tmp_path / "model")
    for texts in (TEXTS, TEXTS[:30]):
        settings = BuildSettings("onnxruntime", "fp32", evaluation=write_texts(tmp_path / "posts.txt", texts))
        build_engine(path, settings).raise_if_refused()
    model_directory = ModelDirectory(path)
    tiny.check_reference(model_directory, TEXTS)
    assert model_directory.manifest.reference.mostly_unknown_fraction == 1 / 40
    assert model_directory.fingerprint == imported_model.fingerprint


@pytest.mark.parametrize(("evaluation_count", "expected_count"), [(25, 25), (5, 40), (0, 40)])
def test_reference_texts_are_the_evaluation_or_else_the_calibration_posts(
    imported_model, tmp_path, evaluation_count, expected_count
):
    evaluation = write_texts(tmp_path / "evaluation.txt", TEXTS[:evaluation_count]) if evaluation_count else None
    settings = BuildSettings(calibration=write_texts(tmp_path / "calibration.txt", TEXTS), evaluation=evaluation)
    assert Datasets(imported_model, settings, ReadOptions()).find_reference_texts() == TEXTS[:expected_count]


def test_reference_texts_are_never_the_bundled_sample(imported_model):
    settings = BuildSettings(calibration=get_bundled_sample_path("en"))
    assert Datasets(imported_model, settings, ReadOptions()).find_reference_texts() == []
