"""Reading and writing Parquet files in batches."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from sentkit.data.formats import RowFactory, TableContent, scan_rows
from sentkit.data.labels import decode_class_ids
from sentkit.data.tweets import complete_tweets
from sentkit.runtime.errors import InputError

_BATCH_SIZE = 8192
FEATURES_KEY = b"huggingface"
_ARROW_TYPES = {
    frozenset({bool}): pyarrow.bool_(),
    frozenset({int}): pyarrow.int64(),
    frozenset({float}): pyarrow.float64(),
    frozenset({int, float}): pyarrow.float64(),
    frozenset({datetime}): pyarrow.timestamp("us"),
}


def _read_class_features(schema: Any) -> dict[str, Any]:
    """Return, by column, the Hugging Face features in `schema` that are a ClassLabel or a list of them."""
    try:
        features = json.loads((schema.metadata or {})[FEATURES_KEY])["info"]["features"]
        # The metadata outlives a change of a column's type in pyarrow.
        return {
            field.name: features[field.name]
            for field in schema
            if _get_class_names(features.get(field.name))
            and pyarrow.types.is_integer(getattr(field.type, "value_type", field.type))
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _get_class_names(feature: Any) -> list[str]:
    if isinstance(feature, list):  # how datasets 3 and earlier write a list feature
        return _get_class_names(feature[0])
    feature = feature and feature.get("feature", feature)
    return (
        list(map(str, feature["names"])) if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else []
    )


def read_parquet(path: Path) -> TableContent:
    """Return the content of the Parquet file `path`. A ClassLabel's ids become its names, and -1 becomes None."""

    def read_column(name: str, array: Any) -> list[Any]:
        names, values = _get_class_names(class_features.get(name)), array.to_pylist()
        return [decode_class_ids(value, names) for value in values] if names else values

    def iter_rows() -> Iterator[list[Any]]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_SIZE):
                yield from map(list, zip(*map(read_column, schema.names, batch.columns), strict=True))

    try:
        schema = pyarrow.parquet.read_schema(path)
        class_features = _read_class_features(schema)
        return complete_tweets(scan_rows(schema.names, iter_rows))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is a truncated or corrupt Parquet file ({error}). Export it again.") from error


def _encode_class_names(value: Any, ids_by_name: dict[str, int]) -> Any:
    """Undo `decode_class_ids`. A name that is not in `ids_by_name` is kept."""
    if isinstance(value, list):
        return [_encode_class_names(item, ids_by_name) for item in value]
    return -1 if value is None else ids_by_name.get(value, value)


def _select_type(value_types: set[type], source_type: Any) -> Any:
    """Return `source_type`, or else a numeric, boolean or timestamp type if all values have it, or else string."""
    if source_type is None:
        return _ARROW_TYPES.get(frozenset(value_types - {type(None)}), pyarrow.string())
    # A label map can put strings into a column of numbers or lists.
    is_retyped = str in value_types and (
        pyarrow.types.is_primitive(source_type) or pyarrow.types.is_nested(source_type)
    )
    return pyarrow.string() if is_retyped else source_type


def _infer_schema(columns: Sequence[str], rows: Iterable[Sequence[Any]], source_schema: Any) -> Any:
    """Return the schema of `rows`. A ClassLabel of `source_schema` remains one if it has a name for every value."""
    source_types, features = {field.name: field.type for field in source_schema}, _read_class_features(source_schema)
    column_types: list[set[type]] = [set() for _ in columns]
    class_values: dict[str, set[Any]] = {name: set() for name in columns if name in features}
    for row in rows:
        for name, value_types, value in zip(columns, column_types, row, strict=True):
            # `object` stands for an integer that int64 cannot hold.
            value_types.add(object if isinstance(value, int) and abs(value) >= 1 << 63 else type(value))
            if name in class_values:
                class_values[name].update(value if isinstance(value, list) else [value])
    dtypes = [_select_type(types, source_types.get(name)) for name, types in zip(columns, column_types, strict=True)]
    kept_features = {}
    for index, name in enumerate(columns):
        if name in class_values:
            is_list = pyarrow.types.is_nested(source_types[name])
            has_names = class_values[name] <= {None, *_get_class_names(features[name])}
            if has_names and not (is_list and str in column_types[index]):
                kept_features[name] = features[name]
            dtypes[index] = source_types[name] if name in kept_features else pyarrow.string()
    metadata = {FEATURES_KEY: json.dumps({"info": {"features": kept_features}})} if kept_features else None
    return pyarrow.schema(zip(columns, dtypes, strict=True), metadata)


def _encode_string(value: Any) -> bytes | None:
    if value is None:
        return None
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool | float) else str(value)
    return text.encode("utf-8", "backslashreplace")


def write_parquet(path: Path, columns: Sequence[str], iter_rows: RowFactory, schema_path: Path | None) -> None:
    """Write `iter_rows()` to `path`. Those `columns` that the Parquet file `schema_path` has keep their types."""
    source_schema = pyarrow.parquet.read_schema(schema_path) if schema_path else pyarrow.schema([])
    schema = _infer_schema(columns, iter_rows(), source_schema)
    class_ids = {
        column: {name: class_id for class_id, name in enumerate(_get_class_names(feature))}
        for column, feature in _read_class_features(schema).items()
    }

    def create_array(field: Any, values: Sequence[Any]) -> Any:
        if field.name in class_ids:
            is_list = pyarrow.types.is_nested(field.type)
            values = [
                None if is_list and value is None else _encode_class_names(value, class_ids[field.name])
                for value in values
            ]
        return pyarrow.array(
            list(map(_encode_string, values)) if field.type == pyarrow.string() else values, field.type
        )

    rows = iter_rows()
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(rows, _BATCH_SIZE)):
            arrays = list(map(create_array, schema, zip(*batch, strict=True)))
            writer.write_batch(pyarrow.record_batch(arrays, schema=schema))
