"""How often an engine changes its reference's label, estimated from the logits of every text.

A count of changed labels rests on about one text in a hundred. Here each text contributes the distance between two
soft decisions: softmaxes or sigmoids at a common temperature. That is a kernel estimate of the same rate, in which
every text near a decision boundary counts, and it needs no labels. A score contributes its change, relative to the
range of the scores.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtri

from sentkit.evaluation.tasks import create_evaluator
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.packing import FloatArray

# The coefficient of variation of the distances is about 2 on real posts, and a small sample underestimates it.
_MIN_VARIATION = 2.0
MAX_CHANCE_CHANGES = 2
"""Up to this many changed labels are sampling noise, although on a small file they exceed any limit."""
_LOW_CONFIDENCE, _HIGH_CONFIDENCE = 0.99, 0.95


@dataclass(frozen=True)
class Rate:
    """A fraction of the texts, with a one-sided 99% lower bound and a one-sided 95% upper bound."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2%} ({self.low:.2%} to {self.high:.2%})"


@dataclass(frozen=True)
class Disagreement:
    overall: Rate
    """1 minus the agreement. For a multiclass head, it bounds the drop in accuracy."""
    balanced: Rate
    """Bounds the drop of every task under one limit: the larger of `overall` and a rate that weights each label equally
    (or each change of a score by its square), times `Evaluator.drop_weight`."""


def estimate_disagreements(
    manifest: Manifest, reference_logits: FloatArray, engine_logits: FloatArray
) -> dict[str, Disagreement]:
    """Estimate each head's disagreement from two [texts, labels] arrays, whose texts must be distinct."""
    return {
        head.name: _estimate_disagreement(head, reference_logits[:, columns], engine_logits[:, columns])
        for head, columns in zip(manifest.heads, manifest.head_slices, strict=True)
    }


def _estimate_disagreement(head: Head, reference_logits: FloatArray, engine_logits: FloatArray) -> Disagreement:
    evaluator, logits = create_evaluator(head), np.stack([reference_logits, engine_logits]).astype(np.float64)
    overall, balanced = map(_estimate_mean, evaluator.estimate_distances(logits))
    distances = evaluator.compute_distances(*evaluator.task.predict_from_logits(logits))
    changed_count = float(distances.sum())
    observed = _estimate_binomial(changed_count, len(distances))
    if (changed_count > MAX_CHANCE_CHANGES and overall.high < observed.low) or overall.low > observed.high:
        overall = observed  # the exact interval refutes the kernel estimate
    bounds = map(max, (overall.value, overall.low, overall.high), (balanced.value, balanced.low, balanced.high))
    return Disagreement(overall, Rate(*(evaluator.drop_weight * bound for bound in bounds)))


def _estimate_mean(distances: FloatArray) -> Rate:
    """Bound the mean on a log scale, because the distances are positive and skewed."""
    mean = float(distances.mean())
    relative_error = max(float(distances.std()) / (mean or 1), _MIN_VARIATION) / math.sqrt(len(distances))
    low = mean / math.exp(ndtri(_LOW_CONFIDENCE) * relative_error)
    high = mean * math.exp(ndtri(_HIGH_CONFIDENCE) * relative_error)
    return Rate(min(mean, 1.0), min(low, 1.0), min(high, 1.0))


def _estimate_binomial(count: float, total: int) -> Rate:
    """Return the Clopper-Pearson bounds."""
    low = betaincinv(count, total - count + 1, 1 - _LOW_CONFIDENCE) if count else 0.0
    high = betaincinv(count + 1, total - count, _HIGH_CONFIDENCE) if count < total else 1.0
    return Rate(count / total, float(low), float(high))


def compute_confirmable_rate(limit: float, text_count: int) -> float:
    """Return the true rate whose upper bound on `text_count` texts is under `limit` in about nine samples of ten."""
    return limit / math.exp((ndtri(_HIGH_CONFIDENCE) + ndtri(0.9)) * _MIN_VARIATION / math.sqrt(text_count))


def estimate_text_count(rate: Rate, text_count: int, limit: float) -> float:
    """Return the number of texts at which `rate`, measured on `text_count`, would be bounded on one side of `limit`."""
    bound = rate.high if rate.value <= limit else rate.low
    if min(rate.value, bound, limit) <= 0:
        return text_count
    return text_count * (math.log(bound / rate.value) / (math.log(limit / rate.value) or 1e-9)) ** 2
