"""A CSV, TSV or text file as a table. The file is scanned once, to validate it and to count its rows."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from sentkit.data.columns import LABEL_COLUMN, TEXT_COLUMN, ColumnSpec
from sentkit.data.decoding import TextFile
from sentkit.data.delimited import NO_DELIMITER, Dialect, detect_quoting, iter_lines, iter_rows, read_first_lines
from sentkit.data.formats import (
    ROWS_ABOVE_HEADER,
    SAMPLE_ROW_COUNT,
    Header,
    TableContent,
    count_nonblank,
    create_missing_column_error,
    find_header,
    name_headerless_columns,
    scan_rows,
)
from sentkit.data.formulas import unescape_formula
from sentkit.data.layouts import (
    MIN_MATCHING_FRACTION,
    PLAIN_TEXT_ADVICE,
    detect_layout,
    find_block_fields,
    is_fasttext,
    parse_fasttext,
    starts_with_header,
)
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError

_DELIMITERS = "\t,;|"
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx")
_MIN_TABULAR_ROW_COUNT = 4


def read_text_table(file: TextFile, suffix: str, key_column: ColumnSpec) -> TableContent:
    """Return the content of `file`, whose format has the lower-case `suffix`, and in which `key_column` must exist.

    A file that is not named like a table, and has neither a header nor a known layout, has one text on each line.
    """
    lines, is_table = read_first_lines(file, SAMPLE_ROW_COUNT), suffix in _TABLE_SUFFIXES
    samples = {delimiter: list(csv.reader(lines, delimiter=delimiter)) for delimiter in NO_DELIMITER + ",\t;|"}
    headers = {
        delimiter: find_header(rows, key_column, ROWS_ABOVE_HEADER if is_table else 0)
        for delimiter, rows in samples.items()
    }
    delimiter, header = max(headers.items(), key=lambda item: item[1].rank)
    if header.has_key_column and (is_table or not _is_first_post(header, samples[delimiter], key_column)):
        return _read_rows(file, suffix, delimiter, [cell.strip() for cell in header.cells], header)
    if not (nonblank_lines := [line.rstrip("\r\n") for line in lines if line.strip()]):
        return _read_lines(file, [key_column.name], lambda line: [line])
    if not is_table and (content := _read_known_layout(file, nonblank_lines, key_column)):
        return content

    # Here a stray quote must not hide the rows below it, so each line is split on its own too.
    samples = {
        delimiter: max(
            [row for row in samples[delimiter] if row],
            [line.split(delimiter) for line in nonblank_lines] if delimiter == "\t" else [],
            key=_measure_regularity,
        )
        for delimiter in _DELIMITERS
    }
    delimiter = max(samples, key=lambda delimiter: _measure_regularity(samples[delimiter]))
    rows = samples[delimiter]
    is_regular = _measure_regularity(rows) >= MIN_MATCHING_FRACTION
    if not is_table and (key_column.number or 1) == 1 and not (is_regular and _is_tabular(rows, delimiter)):
        return _read_lines(file, [TEXT_COLUMN.name if key_column.number else key_column.name], lambda line: [line])
    # A comma that a space and several words follow in every row is punctuation.
    is_prose = all(cell.startswith(" ") and " " in cell[1:] for row in rows for cell in row[1:2])
    if key_column.number == 1 and (is_prose or not is_regular):
        delimiter, rows = NO_DELIMITER, [[line] for line in nonblank_lines]
    return _read_rows(file, suffix, delimiter, name_headerless_columns(file.path, rows, key_column), None)


def _is_first_post(header: Header, rows: list[list[str]], key_column: ColumnSpec) -> bool:
    """Whether `header` is a post such as "Comment, like and share", judging by its words and the width of `rows`."""
    if len(header.cells) == 1 or key_column.name in header.cells or LABEL_COLUMN.find_indices(header.cells):
        return False
    widths = [len(row) for row in rows[header.row_index + 1 :] if row]
    is_irregular = widths.count(len(header.cells)) < MIN_MATCHING_FRACTION * len(widths)
    return is_irregular or any(cell.startswith(" ") and len(cell.split()) > 1 for cell in header.cells)


def _measure_regularity(rows: list[list[str]]) -> float:
    """Return the fraction of `rows` that have the most frequent cell count, or 0 if that count is 1."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
    return count / len(rows) if width > 1 else 0


def _is_tabular(rows: list[list[str]], delimiter: str) -> bool:
    """Whether `rows` of a regular width are a table. Posts can all have one comma, but not a column of numbers."""
    rows = [row for row in rows if count_nonblank(row) > 1]
    if rows and LABEL_COLUMN.find_indices([cell for cell in rows[0] if not cell.startswith(" ")]):
        return True
    columns = list(zip(*rows, strict=False))
    if len(rows) > 1 and len(columns) > 2 and any(all(map(str.isdecimal, column)) for column in columns):
        return True
    return delimiter == "\t" and len(rows) >= _MIN_TABULAR_ROW_COUNT


def _read_known_layout(file: TextFile, lines: list[str], key_column: ColumnSpec) -> TableContent | None:
    """Return the content of `file` if its first nonblank `lines` have one of the layouts in `layouts`."""
    text_name = TEXT_COLUMN.name if key_column.number else key_column.name
    if is_fasttext(lines):
        return _read_lines(file, [LABEL_COLUMN.name, text_name], parse_fasttext)
    if layout := detect_layout(lines):
        if not key_column.number and starts_with_header(lines, layout):
            rows = [line.split(layout.delimiter) for line in lines]
            raise create_missing_column_error(file.path, rows, key_column)
        logger.info("%s has no header. Reading its columns as %s", file.path, ", ".join(layout.fields))
        column_count = len(layout.fields)
        dialect = Dialect(layout.delimiter, column_count, detect_quoting(file, layout.delimiter, column_count))
        columns = [text_name if field == "text" else field for field in layout.fields]
        return scan_rows(columns, partial(iter_rows, file, dialect, layout.normalize_row))
    if names := find_block_fields(lines):
        raise InputError(
            f"{file.path} has a block of lines for each post, with fields such as {', '.join(names[:3])}. "
            f"Use the crawler's CSV or JSON output instead. {PLAIN_TEXT_ADVICE}"
        )
    return None


def _read_lines(file: TextFile, columns: list[str], parse_line: Callable[[str], list[str]]) -> TableContent:
    def iter_parsed_lines() -> Iterator[list[str]]:
        return ([] if line.isspace() else parse_line(line.rstrip("\r\n")) for line in iter_lines(file))

    return scan_rows(columns, iter_parsed_lines)


def _read_rows(file: TextFile, suffix: str, delimiter: str, columns: list[str], header: Header | None) -> TableContent:
    # CSV is always quoted, but most programs write TSV and text files with no quoting.
    may_be_literal = delimiter == "\t" or (delimiter == NO_DELIMITER and suffix != ".csv")
    dialect = Dialect(
        delimiter,
        len(columns),
        is_quoted=not may_be_literal or detect_quoting(file, delimiter, len(columns)),
        has_initial_space=bool(header and len(columns) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])),
        skipped_row_count=header.row_index + 1 if header else 0,
        has_escaped_formulas=header is not None,
    )
    columns = list(map(unescape_formula, columns))
    return scan_rows(columns, partial(iter_rows, file, dialect))
