"""Copying a dataset with the labels that a person corrected in its file of errors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sentkit.data.columns import ColumnSpec
from sentkit.data.label_cells import LabelColumn, read_cells
from sentkit.data.label_files import (
    KEY_COLUMN,
    ORIGINAL_PREFIX,
    SCORE_TOLERANCE,
    check_label_file_destination,
    decode_label_cell,
    format_input_key,
)
from sentkit.data.label_tasks import parse_column
from sentkit.data.labels import EMPTY_SET, create_label_matcher, parse_label_set
from sentkit.data.posts import ParseResult, open_tables, parse_table
from sentkit.data.schema import Schema
from sentkit.data.settings import CorrectSettings
from sentkit.data.table import Table, open_table_by_column
from sentkit.data.writer import check_writable, write_rows
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.manifest import Head
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tasks.labels import format_label_set
from sentkit.settings import PathLike, convert_path


@dataclass(frozen=True)
class CorrectionResult:
    """The fields are counts, and JSON keys of `sentkit data correct`."""

    rows: int
    """In the output."""
    corrected_rows: int
    """The rows of the output in which a label was replaced."""
    unmatched_corrections: int
    """The edited rows whose post is not in the dataset."""


def write_corrected_posts(
    source: PathLike,
    errors_path: PathLike,
    model_path: PathLike,
    output_path: PathLike,
    settings: CorrectSettings | None = None,
    *,
    overwrite: bool = False,
) -> CorrectionResult:
    """Copy every row and column of a dataset, with the labels that were edited in a file of errors.

    Args:
        source: The dataset. A correction applies to each of its rows that has the same text and aspect.
        errors_path: The edited file of `Model.evaluate_dataset`, in any format.
        model_path: The evaluated model, whose heads determine how both files are read.
        output_path: The file to write.
        settings: How `source` is read, and whether a correction may be a label that the model lacks.
        overwrite: Whether to replace a file at `output_path`.
    """
    settings, manifest = settings or CorrectSettings(), ModelDirectory(model_path).manifest
    errors_path, output_path = convert_path("errors_path", errors_path), convert_path("output_path", output_path)
    destination = check_label_file_destination("output_path", output_path, [source, errors_path, model_path], overwrite)
    corrections = _read_corrections(errors_path, manifest.heads, settings.allow_new_labels)
    schema = Schema.from_model(manifest)
    (table,) = open_tables(source, settings, schema)
    parsed = parse_table(table, settings, schema, labels_required=False)
    check_writable(output_path, parsed.table.columns)
    keys, rows = list(map(format_input_key, parsed.posts.inputs)), list(parsed.table.iter_rows())
    corrected_keys, corrected_indices = set[str](), set[int]()
    for head in manifest.heads:
        corrected_keys.update(cells_by_key := corrections.get(head.name, {}))
        if cells := {index: cells_by_key[key] for index, key in enumerate(keys) if key in cells_by_key}:
            if head.name not in parsed.label_indices:
                raise InputError(
                    f'{table.name} has no column for the head "{head.name}", which {errors_path} corrects. '
                    f"Set {format_parameter('label_columns')}."
                )
            _replace_labels(rows, parsed, head, cells, is_parquet=output_path.suffix.lower() == ".parquet")
            corrected_indices.update(cells)
    if corrected_keys and not corrected_indices:
        raise InputError(f"No edited row of {errors_path} is a post of {table.name}. Pass the evaluated file.")
    with destination.write_atomically() as temporary_path:
        write_rows(temporary_path, parsed.table.columns, lambda: iter(rows), parsed.table)
    return CorrectionResult(len(rows), len(corrected_indices), len(corrected_keys.difference(keys)))


def _read_corrections(path: Path, heads: Sequence[Head], allow_new_labels: bool) -> dict[str, dict[str, str]]:
    """Return the edited cells of the file `path` in the form of `Posts.labels`, by head and then by input key."""
    usage = "Pass the file of errors that `sentkit evaluate` wrote for this model, with all its columns."
    try:
        table = open_table_by_column(path, ColumnSpec("errors_path", KEY_COLUMN), in_memory=True)
    except ParameterError as error:
        if error.parameter != "errors_path":
            raise
        raise InputError(f'{path} needs exactly one column "{KEY_COLUMN}". {usage}') from error
    keys = [(key or "").strip() for key in table.iter_texts()]
    columns = {
        head: (_parse_head_column(table, head, ""), _parse_head_column(table, head, ORIGINAL_PREFIX)) for head in heads
    }
    if not any(cells and original_cells for cells, original_cells in columns.values()):
        raise InputError(f'{path} lacks the column "{heads[0].name}" or "{ORIGINAL_PREFIX}{heads[0].name}". {usage}')
    corrections: dict[str, dict[str, str]] = defaultdict(dict)
    for head, (cells, original_cells) in columns.items():
        if bool(cells) != bool(original_cells):
            raise InputError(f'{path} has only one of "{head.name}" and "{ORIGINAL_PREFIX}{head.name}". {usage}')
        for row, cell in _iter_edited_cells(head, cells, original_cells):
            location = f"{path}, row {row + 1}"
            for label in () if allow_new_labels else set(_list_labels(cell, head)).difference(head.labels):
                raise InputError(
                    f'{location}: "{label[:100]}" is not a label of the head "{head.name}" (labels: '
                    f"{', '.join(head.labels)[:300]}). Correct it, or add {format_parameter('allow_new_labels', True)}."
                )
            if corrections[head.name].setdefault(keys[row], cell) != cell:
                raise InputError(
                    f'{location} has the {KEY_COLUMN} of an earlier row, and another "{head.name}". Remove one of them.'
                )
    return corrections


def _parse_head_column(table: Table, head: Head, prefix: str) -> list[str]:
    """Return the column of `head` with `prefix`, in the head's spelling, or an empty list if `table` has none."""
    spec = ColumnSpec("errors_path", prefix + head.name)
    if not (indices := spec.find_indices(table.columns)):
        return []
    if len(indices) > 1:
        raise InputError(f'{table.name} has {len(indices)} columns named "{spec.name}". Remove all but one.')
    column = LabelColumn(table.name, spec.name, read_cells(table, indices, indices)[0])
    return _normalize_cells(parse_column(column, head.task, {}, head.labels), head)


