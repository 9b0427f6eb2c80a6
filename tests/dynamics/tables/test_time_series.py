"""A time in a model or an option equals the row time that it names, however the reader shifted the rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.table import read_table
from pipelines.jobs.holdout import _select_held_out_rows

DATES = pd.date_range("2025-10-25 18:00", periods=20, freq="h")
DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}}


def build_frame(dates, offset=""):
    return pd.DataFrame({"time": [f"{date}{offset}" for date in dates], "x": np.exp(-np.arange(len(dates)) / 8)})


@pytest.mark.parametrize("offset", ["", "-04:00"])
def test_dose_at_date_of_row_follows_that_row_with_since(offset):
    table = read_table(build_frame(DATES, offset), since=str(DATES[2]))
    model = load_model(DECAY | {"doses": [{"state": "x", "at": list(map(str, DATES[2:-1])), "amount": 1}]})
    assert_array_equal([time for time, _ in Problem.from_table(model, table).runs[0].doses], table.times[:-1])


def test_holdout_after_date_of_row_keeps_that_row_with_since():
    table = read_table(build_frame(DATES), since=str(DATES[2]))
    assert [_select_held_out_rows(table, f"after={date}")[0].sum() for date in DATES[2:]] == list(range(17, -1, -1))


def test_concatenated_tables_map_equal_dates_to_equal_times():
    table = read_table([build_frame(DATES[first:]) for first in (0, 5, 7)])
    assert_array_equal(np.unique(table.times), [table.parse_time(str(date)) for date in DATES])
    later_runs = table.take(table.times >= table.parse_time(str(DATES[8])))
    runs = Problem.from_table(load_model(DECAY | {"initial": {"t": str(DATES[8])}}), later_runs).runs
    assert [run.start for run in runs] == [times[0] for times in later_runs.times_by_run]


@pytest.mark.parametrize(("step", "time"), [(0.1, 0.3), (0.3, 0.9)])  # 3 * 0.1 > 0.3, and 3 * 0.3 < 0.9
def test_number_equals_row_time_up_to_rounding(step, time):
    frame = pd.DataFrame({"x": np.exp(-np.arange(10) / 8)})
    table = read_table(frame, every=step)
    model = load_model(DECAY | {"doses": [{"state": "x", "at": [time], "amount": 1}]})
    assert Problem.from_table(model, table).runs[0].doses[0][0] == table.times[3]
    assert _select_held_out_rows(table, f"after={time}")[0].sum() == 6
    table = read_table(frame, every=step, since=time)
    assert Problem.from_table(load_model(DECAY | {"initial": {"t": time}}), table).runs[0].start == table.times[0]
