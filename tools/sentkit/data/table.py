"""A table of posts. A file is fully validated when it is opened, and then streamed row by row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sentkit.data.columns import ColumnSpec
from sentkit.data.compression import is_compressed, open_decompressed, strip_compression_suffix
from sentkit.data.decoding import TextFile
from sentkit.data.formats import RowFactory, TableContent, check_fits_in_memory
from sentkit.data.json_records import is_json, read_json
from sentkit.data.text_tables import read_text_table
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TAR_SIGNATURE = re.compile(rb".{257}ustar(\x00| +\x00)", re.DOTALL)
_MARKUP_START = re.compile(r"\s*<(!doctype html|html[\s>]|\?xml\s)", re.IGNORECASE)

TableKind = Literal["text", "parquet", "workbook", "frame", "directory"]


class EmptyTableError(InputError):
    """A file is empty, or has only a header. A command with several inputs skips such a file."""


@dataclass(frozen=True)
class Table:
    name: str
    """How messages refer to the table: its path, or the type of its frame."""
    columns: list[str]
    iter_rows: RowFactory
    """Reads the file again. Each row has the length of `columns`, and empty rows are skipped."""
    row_count: int
    text_column_index: int
    encoding: str | None
    """None unless the file is text."""
    kind: TableKind = "text"
    empty_row_count: int = 0
    path: Path | None = None

    def iter_texts(self) -> Iterator[str | None]:
        """Yield the text of each row, as `format_cell` returns it."""
        return (format_cell(row[self.text_column_index]) for row in self.iter_rows())

    def read_columns(self, indices: list[int]) -> list[list[str]]:
        """Return the columns at `indices` as lists of strings."""
        columns: list[list[str]] = [[] for _ in indices]
        for row_number, row in enumerate(self.iter_rows(), 1):
            for column, index in zip(columns, indices, strict=True):
                if (text := format_cell(row[index])) is None:
                    raise InputError(
                        f'Row {row_number} of {self.name} has a list, an object or bytes in "{self.columns[index]}". '
                        "Use one string or number in each cell."
                    )
                column.append(text)
        return columns


def format_cell(value: Any) -> str | None:
    """Return `value` as a string: an empty one if it is None or NaN, and None if it is a list, a dict or bytes."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        return None
    return "" if value is None or value != value else str(value)


def is_workbook(path: Path) -> bool:
    """Return whether `path` is a file that starts as an XLSX or XLS workbook does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_WORKBOOK_SIGNATURES)


def open_table_by_column(
    path: Path, key_column: ColumnSpec, encoding: str | None = None, *, in_memory: bool = False
) -> Table:
    """Validate the file `path` and return it as a table.

    Args:
        path: A CSV, TSV, JSON, JSONL, Parquet, Excel or text file. A text format may be compressed.
        key_column: The column that identifies the header row, and becomes the table's text column.
        encoding: The encoding of a text file. By default, it is detected.
        in_memory: Whether the caller will hold the whole file. One that is too large is then rejected unread.
    """
    if not path.is_file():
        cause = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Pass the path of a CSV, TSV, JSON, JSONL, Parquet, Excel or text file.")
    if in_memory:
        check_fits_in_memory(path)
    with open_decompressed(path) as file:
        prefix = file.read(512)
    if _TAR_SIGNATURE.match(prefix):
        raise InputError(f"{path} is a tar archive. Extract it, and pass the files in it.")
    if prefix.startswith((b"PAR1", *_WORKBOOK_SIGNATURES)) and is_compressed(path):
        raise InputError(f"{path} is a compressed Parquet file or workbook. Decompress it first.")
    kind: TableKind = "text"
    if prefix.startswith(b"PAR1"):
        from sentkit.data.parquet import read_parquet

        kind, encoding, content = "parquet", None, read_parquet(path)
    elif prefix.startswith(_WORKBOOK_SIGNATURES):
        from sentkit.data.workbook import read_workbook

        kind, encoding, content = "workbook", None, read_workbook(path, key_column)
    else:
        text_file = TextFile.from_path(path, encoding)
        encoding, content = text_file.encoding, _read_text_file(text_file, key_column)
    columns, iter_rows, row_count, empty_row_count = content
    if not row_count:
        raise EmptyTableError(f"{path} has no rows. Pass a file with at least one post.")
    key_index = key_column.require_index(path, columns)
    if empty_row_count:
        logger.info("Skipped %d empty rows in %s", empty_row_count, path)
    return Table(str(path), columns, iter_rows, row_count, key_index, encoding, kind, empty_row_count, path)


def _read_text_file(file: TextFile, key_column: ColumnSpec) -> TableContent:
    suffix = strip_compression_suffix(file.path).suffix.lower()
    with file.open() as text_file:
        prefix = text_file.read(4096)
    if _MARKUP_START.match(prefix):
        raise InputError(f"{file.path} is HTML or XML. Open it in a spreadsheet program, and save it as CSV or XLSX.")
    if suffix == ".js" or is_json(prefix, suffix):
        return read_json(file.path, file.open, key_column)
    return read_text_table(file, suffix, key_column)
