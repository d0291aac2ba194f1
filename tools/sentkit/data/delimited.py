"""Splitting delimited text into rows: line endings, quoting and limits."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from sentkit.data.decoding import TextFile
from sentkit.data.formulas import unescape_formula
from sentkit.runtime.errors import InputError

MAX_LINE_LENGTH = 1 << 24
MAX_COLUMN_COUNT = 1 << 14
NO_DELIMITER = "\x1f"
"""U+001F occurs in no text, so with it a single-column file keeps its commas."""

_BLOCK_SIZE = 1 << 16
_MAX_CELL_LENGTH = 2 * MAX_LINE_LENGTH
_BARE_CARRIAGE_RETURN = re.compile(r"\r(?![\r\n]|\Z)")
_CARRIAGE_RETURNS = re.compile(r"\r+(?=[^\r\n])|(\r+)")
# The csv module ends a row at any carriage return. Strict decoding never yields this lone surrogate.
_CARRIAGE_RETURN_MASK = "\udc0d"
_DECISIVE_ROW_COUNT = 100
# The last line of a table that was copied from Markdown. The first is skipped as a title.
_CODE_FENCE = "```"


def _iter_blocks(file: TextFile) -> Iterator[str]:
    """Yield the text of `file` in blocks of whole lines."""
    line_number = 1
    with file.open() as text_file:
        while block := text_file.read(_BLOCK_SIZE):
            line_number += block.count(file.newline or "\r")
            if len(remainder := text_file.readline(MAX_LINE_LENGTH)) == MAX_LINE_LENGTH:
                raise InputError(
                    f"{file.path}, line {line_number}: over the limit of {MAX_LINE_LENGTH:,} characters in a line. "
                    "Shorten or remove that line."
                )
            line_number += remainder.count(file.newline or "\r")
            yield block + remainder


def iter_lines(file: TextFile) -> Iterator[str]:
    """Return the lines of `file`, with their endings."""
    return chain.from_iterable(io.StringIO(block, file.newline) for block in _iter_blocks(file))


def _iter_masked_lines(file: TextFile) -> Iterator[str]:
    """Return the lines of `file`, in which each carriage return that ends no line is masked."""

    def mask_block(block: str) -> str:
        if file.newline and _BARE_CARRIAGE_RETURN.search(block):
            return _CARRIAGE_RETURNS.sub(lambda match: match[1] or _CARRIAGE_RETURN_MASK * len(match[0]), block)
        return block

    csv.field_size_limit(_MAX_CELL_LENGTH)
    return chain.from_iterable(io.StringIO(mask_block(block), file.newline) for block in _iter_blocks(file))


def read_first_lines(file: TextFile, line_count: int) -> list[str]:
    """Return the start of `file` for the csv module: up to `line_count` nonblank lines, and about 1 MB."""
    lines: list[str] = []
    length = nonblank_count = 0
    for line in _iter_masked_lines(file):
        lines.append(line)
        length, nonblank_count = length + len(line), nonblank_count + (not line.isspace())
        if nonblank_count == line_count or length > MAX_LINE_LENGTH // 16:
            break
    return lines


def detect_quoting(file: TextFile, delimiter: str, column_count: int) -> bool:
    """Return whether double quotes enclose cells in `file`, as in CSV, rather than being part of the texts.

    Each row that has a double quote is evidence for one reading, and the majority decides.
    """
    if not any('"' in block for block in _iter_blocks(file)):
        return True
    lines: list[str] = []

    def record_line(line: str) -> str:
        lines.append(line)
        return line

    reader = csv.reader(map(record_line, _iter_masked_lines(file)), delimiter=delimiter, strict=True)
    counts: Counter[str] = Counter()
    while max(counts["quoted"], counts["literal"]) < _DECISIVE_ROW_COUNT:
        lines.clear()
        row = None
        with suppress(csv.Error, StopIteration):
            row = next(reader)
        if not lines:
            break
        if row != []:
            counts[_classify_quotes(lines, row, delimiter, column_count)] += 1
    if counts["quoted"] or counts["literal"]:
        return counts["quoted"] >= counts["literal"]
    # A writer that quotes cells needlessly does so in every row.
    return not counts["unescaped"] and not (counts["needless"] and counts["none"])


def _classify_quotes(lines: list[str], row: list[str] | None, delimiter: str, column_count: int) -> str:
    """Return what `lines` show about quoting. `row` is their CSV reading, or None if they have none."""
    if row is None:
        return "literal"
    if len(lines) == 1 and '"' not in lines[0]:
        return "none"
    if len(lines) > 1:
        # A quote that opens in one complete row and closes in another is a stray one.
        is_merged = column_count > 1 and min(lines[0].count(delimiter), lines[-1].count(delimiter)) >= column_count - 1
        return "literal" if is_merged and '""' not in "".join(lines) else "quoted"
    raw_cells = lines[0].rstrip("\r\n").split(delimiter)
    if raw_cells == row:
        return "unescaped"
    quoted_cells = [cell for cell, raw_cell in zip(row, raw_cells, strict=False) if cell != raw_cell]
    if len(raw_cells) != len(row) or any('"' in cell or _CARRIAGE_RETURN_MASK in cell for cell in quoted_cells):
        return "quoted"
    # Excel quotes a cell with a list separator, whatever the delimiter.
    return "optional" if re.search("[,;]", "".join(quoted_cells)) else "needless"


@dataclass(frozen=True)
class Dialect:
    """How the lines of a file divide into rows and cells."""

    delimiter: str
    column_count: int
    is_quoted: bool = True
    has_initial_space: bool = False
    skipped_row_count: int = 0
    """The header and the rows above it."""
    has_escaped_formulas: bool = False


def iter_rows(
    file: TextFile, dialect: Dialect, normalize_row: Callable[[list[str]], list[str]] | None = None
) -> Iterator[list[str]]:
    """Yield the rows of `file` in `dialect`, padded to its column count. An empty row is an empty list.

    `normalize_row` is applied first to each other row. It raises InputError for an invalid one, without the location.
    """
    delimiter, column_count, lines = dialect.delimiter, dialect.column_count, _iter_masked_lines(file)
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(f"{file.path} is over the limit of {MAX_COLUMN_COUNT:,} columns. Remove unused columns.")
    header_reader = csv.reader(lines, delimiter=delimiter)
    for _ in islice(header_reader, dialect.skipped_row_count):
        pass
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.has_initial_space,
        strict=True,
    )
    previous_line_count = 0

    def locate_error(problem: str) -> InputError:
        return InputError(f"{file.path}, line {header_reader.line_num + previous_line_count + 1}: {problem}")

    try:
        for row in reader:
            if not (text := "".join(row)) or text.isspace() or (text == _CODE_FENCE and len(row) < column_count):
                row = []
            else:
                if _CARRIAGE_RETURN_MASK in text:
                    row = [cell.replace(_CARRIAGE_RETURN_MASK, "\r") for cell in row]
                if "'" in text and dialect.has_escaped_formulas:
                    row = [unescape_formula(cell) if cell[:1] == "'" else cell for cell in row]
                if normalize_row:
                    try:
                        row = normalize_row(row)
                    except InputError as error:
                        raise locate_error(str(error)) from error
                if len(row) != column_count:
                    if "".join(row[column_count:]).strip():
                        raise locate_error(
                            f"{len(row)} cells under {column_count} column names. "
                            + (
                                f"Put double quotes around a text that contains {delimiter!r}."
                                if dialect.is_quoted
                                else f"Replace each {delimiter!r} inside a text with a space."
                            )
                        )
                    row = row[:column_count] + [""] * (column_count - len(row))
            previous_line_count = reader.line_num
            yield row
    except csv.Error as error:
        if "field limit" in str(error):
            raise locate_error(
                f"a cell is over the limit of {_MAX_CELL_LENGTH:,} characters. Shorten it, or close its double quote."
            ) from error
        raise locate_error(
            "a double quote is not closed, or text follows it. "
            'Put the whole cell in double quotes, and write each one inside it twice ("").'
        ) from error
