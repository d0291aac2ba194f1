"""The tests for a rise in a topic's negative share or volume. docs/alerts.md gives the reasons for the constants."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from sentkit.monitor.baseline import Floats, Mask, compute_weighted_median, fit_baseline, sum_rows

Metric = Literal["negative_share", "volume"]
Reference = Literal["history", "other_posts"]

_SHARE_DEVIATION = 0.08  # between windows, on the arcsine scale: 4 points at a share of 50%
_VOLUME_DEVIATION = 0.4  # between windows, of the logarithm
_SIGNIFICANCE_LEVELS: dict[Metric, float] = {"negative_share": 0.05, "volume": 0.005}
_MAX_UNCORRECTED_TOPICS = 10
_MIN_SHARE_EFFECT = 0.25  # Cohen's h
_MIN_NEW_TOPIC_EFFECT = 0.5  # Cohen's h. Topics differ from each other more than a topic's windows do.
_MIN_EXCESS_POSTS = 2  # so that one negative post never alerts, even against a baseline of 0%
_MIN_VOLUME_RATIO = 2
_MIN_VOLUME_WINDOWS = 2
_MIN_WINDOWS_BEFORE_INCIDENT = 3
_ONGOING_EFFECT = 0.5  # as a fraction of the minimum effect. The hysteresis keeps a borderline incident open.


@dataclass(frozen=True)
class WindowCounts:
    """Counts with a row for each topic and a column for each window: the checked one, and then back in time."""

    posts: Floats
    negative: Floats
    total_posts: Floats
    """One row, of all posts whatever their topics."""
    total_negative: Floats
    baseline_length: int
    """The number of windows in a baseline. Each further column lets an incident last one window longer."""


class Rise(NamedTuple):
    topic_index: int
    metric: Metric
    reference: Reference
    baseline: float
    onset_index: int
    """The column of the window in which the rise began."""


@dataclass(frozen=True)
class Detection:
    rises: list[Rise]
    ongoing: set[tuple[int, Metric]]
    """The topic indices and metrics that are still elevated, significantly or not. It includes `rises`."""
    without_history: int
    """The number of topics with enough posts in the checked window, and too few before it."""
    without_baseline: int
    """The number of those that have too few other posts to be compared with, too."""


class _Comparison(NamedTuple):
    """The windows from the checked one to an onset, against a baseline that is NaN where there is none."""

    baseline: Floats
    window_counts: Floats
    z_scores: Floats
    effects: Floats
    """As multiples of the minimum effect."""


def detect_rises(counts: WindowCounts, min_posts: int) -> Detection:
    """Test each topic of `counts` that has `min_posts` posts in the checked window."""
    is_eligible = counts.posts[:, 0] >= min_posts
    correction = _MAX_UNCORRECTED_TOPICS / max(int(is_eligible.sum()), _MAX_UNCORRECTED_TOPICS)  # Bonferroni
    onset_count = counts.posts.shape[1] - counts.baseline_length
    tests: list[tuple[Metric, Reference, Callable[[WindowCounts, int, int], _Comparison], int]] = [
        ("negative_share", "other_posts", _compare_with_other_posts, 1),
        ("negative_share", "history", _compare_shares, onset_count),
        ("volume", "history", _compare_volumes, onset_count),
    ]
    rises: dict[tuple[int, Metric], Rise] = {}
    ongoing: set[tuple[int, Metric]] = set()
    lacks_baseline: dict[tuple[Metric, Reference], Mask] = {}
    for metric, reference, compare_windows, test_onset_count in tests:
        level = _SIGNIFICANCE_LEVELS[metric]
        min_z_score, min_onset_z_score = (-NormalDist().inv_cdf(value) for value in (level, level * correction))
        # An incident is compared with the windows before its onset. An earlier onset replaces a later one.
        for onset_index in range(test_onset_count):
            with np.errstate(divide="ignore", invalid="ignore"):
                baseline, window_counts, z_scores, effects = compare_windows(counts, onset_index, min_posts)
            is_ongoing = (effects >= _ONGOING_EFFECT).all(axis=1)
            is_large = (effects >= 1) & (counts.posts[:, : onset_index + 1] >= min_posts)
            has_begun = is_large[:, -1] & (z_scores[:, -1] >= min_onset_z_score)
            if onset_index:
                is_ongoing &= has_begun & (window_counts[:, 0] >= _MIN_WINDOWS_BEFORE_INCIDENT)
            else:
                lacks_baseline[metric, reference] = np.isnan(baseline[:, 0])
            ongoing.update((index, metric) for index in _iter_indices(is_ongoing))
            for index in _iter_indices(is_ongoing & has_begun & is_large[:, 0] & (z_scores[:, 0] >= min_z_score)):
                rises[index, metric] = Rise(index, metric, reference, float(baseline[index, 0]), onset_index)
    lacks_history = is_eligible & lacks_baseline["negative_share", "history"]
    is_untested = lacks_history & lacks_baseline["negative_share", "other_posts"] & lacks_baseline["volume", "history"]
    return Detection(list(rises.values()), ongoing, int(lacks_history.sum()), int(is_untested.sum()))


def _iter_indices(mask: Mask) -> Iterator[int]:
    return map(int, np.flatnonzero(mask))


def _split_windows(counts: WindowCounts, onset_index: int) -> tuple[slice, slice]:
    """Return the columns from the checked window to `onset_index`, and those of the baseline before it."""
    return slice(onset_index + 1), slice(onset_index + 1, onset_index + 1 + counts.baseline_length)


def _compute_share_residuals(shares: Floats, centers: Floats) -> Floats:
    """Return the signed root of the binomial deviance per post, which is near normal even for a few posts."""
    shares = np.clip(shares, 1e-12, 1 - 1e-12)
    divergences = shares * np.log(shares / centers) + (1 - shares) * np.log((1 - shares) / (1 - centers))
    residuals: Floats = np.sign(shares - centers) * np.sqrt(2 * np.abs(divergences))
    return residuals


def _compare_share_samples(
    posts: Floats, negative: Floats, baseline_posts: Floats, baseline_negative: Floats, min_effect: float
) -> _Comparison:
    # Half a negative post in the whole baseline keeps its share off 0 and 1.
    post_count, divisors = sum_rows(baseline_posts), np.maximum(baseline_posts, 1)
    shares = (baseline_negative / divisors * post_count + 0.5) / (post_count + 1)
    model = fit_baseline(shares, 1 / divisors, baseline_posts > 0, _SHARE_DEVIATION, _compute_share_residuals)
    baseline = sum_rows(baseline_negative * model.is_inlier) / sum_rows(baseline_posts * model.is_inlier)
    residuals = _compute_share_residuals((negative - 0.5) / posts, model.center)  # with a continuity correction
    effects = 2 * (np.arcsin(np.sqrt(negative / posts)) - np.arcsin(np.sqrt(baseline))) / min_effect
    z_scores = model.compute_z_scores(residuals, 1 / posts) * (negative - posts * baseline >= _MIN_EXCESS_POSTS)
    return _Comparison(baseline, sum_rows(model.is_inlier), z_scores, effects)


def _compare_shares(counts: WindowCounts, onset_index: int, min_posts: int) -> _Comparison:
    recent, earlier = _split_windows(counts, onset_index)
    has_history = sum_rows(counts.posts[:, earlier]) >= min_posts
    samples = (counts.posts[:, earlier] * has_history, counts.negative[:, earlier] * has_history)
    return _compare_share_samples(counts.posts[:, recent], counts.negative[:, recent], *samples, _MIN_SHARE_EFFECT)


def _compare_with_other_posts(counts: WindowCounts, onset_index: int, min_posts: int) -> _Comparison:
    """Compare the topics that no earlier window could test with all posts that do not have them."""
    recent, earlier = _split_windows(counts, onset_index)
    other_posts = sum_rows((counts.total_posts - counts.posts)[:, : earlier.stop])
    other_negative = sum_rows((counts.total_negative - counts.negative)[:, : earlier.stop])
    is_tested = (counts.posts[:, earlier] < min_posts).all(axis=1, keepdims=True) & (other_posts >= min_posts)
    samples = (other_posts * is_tested, other_negative * is_tested)
    return _compare_share_samples(counts.posts[:, recent], counts.negative[:, recent], *samples, _MIN_NEW_TOPIC_EFFECT)


def _compare_volumes(counts: WindowCounts, onset_index: int, min_posts: int) -> _Comparison:
    recent, earlier = _split_windows(counts, onset_index)
    # A topic's first window is incomplete, and a window with no post of any topic is a gap in the collection.
    has_earlier_posts = counts.posts.cumsum(axis=1) < sum_rows(counts.posts)
    is_valid = (has_earlier_posts & (counts.total_posts > 0))[:, earlier]
    is_valid &= sum_rows(is_valid) >= _MIN_VOLUME_WINDOWS
    posts, log_posts = counts.posts[:, earlier], np.log(counts.posts + 0.5)
    poisson_variance = 1 / (compute_weighted_median(posts, is_valid.astype(np.float64)) + 0.5)
    model = fit_baseline(log_posts[:, earlier], poisson_variance, is_valid, _VOLUME_DEVIATION, np.subtract)
    window_counts = sum_rows(model.is_inlier)
    baseline = sum_rows(posts * model.is_inlier) / window_counts
    z_scores = model.compute_z_scores(log_posts[:, recent] - model.center, poisson_variance)
    effects = np.log(counts.posts[:, recent] / baseline) / np.log(_MIN_VOLUME_RATIO)
    return _Comparison(baseline, window_counts, z_scores, effects)
