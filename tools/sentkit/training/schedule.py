"""The defaults that follow the number of posts: the batch size, the epochs, and which epochs can be kept."""

import math
from dataclasses import dataclass
from typing import Self

from sentkit.training.recipe import Recipe

MIN_SELECTION_POST_COUNT = 300
"""With fewer validation posts, the scores of two epochs differ mostly by chance."""

_BATCH_SIZES = (32, 16, 8)
_MIN_EPOCHS = 3
_MAX_EPOCHS = 30
_MIN_STEP_COUNT = 200
_MIN_STEPS_PER_EPOCH = 100  # a smaller batch is used for fewer
_DEFAULT_PATIENCE = 2


@dataclass(frozen=True)
class Schedule:
    """The length of a run, and the rule for the epoch that it keeps."""

    batch_size: int
    epochs: int
    first_candidate_epoch: int
    """The first 1-based epoch whose weights can be kept."""
    first_scored_epoch: int
    patience: int

    @classmethod
    def from_recipe(cls, recipe: Recipe, post_count: int, validation_post_count: int, process_count: int = 1) -> Self:
        """Return the schedule for `post_count` training posts. A value that `recipe` sets is kept."""
        batches_per_step = recipe.accumulation * process_count
        batch_size = recipe.batch_size or next(
            (size for size in _BATCH_SIZES if post_count >= _MIN_STEPS_PER_EPOCH * size * batches_per_step),
            _BATCH_SIZES[-1],
        )
        steps_per_epoch = math.ceil(post_count / (batch_size * batches_per_step))
        epochs = recipe.epochs or min(max(_MIN_EPOCHS, math.ceil(_MIN_STEP_COUNT / steps_per_epoch)), _MAX_EPOCHS)
        patience = recipe.patience or _DEFAULT_PATIENCE
        if recipe.patience is None and validation_post_count < MIN_SELECTION_POST_COUNT:
            return cls(batch_size, epochs, epochs, 1, patience)
        # The epochs that only add steps are not scored: validation would take longer than they do.
        first_epoch = 1 if recipe.epochs or recipe.patience else epochs - _MIN_EPOCHS + 1
        return cls(batch_size, epochs, first_epoch, first_epoch, patience)
