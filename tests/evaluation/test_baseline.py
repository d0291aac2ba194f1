import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC
from tiny import SAMPLE

from sentkit.evaluation.floor import BASELINE_FILE, Floor, _extract_terms, _sample_rows
from sentkit.io.manifest import write_manifest
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.runtime.tasks.labels import NO_LABEL

HEADS = (Head(name="label", labels=["negative", "positive"]), Head(name="kind", labels=["unused", "a", "b", "c"]))
TARGETS = SAMPLE.encode_targets(HEADS)
TARGETS[::2, 1] = [1 + len(text) % 3 for text in SAMPLE.texts[::2]]


@pytest.fixture
def model_directory(tmp_path):
    write_manifest(
        Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=HEADS), tmp_path / MANIFEST
    )
    return ModelDirectory(tmp_path)


def test_saved_baseline_equals_a_scikit_learn_pipeline(model_directory):
    Floor.fit(SAMPLE.texts[:180], TARGETS[:180], HEADS).save(model_directory.path)
    vectorizer = TfidfVectorizer(analyzer=_extract_terms, min_df=2, sublinear_tf=True).fit(SAMPLE.texts[:180])
    features = vectorizer.transform(SAMPLE.texts)
    baseline = Floor.load(model_directory)
    assert baseline.terms == vectorizer.get_feature_names_out().tolist()
    # The first label of a binary head, and a label without posts, have no SVM coefficients.
    head_weights = baseline.weights[:, 1:2], baseline.weights[:, 3:]
    for y_true, y_pred, weights in zip(TARGETS.T, baseline.predict(SAMPLE.texts).T, head_weights, strict=True):
        rows = np.flatnonzero(y_true[:180] != NO_LABEL)
        svm = LinearSVC(C=0.3, class_weight="balanced").fit(features[rows], y_true[rows])
        assert (y_pred == svm.predict(features)).mean() >= 0.99
        assert weights == pytest.approx(np.vstack([svm.coef_.T, svm.intercept_]), abs=0.003)


def test_extract_terms_stays_compatible_with_saved_baselines():
    assert _extract_terms("Ｎot 好吃") == ["not", "好", "吃", "not 好", "好 吃", "not 好 吃", "#<not", "#not>"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text(max_size=8), st.integers(NO_LABEL, 3)), min_size=1, max_size=8))
def test_baseline_predicts_only_labels_of_its_training_posts(posts):
    texts, labels = zip(*posts, strict=True)
    y_pred = Floor.fit(texts, np.array(labels)[:, None], HEADS[1:]).predict([*texts, "", "\ud83d"])
    assert set(y_pred.ravel()) <= (set(labels) - {NO_LABEL} or {0})


@pytest.mark.parametrize("length", [5, 5000])
def test_sample_rows_limits_a_million_posts_and_keeps_a_rare_label(length):
    targets = np.zeros((1_000_000, 1), int)
    targets[123] = 1
    rows = _sample_rows(["x" * length] * len(targets), targets)
    assert len(set(rows)) == len(rows) == {5: 100_000, 5000: 5000}[length]
    assert 123 in rows


def test_load_returns_none_for_no_baseline_and_rejects_a_damaged_one(model_directory):
    assert Floor.load(model_directory) is None
    Floor.fit(SAMPLE.texts, TARGETS[:, :1], HEADS[:1]).save(model_directory.path)
    mismatched_content = (model_directory.path / BASELINE_FILE).read_bytes()
    for content in (mismatched_content, mismatched_content[:500], b"", b"text"):
        (model_directory.path / BASELINE_FILE).write_bytes(content)
        with pytest.raises(InputError, match="delete it"):
            Floor.load(model_directory)
