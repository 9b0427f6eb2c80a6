"""Row selection by --where, --since and --until."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from dynamics.tables.options import ReadOptions
from dynamics.tables.selection import split_table
from tests.dynamics.tables.frames import (
    build_factorial_design,
)


@pytest.mark.parametrize(
    ("where", "expected_runs"),
    [
        ("strain=d", ("0.5", "2")),
        (["conc=0,50", "conc=2.0", "Strain = T"], ("0.5", "2")),
        ({"conc": 0.5}, ("T", "D")),
        ({"conc": [2], "strain": "T"}, ("1",)),
    ],
)
def test_where_selects_matching_rows(where, expected_runs):
    table = read_table(build_factorial_design(strain="TD", conc=[0.5, 2]), where=where)
    assert (table.run_names, table.names) == (expected_runs, ("x",))
    assert table.steps[0].startswith("chosen from 80 rows by ")


def test_excluded_rows_resolve_decimal_mark_and_raise_no_error():
    frame = pd.DataFrame(
        {"t": range(5), "x": ["1,234", "1,250", "1,300", "1,5", "2"], "y": ["1", "2", "3", "4", "ERR"]}
    )
    table = read_table(frame, until=2)
    assert_array_equal([table.column("x"), table.column("y")], [[1.234, 1.25, 1.3], [1, 2, 3]])


def test_since_and_until_accept_dates_clock_times_and_numbers():
    timestamps = pd.DataFrame({"date": pd.date_range("2020-03-01 18:00", periods=9), "x": range(9)})
    table = read_table(timestamps, since=datetime.date(2020, 3, 3), until="2020-03-05")
    assert table.origin == pd.Timestamp("2020-03-03 18:00")
    assert_array_equal([table.times, table.column("x")], [[0, 1, 2], [2, 3, 4]])
    clock = pd.DataFrame({"time": [f"0:0{minute}:00" for minute in range(9)], "x": range(9)})
    assert_array_equal(read_table(clock, since="0:02:00", until=240).times, [120, 180, 240])
    assert len(read_table({"x": range(9)}, every=0.1, until=0.3).times) == 4


@pytest.mark.parametrize("labels", ["ababababab", "aaaabbbbbb", [0, 1] * 5, [1] * 4 + [2] * 6])
def test_every_assigns_times_before_row_selection(labels):
    frame = pd.DataFrame({"sensor": list(labels), "x": np.r_[0:10.0]})
    options = {"every": 1, "where": {"sensor": labels[-1]}}
    table = read_table(frame, run="none", **options)
    assert_array_equal(table.times, table.column("x"))
    assert_array_equal(read_table(frame, run="sensor", **options).times, range(len(table.times)))
    with pytest.raises(InputError, match='from 0 with --run "sensor".*--run none'):
        read_table(frame, **options)
    with pytest.raises(InputError, match="whole groups of 'well'"):
        split_table(frame.assign(well="A1"), "well", 9, ReadOptions.from_keywords(**options))


def test_where_forward_fills_sparse_labels_but_not_flags():
    frame = build_factorial_design(flask="a").assign(flag=["check", None, None, None] * 5)
    assert_array_equal(read_table(frame, where="flag=check").times, [0, 4, 8, 12, 16])
    frame.loc[4, "flag"] = "bad"
    with pytest.raises(InputError, match='its own row.*--run "flag"'):
        read_table(frame, where="flag=check")
    frame = build_factorial_design(flask="abc")
    table = read_table(frame.assign(flask=frame.flask.where(frame.t == 0)), where={"flask": ["a", "b"]})
    assert (len(table.times), table.steps) == (40, ("chosen from 60 rows by flask=a or b (with the blank rows below)",))


@pytest.mark.parametrize(
    ("until", "day_count"), [("2020-02", 60), ("Mar 2020", 91), ("1 Mar 2020", 61), ("2020-03-01", 61)]
)
def test_until_includes_entire_day_or_month(until, day_count):
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01 12:00", periods=120), "x": range(120)})
    assert len(read_table(frame, until=until).times) == day_count


@pytest.mark.parametrize("zone", ["+05:00", "-03:30", "Z"])
@pytest.mark.parametrize("convert", [list, pd.to_datetime])
def test_naive_time_bound_is_in_local_time(zone, convert):
    timestamps = [f"2020-03-0{1 + hour // 24}T{hour % 24:02}:00{zone}" for hour in range(72)]
    frame = pd.DataFrame({"time": convert(timestamps), "x": range(72)})
    for data in (frame, split_table(frame.assign(site="a"), "site", 9, ReadOptions())["a"]):
        assert_array_equal(read_table(data, since="2020-03-02", until="2020-03-02").column("x"), range(24, 48))
    assert read_table(frame, since=timestamps[30]).column("x")[0] == 30
