"""The series that the steps export, computed from their observations."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..distributions import CONFIDENCE_BOUNDS, count_predictions, count_texts
from ..manifest import Manifest, ReferenceDistributions

Series = tuple[str, tuple[tuple[str, str], ...]]
"""A metric's name, and its own labels."""

_DURATION_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2, 3, 5, 10, 30)
DESCRIPTIONS = {
    "request_failures_total": "Requests that a step rejected or failed, by cause",
    "request_duration_seconds": "Time from the start of preprocessing to the logits",
    "texts_total": "Texts that were admitted",
    "truncated_texts_total": "Texts that exceeded the length limit",
    "mostly_unknown_texts_total": "Texts that are mostly unknown tokens",
    "unknown_token_fraction": "Each text's fraction of unknown tokens",
    "predictions_total": "Predictions, by head and label",
    "confidence": "The probability of the predicted label",
    "reference": "Measured on the model's validation posts",
}
"""By the start of a metric's name, which is exported after "sentkit_"."""


def _name_series(name: str, **labels: str) -> Series:
    return name, tuple(labels.items())


def name_failure_series(cause: str) -> Series:
    """Return the series that counts the failures of `cause`."""
    return _name_series("request_failures_total", cause=cause)


def _accumulate_buckets(name: str, bounds: Iterable[float], counts: Any, **labels: str) -> dict[Series, float]:
    """Return the cumulative series of `counts`, the largest first, so that a scrape during an export is monotonic."""
    buckets = zip([*(str(float(bound)) for bound in bounds), "+Inf"], np.cumsum(counts).tolist(), strict=True)
    return {_name_series(name, **labels, le=bound): count for bound, count in reversed([*buckets])}


def _build_histogram(
    name: str, bounds: Iterable[float], counts: Any, total: float, **labels: str
) -> dict[Series, float]:
    return _accumulate_buckets(f"{name}_bucket", bounds, counts, **labels) | {
        _name_series(f"{name}_sum", **labels): total,
        _name_series(f"{name}_count", **labels): int(counts.sum()),
    }


def summarize_texts(observations: Sequence[Any]) -> dict[Series, float]:
    """Return the increments for `observations`, each the truncated flags and the unknown fractions of a batch."""
    counts = count_texts(
        [flag for flags, _ in observations for flag in flags],
        np.concatenate([np.zeros(0, np.float32), *(fractions for _, fractions in observations)]),
    )
    return {
        _name_series("texts_total"): counts.text_count,
        _name_series("truncated_texts_total"): counts.truncated_count,
        _name_series("mostly_unknown_texts_total"): counts.mostly_unknown_count,
        _name_series("unknown_token_fraction_sum"): counts.unknown_fraction_sum,
    }


def summarize_durations(observations: Sequence[Any]) -> dict[Series, float]:
    """Return the increments for `observations`, each the durations of a batch's requests in microseconds."""
    seconds = np.array([duration for durations in observations for duration in durations]) / 1e6
    counts = np.bincount(np.searchsorted(_DURATION_BOUNDS, seconds), minlength=len(_DURATION_BOUNDS) + 1)
    return _build_histogram("request_duration_seconds", _DURATION_BOUNDS, counts, float(seconds.sum()))


def summarize_predictions(manifest: Manifest, observations: Sequence[Any]) -> dict[Series, float]:
    """Return the increments for `observations`, each the probabilities of a batch."""
    probabilities = np.concatenate([np.zeros((0, manifest.label_count), np.float32), *observations])
    increments: dict[Series, float] = {}
    for head, counts in zip(manifest.heads, count_predictions(manifest, probabilities), strict=True):
        for label, count in counts.label_counts.items():
            increments[_name_series("predictions_total", head=head.name, label=label)] = count
        if counts.confidence_counts is not None:
            increments |= _build_histogram(
                "confidence", CONFIDENCE_BOUNDS, counts.confidence_counts, counts.confidence_sum, head=head.name
            )
    return increments


def describe_reference(reference: ReferenceDistributions) -> dict[Series, float]:
    """Return the gauges for `reference`."""
    values = {
        _name_series("reference_texts"): reference.text_count,
        _name_series("reference_truncated_fraction"): reference.truncated_fraction,
        _name_series("reference_mostly_unknown_fraction"): reference.mostly_unknown_fraction,
        _name_series("reference_unknown_token_fraction"): reference.mean_unknown_token_fraction,
    }
    for name, head in reference.heads.items():
        for label, fraction in head.label_fractions.items():
            values[_name_series("reference_label_fraction", head=name, label=label)] = fraction
        if head.mean_confidence is not None:
            values[_name_series("reference_mean_confidence", head=name)] = head.mean_confidence
            values |= _accumulate_buckets(
                "reference_confidence_fraction", reference.confidence_bounds, head.confidence_fractions, head=name
            )
    return values
