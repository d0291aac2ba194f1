"""The cells of a label column, and their conversion to the labels of a multiclass head."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sentkit.data.label_studio import ConflictingChoices
from sentkit.data.labels import create_label_matcher, format_label_map
from sentkit.data.table import Table, format_cell
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.tasks.labels import make_class_key

# What SQL, pandas, R and Excel write for a null, in their spellings. "None" and "none" are common class names.
NULL_WORDS = frozenset(
    (
        *("NULL", "Null", "null", "(null)", "\\N", "nan", "NaN", "NAN", "<NA>", "NaT", "NA", "N/A", "n/a"),
        *("#N/A", "#NULL!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#DIV/0!"),
    )
)
INTEGER = re.compile(r"[+-]?(0|[1-9]\d*)")
# NumPy prints a list without commas, and each item of a list of its scalars as a call.
_LIST_ITEM = re.compile(
    r"""\s*(?:np\.\w+\()?(?:"([^"]*)"|'([^']*)'|([+-]?[\d.]+|True|False))(?:\)(?=\s*[,\]]))?\s*,?"""
)
_LIST_ITEMS = rf"(?>{_LIST_ITEM.pattern})*\s*"
_LIST = re.compile(rf"\[{_LIST_ITEMS}\]|\{{{_LIST_ITEMS}\}}|\((?=\)|.*,){_LIST_ITEMS}\)|set\(\)")
_UNQUOTED_LIST = re.compile(r"\[[^][{}]*\]|\{[^][{}:]*\}")
_SEPARATOR = re.compile(r"\s?[,;|#，；、]\s?")
_DECIMAL_COMMA = re.compile(r"[-+−]?\d+[,，](\d{1,2}|\d{4,}|(?<=\b0[,，])\d{3})")
_encode_json = json.JSONEncoder(ensure_ascii=False).encode
_decode_json = json.JSONDecoder(parse_float=str, parse_int=str).decode


class _ConflictCell(str):
    """The JSON of `ConflictingChoices`."""


@dataclass(frozen=True)
class LabelColumn:
    """A column of `read_cells`."""

    table_name: str
    name: str
    cells: list[str]
    logger: logging.Logger = logger
    """Receives the messages about how the cells are read."""

    @property
    def location(self) -> str:
        """How messages refer to the column."""
        return f'the column "{self.name}" of {self.table_name}'

    @cached_property
    def counts(self) -> Counter[str]:
        """The number of rows that have each distinct cell."""
        return Counter(self.cells)

    @cached_property
    def lists(self) -> dict[str, list[str]]:
        """The items of each distinct cell that is a list."""
        lists = {cell: items for cell in self.counts if (items := _parse_list(cell)) is not None}
        others = (cell for cell in self.counts if cell not in lists and cell.strip() and cell.strip() not in NULL_WORDS)
        unquoted_lists = {}
        for cell in others:
            if not _UNQUOTED_LIST.fullmatch(cell.strip()):
                return lists
            unquoted_lists[cell] = [" ".join(item.split()).strip('"') for item in cell.strip()[1:-1].split(",")]
        # Spark writes "[joy, fear]" and PostgreSQL "{joy,fear}", but Weibo's emoticon "[泪]" is a label.
        return lists | unquoted_lists if any(len(items) > 1 for items in unquoted_lists.values()) else lists

    def has_label_sets(self, label_map: Mapping[str, str]) -> bool:
        """Return whether a cell is a list of several labels, other than a combination that `label_map` renames."""
        match_renamed = create_label_matcher(label_map)
        return any(
            len(set(items)) > 1 and not isinstance(cell, _ConflictCell) and match_renamed(_join_items(items)) is None
            for cell, items in self.lists.items()
        )

    def warn_about_nulls(self, null_counts: Mapping[str, int], *, can_be_class: bool = True) -> None:
        """Log a warning for each null word in `null_counts`, which has the number of its rows."""
        for word in filter(None, null_counts):
            advice = f" If it is a class, add {format_label_map({word: word})}." if can_be_class else ""
            self.logger.warning(
                '"%s" in %s is read as a missing label (%d rows).%s', word, self.location, null_counts[word], advice
            )


def read_cells(table: Table, indices: list[int], label_indices: Collection[int]) -> list[list[str]]:
    """Return the columns of `table` at `indices` as strings. A list of labels at `label_indices` becomes its JSON."""
    columns: list[list[Any]] = [[] for _ in indices]
    appenders = [(column.append, index) for column, index in zip(columns, indices, strict=True)]
    for row in table.iter_rows():
        for append, index in appenders:
            append(row[index])
    return [
        column if set(map(type, column)) == {str} else _format_column(table, index, column, index in label_indices)
        for column, index in zip(columns, indices, strict=True)
    ]


def _format_column(table: Table, index: int, cells: list[Any], is_label_column: bool) -> list[str]:
    name = table.columns[index]
    if is_label_column:
        if fields := next((cell for cell in cells if isinstance(cell, dict) and cell), None):
            raise InputError(
                f'The label column "{name}" of {table.name} has objects. Name one of their fields, as in '
                f"{format_parameter('label_columns', [f'{name}.{next(iter(fields))}'])}."
            )
        cells = list(map(_encode_list, cells))
    return replace(table, columns=[name], iter_rows=lambda: ([cell] for cell in cells)).read_columns([0])[0]


