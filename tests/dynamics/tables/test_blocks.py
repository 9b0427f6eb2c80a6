"""Runs stacked as titled blocks."""

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from tests.simulated import REAL_DIRECTORY, requires_real_data

FIRST_ROWS, SECOND_ROWS = "0,8,0\n1,4.5,4\n2,2,6\n", "0,16,0\n1.1,8.5,8\n2,4,12\n"
HEADER = "Time/min,A,B\n"
TITLED_BLOCKS = f"low,,\n{HEADER}{FIRST_ROWS},,\nhigh,,\n{HEADER}{SECOND_ROWS}"
LAYOUTS = {
    "padded": TITLED_BLOCKS,
    "no empty row": f"low\n{HEADER}{FIRST_ROWS}high\n{HEADER}{SECOND_ROWS}",
    "empty row under title": f"low\n\n{HEADER}{FIRST_ROWS}\nhigh\n\n{HEADER}{SECOND_ROWS}",
    "file title": f"Kinetics\nlow\n{HEADER}{FIRST_ROWS}\nhigh\n{HEADER}{SECOND_ROWS}",
    "metadata": f"Operator,Ann\nlow\n{HEADER}{FIRST_ROWS}\nOperator,Ann\nhigh\n{HEADER}{SECOND_ROWS}",
    "units": f"low\nTime,A,B\nmin,mM,mM\n{FIRST_ROWS}\nhigh\nTime,A,B\nmin,mM,mM\n{SECOND_ROWS}",
    "summaries": f"low\n{HEADER}{FIRST_ROWS}mean,4.8,3.3\n\nhigh\n{HEADER}{SECOND_ROWS}mean,9.5,6.7\n",
    "header once, above": f"{HEADER}low\n{FIRST_ROWS}high\n{SECOND_ROWS}",
    "header once, below": f"low\n{HEADER}{FIRST_ROWS}\nhigh\n{SECOND_ROWS}",
    "semicolons": TITLED_BLOCKS.replace(",", ";").replace(".", ","),
    "spaces": TITLED_BLOCKS.replace(",", " "),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_titled_blocks_are_runs(read_text, layout):
    table = read_text(LAYOUTS[layout])
    assert table.run_names == ("low", "high")
    assert len(table.names) == 2
    assert_array_equal(table.times, [0, 1, 2, 0, 1.1, 2])
    assert_array_equal(table.column("A"), [8, 4.5, 2, 16, 8.5, 4])


@pytest.mark.parametrize("titles", [("25", "37"), ("2024-03-01", "2024-03-02"), ("25 °C", "37 °C")])
def test_titles_may_be_numbers_or_dates(read_text, titles):
    table = read_text(TITLED_BLOCKS.replace("low", titles[0]).replace("high", titles[1]))
    assert (table.run_names, table.time_name, len(table.times)) == (titles, "Time/min", 6)


def test_repeated_title_among_others_is_a_separate_run(read_text):
    assert read_text(f"{TITLED_BLOCKS}\nlow\n{HEADER}{FIRST_ROWS}").run_names == ("low", "high", "low (2)")


def test_blocks_are_selected_and_pooled_by_options(read_text):
    assert_array_equal(read_text(TITLED_BLOCKS, where="block=high").column("A"), [16, 8.5, 4])
    assert read_text(TITLED_BLOCKS, run="none").run_names == ("1",)
    assert read_text(TITLED_BLOCKS, columns="t,x,y").run_names == ("low", "high")


def test_blocks_in_workbook_are_runs(tmp_path):
    workbook = openpyxl.Workbook()
    for line in TITLED_BLOCKS.splitlines():
        workbook.active.append([float(cell) if cell[:1].isdigit() else cell or None for cell in line.split(",")])
    workbook.save(tmp_path / "data.xlsx")
    assert read_table(tmp_path / "data.xlsx").run_names == ("low", "high")


def test_blocks_with_continuing_times_require_run_option(read_text):
    text = f"Page 1\n{HEADER}{FIRST_ROWS}\nPage 2\n{HEADER}3,1,7\n4,0.5,7.5\n5,0.2,7.8\n"
    with pytest.raises(InputError, match=r"row 9: the block titled 'Page 2'.*--run \"block\".*--run none"):
        read_text(text)
    assert read_text(text, run="block").run_names == ("Page 1", "Page 2")
    assert read_text(text.replace("Page 2", "Page 1")).run_names == ("1",)


@pytest.mark.parametrize("lines", ["high\nTime/min,B,A\n", "high\nTime/h,A,B\n", "\nTime/min,A,C\n"])
def test_block_with_different_header_is_rejected(read_text, lines):
    with pytest.raises(InputError, match="row 7: this header differs from the first"):
        read_text(f"low\n{HEADER}{FIRST_ROWS}{lines}{SECOND_ROWS}")


def test_invalid_cell_in_block_reports_source_row_number(read_text):
    with pytest.raises(InputError, match="row 10, column 'A': 'oops'"):
        read_text(TITLED_BLOCKS.replace("8.5", "oops")).column("A")


def test_row_with_only_a_time_is_not_a_title(read_text):
    table = read_text(f"Log\n{HEADER}{FIRST_ROWS}3,,\n{HEADER}4,1,7\n")
    assert_array_equal(table.column("A"), [8, 4.5, 2, np.nan, 1])


def test_label_row_is_not_a_title(read_text):
    table = read_text("Log\nflask,t,x\nleft,,\n,0,8\n,1,4\n,2,2\nright,,\n,0,16\n,1,9\n,2,5\n", run="flask")
    assert table.run_names == ("left", "right")


@requires_real_data
def test_anhydride_has_five_runs():
    table = read_table(REAL_DIRECTORY / "anhydride.csv")
    assert table.run_names == ("LSK-4-36-0.5", "LSK-4-36-0.75", "LSK-4-36-1", "LSK-4-42", "LSK-4-51")
    assert table.names == ("Anhyd", "acid", "urea", "EDC")
    assert np.bincount(table.run_index)[:4].tolist() == [23, 23, 23, 22]
