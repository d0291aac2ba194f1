"""Bootstrap confidence intervals of a score, and of the paired difference between two scores."""

from dataclasses import dataclass

import numpy as np

from sentkit.evaluation.tasks import EVALUATORS
from sentkit.runtime.errors import InputError
from sentkit.runtime.packing import FloatArray, IntArray
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.labels import NO_LABEL

_CHUNK_COUNT, _CHUNK_SIZE = 10, 200  # 2,000 resamples, in chunks that bound the memory


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval, from a seeded percentile bootstrap."""

    value: float
    low: float
    high: float

    @property
    def standard_error(self) -> float:
        """A quarter of the interval's width."""
        return (self.high - self.low) / 4

    def get_bounds(self, scale: float = 1) -> tuple[float, float]:
        """Return the interval's bounds, multiplied by `scale`."""
        return scale * self.low, scale * self.high


def macro_f1_interval(truth: IntArray, predicted: IntArray) -> Estimate:
    """Estimate the macro-F1 of the label ids `predicted` against `truth`, in which NO_LABEL is ignored."""
    return _estimate_macro_f1(np.stack([truth, predicted]))


def macro_f1_difference(truth: IntArray, first: IntArray, second: IntArray) -> Estimate:
    """Estimate the macro-F1 of the predictions `first` minus that of `second`, by a paired bootstrap on `truth`."""
    return _estimate_macro_f1(np.stack([truth, first, second]))


def _estimate_macro_f1(label_ids: IntArray) -> Estimate:
    if not (is_labelled := label_ids[0] != NO_LABEL).any():
        raise InputError("No text has a label, so macro-F1 is undefined. Pass labelled texts.")
    return estimate_score("multiclass", "macro_f1", *label_ids[:, is_labelled])


def estimate_score(task_name: str, metric: str, y_true: Targets, *predictions: Targets) -> Estimate:
    """Estimate the `metric` of one of `predictions`, or that of the first minus that of the second.

    Args:
        task_name: The head's task.
        metric: One of the task's `gate_metrics`. The result has the scale of `Evaluator.score_samples`.
        y_true: The targets of at least one text, all of which have labels.
        predictions: One or two predictions for them.
    """
    evaluator, signs = EVALUATORS[task_name], (1, -1)[: len(predictions)]
    outcomes, counts, pseudo_counts = evaluator.group_outcomes(np.stack([y_true, *predictions]))
    weights = np.concatenate([counts, pseudo_counts])
    rng = np.random.default_rng(0)

    def compute_statistics(samples: IntArray | FloatArray) -> FloatArray:
        return np.asarray(np.dot(signs, evaluator.score_samples(outcomes, samples.astype(np.float64), metric)))

    value = float(compute_statistics(np.pad(counts, (0, len(pseudo_counts)))[None])[0])
    statistics = [compute_statistics(_draw_samples(rng, weights)) for _ in range(_CHUNK_COUNT)]
    low, high = np.percentile(statistics, [2.5, 97.5])
    return Estimate(value, min(float(low), value), max(float(high), value))


def _draw_samples(rng: np.random.Generator, weights: FloatArray) -> IntArray:
    """Return the [samples, outcomes] counts of one chunk of resamples, for the observed counts `weights`."""
    total = round(weights.sum())
    if (weights != 1).any():
        return rng.multinomial(total, weights / total, _CHUNK_SIZE)
    # The same distribution, several times as fast for outcomes that are single texts.
    indices = rng.integers(total, size=(_CHUNK_SIZE, total)) + total * np.arange(_CHUNK_SIZE)[:, None]
    return np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape)
