"""Atomic writing of rows to a CSV, TSV, JSONL or Parquet file."""

import csv
import json
from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from sentkit.data.formats import RowFactory
from sentkit.data.formulas import escape_formula
from sentkit.data.table import Table
from sentkit.io.atomic import write_atomically
from sentkit.runtime.errors import ParameterError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
WRITABLE_SUFFIXES = (*_DELIMITERS, ".jsonl", ".parquet")


def _convert_for_json(value: Any) -> Any:
    # pandas has a NumPy array for a list from Parquet.
    return value.tolist() if getattr(value, "ndim", 0) else str(value)


_encode_json = json.JSONEncoder(ensure_ascii=False, default=_convert_for_json).encode


def check_writable(output_path: Path, columns: Sequence[str], parameter: str = "output_path") -> None:
    """Raise an error for `parameter` unless the format of `output_path` is available and can store `columns`."""
    suffix = output_path.suffix.lower()
    if suffix not in WRITABLE_SUFFIXES:
        raise ParameterError(
            parameter, output_path, "has an unsupported suffix. End its name in .csv, .tsv, .jsonl or .parquet."
        )
    if suffix not in _DELIMITERS and len(set(columns)) < len(columns):
        raise ParameterError(parameter, output_path, "cannot store duplicate column names. Write a .csv file.")
    if suffix == ".parquet":
        import_module("sentkit.data.parquet")


def _escape_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return _encode_json(value)
    return escape_formula(value) if isinstance(value, str) else value


def write_rows(output_path: Path, columns: Sequence[str], iter_rows: RowFactory, source: Table | None = None) -> None:
    """Write `columns` and `iter_rows()` to `output_path`, in the format of its suffix.

    `source` is the table that the rows came from. Parquet output keeps its column types, and CSV output is encoded
    for Excel if it came from Excel.
    """
    check_writable(output_path, columns)
    delimiter = _DELIMITERS.get(output_path.suffix.lower())
    with write_atomically(output_path) as temporary_path:
        if output_path.suffix.lower() == ".parquet":
            from sentkit.data.parquet import write_parquet

            schema_path = source.path if source and source.kind == "parquet" else None
            write_parquet(temporary_path, columns, iter_rows, schema_path)
            return
        # Excel detects UTF-8 only by a byte-order mark, which most other programs do not expect.
        is_from_excel = source and (
            source.kind == "workbook" or (source.encoding or "utf-8").lower() not in ("utf-8", "ascii")
        )
        encoding = "utf-8-sig" if is_from_excel and delimiter else "utf-8"
        with temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if delimiter:
                rows = chain([columns], iter_rows())
                csv.writer(file, delimiter=delimiter).writerows(map(_escape_cell, row) for row in rows)
            else:
                file.writelines(_encode_json(dict(zip(columns, row, strict=True))) + "\n" for row in iter_rows())
