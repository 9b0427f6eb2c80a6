"""Long tables are pivoted to one column per series."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from tests.dynamics.tables.frames import (
    build_factorial_design,
)


def test_pivot_preserves_runs_replicates_and_doses():
    rows = [(run, 10 * run, t, name, run + t) for run in (1, 2) for t in (0, 1, 1, 2) for name in "AB"]
    table = read_table(pd.DataFrame(rows, columns=["run", "dose", "t", "variable", "value"]))
    assert table.names == ("A", "B", "dose")
    assert_array_equal(table.times, [0, 1, 1, 2] * 2)
    assert_array_equal(table.column("B"), [1, 2, 2, 3, 2, 3, 3, 4])
    assert_array_equal(table.column("dose"), [10] * 4 + [20] * 4)


def test_requested_column_prevents_pivot():
    frame = build_factorial_design(variable="ab").rename(columns={"x": "value"}).assign(sd=np.arange(40.0))
    wide = read_table(frame)
    assert (wide.names, wide.steps) == (("a", "b"), ("'value' spread into a column for each 'variable'",))
    with pytest.raises(InputError, match="'sd' differs between the series.*--where"):
        wide.column("sd")
    for options in ({"requested_names": ("Value",)}, {"run": "variable"}):
        assert read_table(frame, **options).run_names == ("a", "b")
    assert read_table(frame, where="variable=b").names == ("value", "sd")


def test_design_factor_is_pivoted_only_if_its_labels_are_requested():
    frame = build_factorial_design(strain="TD", replicate=[1, 2], conc=[1, 2]).rename(columns={"x": "value"})
    assert read_table(frame).names == ("value",)
    assert read_table(frame, requested_names=("T", "D")).names == ("T", "D")
