"""`MulticlassTask` and its evaluator against SciPy and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn import metrics

from sentkit.evaluation.tasks.multiclass import (
    MulticlassEvaluator,
    compute_log_loss,
    compute_soft_score,
    convert_offsets,
)
from sentkit.runtime.manifest import Head
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.labels import NO_LABEL, UNKNOWN_LABEL

few_examples = settings(max_examples=20)


@st.composite
def draw_samples(draw):
    """Return a calibrated task, logits, y_true and two predictions. With few texts, some labels do not occur."""
    label_count, text_count = draw(st.integers(2, 6)), draw(st.integers(1, 30))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    head = Head(
        name="label",
        labels=tuple("abcdef"[:label_count]),
        temperature=rng.uniform(0.3, 3),
        thresholds=tuple(rng.uniform(0.05, 1, label_count)) if draw(st.booleans()) else None,
    )
    logits = rng.normal(0, 2, (text_count, label_count))
    y_true, *predictions = rng.integers(label_count, size=(3, text_count))
    return create_task(head), logits, y_true, predictions


@given(draw_samples(), st.sampled_from([1, 1000]))
def test_compute_probabilities_is_the_softmax_at_the_temperature(sample, scale):
    task, logits, _, _ = sample
    logits = scale * logits
    assert_allclose(task.compute_probabilities(logits), special.softmax(logits / task.head.temperature, 1), atol=1e-12)
    uncalibrated = create_task(task.head, calibrated=False)
    assert_allclose(uncalibrated.compute_probabilities(logits), special.softmax(logits, 1), atol=1e-12)
    assert_array_equal(uncalibrated.predict_targets(special.softmax(logits, 1)), logits.argmax(1))


@given(draw_samples())
def test_thresholds_from_offsets_predict_as_the_offset_logits_do(sample):
    task, logits, _, _ = sample
    offsets = logits[-1, ::-1]
    task = create_task(task.head.model_copy(update={"thresholds": convert_offsets(offsets)}))
    expected = (logits[:-1] / task.head.temperature + offsets).argmax(1)
    assert_array_equal(task.predict_targets(task.compute_probabilities(logits[:-1])), expected)


@given(draw_samples(), st.sampled_from([1, 5]))
def test_compute_log_odds_is_exact_for_confident_predictions_too(sample, scale):
    task, logits, (label_id, *_), _ = sample
    logits = np.clip(scale * logits, -30, 30)
    expected = logits[:, label_id] - special.logsumexp(np.delete(logits, label_id, 1), 1)
    assert_allclose(task.compute_log_odds(special.softmax(logits, 1).astype(np.float32), label_id), expected, atol=1e-4)


@given(draw_samples(), st.sampled_from([1, 1000]))
def test_compute_log_loss_is_the_summed_cross_entropy(sample, scale):
    _, logits, y_true, _ = sample
    expected = -np.take_along_axis(special.log_softmax(scale * logits, 1), y_true[:, None], 1).sum()
    assert compute_log_loss(scale * logits, y_true) == pytest.approx(expected, abs=1e-9)


@few_examples
@given(draw_samples())
def test_compute_metrics_matches_scikit_learn(sample):
    task, _, y_true, (y_pred, _) = sample
    scores = task.compute_metrics(y_true, y_pred)
    for average in ("macro", "micro", "weighted"):
        assert getattr(scores, f"{average}_f1") == pytest.approx(metrics.f1_score(y_true, y_pred, average=average))
    assert (scores.accuracy, scores.texts) == pytest.approx((metrics.accuracy_score(y_true, y_pred), len(y_true)))
    assert tuple(scores.classes) == task.head.labels
    assert_allclose(
        np.transpose([(row.precision, row.recall, row.f1, row.support) for row in scores.classes.values()]),
        metrics.precision_recall_fscore_support(y_true, y_pred, labels=range(len(scores.classes)), zero_division=0),
    )


@few_examples
@given(draw_samples())
def test_compute_label_scores_is_the_f1_of_each_label_that_occurs_for_any_predictor(sample):
    task, _, y_true, predictions = sample
    label_ids, scores = (
        np.unique([y_true, *predictions]),
        MulticlassEvaluator(task.head).compute_label_scores(y_true, predictions),
    )
    assert list(scores) == task.format_labels(label_ids)
    expected = [metrics.f1_score(y_true, y, labels=label_ids, average=None, zero_division=0) for y in predictions]
    assert_allclose(np.transpose(list(scores.values())), expected)


@few_examples
@given(draw_samples())
def test_score_samples_matches_scikit_learn_on_the_resampled_texts(sample):
    _, _, y_true, predictions = sample
    outcomes = np.stack([y_true, *predictions])
    counts = np.random.default_rng(0).multinomial(len(y_true), np.full(len(y_true), 1 / len(y_true)), size=2)
    f1, accuracy = (
        MulticlassEvaluator.score_samples(outcomes, counts.astype(float), metric) for metric in ("macro_f1", "accuracy")
    )
    for index, sample_counts in enumerate(counts):
        y_resampled, *y_preds = resampled = np.repeat(outcomes, sample_counts, axis=1)
        options = {"labels": np.unique(resampled), "average": "macro", "zero_division": 0}
        assert_allclose(f1[:, index], [metrics.f1_score(y_resampled, y_pred, **options) for y_pred in y_preds])
        assert_allclose(accuracy[:, index], [np.mean(y_resampled == y_pred) for y_pred in y_preds])


@given(draw_samples())
def test_gradient_of_the_soft_score_matches_finite_differences(sample):
    _, logits, y_true, _ = sample
    expected = optimize.approx_fprime(
        np.zeros(logits.shape[1]), lambda offsets: compute_soft_score(logits + offsets, y_true)[0]
    )
    assert_allclose(compute_soft_score(logits, y_true)[1], expected, atol=1e-6)


@few_examples
@given(draw_samples())
def test_soft_score_of_saturated_logits_is_the_macro_f1_of_the_true_labels(sample):
    _, logits, y_true, (y_pred, _) = sample
    score, _ = compute_soft_score(100 * np.eye(logits.shape[1])[y_pred], y_true)
    assert score == pytest.approx(metrics.f1_score(y_true, y_pred, labels=np.unique(y_true), average="macro"))


@given(draw_samples())
def test_smooth_decisions_is_a_softmax_of_the_decision_scores_at_the_median_margin(sample):
    task, logits, _, _ = sample
    logits = np.stack([logits, 2 * logits[::-1]])
    scores = special.log_softmax(logits / task.head.temperature, 2) - np.log(task.head.thresholds or 1)
    margin = np.median(np.diff(np.sort(scores[0], 1), axis=1)[:, -1])
    decisions = MulticlassEvaluator(task.head).smooth_decisions(logits, 0.5)
    assert_allclose(decisions, special.softmax(scores / (0.5 * margin), 2), atol=1e-9)
    assert_array_equal(decisions.argmax(2), task.predict_targets(task.compute_probabilities(logits)))


def test_parse_labels_accepts_every_spelling_and_marks_empty_and_unknown_cells():
    task = create_task(Head(name="label", labels=("Very good", "1", "差")))
    cells = ["very  GOOD.", "1.0", "１", "差。", " ", "10", "good"]
    assert task.parse_labels(cells).tolist() == [0, 1, 1, 2, NO_LABEL, UNKNOWN_LABEL, UNKNOWN_LABEL]
