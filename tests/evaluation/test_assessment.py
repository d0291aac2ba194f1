import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score

from sentkit.evaluation.assessment import assess_head
from sentkit.runtime.manifest import Head
from sentkit.runtime.tasks.labels import NO_LABEL
from sentkit.serving.evaluate_report import EvaluationReport

HEAD = Head(name="label", labels=["a", "b", "c"])


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_assess_head_equals_scikit_learn_on_the_labelled_rows(seed):
    rng = np.random.default_rng(seed)
    probabilities, (y_pred, baseline_pred) = rng.dirichlet([1, 1, 1], 80), rng.integers(3, size=(2, 80))
    y_true = rng.integers(NO_LABEL, 3, size=80)
    assessment = assess_head(HEAD, ["text"] * 80, y_true, y_pred, probabilities, baseline_pred)
    y_true, y_pred, probabilities, baseline_pred = (
        array[y_true != NO_LABEL] for array in (y_true, y_pred, probabilities, baseline_pred)
    )
    for average in ("macro", "micro", "weighted"):
        assert getattr(assessment, f"{average}_f1") == pytest.approx(f1_score(y_true, y_pred, average=average))
        assert getattr(assessment.floor, f"{average}_f1") == pytest.approx(
            f1_score(y_true, baseline_pred, average=average)
        )
    assert assessment.floor.lead_points == pytest.approx(100 * (assessment.macro_f1 - assessment.floor.macro_f1))
    assert assessment.auc == pytest.approx(roc_auc_score(y_true, probabilities, multi_class="ovr"))
    assert assessment.confusion == confusion_matrix(y_true, y_pred).tolist()
    curve = calibration_curve(y_true == y_pred, probabilities[range(len(y_true)), y_pred], n_bins=10)
    bins = np.array([(bin_.accuracy, bin_.confidence) for bin_ in assessment.reliability])
    assert bins == pytest.approx(np.transpose(curve))


def test_errors_and_calibration_use_the_confidence_of_the_predicted_label():
    probabilities = np.array([[1, 0, 0], [0.75, 0.25, 0], [0, 0.05, 0.95], [0.95, 0.05, 0]])
    assessment = assess_head(HEAD, list("wxyz"), np.array([NO_LABEL, 0, 0, 0]), np.array([0, 1, 2, 0]), probabilities)
    assert [(error.text, error.predicted, error.confidence) for error in assessment.errors] == [
        ("y", "c", 0.95),
        ("x", "b", 0.25),
    ]
    assert assessment.calibration_error == pytest.approx((0.25 + 2 * 0.45) / 3, abs=1e-4)
    assert (
        assessment.auc is assessment.to_dict()["classes"]["a"]["auc"] is None
    )  # the AUC is undefined with one true label


def test_report_page_escapes_texts_and_labels(tmp_path):
    markup = '"><script>alert(1)</script>'
    head = Head(name=markup, labels=[markup, "好"])
    assessment = assess_head(
        head, [markup, "太\ud83d"], np.array([0, 1]), np.array([1, 0]), np.array([[0.2, 0.8], [0.7, 0.3]])
    )
    EvaluationReport(markup, markup, "runner", {markup: assessment}).to_page().write_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<td>&#34;&gt;&lt;script&gt;alert(1)&lt;/script&gt;</td><td>好</td><td>0.800</td>" in page
    assert page.count("<polyline") == 3
