"""The interface of an evaluator, and the parts that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.base import Targets

_MAX_BLOCKS = 2000
_MIN_FREQUENCY = 1e-4  # a label that is less probable than this is never predicted
_UNSEEN_LABEL_WEIGHT = 0.3


class Outcomes(NamedTuple):
    """The units that a bootstrap resamples: the observed outcomes, and then those of two pseudo-texts.

    One pseudo-text favours each side of the statistic. A sample without errors, or without differing predictions,
    would otherwise give an interval of width 0.
    """

    values: NDArray[Any]
    """In the form that `Evaluator.score_samples` takes."""
    counts: FloatArray
    pseudo_counts: FloatArray


class Evaluator(ABC):
    """The bootstrap samples of one head's scores, and the distances between two of its outputs."""

    drop_weight: ClassVar[float] = 1.0
    """The drop in score for each unit of disagreement, relative to that of a multiclass head."""
    has_exact_outcomes: ClassVar[bool] = False
    """Whether a prediction is either correct or wrong, so that a count of texts is evidence of a drop."""

    def __init__(self, head: Head) -> None:
        self.head, self.task = head, create_task(head)

    @staticmethod
    @abstractmethod
    def group_outcomes(targets: Targets) -> Outcomes:
        """Return the outcomes of `targets`: a stack of y_true, for labelled texts, and one or two predictions."""

    @staticmethod
    @abstractmethod
    def score_samples(outcomes: NDArray[Any], sample_counts: FloatArray, metric: str) -> FloatArray:
        """Return the [predictors, samples] values of `metric`, on a scale where higher is better and 0.01 is a point.

        Args:
            outcomes: The `values` of `group_outcomes`.
            sample_counts: [samples, outcomes]: how often each sample has each outcome.
            metric: One of the task's `gate_metrics`.
        """

    @abstractmethod
    def compute_label_scores(self, y_true: Targets, predictions: Sequence[Targets]) -> dict[str, FloatArray]:
        """Return, for each label that macro-F1 averages over, the F1 of each of `predictions`.

        The same labels count for every predictor, or one spurious prediction would change one divisor.
        """

    @abstractmethod
    def compute_distances(self, reference: Targets, y_pred: Targets) -> FloatArray:
        """Return how far each text's `y_pred` is from its `reference`, from 0 to 1. Agreement is 1 minus the mean."""

    @abstractmethod
    def estimate_distances(self, logits: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each text's term of the overall and of the balanced disagreement, for [2, texts, labels] `logits`."""

    def find_changed_rows(self, reference: Targets, y_pred: Targets) -> NDArray[np.bool_]:
        """Return a mask of the texts for which a report lists `y_pred` as different from `reference`."""
        return self.compute_distances(reference, y_pred) > 0


def group_statistics(observed: FloatArray, correct: FloatArray, incorrect: FloatArray) -> Outcomes:
    """Return the outcomes for a score that is a function of sums over the texts.

    Args:
        observed: [predictors, texts, statistics] terms of those sums.
        correct: The [statistics] of an average text with a correct prediction.
        incorrect: The same with an incorrect one.
    """
    predictor_count, text_count, _ = observed.shape
    if text_count > _MAX_BLOCKS:
        # Sums of random blocks are independent like the texts, and bound the cost of a resample.
        starts = np.arange(_MAX_BLOCKS) * text_count // _MAX_BLOCKS
        order = np.random.default_rng(0).permutation(text_count)
        observed = np.add.reduceat(observed[:, order], starts, axis=1, dtype=np.float64)
    pseudo_texts = np.array([[incorrect, correct], [correct, incorrect]])[:predictor_count]
    return Outcomes(np.concatenate([observed, pseudo_texts], 1, dtype=float), np.ones(observed.shape[1]), np.ones(2))


def compute_balanced_distances(reference: FloatArray, engine: FloatArray) -> FloatArray:
    """Return each text's term of 1 minus the macro-F1 between two [texts, labels] arrays of soft decisions."""
    frequencies = (reference + engine).mean(axis=0)
    # One pseudo-text damps the noise of a rare label. The cap keeps the sensitivity to a label that the sample never
    # predicts: its relative change in probability, times the weight, is about the fraction of its texts that change.
    frequencies = np.minimum(frequencies + 2 / len(reference), frequencies / _UNSEEN_LABEL_WEIGHT)
    return np.asarray((np.abs(reference - engine) / np.maximum(frequencies, _MIN_FREQUENCY)).mean(axis=1))
