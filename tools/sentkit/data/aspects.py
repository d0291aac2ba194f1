"""The column of aspects, and the model inputs of a table's rows."""

from collections.abc import Iterator, Sequence

from sentkit.data.columns import ColumnSpec
from sentkit.data.schema import Schema
from sentkit.data.table import Table, format_cell
from sentkit.runtime.aspects import ModelInput, TextPair
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.limits import MAX_ASPECT_BYTES


def select_aspect_column(aspect_column: str | None, schema: Schema) -> str | None:
    """Return the option `aspect_column`, or else that of `schema`. Raise ParameterError if its model takes none."""
    if aspect_column is not None and schema.is_model and schema.aspect_column is None:
        raise ParameterError(
            "aspect_column", aspect_column, "does not apply, because the model was trained without aspects. Omit it."
        )
    return schema.aspect_column if aspect_column is None else aspect_column


def find_aspect_column(table: Table, aspect_column: str | None, schema: Schema) -> int | None:
    """Return the index in `table` of the column that `select_aspect_column` names, or None if it names none."""
    if (name := select_aspect_column(aspect_column, schema)) is None:
        return None
    spec = ColumnSpec("aspect_column", name)
    # A model stores a column's name, which is not a position even if it is a number.
    if aspect_column is None and not (name in table.columns if spec.number else spec.find_indices(table.columns)):
        raise InputError(
            f'The model takes an aspect with each text, and its column "{name}" '
            f"{spec.format_missing(table.name, table.columns)}"
        )
    if (index := spec.require_index(table.name, table.columns)) == table.text_column_index:
        raise ParameterError(
            "aspect_column",
            name,
            f"is the text column of {table.name}. Name another column, or set {format_parameter('text_column')}.",
        )
    return index


def iter_inputs(table: Table, aspect_index: int | None) -> Iterator[ModelInput | None]:
    """Yield each row's text, with its aspect if `aspect_index` is not None, or None if one is not a string or number.

    A text or an aspect may be empty or over its limit.
    """
    if aspect_index is None:
        yield from table.iter_texts()
        return
    for row in table.iter_rows():
        text, aspect = format_cell(row[table.text_column_index]), format_cell(row[aspect_index])
        yield None if text is None or aspect is None else TextPair(text, aspect.strip())


def check_aspect_sizes(aspects: Sequence[str], table_name: str, column_name: str) -> None:
    """Raise InputError if one of `aspects`, the column `column_name` of `table_name`, is over MAX_ASPECT_BYTES."""
    for aspect in dict.fromkeys(aspects):
        if (size := len(aspect.encode("utf-8", "replace"))) > MAX_ASPECT_BYTES:
            raise InputError(
                f'Row {aspects.index(aspect) + 1} of {table_name} has an aspect of {size} bytes in "{column_name}", '
                f"and the limit is {MAX_ASPECT_BYTES}. Shorten it to the name of an entity or a topic, or name another "
                f"column with {format_parameter('aspect_column')}."
            )
