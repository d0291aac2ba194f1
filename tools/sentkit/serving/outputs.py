"""Which output each input file goes to, and how the columns of several files are united."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sentkit.data.delimited import MAX_COLUMN_COUNT
from sentkit.data.table import Table
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.serving.inputs import InputFile
from sentkit.settings import PathLike, convert_path

_OUTPUT_SUFFIXES = {
    **{suffix: suffix for suffix in (".csv", ".tsv", ".jsonl", ".parquet")},
    **dict.fromkeys((".json", ".ndjson", ".js"), ".jsonl"),
}

ColumnKey = tuple[str, int]
"""A column's name, and its index among the columns of that name. A CSV file can repeat a name."""


def is_output_directory(output_path: PathLike) -> bool:
    """Return whether `output_path` is a directory, or is a new path that ends in a slash or has no suffix."""
    path = convert_path("output_path", output_path)
    if not os.fspath(output_path):
        raise ParameterError("output_path", output_path, "is empty. Name a file or a directory.")
    return path.is_dir() or os.fspath(output_path).endswith(("/", os.sep)) or not (path.suffix or path.exists())


def assign_output_paths(input_files: Sequence[InputFile], root: Path, output_directory: Path) -> dict[Path, InputFile]:
    """Return `input_files` by their output paths, which mirror their paths below `root` in `output_directory`."""
    assignments: dict[str, tuple[Path, InputFile]] = {}
    for input_file in input_files:
        path = output_directory / os.path.relpath(input_file.path, root)
        suffixes = [_OUTPUT_SUFFIXES[suffix] for suffix in map(str.lower, path.suffixes) if suffix in _OUTPUT_SUFFIXES]
        suffix = ".parquet" if input_file.metadata.kind == "parquet" else (suffixes or [".csv"])[-1]
        path = path.with_name(f"{path.name.removesuffix(suffix)}.predictions{suffix}")
        # Case is ignored, as the file system of `output_directory` may do.
        _, first_file = assignments.setdefault(str(path).casefold(), (path, input_file))
        if first_file is not input_file:
            raise InputError(f"{first_file.path} and {input_file.path} would both be written to {path}. Rename one.")
    return dict(assignments.values())


def list_column_keys(columns: Sequence[str]) -> list[ColumnKey]:
    """Return the keys by which `columns` are matched with those of another file."""
    counts: Counter[str] = Counter()
    keys = []
    for name in columns:
        keys.append((name, counts[name]))
        counts[name] += 1
    return keys


def unite_columns(tables: Sequence[Table]) -> list[ColumnKey]:
    """Return the columns of all `tables`, in order. Raise InputError if uniting them exceeds MAX_COLUMN_COUNT."""
    keys = list(dict.fromkeys(key for table in tables for key in list_column_keys(table.columns)))
    if len(keys) > max(MAX_COLUMN_COUNT, *(len(table.columns) for table in tables)):
        raise InputError(
            f"The input files have {len(keys)} different columns, over the limit of {MAX_COLUMN_COUNT} for one output. "
            f"Set {format_parameter('output_path')} to a directory."
        )
    return keys


@contextmanager
def unite_sources(tables: Sequence[Table], output_path: Path, list_columns: Sequence[str] = ()) -> Iterator[Table]:
    """Yield the `source` argument of `write_rows` for the rows of all `tables`.

    A column keeps its Parquet type only if it has that type in every table that has the column.
    The added `list_columns` are lists of strings.
    """
    parquet_tables = [table for table in tables if table.kind == "parquet"]
    if output_path.suffix.lower() != ".parquet" or not (list_columns or (parquet_tables and len(tables) > 1)):
        yield tables[0]
        return
    import pyarrow.parquet

    from sentkit.data.parquet import FEATURES_KEY

    types_by_name: dict[str, set[pyarrow.DataType | None]] = {}
    metadata = pyarrow.parquet.read_schema(parquet_tables[0].path).metadata if parquet_tables else None
    features = (metadata or {}).get(FEATURES_KEY)
    for table in tables:
        schema = pyarrow.parquet.read_schema(table.path) if table.kind == "parquet" else pyarrow.schema([])
        # A list of class ids is read as names, which only the first table's features convert back.
        has_other_features = (schema.metadata or {}).get(FEATURES_KEY) not in (None, features)
        types = {field.name: field.type for field in schema if not (has_other_features and field.type.num_fields)}
        for name in table.columns:
            types_by_name.setdefault(name, set()).add(types.get(name))
    fields = [(name, *types) for name, types in types_by_name.items() if len(types) == 1 and None not in types]
    fields += [(name, pyarrow.list_(pyarrow.string())) for name in list_columns]
    with TemporaryDirectory() as directory:
        schema = pyarrow.schema(fields, {FEATURES_KEY: features} if features else None)
        pyarrow.parquet.write_metadata(schema, schema_path := Path(directory, "schema.parquet"))
        yield replace(tables[0], kind="parquet", path=schema_path)
