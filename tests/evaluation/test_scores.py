import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score

from sentkit.data.posts import Posts
from sentkit.evaluation.comparison import Flip, compare_heads
from sentkit.evaluation.metrics import score_heads
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.tasks.labels import NO_LABEL

HEAD = Head(name="label", labels=["a", "b", "c"])
MANIFEST = Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=[HEAD])
OUTCOMES = st.lists(st.tuples(*[st.integers(0, 2)] * 2), min_size=1, max_size=40).map(lambda rows: np.array(rows).T)


@given(OUTCOMES)
def test_score_heads_equals_scikit_learn_on_the_labelled_rows(outcomes):
    y_true, y_pred = outcomes
    scores = score_heads([HEAD], np.append(y_true, NO_LABEL)[:, None], np.append(y_pred, 0)[:, None])[HEAD.name]
    assert scores.macro_f1 == pytest.approx(f1_score(y_true, y_pred, average="macro"))
    assert scores.accuracy == pytest.approx(accuracy_score(y_true, y_pred))
    for name, metric in (("precision", precision_score), ("recall", recall_score)):
        expected = metric(y_true, y_pred, labels=[0, 1, 2], average=None, zero_division=0)
        assert [getattr(label_scores, name) for label_scores in scores.classes.values()] == pytest.approx(expected)


def test_compare_heads_reports_agreement_and_flips_without_labels():
    posts = Posts("", [f"text {row}" for row in range(4)], {})
    comparison = compare_heads(MANIFEST, posts, np.eye(3)[[0, 1, 2, 2]], np.eye(3)[[0, 1, 2, 0]])["label"]
    assert (comparison.agreement, comparison.drop_points, comparison.largest_probability_change) == (0.75, None, 1)
    assert comparison.flips == [Flip("text 3", reference="c", engine="a", truth=None, probability_change=1)]
