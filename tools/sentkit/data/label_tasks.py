"""Inferring the task of a label column from its cells, and parsing the column for a task."""

from collections.abc import Collection, Mapping, Sequence

from sentkit.data.label_cells import LabelColumn, parse_labels
from sentkit.data.label_sets import parse_label_sets
from sentkit.data.labels import create_label_matcher
from sentkit.data.scores import is_null_score, parse_number, parse_scores
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import InputError, format_parameter

# Half stars have 5 distinct fractions, and tenths from 0 to 1 have 9.
_MAX_CLASS_FRACTIONS = 10
_MIN_SCORE_FRACTIONS = 5
_MAX_SAMPLE_SIZE = 1000


def _find_possible_tasks(column: LabelColumn, label_map: Mapping[str, str]) -> tuple[TaskName, ...]:
    """Return the task that the cells of `column` imply, followed by those that another file's cells may imply."""
    if column.has_label_sets(label_map):
        return ("multilabel",)
    cells = [cell for cell in column.counts if cell.strip() and not is_null_score(cell)]
    if not cells:
        return ("multiclass", "multilabel", "regression")
    if column.lists:
        return ("multiclass", "multilabel")
    match_renamed = create_label_matcher(label_map)
    sample = [cell if (old := match_renamed(cell)) is None else label_map[old] for cell in cells[:_MAX_SAMPLE_SIZE]]
    numbers = [number for number in map(parse_number, sample) if number is not None]
    fraction_count = len({number for number in numbers if not number.is_integer()})
    if not fraction_count or 2 * len(numbers) <= len(sample):
        return ("multiclass",)
    is_mostly_distinct = 2 * len(cells) > sum(column.counts[cell] for cell in cells)
    if fraction_count > _MAX_CLASS_FRACTIONS or (fraction_count >= _MIN_SCORE_FRACTIONS and is_mostly_distinct):
        return ("regression",)
    return ("multiclass", "regression")


def infer_task(columns: Sequence[LabelColumn], label_map: Mapping[str, str]) -> TaskName:
    """Return the task of one head's `columns`, of several files. Raise InputError if their cells disagree."""
    possible_tasks = [_find_possible_tasks(column, label_map) for column in columns]
    index = next((index for index, tasks in enumerate(possible_tasks) if tasks[0] != "multiclass"), 0)
    task = possible_tasks[index][0]
    for column, tasks in zip(columns, possible_tasks, strict=True):
        if task not in tasks:
            raise InputError(
                f"The cells of {columns[index].location} imply the task {task}, and those of {column.location} imply "
                f"{tasks[0]}. Check the columns, or read both in one way with "
                f"{format_parameter('tasks', {columns[index].name: task})}."
            )
    return task


def parse_column(
    column: LabelColumn,
    task: TaskName,
    label_map: Mapping[str, str],
    known_labels: Collection[str] = (),
    *,
    is_inferred: bool = False,
) -> list[str]:
    """Return the cells of `column` in the form that `Posts.labels` has for `task`.

    Args:
        column: The cells.
        task: How they are read.
        label_map: The labels to rename.
        known_labels: The labels of a model or of an earlier file.
        is_inferred: Whether `task` is from `infer_task`, so that an error can suggest another.
    """
    if task == "regression":
        return parse_scores(column, label_map)
    if task == "multilabel":
        return parse_label_sets(column, label_map, known_labels)
    return parse_labels(column, label_map, known_labels, suggest_tasks=is_inferred)
