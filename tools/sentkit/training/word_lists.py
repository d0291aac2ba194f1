"""A user's replacement dictionary and stop words, from the recipe or from files."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from sentkit.data.columns import ColumnSpec
from sentkit.data.decoding import DecodingError, TextFile
from sentkit.data.formats import ROWS_ABOVE_HEADER
from sentkit.data.table import is_workbook
from sentkit.data.workbook import read_workbook_rows
from sentkit.runtime.errors import ParameterError

MAX_LINE_COUNT, MAX_LINE_LENGTH = 100_000, 1000
_SEPARATORS = "\t,;|，="
_PHRASE_COLUMN = ColumnSpec("replacements", "old", ("from", "phrase", "word", "slang", "原词", "旧词"))
_REPLACEMENT_COLUMN = ColumnSpec("replacements", "new", ("to", "replacement", "meaning", "替换", "替换词", "新词"))


def _check_limits(parameter: str, path: Path, lines: Sequence[str]) -> None:
    if len(lines) > MAX_LINE_COUNT or any(len(line) > MAX_LINE_LENGTH for line in lines):
        raise ParameterError(
            parameter, path, f"is over the limit of {MAX_LINE_COUNT} lines of {MAX_LINE_LENGTH} characters. Shorten it."
        )


def _read_lines(parameter: str, path: Path) -> list[str]:
    try:
        with TextFile.from_path(path).open() as file:
            lines = file.read(MAX_LINE_COUNT * (MAX_LINE_LENGTH + 2) + 1).splitlines()
    except DecodingError as error:
        # The encoding parameter applies to posts only, so the message must not suggest it.
        raise ParameterError(parameter, path, f"cannot be read as text ({error.cause}). Save it as UTF-8.") from error
    _check_limits(parameter, path, lines)
    return lines


def _split_cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _read_rows(path: Path) -> list[list[str]]:
    """Return the cells of the replacements file `path`, a workbook or delimited text."""
    if is_workbook(path):
        rows = read_workbook_rows(path, MAX_LINE_COUNT + 1)
        _check_limits("replacements", path, list(map("".join, rows)))
        return rows
    lines = _read_lines("replacements", path)
    separator = max(_SEPARATORS, key=lambda candidate: sum(len(_split_cells(line, candidate)) > 1 for line in lines))
    return [_split_cells(line, separator) for line in lines]


def _detect_layout(rows: list[list[str]]) -> tuple[int, int, int, int]:
    """Return the index of the first data row, those of the phrase and replacement columns, and the column count."""
    for row_index, cells in enumerate(rows[:ROWS_ABOVE_HEADER]):
        if (phrase_indices := _PHRASE_COLUMN.find_indices(cells)) and (
            replacement_indices := _REPLACEMENT_COLUMN.find_indices(cells)
        ):
            return row_index + 1, phrase_indices[0], replacement_indices[0], len(cells)
    return 0, 0, 1, 2


def read_replacements(source: Path | Mapping[str, str] | None) -> dict[str, str]:
    """Return the replacement of each phrase in `source`, a mapping, a delimited file or a workbook."""
    if not isinstance(source, Path):
        return dict(source or {})
    rows = _read_rows(source)
    start, phrase_index, replacement_index, column_count = _detect_layout(rows)
    replacements = {}
    for line_number, cells in enumerate(rows[start:], start + 1):
        if not any(cells):
            continue
        if len(cells) <= max(phrase_index, replacement_index) or not cells[phrase_index] or any(cells[column_count:]):
            raise ParameterError(
                "replacements",
                source,
                f"has an error in line {line_number}: expected a phrase, a tab or comma, and a replacement.",
            )
        replacements[cells[phrase_index]] = cells[replacement_index]
    return replacements


def read_stop_words(source: Path | Sequence[str] | None) -> tuple[str, ...]:
    """Return the words in `source`, a sequence or a file with one word on each line."""
    return (
        tuple(filter(None, map(str.strip, _read_lines("stop_words", source))))
        if isinstance(source, Path)
        else tuple(source or ())
    )
