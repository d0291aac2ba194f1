import numpy as np
import pytest

from sentkit.runtime.manifest import Head
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tasks import create_task
from sentkit.training.assessment import Assessment
from sentkit.training.report import TrainingReport


def test_model_that_learned_nothing_is_saved_and_exits_1(cli, tmp_path, base, posts_file):
    command = ["train", posts_file, "--valid", posts_file, "--base", base, "--epochs=1", "--batch-size=200"]
    result = cli(*command, "--cleaner=none", "--learning-rate=1e-9", "--out", tmp_path / "model")
    assert result.status == 1
    assert 'The head "label" gives every post the same label' in result.err
    assert 'The head "label" is below the TF-IDF baseline: macro-F1 0.3333' in result.err
    assert "--no-check" in result.err
    assert not TrainingReport.from_directory(ModelDirectory(tmp_path / "model")).passed


def test_trained_model_passes(exported_model):
    assert TrainingReport.from_directory(exported_model).passed


@pytest.mark.parametrize(("error_count", "expected"), [(0, (0, 0)), (1, (0, 1)), (30, (1, 0))])
def test_drop_is_a_failure_only_beyond_chance(error_count, expected):
    y_true, assessment = np.arange(100) % 2, Assessment(baseline_score=1.0)
    y_pred = np.where(np.arange(100) < error_count, 1 - y_true, y_true)
    assessment.check_score(create_task(Head(name="label", labels=("a", "b"))), y_true, y_pred, y_true, "the base")
    assert (len(assessment.failures), len(assessment.warnings)) == expected
