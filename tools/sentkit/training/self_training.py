"""Self-training: a model learns the probabilities that it and the TF-IDF baseline together give to unlabelled posts.

Its own predictions alone teach it nothing new. The baseline makes other errors, so the two together are more accurate.
"""

import numpy as np
import torch
from torch import Tensor

from sentkit.evaluation.calibration import fit_head, iter_head_samples
from sentkit.evaluation.tasks.multiclass import compute_log_loss
from sentkit.modeling.network import Network
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.packing import FloatArray, IntArray, PackedBatch
from sentkit.runtime.tasks.base import Targets
from sentkit.training.objective import HeadObjective
from sentkit.training.recipe import Recipe
from sentkit.training.task_losses import compute_distillation_losses

_BASELINE_WEIGHTS = (0, 1, 2, 4, 8)


class SoftLabelObjective(HeadObjective):
    """The divergence of the network's logits from `teacher_logits`, which has a row for each text."""

    def __init__(
        self, manifest: Manifest, network: Network, tokens: PackedBatch, teacher_logits: FloatArray, recipe: Recipe
    ) -> None:
        super().__init__(manifest, network, tokens, recipe)
        self._teacher_logits = teacher_logits
        self.log_weights.requires_grad_(False)

    def forward(self, rows: IntArray) -> Tensor:
        logits = self.compute_logits(rows)
        teacher_logits = torch.tensor(self._teacher_logits[rows], dtype=logits.dtype, device=logits.device)
        return compute_distillation_losses(self._task_losses, logits, teacher_logits) @ self.log_weights.exp()


def fit_baseline_weights(manifest: Manifest, logits: FloatArray, margins: FloatArray, targets: Targets) -> FloatArray:
    """Return, for each column of the validation `logits`, the factor with which to add the baseline's `margins`.

    It minimises a multiclass head's log loss on `targets`. Other heads get 0.
    """
    samples = zip(*(iter_head_samples(manifest, array, targets) for array in (logits, margins)), strict=True)
    weights = [
        min(
            _BASELINE_WEIGHTS,
            key=lambda weight: _compute_calibrated_loss(head, head_logits + weight * head_margins, y_true),
        )
        if head.task == "multiclass" and len(y_true)
        else 0
        for (head, head_logits, y_true), (_, head_margins, _) in samples
    ]
    return np.repeat(np.array(weights, float), [len(head.labels) for head in manifest.heads])


def _compute_calibrated_loss(head: Head, logits: FloatArray, y_true: IntArray) -> float:
    return compute_log_loss(logits / fit_head(head, logits, y_true, thresholds=False).temperature, y_true)
