"""What the readers of all formats share: their result, the memory limit and the search for the header."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from sentkit.data.columns import LABEL_COLUMN, TEXT_COLUMN, ColumnSpec
from sentkit.data.compression import measure_decompressed_size
from sentkit.runtime.errors import InputError, ParameterError, format_parameter

RowFactory = Callable[[], Iterator[list[Any]]]
FileOpener = Callable[[], AbstractContextManager[TextIO]]

MAX_BYTES_IN_MEMORY = 1 << 30
ROWS_ABOVE_HEADER = 20
SAMPLE_ROW_COUNT = 200
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


class TableContent(NamedTuple):
    columns: list[str]
    iter_rows: RowFactory
    row_count: int
    empty_row_count: int
    """Empty rows are in neither `iter_rows` nor `row_count`."""


def scan_rows(columns: list[str], iter_rows: RowFactory) -> TableContent:
    """Return the content of a table with `columns`. `iter_rows` yields an empty list for an empty row."""
    counts = Counter(map(bool, iter_rows()))
    return TableContent(columns, lambda: filter(None, iter_rows()), counts[True], counts[False])


def check_fits_in_memory(path: Path, files: Sequence[Path] = ()) -> None:
    """Raise InputError if the file `path`, or the `files` of that directory, decompress to over MAX_BYTES_IN_MEMORY."""
    remaining_bytes = MAX_BYTES_IN_MEMORY
    for file in files or [path]:
        if (remaining_bytes := remaining_bytes - measure_decompressed_size(file, remaining_bytes)) < 0:
            raise InputError(
                f"{path} is over the limit of 1 GiB, uncompressed, for input that is loaded into memory. Split it."
            )


class Header(NamedTuple):
    """A candidate for the header row."""

    has_key_column: bool
    row_index: int
    cells: list[str]
    has_exact_name: bool = False
    """Whether a cell is the key column's name, rather than an alias, which a post may contain between commas."""

    @property
    def rank(self) -> tuple[bool, bool, bool, int, int]:
        has_label_column = self.has_key_column and bool(LABEL_COLUMN.find_indices(self.cells))
        return self.has_key_column, has_label_column, self.has_exact_name, count_nonblank(self.cells), -self.row_index


def count_nonblank(cells: list[str]) -> int:
    """Return how many of `cells` contain more than whitespace."""
    return sum(1 for cell in cells if cell.strip())


def _is_data_row(cells: list[str], rows: Sequence[list[str]]) -> bool:
    """Whether one of `cells` is a number, or recurs in its column of `rows` other than in a repeated header."""
    return any(_NUMBER.fullmatch(cell.strip()) for cell in cells) or any(
        cell == other and cell.strip()
        for row in rows
        if row[1:] != cells[1:] or row[0].lstrip("\ufeff") != cells[0]
        for cell, other in zip(cells, row, strict=False)
    )


def _has_known_name(cells: list[str]) -> bool:
    """Whether one of `cells` is a recognised name of a text or label column."""
    return bool(TEXT_COLUMN.find_indices(cells) or LABEL_COLUMN.find_indices(cells))


def _has_default_names(cells: list[str]) -> bool:
    """Whether `cells` are 0, 1 and so on, as pandas names the columns of an unnamed frame."""
    names = [cell for cell in cells if cell]
    return len(names) > 1 and names == list(map(str, range(len(names))))


def _is_header_row(cells: list[str], rows: Sequence[list[str]]) -> bool:
    """Whether `cells`, above `rows`, are certainly names: recognised ones, or identifiers over a column of numbers."""
    if _is_data_row(cells, rows):
        return _has_default_names(cells)
    return _has_known_name(cells) or (
        all(cell.isascii() and cell.isidentifier() for cell in cells)
        and any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=False))
    )


def find_header(rows: Sequence[list[str]], key_column: ColumnSpec, max_rows_above: int) -> Header:
    """Return the likeliest header of `rows`, below at most `max_rows_above` others. One with `key_column` wins."""
    candidates = [Header(False, 0, [])]
    nonblank_rows = {index: row for index, row in enumerate(rows) if any(map(str.strip, row))}
    for index, row in list(nonblank_rows.items())[: 1 if key_column.number else max_rows_above + 1]:
        # A title has fewer cells than the header, and a data row has no more.
        if count_nonblank(row) <= count_nonblank(candidates[-1].cells):
            continue
        has_key_column = bool(key_column.find_indices(row))
        if has_key_column and key_column.number and key_column.number <= len(row):
            has_key_column = _is_header_row(row, list(nonblank_rows.values())[1:])
        elif len(candidates) > 1 and key_column.name not in row:
            # A post with delimiters in it is wider than the rows below it, but a header is not.
            widths = [len(other) for other_index, other in nonblank_rows.items() if other_index > index]
            has_key_column &= 2 * sum(width >= count_nonblank(row) for width in widths) >= len(widths)
        has_exact_name = has_key_column and not key_column.number and key_column.name in row
        candidates.append(Header(has_key_column, index, row, has_exact_name))
    return max(candidates, key=lambda header: header.rank)


def _find_longest_column(rows: Sequence[list[str]]) -> int:
    """Return the index of the column of `rows` that has the most letters."""
    letter_counts: Counter[int] = Counter()
    for row in rows:
        for index, cell in enumerate(row):
            letter_counts[index] += sum(map(str.isalpha, cell[:200]))
    return max(letter_counts, key=letter_counts.__getitem__)


def name_headerless_columns(path: Path, rows: Sequence[list[str]], key_column: ColumnSpec) -> list[str]:
    """Return the column names of `path`, whose first nonblank `rows` have no header with `key_column`.

    Raises:
        ParameterError: `key_column` is not a number, so the first row may be either a header or data.
    """
    if not key_column.number:
        raise create_missing_column_error(path, rows, key_column)
    column_count = Counter(map(len, rows)).most_common(1)[0][0]
    columns = [f"column_{number}" for number in range(1, column_count + 1)]
    key_index = key_column.require_index(path, columns)
    if key_column.parameter == TEXT_COLUMN.parameter:
        # An output that copies these names can then be read with the default settings.
        columns[key_index] = TEXT_COLUMN.name
    return columns


def create_missing_column_error(path: Path, rows: Sequence[list[str]], key_column: ColumnSpec) -> ParameterError:
    """Return the error for `path`, whose first nonblank `rows` have no header with `key_column`."""
    example = format_parameter(key_column.parameter, str(_find_longest_column(rows) + 1))
    advice = f"name columns by number, from 1, such as {example}."
    problem = key_column.format_missing(path, rows[0])
    if _has_known_name(rows[0]) or _is_header_row(rows[0], rows[1:]):
        return ParameterError(key_column.parameter, key_column.name, problem)
    if _is_data_row(rows[0], rows):
        problem = f"is not in {path}, whose first row looks like data. If it has no header, {advice}"
    else:
        problem += f" If that row is data, not a header, {advice}"
    return ParameterError(key_column.parameter, key_column.name, problem)
