"""Selecting the columns of texts, labels, aspects and groups in tables, and reading their cells."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sentkit.data.aspects import check_aspect_sizes, find_aspect_column, select_aspect_column
from sentkit.data.columns import LABEL_COLUMN, ColumnSpec
from sentkit.data.formats import TableContent
from sentkit.data.label_cells import LabelColumn, read_cells
from sentkit.data.label_tasks import infer_task
from sentkit.data.records import expand_path
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.table import Table
from sentkit.io.progress import logger
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.tasks.labels import normalize_name

_ID_COLUMN_NAMES = ("", "id", "idx", "index", "unnamed: 0")


@dataclass(frozen=True)
class TableColumns:
    """The cells of a table, before its labels are parsed."""

    table: Table
    """After `expand_columns`."""
    texts: list[str]
    labels: dict[str, LabelColumn]
    """By head."""
    label_indices: dict[str, int]
    tasks: dict[str, TaskName]
    """By head, those that the options set."""
    groups: list[str] | None
    aspects: list[str] | None
    aspect_column: str | None
    skip_masks: dict[str, NDArray[np.bool_]]
    """The rows that are not posts, by reason."""


def expand_columns(table: Table, names: Iterable[str | None]) -> Table:
    """Return `table` with a column for each of `names` that is the dotted path of a field of its objects."""
    content = TableContent(table.columns, table.iter_rows, table.row_count, table.empty_row_count)
    for name in filter(None, names):
        content = expand_path(table.name, content, LABEL_COLUMN.with_name(name))
    text_index, text_name = table.text_column_index, table.columns[table.text_column_index]
    if len(content.columns) != len(table.columns) and text_name in content.columns:
        text_index = content.columns.index(text_name)
    return replace(table, columns=content.columns, iter_rows=content.iter_rows, text_column_index=text_index)


class ColumnReader:
    """Reads tables in turn. A head that `schema` does not name has the name of its column in the first that has it.

    Args:
        options: The columns to read.
        schema: The heads, and the default aspect column.
        labels_required: Whether each table must have a label column.
    """

    def __init__(self, options: ReadOptions, schema: Schema, labels_required: bool) -> None:
        self._options, self._schema, self._labels_required = options, schema, labels_required
        self._head_names = dict(enumerate(schema.labels))
        self._specs = [LABEL_COLUMN.with_name(name) for name in options.label_columns]
        if not self._specs and not schema.labels:
            self._specs = [ColumnSpec("label_columns", name) for name in options.tasks]
        if self._specs and schema.labels and len(self._specs) != len(schema.labels):
            raise ParameterError(
                "label_columns",
                options.label_columns,
                f"does not match the heads. Name one column for each head, in this order: {', '.join(schema.labels)}.",
            )
        self._found_positions: set[int] = set()
        self._tables: list[Table] = []

    def read_columns(self, table: Table, *, with_labels: bool = True) -> TableColumns:
        """Return the cells of `table`."""
        options = self._options
        aspect_column = select_aspect_column(options.aspect_column, self._schema)
        table = expand_columns(table, [*(spec.name for spec in self._specs), options.group_column, aspect_column])
        self._tables.append(table)
        aspect_index, group_index = find_aspect_column(table, options.aspect_column, self._schema), None
        if options.group_column:
            group_index = ColumnSpec("group_column", options.group_column).require_index(table.name, table.columns)
        label_indices = self._find_label_columns(table, aspect_index, group_index) if with_labels else {}
        other_indices = [index for index in (aspect_index, group_index) if index is not None]
        indices = [table.text_column_index, *label_indices.values(), *other_indices]
        texts, *columns = read_cells(table, indices, list(label_indices.values()))

        skip_masks = {"no text": np.array([not text.strip() for text in texts])}
        if columns and (label_indices or aspect_index is not None):
            # Concatenated files have their headers among the rows.
            text_name, other_name = (table.columns[index] for index in indices[:2])
            skip_masks["the column names again"] = np.array(
                [
                    cell == other_name and text.strip("\ufeff ") == text_name
                    for text, cell in zip(texts, columns[0], strict=True)
                ]
            )
        groups = None if group_index is None else [group.strip() for group in columns.pop()]
        aspects = None if aspect_index is None else [aspect.strip() for aspect in columns.pop()]
        for parameter, name, cells in (
            ("group_column", options.group_column, groups),
            ("aspect_column", aspect_column, aspects),
        ):
            if cells and not any(cells):
                raise ParameterError(parameter, name, f"is empty in every row of {table.name}. Name another column.")
        if aspects and aspect_index is not None:
            aspect_column = table.columns[aspect_index].strip()
            check_aspect_sizes(aspects, table.name, aspect_column)
            skip_masks["no aspect"] = np.array([not aspect for aspect in aspects])
        # The cells of a skipped row neither imply a task nor cause an error.
        for row in np.flatnonzero(np.any(list(skip_masks.values()), axis=0)).tolist():
            for cells in columns:
                cells[row] = ""
        labels = {
            name: LabelColumn(table.name, table.columns[index], cells)
            for (name, index), cells in zip(label_indices.items(), columns, strict=True)
        }
        tasks = self._match_tasks(table, label_indices) if with_labels else {}
        return TableColumns(table, texts, labels, label_indices, tasks, groups, aspects, aspect_column, skip_masks)

    def check_named_columns(self) -> None:
        """Raise ParameterError for a label column that the options name, and that no table has."""
        if self._schema.tasks and not self._schema.is_model and self._found_positions:
            return  # a validation file may lack some of the training files' columns
        for position, spec in enumerate(self._specs):
            if position not in self._found_positions:
                self._require_named_column(position, self._tables[0])
            for table in (table for table in self._tables if not spec.find_indices(table.columns)):
                logger.warning('%s has no column "%s", so its posts have no labels for it', table.name, spec.name)

    def _require_named_column(self, position: int, table: Table) -> int:
        spec = self._specs[position]
        if not self._options.label_columns and not spec.find_indices(table.columns):
            problem = replace(spec, parameter="tasks").format_missing(table.name, table.columns)
            raise ParameterError("tasks", {spec.name: self._options.tasks[spec.name]}, f"names a column that {problem}")
        return spec.require_index(table.name, table.columns)

    def _find_label_columns(self, table: Table, aspect_index: int | None, group_index: int | None) -> dict[str, int]:
        """Return the index of each head's column in `table`."""
        columns = (
            self._find_named_columns(table) if self._specs else self._detect_columns(table, aspect_index, group_index)
        )
        if aspect_index in (index for _, index in columns.values()):
            raise ParameterError(
                "aspect_column", self._options.aspect_column or ..., "names a label column. Name another column."
            )
        return {
            self._head_names.setdefault(position, name.strip()): index for position, (name, index) in columns.items()
        }

    def _find_named_columns(self, table: Table) -> dict[int, tuple[str, int]]:
        """Return, by position, the name and the index of each column that the options name and `table` has."""
        positions = [position for position, spec in enumerate(self._specs) if spec.find_indices(table.columns)]
        self._found_positions.update(positions)
        indices = {position: self._require_named_column(position, table) for position in positions or [0]}
        return {position: (table.columns[index], index) for position, index in indices.items()}

    def _detect_columns(
        self, table: Table, aspect_index: int | None, group_index: int | None
    ) -> dict[int, tuple[str, int]]:
        """Return what `_find_named_columns` does, for the columns that have a head's name or a usual one."""
        head_names = list(self._head_names.values())
        if len(head_names) > 1:
            specs = [LABEL_COLUMN.with_name(name) for name in head_names]
        else:
            aliases = (LABEL_COLUMN.name, *LABEL_COLUMN.aliases)
            specs = [replace(LABEL_COLUMN, name=head_names[0], aliases=aliases) if head_names else LABEL_COLUMN]
        # A head can have the name of the text or aspect column, which contains no labels.
        input_indices = (table.text_column_index, aspect_index)
        names = ["" if index in input_indices else name for index, name in enumerate(table.columns)]
        if not any(spec.find_indices(names) for spec in specs):
            # The label of the text "data.text" is "data.label".
            prefix = "".join(table.columns[table.text_column_index].rpartition(".")[:2])
            names = [name.removeprefix(prefix) for name in names]
        indices = {
            position: spec.require_index(table.name, names)
            for position, spec in enumerate(specs)
            if spec.find_indices(names)
        }
        if not indices and not head_names:
            indices = dict(enumerate(_find_only_column(table, (*input_indices, group_index), self._options.label_map)))
        if not indices and self._labels_required:
            problem = specs[0].format_missing(table.name, table.columns)
            if head_names and not self._schema.labels:
                problem += " For files with different label columns, repeat it for each column."
            raise ParameterError("label_columns", specs[0].name, problem)
        return {position: (names[index], index) for position, index in indices.items()}

    def _match_tasks(self, table: Table, label_indices: Mapping[str, int]) -> dict[str, TaskName]:
        """Return the tasks that the options set, by head."""
        tasks = {}
        for column_name, task in self._options.tasks.items():
            indices = LABEL_COLUMN.with_name(column_name).find_indices(table.columns)
            head_names = [name for name, index in label_indices.items() if index in indices or name == column_name]
            for name in head_names:
                if self._schema.is_model and task != self._schema.tasks.get(name, task):
                    problem = f'does not apply, because the model\'s head "{name}" is {self._schema.tasks[name]}.'
                    raise ParameterError("tasks", {column_name: task}, f"{problem} Omit it.")
                tasks[name] = task
            is_named = any(normalize_name(spec.name) == normalize_name(column_name) for spec in self._specs)
            if not head_names and not is_named and not self._schema.labels:
                listing = ", ".join(spec.name for spec in self._specs)
                raise ParameterError(
                    "tasks",
                    {column_name: task},
                    f"names none of the label columns ({listing}). Correct the name, or add "
                    f"{format_parameter('label_columns', [column_name])}.",
                )
        return tasks


def _find_only_column(
    table: Table, used_indices: Collection[int | None], label_map: Mapping[str, str]
) -> Sequence[int]:
    """Return the index of the only column besides `used_indices` and ids, if its cells are label sets or scores."""
    indices = [
        index
        for index, name in enumerate(table.columns)
        if index not in used_indices and normalize_name(name) not in _ID_COLUMN_NAMES
    ]
    if len(indices) == 1:
        with suppress(InputError):
            column = LabelColumn(table.name, table.columns[indices[0]], read_cells(table, indices, indices)[0])
            if infer_task([column], label_map) != "multiclass":
                logger.info("Reading labels from %s", column.location)
                return indices
    return []