def _list_labels(cell: str, head: Head) -> list[str]:
    if head.task == "multilabel":
        return parse_label_set(cell)
    return [cell] if cell and head.task == "multiclass" else []


def _normalize_cells(cells: Sequence[str], head: Head) -> list[str]:
    """Return `cells` with each label of `head` in its spelling, and each set sorted."""
    match_label, normalized = create_label_matcher(head.labels), {}
    for cell in set(cells):
        if labels := sorted({match_label(label) or label for label in _list_labels(cell, head)}):
            normalized[cell] = format_label_set(labels) if head.task == "multilabel" else labels[0]
    return [normalized.get(cell, cell) for cell in cells]


def _iter_edited_cells(head: Head, cells: Sequence[str], original_cells: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the row and the value of each of `cells` that differs from its original. An emptied set is empty."""
    for row, (cell, original) in enumerate(zip(cells, original_cells, strict=True)):
        if head.task == "regression" and cell and original:
            if not math.isclose(float(cell), float(original), rel_tol=SCORE_TOLERANCE):
                yield row, cell
        elif (value := cell or (EMPTY_SET if original and head.task == "multilabel" else "")) != original:
            yield row, value


def _replace_labels(
    rows: list[list[Any]], parsed: ParseResult, head: Head, cells: Mapping[int, str], *, is_parquet: bool
) -> None:
    """Write `cells`, by the index of their post, into the column of `head` in `rows`, in that column's notation."""
    column_index, row_indices = parsed.label_indices[head.name], parsed.row_indices.tolist()
    labels = _normalize_cells(parsed.posts.labels[head.name], head)
    raw_cells = {label: rows[row][column_index] for label, row in zip(labels, row_indices, strict=True)}
    if head.task != "multiclass" and not raw_cells.keys() >= set(cells.values()):
        # A set or a score in another notation could change the meaning of other cells, so all are rewritten.
        cells = dict(enumerate(labels)) | dict(cells)
        is_float_column = all(isinstance(cell, float | None) for cell in raw_cells.values())
        # A Parquet column keeps its type unless it gets strings, and that type may not hold the new values.
        task = "multiclass" if is_parquet and not is_float_column else head.task
        raw_cells = {cell: decode_label_cell(cell, task) for cell in cells.values()}
    for index, cell in cells.items():
        rows[row_indices[index]][column_index] = raw_cells.get(cell, cell or None)
