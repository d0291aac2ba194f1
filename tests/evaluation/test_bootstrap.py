import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from sentkit.data.posts import Posts
from sentkit.evaluation.bootstrap import estimate_score, macro_f1_difference, macro_f1_interval
from sentkit.evaluation.comparison import compare_heads
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.tasks.labels import NO_LABEL

HEAD = Head(name="label", labels=["a", "b", "c"])
MANIFEST = Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=[HEAD])


def make_noisy_labels(rng, labels, keep_probability):
    return np.where(rng.random(len(labels)) < keep_probability, labels, rng.integers(3, size=len(labels)))


def compute_macro_f1(y_true, y_pred):
    """Return the macro-F1 over three labels for each row of two [samples, texts] arrays."""
    masks = [(y_true == label_id, y_pred == label_id) for label_id in range(3)]
    return np.mean([2 * (true & pred).sum(1) / (true.sum(1) + pred.sum(1)) for true, pred in masks], axis=0)


def test_interval_equals_a_naive_bootstrap_of_the_labelled_texts():
    rng = np.random.default_rng(1)
    y_true, samples = rng.integers(3, size=600), rng.integers(600, size=(5000, 600))
    y_pred = make_noisy_labels(rng, y_true, 0.7)
    estimate = macro_f1_interval(np.append(y_true, NO_LABEL), np.append(y_pred, 0))
    expected = np.percentile(compute_macro_f1(y_true[samples], y_pred[samples]), [2.5, 97.5])
    assert estimate.value == pytest.approx(f1_score(y_true, y_pred, average="macro"))
    assert estimate.get_bounds() == pytest.approx(expected, abs=0.003)  # a 90% interval is off by 0.005


def test_drop_interval_equals_a_naive_paired_bootstrap():
    rng = np.random.default_rng(1)
    y_true, samples = rng.integers(3, size=600), rng.integers(600, size=(5000, 600))
    reference_pred = make_noisy_labels(rng, y_true, 0.7)
    predictions = reference_pred, make_noisy_labels(rng, reference_pred, 0.9)
    posts = Posts("", [""] * 600, {"label": [HEAD.labels[label_id] for label_id in y_true]})
    comparison = compare_heads(MANIFEST, posts, *(np.eye(3)[y_pred] for y_pred in predictions))["label"]
    reference_score, score = (f1_score(y_true, y_pred, average="macro") for y_pred in predictions)
    assert comparison.drop_points == pytest.approx(100 * (reference_score - score))
    assert np.mean(list(comparison.class_drop_points.values())) == pytest.approx(comparison.drop_points)
    reference_scores, scores = (compute_macro_f1(y_true[samples], y_pred[samples]) for y_pred in predictions)
    expected = np.percentile(100 * (reference_scores - scores), [2.5, 97.5])
    assert comparison.drop_interval == pytest.approx(expected, abs=0.2)  # a 90% interval is off by 0.3


@settings(max_examples=8)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2), min_size=1, max_size=20))
def test_interval_has_positive_width_for_perfect_or_equal_predictions(rows):
    y_true, y_pred = np.array(rows).T
    perfect, equal = macro_f1_interval(y_true, y_true), macro_f1_difference(y_true, y_pred, y_pred)
    assert perfect.low < perfect.value == perfect.high == 1
    assert equal.low < equal.value == 0 < equal.high


def test_no_changed_label_in_n_texts_bounds_the_difference_near_3_over_n():
    y_true = np.arange(600) % 3
    estimate = estimate_score("multiclass", "accuracy", y_true, y_true, y_true)
    assert estimate.get_bounds(600) == pytest.approx((-3, 3), abs=1.1)


def test_interval_rejects_texts_without_labels():
    with pytest.raises(InputError, match="No text has a label"):
        macro_f1_interval(np.array([NO_LABEL]), np.array([0]))
