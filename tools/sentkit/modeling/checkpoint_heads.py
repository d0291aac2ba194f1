"""What the logits of a checkpoint mean: its task and its labels, as config.json states them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import transformers

from sentkit.data.labels import collect_labels
from sentkit.io.progress import logger
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.manifest import SCORE_LABEL, Head

PROBLEM_TYPES: dict[TaskName, str] = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_HEAD_NAME = "label"
_PLACEHOLDER_LABEL = re.compile(r"LABEL_\d+|\d+")
_OTHER_TASKS = ("ForTokenClassification", "ForMultipleChoice", "ForQuestionAnswering", "TOKEN_CLS", "QUESTION_ANS")


def check_classifier_class(checkpoint: Checkpoint) -> None:
    """Raise InputError if `checkpoint` was saved from a class that may compute other logits from the same weights."""
    name, fields, adapter = checkpoint.name, checkpoint.config_fields, checkpoint.adapter
    advice = f"Train a classifier on its encoder with `sentkit train DATA --base {name}`."
    # An adapter's configuration is that of its base model.
    class_names = [] if adapter else list(map(str, fields.get("architectures") or ()))
    for class_name in [str(adapter.task_type)] if adapter else class_names:
        if class_name.endswith(_OTHER_TASKS):
            raise InputError(f"{name} is a {class_name} model, not a classifier of whole texts. {advice}")
    custom_classes = [class_name for class_name in class_names if not hasattr(transformers, class_name)]
    remote_class = (fields.get("auto_map") or {}).get("AutoModelForSequenceClassification")
    if custom_class := remote_class or next(iter(custom_classes), None):
        raise InputError(
            f"{name} was saved from the class {custom_class}, whose code is not in transformers, so sentkit cannot "
            f"know how it computes its logits. {advice} If the class changes only the loss, remove architectures and "
            f"auto_map from config.json, and for sigmoids set {format_parameter('task', 'multilabel')}."
        )


def make_heads(checkpoint: Checkpoint, logit_count: int, names: Sequence[str], task: TaskName | None) -> list[Head]:
    """Return the heads for the `logit_count` logits of `checkpoint`: one, or one for each score of a regression.

    `names` replace the checkpoint's labels, and `task` replaces its problem type.
    """
    task = task or _select_task(checkpoint, logit_count)
    if task == "multiclass" and logit_count == 1:
        raise ParameterError("task", task, f"needs two logits, and {checkpoint.name} has one. Choose another task.")
    if task == "regression" and logit_count == 1 and not names:
        names = [_HEAD_NAME]
    labels = tuple(names) or _read_labels(checkpoint, logit_count)
    if len(labels) != logit_count or len(collect_labels(labels)) != logit_count:
        raise ParameterError(
            "labels",
            labels,
            f"is invalid: {checkpoint.name} needs {logit_count} distinct label names, in the order of their ids.",
        )
    if task == "regression":
        return [Head(name=label, labels=(SCORE_LABEL,), task=task) for label in labels]
    return [Head(name=_HEAD_NAME, labels=labels, task=task)]


def _select_task(checkpoint: Checkpoint, logit_count: int) -> TaskName:
    tasks = {problem_type: task for task, problem_type in PROBLEM_TYPES.items()}
    task = tasks.get(str(checkpoint.config_fields.get("problem_type")), "multiclass")
    if task != "multiclass" or logit_count > 1:
        return task
    logger.info(
        "%s has one logit, which is imported as a score, as transformers trains it. For its sigmoid, set %s.",
        *(checkpoint.name, format_parameter("task", "multilabel")),
    )
    return "regression"


def _read_labels(checkpoint: Checkpoint, logit_count: int) -> tuple[str, ...]:
    """Return the labels in the order of their ids, from id2label or, if that has only placeholders, from label2id."""
    fields = checkpoint.config_fields
    by_id, by_label = _parse_labels(fields.get("id2label")), _parse_labels(fields.get("label2id"), is_inverse=True)
    named_maps = [labels for labels in (by_id, by_label) if not all(map(_PLACEHOLDER_LABEL.fullmatch, labels))]
    advice = f"Name its {logit_count} labels in the order of their ids, with {format_parameter('labels')}."
    if named_maps and len(named_maps[0]) != logit_count:
        raise InputError(f"{checkpoint.name} has {logit_count} logits, and the labels {list(named_maps[0])}. {advice}")
    are_comparable = len(named_maps) == 2 or sorted(by_id) == sorted(by_label)
    if are_comparable and (len(by_id) != len(by_label) or not all(map(_is_same_label, by_id, by_label))):
        raise InputError(
            f"The config.json of {checkpoint.name} contradicts itself: id2label has the order {list(by_id)}, and "
            f"label2id {list(by_label)}. {advice}"
        )
    candidates = [labels for labels in (*named_maps, by_id, by_label) if len(labels) == logit_count]
    return candidates[0] if candidates else tuple(f"LABEL_{index}" for index in range(logit_count))


def _parse_labels(mapping: Any, is_inverse: bool = False) -> tuple[str, ...]:
    """Return the labels of `mapping`, sorted by id, or none if it is not a map between labels and ids."""
    items = list(mapping.items() if isinstance(mapping, dict) else enumerate(mapping or ()))
    with suppress(TypeError, ValueError):
        pairs = [(int(value), str(key)) if is_inverse else (int(key), str(value)) for key, value in items]
        return tuple(label for _, label in sorted(pairs))
    return ()


def _is_same_label(first: str, second: str) -> bool:
    """An abbreviation counts, such as "NEG" for "negative"."""
    return first.casefold().startswith(second.casefold()) or second.casefold().startswith(first.casefold())
