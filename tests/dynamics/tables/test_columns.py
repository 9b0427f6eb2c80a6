"""Column lookup by name, deferred parse errors, and in-memory input."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from dynamics.tables.selection import read_columns


def test_invalid_cell_affects_only_its_column(read_text):
    table = read_text("t,x,y,place\n0,1,1,lab\n1,2,oops,lab\n2,3,3,lab\n")
    assert table.numeric_names == ("x", "y")
    assert_array_equal(table.column("x"), [1, 2, 3])


def test_name_lookup_ignores_case_and_unit_and_suggests_close_match(read_text):
    table = read_text("T,t,Active cases,β (1/d),[S]\n300,0,1,2,3\n301,1,1,2,3\n302,2,1,2,3\n")
    assert table.time_name == "t"
    assert [table.resolve(name) for name in ("active_cases", "β", "S", "R")] == ["Active cases", "β (1/d)", "[S]", None]
    with pytest.raises(InputError, match="Did you mean 'Active cases'"):
        table.column("Activ cases")


def test_data_frames_arrays_and_mappings_are_accepted():
    frame = pd.DataFrame({"x": [1.0, 2, 3]}, index=pd.date_range("2020-01-01", periods=3, freq="12h"))
    assert_array_equal(read_table(frame).times, [0, 0.5, 1])
    assert read_table((np.arange(3), np.ones((3, 2)))).names == ("x1", "x2")
    assert read_table((np.arange(3), {"y": [1, 2, 3]})).names == ("y",)
    assert read_table([(np.arange(3), np.ones(3))] * 2).run_names == ("1", "2")
    assert read_columns({"a": [3, 1], "b": ["1,5", "2"]}).column("b")[0] == 1.5
    with pytest.raises(InputError, match="a row of values for each time"):
        read_table((np.arange(3), np.ones(4)))


def test_masked_values_are_missing_and_index_is_fallback_time():
    masked = np.ma.masked_equal([1.0, -999, 3, 4], -999)
    assert np.isnan(read_table((np.arange(4), masked)).column("x1")[1])
    assert_array_equal(read_table(pd.DataFrame({"x": [1, 2, 4]}, [0.0, 0.5, 1.5])).times, [0, 0.5, 1.5])
    months = pd.period_range("2021-01", periods=3, freq="M")
    assert_array_equal(read_table(pd.DataFrame({"x": [1, 2, 4]}, months)).times, [0, 31, 59])
    for name in ("year", "t", "time"):
        assert_array_equal(read_table(pd.DataFrame({"x": [1, 2, 4], name: [5, 6, 7]}, months)).times, [5, 6, 7])
