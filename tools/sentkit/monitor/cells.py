"""Lookup of a table's metadata columns, and their cells as strings."""

import re
from typing import Any

from sentkit.data.columns import ColumnSpec
from sentkit.data.table import Table, format_cell
from sentkit.runtime.tasks.labels import normalize_name

NULL_VALUES = ("", "-", "null", "none", "nan", "nat", "n/a", "na", "#n/a", "\\n")


def list_column_names(table: Table, spec: ColumnSpec) -> list[str]:
    """Return the column names of `table` in which to look for `spec`.

    If the text is nested, as in "data.text", and `spec` matches one of its siblings, these are the siblings' names
    without their prefix, and "" for every other column.
    """
    prefix = table.columns[table.text_column_index].rpartition(".")[0] + "."
    siblings = [name.removeprefix(prefix) if name.startswith(prefix) else "" for name in table.columns]
    return siblings if spec.find_indices(siblings) else table.columns


def find_column(table: Table, spec: ColumnSpec, name: str | None) -> int | None:
    """Return the index in `table` of the column `name`, or by default of `spec`. Return None if there is none."""
    if name is not None:
        return spec.with_name(name).require_index(table.name, table.columns) if name else None
    if not (indices := spec.find_indices(list_column_names(table, spec))):
        return None
    if len(indices) > 1:  # for the error, which must list the full names
        spec = ColumnSpec(spec.parameter, spec.name, tuple(normalize_name(table.columns[index]) for index in indices))
        return spec.require_index(table.name, table.columns)
    return indices[0]


def read_text(cell: Any) -> str:
    """Return `cell` as a string that a database accepts. A list or an object gives ""."""
    # Databases reject a lone surrogate, which a truncated emoji leaves.
    return (format_cell(cell) or "").encode("utf-8", "replace").decode()


def read_identifier(row: list[Any], index: int | None) -> str | None:
    """Return the id or user name at `index` of `row`, or None if it is missing."""
    # Spreadsheets and pandas turn 7 into 7.0.
    value = "" if index is None else re.sub(r"^(\d+)\.0+$", r"\1", read_text(row[index]).strip())
    return None if value.lower() in NULL_VALUES else value
