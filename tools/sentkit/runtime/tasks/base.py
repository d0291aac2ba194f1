"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..manifest import Head
from ..packing import FloatArray, IntArray
from .labels import NO_LABEL
from .scores import METRIC_NAMES, HeadScores

Targets = NDArray[Any]
"""One head's true or predicted values: [texts] label ids, [texts, labels] of 0 and 1, or [texts] scores."""


class Task(ABC):
    """One head's label parsing, activation, decision and metrics.

    Logits and probabilities are [..., labels]. `y_true` and `y_pred` are `Targets`, for labelled texts only.
    """

    name: ClassVar[str]
    gate_metrics: ClassVar[tuple[str, str]]
    """The fields of `compute_metrics` that a gate compares. The first is the `primary_score`."""
    score_name: ClassVar[str] = METRIC_NAMES["macro_f1"]
    """How messages spell the `primary_score`."""
    output_name: ClassVar[str] = "probability"
    """What `compute_probabilities` returns, for messages."""

    def __init__(self, head: Head) -> None:
        self.head = head

    @property
    def target_size(self) -> int:
        """The head's columns in a model's targets."""
        return 1

    def convert_columns(self, columns: Targets) -> Targets:
        """Return the head's targets for its [texts, target_size] `columns` of a model's."""
        return columns[:, 0].astype(int)

    def find_labelled_rows(self, targets: Targets) -> NDArray[np.bool_]:
        """Return a [texts] mask of the rows of `targets` that have a label."""
        return np.asarray(targets != NO_LABEL)

    @abstractmethod
    def parse_labels(self, cells: Sequence[str]) -> Targets:
        """Return the targets for the `cells` of a label column. An empty cell is a missing label."""

    @abstractmethod
    def format_labels(self, y_pred: Targets) -> list[str]:
        """Return each prediction as a cell that `parse_labels` reads, and as the server's LABEL."""

    @abstractmethod
    def pool_logits(self, logits: FloatArray, window_counts: IntArray) -> FloatArray:
        """Return a row of logits for each text, which has `window_counts` consecutive rows in `logits`."""

    @abstractmethod
    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        """Apply the activation, at the head's temperature."""

    @abstractmethod
    def predict_targets(self, probabilities: FloatArray) -> Targets:
        """Apply the decision rule, with the head's thresholds."""

    def predict_from_logits(self, logits: FloatArray) -> Targets:
        """Apply the activation and then the decision rule to `logits`."""
        return self.predict_targets(self.compute_probabilities(logits))

    @abstractmethod
    def compute_log_odds(self, probabilities: FloatArray, label_id: int) -> FloatArray:
        """Return the log-odds of the label `label_id` for each text. For a regression head, return its score."""

    @abstractmethod
    def compute_confidences(self, probabilities: FloatArray, y_pred: Targets) -> FloatArray | None:
        """Return the confidence of each text's prediction, as the client reports it, or None if the task has none."""

    @abstractmethod
    def count_labels(self, y_pred: Targets) -> dict[str, int]:
        """Return the number of texts with each label. A regression head counts its scores in fixed intervals."""

    @abstractmethod
    def compute_metrics(self, y_true: Targets, y_pred: Targets) -> HeadScores:
        """Return the scores that `evaluate` reports, for at least one text."""

    def fit_thresholds(self, logits: FloatArray, y_true: Targets) -> Head:
        """Return the head with thresholds for `logits`, if its task always has fitted ones. It takes milliseconds."""
        return self.head
