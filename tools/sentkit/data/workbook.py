"""Reading Excel workbooks, in XLSX and XLS format."""

import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from sentkit.data.columns import ColumnSpec
from sentkit.data.formats import (
    MAX_BYTES_IN_MEMORY,
    ROWS_ABOVE_HEADER,
    SAMPLE_ROW_COUNT,
    TableContent,
    check_fits_in_memory,
    count_nonblank,
    find_header,
    name_headerless_columns,
    scan_rows,
)
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError


def read_workbook(path: Path, key_column: ColumnSpec) -> TableContent:
    """Return the content of the only visible sheet of the workbook `path` that has `key_column`."""
    if not (sheets := _load_visible_sheets(path)):
        return scan_rows([], lambda: iter(()))
    samples = {name: _read_first_rows(sheet) for name, sheet in sheets.items()}
    headers = {name: find_header(rows, key_column, ROWS_ABOVE_HEADER) for name, rows in samples.items()}
    matching_names = [name for name, header in headers.items() if header.has_key_column or key_column.number]
    if len(matching_names) > 1:
        raise InputError(
            f"{path} has posts on several sheets ({', '.join(matching_names)}). "
            "Hide all but one, or save each as a separate file."
        )
    name = max(headers, key=lambda name: headers[name].rank)
    sheet, header = sheets.pop(name), headers[name]
    if matching_names and sheets:
        logger.info('Reading the sheet "%s" of %s, and skipping %s', name, path, ", ".join(sheets))
    columns, first_row_index = [cell.strip() for cell in header.cells], header.row_index + 1
    if header.cells and not header.has_key_column:
        nonblank_rows = [row for row in samples[name] if count_nonblank(row)]
        columns, first_row_index = name_headerless_columns(path, nonblank_rows, key_column), 0

    def iter_rows() -> Iterator[list[Any]]:
        rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
        for row in islice(rows, first_row_index, None):
            is_empty = all(isinstance(cell, str) and not cell.strip() for cell in row)
            yield [] if is_empty else list(map(_convert_cell, row))

    return scan_rows(columns, iter_rows)


def read_workbook_rows(path: Path, max_row_count: int) -> list[list[str]]:
    """Return the first `max_row_count` rows of the first visible sheet of the workbook `path`, as stripped strings."""
    sheet = next(iter(_load_visible_sheets(path).values()), None)
    rows = islice(sheet.iter_rows() if sheet else (), max_row_count)
    return [["" if cell is None else str(cell).strip() for cell in map(_convert_cell, row)] for row in rows]


def _read_first_rows(sheet: CalamineSheet) -> list[list[str]]:
    """Return the rows of `sheet` as strings, up to SAMPLE_ROW_COUNT nonblank ones. A blank row is an empty list."""
    rows: list[list[str]] = []
    nonblank_count = 0
    for values in sheet.iter_rows():
        cells = [str(_convert_cell(value)) if value != "" else "" for value in values]
        rows.append(cells if count_nonblank(cells) else [])
        if (nonblank_count := nonblank_count + bool(rows[-1])) == SAMPLE_ROW_COUNT:
            break
    return rows


def _load_visible_sheets(path: Path) -> dict[str, CalamineSheet]:
    check_fits_in_memory(path)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES_IN_MEMORY:
                    raise InputError(f"{path} decompresses to over the limit of 1 GiB. Save it as CSV.")
        # calamine detects the format of a file object by its content, but that of a path by its suffix.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                for metadata in workbook.sheets_metadata
                if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
            ]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). "
            "If it is an archive, extract it. Otherwise save it again, with no password, as XLSX or CSV."
        ) from error
    return {sheet.name: sheet for sheet in sheets if sheet.height}


def _convert_cell(cell: Any) -> Any:
    """Undo Excel's storage of 1 as 1.0 and of midnight as a date. An error value such as #N/A becomes None."""
    if isinstance(cell, str):
        return cell or None
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    if type(cell) is date:
        return datetime.combine(cell, time())
    return None if isinstance(cell, CellError) else cell
