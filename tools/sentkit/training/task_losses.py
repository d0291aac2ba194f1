"""All that depends on a head's task and needs torch. The rest of each task is in `runtime/tasks/`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sentkit.runtime.choices import TaskName
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.labels import NO_LABEL
from sentkit.training.recipe import Recipe

TEMPERATURE = 2.0
"""Of the teacher's and the student's probabilities in distillation."""
_CLASS_WEIGHT_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}


@dataclass(frozen=True)
class TaskLoss(ABC):
    """The losses of one head. Logits are that head's [texts, labels], and `y_true` holds its targets."""

    head: Head

    @abstractmethod
    def pool_logits(self, window_logits: Tensor) -> Tensor:
        """Return one text's logits for its [windows, labels] `window_logits`, as `Task.pool_logits` does."""

    @abstractmethod
    def find_labelled_rows(self, y_true: Tensor) -> Tensor:
        """Return a [texts] mask of the rows of `y_true` that have a label."""

    def compute_class_weights(self, y_true: Targets, recipe: Recipe) -> Tensor:
        """Return the `class_weights` argument of `compute_label_loss`, from the targets of all training posts."""
        return torch.ones(len(self.head.labels))

    def compute_initial_bias(self, y_true: Targets) -> Tensor | None:
        """Return the bias with which a new output layer starts, or None to leave it as it is."""
        return None

    @abstractmethod
    def compute_label_loss(self, logits: Tensor, y_true: Tensor, class_weights: Tensor, recipe: Recipe) -> Tensor:
        """Return the supervised loss, averaged over all rows. A row without a label contributes 0."""

    @abstractmethod
    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the divergence of the student's `logits` from `teacher_logits`, averaged over the rows."""

    @abstractmethod
    def compute_confidence(self, logits: Tensor) -> Tensor:
        """Return the confidence in the predictions, summed over the rows. Pruning ranks features by its gradient."""


class MulticlassLoss(TaskLoss):
    """Cross-entropy for labels, and KL divergence for a teacher."""

    def pool_logits(self, window_logits: Tensor) -> Tensor:
        return window_logits.log_softmax(1).logsumexp(0) - math.log(len(window_logits))

    def find_labelled_rows(self, y_true: Tensor) -> Tensor:
        return y_true != NO_LABEL

    def compute_class_weights(self, y_true: Targets, recipe: Recipe) -> Tensor:
        counts = np.bincount(y_true[y_true != NO_LABEL], minlength=len(self.head.labels))
        weights = np.maximum(counts, 1) ** -_CLASS_WEIGHT_EXPONENTS[recipe.class_weights]
        # Normalised to a mean of 1 over the posts.
        return torch.tensor(weights * max(1, counts.sum()) / max(1e-9, weights @ counts), dtype=torch.float32)

    def compute_label_loss(self, logits: Tensor, y_true: Tensor, class_weights: Tensor, recipe: Recipe) -> Tensor:
        label_ids = y_true.clamp(min=0)
        losses = nn.functional.cross_entropy(
            logits, label_ids, reduction="none", label_smoothing=recipe.label_smoothing
        )
        if recipe.focal_gamma:
            error_probabilities = 1 - logits.softmax(1).gather(1, label_ids[:, None])[:, 0]
            losses = losses * error_probabilities.clamp(min=1e-6) ** recipe.focal_gamma
        return (losses * class_weights[label_ids] * self.find_labelled_rows(y_true)).mean()

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return TEMPERATURE**2 * nn.functional.kl_div(
            (logits / TEMPERATURE).log_softmax(1), (teacher_logits / TEMPERATURE).softmax(1), reduction="batchmean"
        )

    def compute_confidence(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1).amax(1).sum()


