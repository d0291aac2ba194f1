"""Predictions for a frame in memory."""

from collections.abc import Iterator
from typing import Any

from sentkit.data.columns import TEXT_COLUMN
from sentkit.data.frames import append_columns, open_frame
from sentkit.data.schema import Schema
from sentkit.data.table_columns import expand_columns
from sentkit.serving.aspects import AspectSource
from sentkit.serving.bulk import Classifier, check_free_columns, classify_rows, list_output_columns, make_output_cells


def predict_frame(
    model: Classifier,
    frame: Any,
    text_column: str | None = None,
    details: bool = False,
    *,
    aspect_column: str | None = None,
    aspect: str | None = None,
) -> Any:
    """Return a copy of `frame` with `predicted_<head>` and `confidence_<head>` for the texts in `text_column`.

    If a row has no usable text, those are null, and a column `unscored_reason` says why. `details` adds each
    label's probability, `truncated`, `release`, `unknown_token_fraction` and `uncertain`. A model that takes aspects
    gets `aspect` for every row, or else those in `aspect_column`, which defaults to the model's own.
    """
    frame = list(frame) if isinstance(frame, Iterator) else frame
    info = model.info()
    aspects = AspectSource(Schema.from_model(info), aspect_column, aspect)
    table = open_frame(frame, TEXT_COLUMN.without_alias(aspects.column_name).with_name(text_column), allow_empty=True)
    table = expand_columns(table, [aspects.column_name])
    check_free_columns(info, table)
    column_types = list_output_columns(info, details, table.columns)
    results = classify_rows(model, aspects.iter_inputs(table), table.row_count)
    rows = [make_output_cells(result, info, details) for result in results]
    columns = {name: (column_types[name], [row[index] for row in rows]) for index, name in enumerate(column_types)}
    if not any(row[-1] for row in rows):
        columns.popitem()
    return append_columns(frame, columns)
