"""A list of tables is read as one table with several runs."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table


def test_files_become_runs_with_common_origin(tmp_path):
    (tmp_path / "late.csv").write_text("date,x\n2020-01-03,1\n2020-01-04,2\n")
    (tmp_path / "early.csv").write_text("date;X;y\n2020-01-01;3;5\n2020-01-02;4;6\n")
    table = read_table([tmp_path / "late.csv", tmp_path / "early.csv"])
    assert table.run_names == ("late", "early")
    assert_array_equal(table.times, [2, 3, 0, 1])
    assert_array_equal(table.column("x"), [1, 2, 3, 4])
    assert_array_equal(table.column("y"), [np.nan, np.nan, 5, 6])
    assert table.parse_time("2019-12-31") == table.parse_time(datetime.date(2019, 12, 31)) == table.parse_time(-1) == -1


def test_conflicting_time_units_are_rejected():
    frames = [pd.DataFrame({f"t ({unit})": [0, 1, 2], "x": 1.0}) for unit in ("s", "min")]
    with pytest.raises(InputError, match="count time differently"):
        read_table(frames)


def test_columns_match_across_tables_unless_units_conflict():
    frames = [pd.DataFrame({"t": [0, 1, 2], name: 1.0}) for name in ("x", "X (mM)", "x [mM]", "x (µM)")]
    assert_array_equal(read_table(frames[:3]).column("x"), np.ones(9))
    with pytest.raises(InputError, match="Use one unit"):
        read_table(frames)


def test_censoring_is_preserved_with_where_multiple_files_and_decimal_commas(tmp_path):
    cells = {"a": ["2,5", "1,250", "<0,5", "lost"], "b": ["3,5", "2", "1", "<1"], "c": ["≤ 0,25", "1", "2", "9"]}
    for name, column in cells.items():
        rows = [f"{t};{cell};{'yyyn'[t]}" for t, cell in enumerate(column)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["t;x;ok", *rows]), "utf-8")
    table = read_table(sorted(tmp_path.iterdir()), where="ok=y")
    values, is_censored = table.get_censored_column("x")
    assert_array_equal(values, [2.5, 1.25, 0.5, 3.5, 2, 1, 0.25, 1, 2])
    assert_array_equal(np.flatnonzero(is_censored), [2, 6])
    with pytest.raises(InputError, match="row 4, column 'x': '<0,5' is not a number"):
        table.column("x")


def test_invalid_cell_error_has_priority_over_censoring_in_other_table():
    table = read_table([{"t": range(3), "x": [1, 2, 3], "y": [cell, "2", "3"]} for cell in ("<1", "lost")])
    assert_array_equal(table.column("x"), [1, 2, 3] * 2)
    assert table.get_censored_column("y") is None
    with pytest.raises(InputError, match="table 2, row 1, column 'y': 'lost'"):
        table.column("y")
