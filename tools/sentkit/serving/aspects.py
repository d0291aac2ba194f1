"""The aspect of each row of a table that a model classifies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sentkit.data.aspects import find_aspect_column, iter_inputs, select_aspect_column
from sentkit.data.schema import Schema
from sentkit.data.sources import open_table
from sentkit.data.table import Table
from sentkit.data.table_columns import expand_columns
from sentkit.runtime.aspects import ModelInput, TextPair
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.limits import MAX_ASPECT_BYTES
from sentkit.settings import PostsSource


def check_aspects(aspects: Sequence[str], model_column: str | None) -> None:
    """Raise InputError unless `aspects` are valid, and are given exactly if the model has an aspect `model_column`."""
    if model_column is not None and not aspects:
        raise InputError(f"The model takes an aspect with each text. Set {format_parameter('aspect')} to one.")
    for aspect in aspects:
        _check_aspect(aspect, model_column)


def _check_aspect(aspect: object, model_column: str | None) -> None:
    if model_column is None:
        raise ParameterError(
            "aspect", aspect, "does not apply, because the model was trained without aspects. Omit it."
        )
    if not isinstance(aspect, str) or not aspect.strip():
        raise ParameterError("aspect", aspect, "is invalid. It should be the name of one entity or topic.")
    if (byte_count := len(aspect.encode("utf-8", "replace"))) > MAX_ASPECT_BYTES:
        problem = f"has {byte_count} bytes, and the limit is {MAX_ASPECT_BYTES}. Shorten it."
        raise ParameterError("aspect", f"{aspect[:40]}...", problem)


@dataclass(frozen=True)
class AspectSource:
    """One `aspect` for every row, or else the column `aspect_column`, by default that of the model of `schema`."""

    schema: Schema = field(default_factory=Schema)
    aspect_column: str | None = None
    aspect: str | None = None

    def __post_init__(self) -> None:
        select_aspect_column(self.aspect_column, self.schema)  # rejects it for a model without aspects
        if self.aspect is not None:
            _check_aspect(self.aspect, self.schema.aspect_column)
            if self.aspect_column is not None:
                problem = f"and {format_parameter('aspect_column', self.aspect_column)} exclude each other."
                raise ParameterError("aspect", self.aspect, problem)

    @property
    def column_name(self) -> str | None:
        """The column that is read, if any."""
        return select_aspect_column(self.aspect_column, self.schema) if self.aspect is None else None

    def open_table(self, source: PostsSource, text_column: str | None = None, encoding: str | None = None) -> Table:
        """Return the table of `source`, as `open_table` does. Raise InputError if it lacks the column of aspects."""
        table = open_table(source, text_column, encoding, aspect_column=self.column_name)
        table = expand_columns(table, [self.column_name])
        self.find_column_index(table)
        return table

    def find_column_index(self, table: Table) -> int | None:
        """Return the index of the column of aspects in `table`, or None if no column is read."""
        return None if self.column_name is None else find_aspect_column(table, self.aspect_column, self.schema)

    def iter_inputs(self, table: Table) -> Iterator[ModelInput | None]:
        """Return the model's input for each row of `table`, or None if a cell of it is a list, an object or bytes."""
        if self.aspect is not None:
            return (None if text is None else TextPair(text, self.aspect) for text in table.iter_texts())
        return iter_inputs(table, self.find_column_index(table) if table.row_count else None)
