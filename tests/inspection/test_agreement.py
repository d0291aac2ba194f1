import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from sentkit.inspection.agreement import compute_fleiss_kappa, compute_weighted_kappa
from sentkit.runtime.tasks.labels import NO_LABEL

RATINGS = st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=2, max_size=30).map(np.array)


def test_fleiss_kappa_equals_a_known_value():
    # Pairs agree in 1, 1, 1/3 and 1/3 of cases, and by chance in 1/2: (2/3 - 1/2) / (1 - 1/2).
    assert compute_fleiss_kappa(np.array([[0, 0, 0], [1, 1, 1], [0, 0, 1], [0, 1, 1]])) == pytest.approx(1 / 3)


@given(RATINGS)
def test_fleiss_kappa_equals_the_formula_on_counts(ratings):
    assume(len(np.unique(ratings)) > 1)
    counts = np.stack([(ratings == label).sum(axis=1) for label in range(3)], axis=1)
    observed, chance = (((counts**2).sum(axis=1) - 3) / 6).mean(), ((counts.sum(axis=0) / ratings.size) ** 2).sum()
    assert compute_fleiss_kappa(ratings) == pytest.approx((observed - chance) / (1 - chance))


@given(RATINGS, st.integers(0, 9))
def test_fleiss_kappa_ignores_missing_labels(ratings, seed):
    assume(len(np.unique(ratings)) > 1)
    padded_ratings = np.random.default_rng(seed).permuted(
        np.pad(ratings, ((0, 0), (0, 2)), constant_values=NO_LABEL), axis=1
    )
    assert compute_fleiss_kappa(padded_ratings) == pytest.approx(compute_fleiss_kappa(ratings))


def test_fleiss_kappa_is_undefined_for_one_label():
    assert compute_fleiss_kappa(np.array([[1, 1, NO_LABEL], [1, 1, 1]])) is None


@given(RATINGS)
def test_weighted_kappa_equals_cohens_for_two_raters_and_fleiss_for_two_values(ratings):
    assume(len(np.unique(ratings[:, :2] > 0)) > 1)
    expected = cohen_kappa_score(*ratings.T[:2], labels=[0, 1, 2], weights="quadratic")
    assert compute_weighted_kappa(ratings[:, :2].astype(float)) == pytest.approx(expected)
    assert compute_weighted_kappa((ratings > 0).astype(float)) == pytest.approx(compute_fleiss_kappa(1 * (ratings > 0)))
