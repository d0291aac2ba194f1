"""All that depends on the kind of prediction that a head makes. Only its loss, which needs torch, is elsewhere."""

from collections.abc import Sequence

import numpy as np

from ..manifest import Head
from ..packing import split_rows
from .base import Targets, Task
from .multiclass import MulticlassTask
from .multilabel import MultilabelTask
from .regression import RegressionTask

TASKS: dict[str, type[Task]] = {task.name: task for task in (MulticlassTask, MultilabelTask, RegressionTask)}


def create_task(head: Head, *, calibrated: bool = True) -> Task:
    """Return the task of `head`. If not `calibrated`, it ignores the head's temperature and thresholds."""
    return TASKS[head.task](head if calibrated else head.model_copy(update={"temperature": 1.0, "thresholds": None}))


def join_targets(head_targets: Sequence[Targets]) -> Targets:
    """Return a model's [texts, columns] targets or predictions, from those of each head.

    A multilabel head has a column for each label, and any other head has one column.
    """
    return np.column_stack(head_targets)


def split_targets(heads: Sequence[Head], targets: Targets) -> list[Targets]:
    """Return each head's part of `targets`, in its task's shape and type. It reverses `join_targets`."""
    tasks = list(map(create_task, heads))
    parts = split_rows(targets.T, [task.target_size for task in tasks])
    return [task.convert_columns(part.T) for task, part in zip(tasks, parts, strict=True)]
