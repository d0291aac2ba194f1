"""The file of the posts on which a model most confidently disagrees with their labels, for a person to correct."""

from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from sentkit.data.label_files import (
    CONFIDENCE_COLUMN,
    KEY_COLUMN,
    ORIGINAL_PREFIX,
    PREDICTED_PREFIX,
    LabelFile,
    decode_label_cell,
    format_input_key,
    write_label_file,
)
from sentkit.evaluation.assessment import rank_errors
from sentkit.evaluation.tasks import create_evaluator
from sentkit.io.destinations import Destination
from sentkit.runtime.aspects import get_aspect, get_text
from sentkit.runtime.manifest import Head
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.base import Targets
from sentkit.serving.evaluate import HeadPredictions, ScoredPosts

_CONFIDENCE_DECIMALS = 4


class _Disagreement(NamedTuple):
    row: int
    head_name: str
    confidence: float | None


def write_error_file(destination: Destination, scored: ScoredPosts, max_row_count: int) -> LabelFile:
    """Write up to `max_row_count` disagreements of `scored` to `destination`, each text and aspect once.

    A head's column has the dataset's label, so that a row that nobody edits never becomes model-labelled.
    """
    heads = [item for item in scored.heads if create_task(item.head).find_labelled_rows(item.y_true).any()]
    selected: dict[str, _Disagreement] = {}
    # The heads alternate, because an absolute error and a confidence have no common scale.
    for disagreements in zip_longest(*map(_rank_disagreements, heads)):
        for disagreement in filter(None, disagreements):
            if len(selected) < max_row_count:
                selected.setdefault(format_input_key(scored.inputs[disagreement.row]), disagreement)
    rows = [disagreement.row for disagreement in selected.values()]
    label_columns = [(item.head.name, _format_cells(item.head, item.y_true[rows])) for item in heads]
    columns: list[tuple[str, list[Any]]] = [
        *label_columns,
        *((PREDICTED_PREFIX + item.head.name, _format_cells(item.head, item.y_pred[rows])) for item in heads),
        (CONFIDENCE_COLUMN, [disagreement.confidence for disagreement in selected.values()]),
        *[("disagreeing_head", [disagreement.head_name for disagreement in selected.values()])] * (len(heads) > 1),
        *((ORIGINAL_PREFIX + name, cells) for name, cells in label_columns),
        (KEY_COLUMN, list(selected)),
    ]
    inputs, tasks = [scored.inputs[row] for row in rows], {item.head.name: item.head.task for item in heads}
    texts, aspects = list(map(get_text, inputs)), list(map(get_aspect, inputs))
    return write_label_file(destination, texts, aspects, scored.aspect_column, tasks, columns)


def _rank_disagreements(predictions: HeadPredictions) -> list[_Disagreement]:
    """Return the disagreements of one head, the most confident first. A score that is close to its label is none."""
    head, y_true, y_pred, probabilities = predictions
    evaluator = create_evaluator(head)
    rows = np.flatnonzero(evaluator.task.find_labelled_rows(y_true))
    rows = rows[evaluator.find_changed_rows(y_true[rows], y_pred[rows])]
    indices, severities = rank_errors(head, y_true[rows], y_pred[rows], probabilities[rows])
    return [
        _Disagreement(row, head.name, None if head.task == "regression" else round(severity, _CONFIDENCE_DECIMALS))
        for row, severity in zip(rows[indices].tolist(), severities.tolist(), strict=True)
    ]


def _format_cells(head: Head, targets: Targets) -> list[Any]:
    task = create_task(head)
    cells = zip(task.format_labels(targets), task.find_labelled_rows(targets), strict=True)
    return [decode_label_cell(cell, head.task) if is_labelled else None for cell, is_labelled in cells]
