"""The overlap of evaluation posts with those that two models were trained or validated on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from sentkit.data.stored_splits import read_stored_split
from sentkit.data.trained_texts import TrainedTexts
from sentkit.evaluation.gate import MIN_TEXT_COUNT
from sentkit.runtime.model_directory import VALID_SPLIT, ModelDirectory

Bias = Literal["validation", "training"]

# Popular posts occur in both splits of a public dataset, so a few matches do not imply a common source.
_MAX_CHANCE_FRACTION = 0.01


@dataclass(frozen=True)
class Overlap:
    """Masks of the texts that one model was trained on, and of the others that it was validated on."""

    is_trained: NDArray[np.bool_]
    is_validated: NDArray[np.bool_]
    record: TrainedTexts

    @classmethod
    def from_directory(cls, model_directory: ModelDirectory, texts: Sequence[str]) -> Self:
        """Return the overlap of `texts` with the private files of `model_directory`."""
        record = TrainedTexts.load(model_directory)
        validation_texts = TrainedTexts.from_texts(read_stored_split(model_directory, VALID_SPLIT).texts)
        is_trained = record.find_rows(texts)
        return cls(is_trained, validation_texts.find_rows(texts) & ~is_trained, record)

    @property
    def has_undetected_rows(self) -> bool:
        """Whether so many texts are in a sample of the training posts that others must be training posts too."""
        return self.record.is_sample and bool(self.is_trained.mean() > _MAX_CHANCE_FRACTION)


def select_unbiased_rows(old: Overlap, new: Overlap) -> tuple[NDArray[np.bool_], Bias | None]:
    """Return a mask of the texts on which to compare two models, and the overlap that remains in it, if any.

    A text that both models were validated on favours neither. The overlap stays only if too few other texts remain.
    """
    is_untrained = ~(old.is_trained | new.is_trained)
    is_unbiased = is_untrained & (old.is_validated == new.is_validated)
    min_count = min(MIN_TEXT_COUNT, len(is_untrained) / 2)
    if is_unbiased.sum() >= min_count:
        return is_unbiased, None
    if is_untrained.sum() >= min_count:
        return is_untrained, "validation"
    return np.ones_like(is_untrained), "training"
