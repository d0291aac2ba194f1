"""Posts in memory: pandas, Polars and Arrow frames, Hugging Face datasets, and lists of records."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals

from sentkit.data.columns import ColumnSpec
from sentkit.data.formats import TableContent
from sentkit.data.labels import decode_class_ids
from sentkit.data.records import expand_path, scan_keys
from sentkit.data.table import Table
from sentkit.data.tweets import complete_tweets
from sentkit.runtime.errors import InputError, ParameterError

_ACCEPTED_SOURCES = "Pass a path, a pandas or Polars DataFrame, a Hugging Face Dataset, or a list of dicts."


def _is_dataset(frame: Any) -> bool:
    return hasattr(frame, "features") and hasattr(frame, "add_column")


def _read_series(series: narwhals.Series[Any]) -> list[Any]:
    """Return a column's values, with None for a null. pandas stores integers with gaps as floats, which is undone."""
    values = [None if is_null else value for value, is_null in zip(series.to_list(), series.is_null(), strict=True)]
    return [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]


def _read_dataset_column(dataset: Any, name: str) -> list[Any]:
    """Return a column's values. A ClassLabel's ids become its names, and -1 is a missing label."""
    values, feature = dataset.with_format(None)[name][:], dataset.features[name]
    names = getattr(getattr(feature, "feature", feature), "names", None)
    return [decode_class_ids(value, names) for value in values] if names else values


def _wrap_frame(frame: Any) -> Any:
    """Return `frame` as a narwhals object, or unchanged if narwhals does not know its type."""
    try:
        wrapped = narwhals.from_native(frame, allow_series=True, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError(f"The {type(frame).__name__} has two columns of one name. Rename or drop one.") from error
    if isinstance(wrapped, narwhals.Series):
        return wrapped.alias("text").to_frame()
    return wrapped.collect() if isinstance(wrapped, narwhals.LazyFrame) else wrapped


def _read_columns(frame: Any) -> dict[Any, list[Any]]:
    if _is_dataset(frame):
        return {name: _read_dataset_column(frame, name) for name in frame.features}
    if isinstance(wrapped := _wrap_frame(frame), narwhals.DataFrame):
        return {name: _read_series(wrapped.get_column(name)) for name in wrapped.columns}
    if isinstance(frame, str | os.PathLike):
        raise ParameterError("frame", frame, "is not a frame. For a file use predict_file, and for a text classify.")
    if isinstance(frame, Mapping) or not isinstance(frame, Iterable):
        keys = f" with the keys {', '.join(map(str, frame))[:200]}" if isinstance(frame, Mapping) else ""
        raise InputError(f"Cannot read posts from a {type(frame).__name__}{keys}. {_ACCEPTED_SOURCES}")
    records = list(frame)
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"Item {index} of the posts is a {type(record).__name__}. {_ACCEPTED_SOURCES}")
    names = scan_keys(f"the {type(frame).__name__}", records)[0]
    return {name: [record.get(name) for record in records] for name in names}


def open_frame(frame: Any, text_column: ColumnSpec, *, allow_empty: bool = False) -> Table:
    """Return `frame` as a table, in which `text_column` must exist. Every row is kept, in its order."""
    name, columns = f"the {type(frame).__name__}", _read_columns(frame)
    if not (row_count := max(map(len, columns.values()), default=0)) and not allow_empty:
        raise InputError(f"There are no rows in {name}. Pass at least one post.")
    column_names = list(map(str, columns)) or [text_column.name]
    content = TableContent(column_names, lambda: map(list, zip(*columns.values(), strict=True)), row_count, 0)
    content = complete_tweets(expand_path(name, content, text_column))
    return Table(
        name=name,
        columns=content.columns,
        iter_rows=content.iter_rows,
        row_count=row_count,
        text_column_index=text_column.require_index(name, content.columns),
        encoding=None,
        kind="frame",
    )


def append_columns(frame: Any, columns: Mapping[str, tuple[type, Sequence[Any]]]) -> Any:
    """Return a copy of `frame`, of the same library, with `columns`: by name, the type and the values."""
    if _is_dataset(frame):
        for name, (_, values) in columns.items():
            frame = frame.add_column(name, values)
        return frame
    if not isinstance(wrapped := _wrap_frame(frame), narwhals.DataFrame):
        return [
            {**record, **{name: values[row] for name, (_, values) in columns.items()}}
            for row, record in enumerate(frame)
        ]
    # pandas would convert a missing string to "None" and a missing bool to False, so there the type is inferred.
    dtypes: dict[type, Any] = {float: narwhals.Float64()}
    if not wrapped.implementation.is_pandas_like():
        dtypes |= {str: narwhals.String(), bool: narwhals.Boolean(), list: narwhals.List(narwhals.String())}
    series = [
        narwhals.new_series(name, values, dtypes.get(value_type), backend=wrapped.implementation)
        for name, (value_type, values) in columns.items()
    ]
    return wrapped.with_columns(*series).to_native()