class MultilabelLoss(TaskLoss):
    """Binary cross-entropy for each label. The sum is divided by the root of their count, to weigh as one softmax."""

    def pool_logits(self, window_logits: Tensor) -> Tensor:
        return window_logits.amax(0)

    def find_labelled_rows(self, y_true: Tensor) -> Tensor:
        return y_true[:, 0] != NO_LABEL

    def compute_class_weights(self, y_true: Targets, recipe: Recipe) -> Tensor:
        return self._compute_log_odds(y_true).mul(-_CLASS_WEIGHT_EXPONENTS[recipe.class_weights]).exp()

    def compute_initial_bias(self, y_true: Targets) -> Tensor:
        # Otherwise the first steps make the encoder learn only that most labels are absent.
        return self._compute_log_odds(y_true)

    def compute_label_loss(self, logits: Tensor, y_true: Tensor, class_weights: Tensor, recipe: Recipe) -> Tensor:
        is_present = y_true > 0
        smoothed_targets = is_present * (1 - recipe.label_smoothing) + recipe.label_smoothing / 2
        losses = nn.functional.binary_cross_entropy_with_logits(logits, smoothed_targets, reduction="none")
        if recipe.focal_gamma:
            losses = losses * torch.where(is_present, -logits, logits).sigmoid().clamp(min=1e-6) ** recipe.focal_gamma
        return self._reduce_losses(losses * torch.where(is_present, class_weights, 1) * (y_true != NO_LABEL))

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        scaled_logits = torch.stack([logits, teacher_logits]) / TEMPERATURE
        student, teacher = nn.functional.logsigmoid(torch.stack([scaled_logits, -scaled_logits], dim=1))
        return TEMPERATURE**2 * self._reduce_losses((teacher.exp() * (teacher - student)).sum(0))

    def compute_confidence(self, logits: Tensor) -> Tensor:
        return nn.functional.logsigmoid(logits.abs()).sum() / math.sqrt(logits.shape[1])

    @staticmethod
    def _compute_log_odds(y_true: Targets) -> Tensor:
        return torch.tensor(np.log(((y_true == 1).sum(0) + 1) / ((y_true == 0).sum(0) + 1)), dtype=torch.float32)

    @staticmethod
    def _reduce_losses(losses: Tensor) -> Tensor:
        return losses.mean() * math.sqrt(losses.shape[1])


class RegressionLoss(TaskLoss):
    """The squared error of the logit, which is the standardised score, so that the column's units do not matter."""

    def pool_logits(self, window_logits: Tensor) -> Tensor:
        return window_logits.mean(0)

    def find_labelled_rows(self, y_true: Tensor) -> Tensor:
        return ~y_true.isnan()

    def compute_label_loss(self, logits: Tensor, y_true: Tensor, class_weights: Tensor, recipe: Recipe) -> Tensor:
        standardised = ((y_true - self.head.score_offset) / self.head.score_scale).float().nan_to_num()
        return ((logits[:, 0] - standardised).square() * self.find_labelled_rows(y_true)).mean()

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return nn.functional.mse_loss(logits, teacher_logits)

    def compute_confidence(self, logits: Tensor) -> Tensor:
        return logits.sum()


TASK_LOSSES: dict[TaskName, type[TaskLoss]] = {
    "multiclass": MulticlassLoss,
    "multilabel": MultilabelLoss,
    "regression": RegressionLoss,
}


def create_task_losses(manifest: Manifest) -> list[tuple[TaskLoss, slice]]:
    """Return, for each head of `manifest`, its loss and its columns in the network's logits."""
    heads = zip(manifest.heads, manifest.head_slices, strict=True)
    return [(TASK_LOSSES[head.task](head), columns) for head, columns in heads]


def compute_distillation_losses(
    task_losses: list[tuple[TaskLoss, slice]], logits: Tensor, teacher_logits: Tensor
) -> Tensor:
    """Return the loss of `logits` against `teacher_logits` for each head of `task_losses`."""
    return torch.stack(
        [
            loss.compute_distillation_loss(logits[:, columns], teacher_logits[:, columns])
            for loss, columns in task_losses
        ]
    )