def format_label_cell(cell: Any) -> str:
    """Return the form of `cell` that a label map's keys match. The items of a list are joined by commas."""
    text = format_cell(_encode_list(cell)) or ""
    return " ".join(text.split()) if (items := _parse_list(text)) is None else _join_items(items)


def _join_items(items: list[str]) -> str:
    return ",".join(dict.fromkeys(items))


def _encode_list(cell: Any) -> Any:
    if isinstance(cell, str | int | float | None):
        return cell
    # pandas has a NumPy array for a list from Parquet.
    items = cell.tolist() if getattr(cell, "ndim", 0) else cell
    if isinstance(items, set | frozenset):
        items = sorted(items, key=str)
    if isinstance(items, list | tuple) and not any(isinstance(item, list | dict) for item in items):
        text = _encode_json([str(item) for item in items if item is not None])
        return _ConflictCell(text) if isinstance(cell, ConflictingChoices) else text
    return items


def _parse_list(cell: str) -> list[str] | None:
    """Return the items of `cell` if it is a JSON array or a Python list, tuple or set, and otherwise None."""
    if not (cell := cell.strip()).endswith(("]", ")", "}")):
        return None
    with suppress(ValueError, RecursionError):
        items = _decode_json(cell)
        if isinstance(items, list) and not any(isinstance(item, list | dict) for item in items):
            return [" ".join(str(item).split()) for item in items if item is not None]
    if not _LIST.fullmatch(cell):
        return None
    return [" ".join("".join(groups).split()) for groups in _LIST_ITEM.findall(cell)]


def _joins_labels(label: str, class_keys: Collection[str]) -> bool:
    """Return whether `label` is several labels joined by a separator, in a column whose labels have `class_keys`."""
    if _DECIMAL_COMMA.fullmatch(label):
        return True
    parts = _SEPARATOR.split(label)
    if len(parts) == 1:
        parts = label.split()
        return len(parts) > 1 and all(map(INTEGER.fullmatch, parts))
    is_class = [bool(part) and make_class_key(part) in class_keys for part in parts]
    # A phrase such as "good, but slow", or a hierarchy such as "food#price", is one label unless every part is a label.
    is_compact = all(parts) and not re.search("[ ，#]", label)
    return all(is_class) or all(map(INTEGER.fullmatch, parts)) or (is_compact and any(is_class))


def parse_labels(
    column: LabelColumn,
    label_map: Mapping[str, str],
    known_labels: Collection[str] = (),
    *,
    suggest_tasks: bool = False,
) -> list[str]:
    """Return the label of each cell, or the empty string if it is missing. Raise InputError if a cell has several.

    Args:
        column: The cells.
        label_map: The labels to rename. Its values are never read as nulls or as several labels.
        known_labels: The labels of an existing model, which are not either.
        suggest_tasks: Whether the error may suggest another task for the column.
    """
    counts, lists = column.counts, column.lists
    labels = {cell: _join_items(lists[cell]) if cell in lists else " ".join(cell.split()) for cell in counts}
    class_keys = {make_class_key(label) for label in (*labels.values(), *known_labels)}
    match_renamed, match_known = (
        create_label_matcher(label_map),
        create_label_matcher([*known_labels, *label_map.values()]),
    )
    null_counts, multiple_counts = Counter[str](), Counter[str]()
    for cell, label in labels.items():
        if (old_label := match_renamed(label)) is not None:
            labels[cell] = " ".join(label_map[old_label].split())
        elif match_known(label) is not None:
            continue
        elif cell in lists and match_known(cell) is not None:
            labels[cell] = " ".join(cell.split())
        elif label in NULL_WORDS:
            null_counts[label] += counts[cell]
            labels[cell] = ""
        elif len(set(lists.get(cell, ()))) > 1 or _joins_labels(label, class_keys):
            multiple_counts[label] += counts[cell]
    if multiple_counts:
        raise InputError(_describe_multiple_labels(column, multiple_counts, suggest_tasks))
    column.warn_about_nulls(null_counts)
    return [labels[cell] for cell in column.cells]


def _describe_multiple_labels(column: LabelColumn, counts: Counter[str], suggest_tasks: bool) -> str:
    """Return the error message for a multiclass `column`, whose cells with several labels have `counts`."""
    example = counts.most_common(1)[0][0][:200]
    message = f'{counts.total()} rows have several labels in {column.location}, such as "{example}", but '
    if any(isinstance(cell, _ConflictCell) for cell in column.lists):
        message += "each annotator chose one. Mark a ground truth in Label Studio, or rename"
    elif not suggest_tasks:
        message += "a multiclass head predicts one label for each post. Rename"
    else:
        message += (
            f"its task is not set. For sets of labels, add {format_parameter('tasks', {column.name: 'multilabel'})}. "
        )
        if all(map(_DECIMAL_COMMA.fullmatch, counts)):
            message += (
                f"For numbers with a decimal comma, add {format_parameter('tasks', {column.name: 'regression'})}. "
            )
        message += "Or rename"
    return (
        f"{message} each combination: to one label with {format_label_map({example: 'LABEL'})}, to a missing label "
        f"with {format_label_map({example: ''})}, or to a class of its own with {format_label_map({example: example})}."
    )
