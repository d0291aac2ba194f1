from bisect import bisect_left

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.stored_splits import read_stored_split
from sentkit.runtime.distributions import CONFIDENCE_BOUNDS, count_predictions, count_texts
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.model_directory import VALID_SPLIT
from sentkit.runtime.postprocess import compute_probabilities, predict_targets

MANIFEST = Manifest(
    base="base",
    text=TextSettings(tokenizer_sha256="", max_length=8),
    heads=(Head(name="a", labels=("x", "y"), thresholds=(0.1, 0.9)), Head(name="b", labels=("x", "y", "z"))),
)


@given(st.lists(st.lists(st.integers(-4, 4), min_size=5, max_size=5), min_size=1, max_size=20))
def test_count_predictions_matches_a_loop_over_the_texts(logits):
    probabilities = compute_probabilities(MANIFEST, np.array(logits, np.float32))
    label_ids = predict_targets(MANIFEST, probabilities)
    counts = count_predictions(MANIFEST, probabilities)
    for head_counts, column, first_label, label_count in zip(counts, label_ids.T.tolist(), (0, 2), (2, 3), strict=True):
        confidences = [row[first_label + label_id] for row, label_id in zip(probabilities, column, strict=True)]
        buckets = [bisect_left(np.float32(CONFIDENCE_BOUNDS), confidence) for confidence in confidences]
        assert list(head_counts.label_counts.values()) == list(map(column.count, range(label_count)))
        assert head_counts.confidence_counts.tolist() == list(map(buckets.count, range(len(CONFIDENCE_BOUNDS) + 1)))
        assert head_counts.confidence_sum == pytest.approx(sum(confidences), abs=1e-4)


def test_count_texts_counts_truncated_and_mostly_unknown_texts():
    assert count_texts([True, False, True, False], np.float32([0, 0.5, 0.75, 0])) == (4, 2, 1, 1.25)
    assert count_texts([False], np.float32([0])) == (1, 0, 0, 0)


def test_train_stores_the_distributions_of_its_validation_posts(exported_model):
    tiny.check_reference(exported_model, read_stored_split(exported_model, VALID_SPLIT).texts)
