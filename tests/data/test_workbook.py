import csv
import zipfile
from datetime import datetime

import pytest
import xlsxwriter
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from sentkit.data.formats import MAX_BYTES_IN_MEMORY
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.table import EmptyTableError
from sentkit.data.writer import write_rows
from sentkit.runtime.errors import InputError

HEADER = ["文本", "标签", "time"]
ROWS = [["好吃，\n下次还来", 1, datetime(2020, 2, 8, 23, 52)], ["太慢了", -1, datetime(2020, 3, 6)], [666, 0.5, None]]


def write_workbook(path, hidden=(), origin=(0, 0), **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(origin[0] + row_index, origin[1], row)
            if name in hidden:
                sheet.hide()
    return path


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("plain.xlsx", {"posts": [HEADER, *ROWS]}),
        ("misnamed.xls", {"posts": [HEADER, *ROWS]}),
        ("misnamed.csv", {"posts": [HEADER, *ROWS]}),
        ("title.xlsx", {"posts": [["评论"], [], ["Exported", datetime(2020, 4, 1)], HEADER, *ROWS]}),
        ("gaps.xlsx", {"origin": (30, 2), "posts": [HEADER, [], ROWS[0], [" "], *ROWS[1:]]}),
        ("notes.xlsx", {"notes": [["a", "b", "c", "d"], [1, 2, 3, 4]], "empty": [], "posts": [HEADER, *ROWS]}),
        ("hidden.xlsx", {"hidden": ["old"], "posts": [HEADER, *ROWS], "old": [HEADER, ROWS[0]]}),
    ],
)
def test_open_table_reads_each_workbook_layout_like_the_plain_one(tmp_path, name, layout):
    path = write_workbook(tmp_path / name, **layout)
    table = open_table(path)
    assert (table.columns, list(table.iter_rows()), table.row_count) == (HEADER, ROWS, 3)
    posts = read_posts(path, ReadOptions())
    assert (posts.texts[2], posts.labels) == ("666", {"标签": ["1", "-1", "0.5"]})


def test_open_table_reads_xls_and_rejects_a_truncated_one(tmp_path):
    workbook, date_style = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
    for name, hidden in (("评论", 0), ("old", 1)):
        sheet = workbook.add_sheet(name)
        sheet.visibility = hidden
        for row_index, row in enumerate([["Exported"], [], HEADER, *ROWS]):
            for column_index, cell in enumerate(row):
                sheet.write(row_index, column_index, cell, date_style if isinstance(cell, datetime) else xlwt.XFStyle())
    workbook.save(path := tmp_path / "posts.xls")
    table = open_table(path)
    assert (table.columns, list(table.iter_rows())) == (HEADER, ROWS)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        open_table(path)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"train": [HEADER, *ROWS], "test": [HEADER, *ROWS]}, r"several sheets \(train, test\)"),
        ({"posts": [["id", "body"], [1, "fine"]]}, r'"text" is not in .* \(columns: id, body\)'),
        ({"posts": [HEADER]}, "no rows"),
        ({"posts": []}, "no rows"),
    ],
)
def test_open_table_rejects_an_ambiguous_or_empty_workbook(tmp_path, sheets, message):
    with pytest.raises(EmptyTableError if message == "no rows" else InputError, match=message):
        open_table(write_workbook(tmp_path / "posts.xlsx", **sheets))


def test_headerless_workbook_keeps_its_first_row(tmp_path):
    path = write_workbook(tmp_path / "posts.xlsx", posts=[[], [1, "fine"], [0, "slow"]])
    with pytest.raises(InputError, match='such as text_column="2"'):
        open_table(path)
    assert list(open_table(path, "2").iter_rows()) == [[1, "fine"], [0, "slow"]]


def test_cell_with_a_formula_error_is_skipped(tmp_path, caplog):
    with xlsxwriter.Workbook(tmp_path / "posts.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["text", "fine"])
        sheet.write_formula(2, 0, "=-awful", None, "#NAME?")
    assert read_posts(tmp_path / "posts.xlsx", ReadOptions(), labels_required=False).texts == ["fine"]
    assert "1 rows with no text" in caplog.text


def test_open_table_rejects_a_workbook_that_decompresses_over_the_limit(tmp_path):
    path = write_workbook(tmp_path / "posts.xlsx", posts=[HEADER, *ROWS])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", "")
        archive.infolist()[-1].file_size = MAX_BYTES_IN_MEMORY
    with pytest.raises(InputError, match="decompresses to over the limit"):
        open_table(path)


def test_open_table_rejects_a_sheet_over_the_cell_limit(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "posts.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "text")
        sheet.write("XFD1048576", "stray")
    with pytest.raises(InputError, match="Cell limit"):
        open_table(tmp_path / "posts.xlsx")


def test_write_rows_keeps_a_workbooks_dates_and_adds_a_bom(tmp_path):
    table = open_table(write_workbook(tmp_path / "posts.xlsx", posts=[HEADER, *ROWS]))
    for name in ("output.csv", "output.parquet"):
        write_rows(tmp_path / name, table.columns, table.iter_rows, table)
    with (tmp_path / "output.csv").open(encoding="utf-8", newline="") as file:
        header, first_row, *_ = csv.reader(file)
    assert (header[0], first_row[1:]) == ("\ufeff文本", ["1", "2020-02-08 23:52:00"])
    assert list(open_table(tmp_path / "output.parquet").iter_rows()) == [*ROWS[:2], ["666", 0.5, None]]


@settings(max_examples=20)
@given(
    st.lists(
        st.text(st.characters(categories=["L", "N", "P", "S"], include_characters=" \n")).filter(str.strip), min_size=1
    )
)
def test_random_posts_are_read_back_equal_from_xlsx_and_xls(tmp_path_factory, texts):
    directory, legacy_workbook = tmp_path_factory.mktemp("workbooks"), xlwt.Workbook()
    with xlsxwriter.Workbook(directory / "posts.xlsx") as workbook:
        sheet, legacy_sheet = workbook.add_worksheet(), legacy_workbook.add_sheet("posts")
        for row_index, text in enumerate(["text", *texts]):
            sheet.write_string(row_index, 0, text)
            legacy_sheet.write(row_index, 0, text)
    legacy_workbook.save(directory / "posts.xls")
    for name in ("posts.xlsx", "posts.xls"):
        assert list(open_table(directory / name).iter_texts()) == texts
