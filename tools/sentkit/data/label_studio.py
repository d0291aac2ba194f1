"""The labels of Label Studio's tasks."""

from typing import Any

from sentkit.data.columns import LABEL_COLUMN
from sentkit.data.records import Record, RecordFactory, list_objects


class ConflictingChoices(list[str]):
    """The different labels of annotators who each chose one. Unlike another list, it is not a set of labels."""


def is_task(record: Record) -> bool:
    """Return whether `record` is a task of a Label Studio export."""
    return isinstance(record.get("data"), dict) and isinstance(_get_annotations(record), list)


def _get_annotations(task: Record) -> Any:
    return task.get("annotations", task.get("completions"))  # the key before Label Studio 1.0


def _read_annotations(task: Record) -> list[dict[str, set[str]]]:
    """Return each annotation's choices or ratings, by control. A ground-truth annotation overrides the others."""
    annotations = [item for item in list_objects(_get_annotations(task)) if not item.get("was_cancelled")]
    return list(map(_read_choices, [item for item in annotations if item.get("ground_truth")] or annotations))


def _read_choices(annotation: Record) -> dict[str, set[str]]:
    labels: dict[str, set[str]] = {}
    for result in list_objects(annotation.get("result")):
        # A result with a start offset labels a span, not the post.
        for value in (value for value in list_objects(result.get("value")) if "start" not in value):
            if (choices := value.get("choices", value.get("rating"))) is not None:
                control_labels = labels.setdefault(str(result.get("from_name", LABEL_COLUMN.name)), set())
                control_labels.update(map(str, choices if isinstance(choices, list) else [choices]))
    return labels


def _merge_choices(choices: list[set[str]], is_multiple: bool) -> str | list[str] | None:
    """Return the cell for one control's `choices` in each annotation of a task."""
    labels = sorted(set[str]().union(*choices))
    if is_multiple and choices:
        return [label for label in labels if 2 * sum(label in chosen for chosen in choices) >= len(choices)]
    return ConflictingChoices(labels) if len(labels) > 1 else next(iter(labels), None)


def add_task_labels(iter_tasks: RecordFactory) -> RecordFactory:
    """Return `iter_tasks` with a field for each control.

    If any annotation has several choices in a control, its field lists those that at least half of a task's
    annotations have. A field has its control's name. That of an only control is "label", unless its name is a label
    column's.
    """
    is_multiple: dict[str, bool] = {}
    for annotation in (annotation for task in iter_tasks() for annotation in _read_annotations(task)):
        for control, choices in annotation.items():
            is_multiple[control] = is_multiple.get(control, False) or len(choices) > 1
    controls = list(is_multiple)
    renames = {controls[0]: LABEL_COLUMN.name} if len(controls) == 1 and not LABEL_COLUMN.find_indices(controls) else {}

    def add_labels(task: Record) -> Record:
        annotations = _read_annotations(task)
        cells = {
            renames.get(control, control): _merge_choices(
                [annotation.get(control, set()) for annotation in annotations], is_multiple[control]
            )
            for control in controls
        }
        return task | {name: cell for name, cell in cells.items() if cell is not None and name not in task}

    return lambda: map(add_labels, iter_tasks())
