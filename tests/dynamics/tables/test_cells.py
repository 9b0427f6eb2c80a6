"""Decimal marks, thousands separators, precision and missing values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dynamics.table import read_table


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("950 1.074 1.230", [950, 1074, 1230]),
        ("950 1,074 1,230", [950, 1074, 1230]),
        ("100 45,125 9,250", [100, 45.125, 9.25]),
    ],
)
def test_adjacent_cells_resolve_ambiguous_decimal_mark(read_text, cells, expected):
    assert_array_equal(read_text("t;x\n0;{}\n1;{}\n2;{}".format(*cells.split())).column("x"), expected)


def test_other_column_resolves_ambiguous_decimal_mark(read_text):
    assert read_text('t,x,y\n0,"1,453",892\n1,"1,791","1,113"\n2,"2,072","1,276"').column("x")[0] == 1453


def test_leading_zeros_do_not_reduce_precision(read_text):
    assert read_text("t,x\n0,0.000000000000000012345\n1,2.5\n2,3.5").column("x")[0] == 1.2345e-17


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=3, max_size=8),
    dialect=st.sampled_from([",.", "\t.", "\t,", ";,", ";.", " .", "|."]),
)
def test_floats_round_trip_in_every_dialect(tmp_path_factory, values, dialect):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    frame = pd.DataFrame({"t": np.arange(len(values)) / 2, "x": values})
    frame.to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    assert_array_equal(read_table(path).column("x"), values)


def test_missing_values_and_replicates_are_preserved(read_text):
    table = read_text("t,x,y\n0,NA,1\n1,2,\n1,3,-\n2,#N/A,4\n")
    assert_array_equal(table.times, [0, 1, 1, 2])
    assert_array_equal(table.column("x"), [np.nan, 2, 3, np.nan])
    assert_array_equal(table.column("y"), [1, np.nan, np.nan, 4])
