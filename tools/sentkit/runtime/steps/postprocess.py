"""The third step: logits to labels and probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from ..packing import split_rows
from ..postprocess import compute_probabilities, predict_labels
from .base import Outcome, Step, get_discrete_tensor
from .metrics import Series, describe_reference, summarize_predictions


class PostprocessStep(Step):
    """Converts logits to LABEL and PROBS, and adds the release's description as RELEASE."""

    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        self._manifest, self._description = self._model_directory.manifest, self._get_parameter("sentkit")

    def _compute_outcomes(self, inputs: list[NDArray[Any]]) -> list[Outcome]:
        text_counts = list(map(len, inputs))
        probabilities = compute_probabilities(self._manifest, np.concatenate(inputs))
        self._record_observation(probabilities)
        labels = predict_labels(self._manifest, probabilities)
        return [
            [
                get_discrete_tensor("LABEL", label_rows, object),
                triton.Tensor("PROBS", probability_rows),
                # Triton requires one row per text. Only the first has the description.
                get_discrete_tensor("RELEASE", [self._description] + [""] * (len(label_rows) - 1), object),
            ]
            for label_rows, probability_rows in zip(
                split_rows(labels, text_counts), split_rows(probabilities, text_counts), strict=True
            )
        ]

    def _summarize_observations(self, observations: Sequence[Any]) -> dict[Series, float]:
        return summarize_predictions(self._model_directory.manifest, observations)

    def _get_gauges(self) -> Mapping[Series, float]:
        reference = self._model_directory.manifest.reference
        return describe_reference(reference) if reference else {}
