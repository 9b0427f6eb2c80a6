"""Reading .xlsx workbooks."""

import datetime
import zipfile

import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table

ROWS = [["t", "x"], [0, 1.5], [1, 2.25], [2, 1200]]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    for sheet_name, rows in sheets.items():
        sheet = workbook.create_sheet(sheet_name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_with_title_dates_and_text_cells_is_parsed(tmp_path):
    rows = [[None, datetime.datetime(2020, 1, day), x] for day, x in [(1, 1.234), (2, "2,5"), (3, 3)]]
    table = read_table(write_workbook(tmp_path / "a.xlsx", data=[["Title"], [], [None, "Day", "x"], *rows]))
    assert table.origin == pd.Timestamp("2020-01-01")
    assert_array_equal(table.column("x"), [1.234, 2.5, 3])


def test_text_cells_may_have_thousands_separators(tmp_path):
    rows = [["t", "x"], [0, 950], [1, "1.074"], [2, "1.230"]]
    assert_array_equal(read_table(write_workbook(tmp_path / "a.xlsx", data=rows)).column("x"), [950, 1074, 1230])


def test_multiple_tables_require_sheet_name(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", **{k: [["t", k], [0, 1], [1, 2], [2, 3]] for k in ("raw", "scaled")})
    with pytest.raises(InputError, match="raw, scaled"):
        read_table(path)
    assert read_table(f"{path}#scaled").names == ("scaled",)


def replace_in_archive(path, *replacements):
    """Apply each (old, new) pair to the XML files in the workbook `path`, and return `path`."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in replacements:
        assert any(old in part for part in parts.values())
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return path


@pytest.mark.parametrize("name", ["a.xls", "a.csv", "a", "run #2.xlsm"])
def test_workbook_is_detected_by_content(tmp_path, name):
    path = write_workbook(tmp_path / name, **{"Drop #1": ROWS})
    assert read_table(path).names == read_table(f"{path}#Drop #1").names == ("x",)


STRICT_NAMESPACES = [
    ("schemas.openxmlformats.org/spreadsheetml/2006/main", "purl.oclc.org/ooxml/spreadsheetml/main"),
    (
        "schemas.openxmlformats.org/officeDocument/2006/relationships",
        "purl.oclc.org/ooxml/officeDocument/relationships",
    ),
]


@pytest.mark.parametrize(
    "replacements", [STRICT_NAMESPACES, [('"gray125"', '"plaid"')]], ids=["strict", "unknown style"]
)
def test_strict_namespaces_and_unknown_styles_are_accepted(tmp_path, replacements):
    path = replace_in_archive(write_workbook(tmp_path / "a.xlsx", data=ROWS), *replacements)
    assert_array_equal(read_table(path).column("x"), [1.5, 2.25, 1200])


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "h:mm:ss"])
def test_elapsed_times_may_exceed_24_hours(tmp_path, number_format):
    hours, workbook = [0, 12, 24, 25.5, 2400], openpyxl.Workbook()
    workbook.active.append(["time", "x"])
    for row, hour in enumerate(hours, 2):
        workbook.active.append([hour / 24, row])
        workbook.active.cell(row, 1).number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    assert_array_equal(read_table(tmp_path / "a.xlsx").times / 3600, hours)


def test_formula_requires_saved_value(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", data=[*ROWS, [3, "=1-1"]])
    for replacements in ([], [("<v />", "<v>0</v>")]):  # as openpyxl and as XlsxWriter leave it
        with pytest.raises(InputError, match="sheet 'data', cell B5: the formula has no saved value"):
            read_table(replace_in_archive(path, *replacements))
    assert read_table(replace_in_archive(path, ('fullCalcOnLoad="1"', ""))).column("x")[-1] == 0


def test_error_cell_is_not_parsed_as_missing(tmp_path):
    with pytest.raises(InputError, match="row 5, column 'x': '#DIV/0!' is not a number"):
        read_table(write_workbook(tmp_path / "a.xlsx", data=[*ROWS, [3, "#DIV/0!"]])).column("x")


def test_distant_cell_is_rejected_before_allocation(tmp_path):
    path = replace_in_archive(write_workbook(tmp_path / "a.xlsx", data=ROWS), ('r="B4"', 'r="XFD1048576"'))
    with pytest.raises(InputError, match="limit of 1,000 columns"):
        read_table(path)


@pytest.mark.parametrize("corrupt", [lambda content: content[:300], lambda content: b"\xd0\xcf\x11\xe0" + bytes(600)])
def test_corrupt_workbook_raises_input_error(tmp_path, corrupt):
    path = write_workbook(tmp_path / "a.xlsx", data=ROWS)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="not a readable workbook"):
        read_table(path)
