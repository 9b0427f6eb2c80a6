"""Dates with two-digit years or no day, and clock times."""

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError


def test_ambiguous_leading_two_digit_year_is_rejected(read_text):
    with pytest.raises(InputError, match="the year or the day first"):
        read_text("date,x\n" + "".join(f"21-03-0{day},{day}\n" for day in range(1, 6)))


@pytest.mark.parametrize(
    ("date_format", "dates"),
    [
        ("%b-%y", pd.date_range("2019-11-01", periods=30, freq="MS")),
        ("%m.%Y", pd.date_range("2019-10-01", periods=5, freq="MS")),
        ("%b %y", pd.date_range("1998-06-01", periods=12, freq="3MS")),
        ("%m/%d/%y", pd.date_range("1960-12-31", periods=60, freq="YE")),
    ],
)
def test_month_formats_and_two_digit_years_are_parsed(read_text, date_format, dates):
    table = read_text("\n".join(["date,x", *(f"{date:{date_format}},{row}" for row, date in enumerate(dates))]))
    assert table.origin == dates[0]
    assert_array_equal(table.times, (dates - dates[0]).days)


def test_month_and_day_without_year_is_rejected(read_text):
    with pytest.raises(InputError, match="row 2.*a month and a year, or a month and a day"):
        read_text("date,x\nMar-01,1\nMar-02,2\nMar-03,3\n")


def test_elapsed_time_restart_is_not_midnight_rollover(read_text):
    rows = [f"{run},{hour}:00:00,{hour}" for run in "ab" for hour in range(24)]
    assert read_text("\n".join(["run,time,x", *rows])).run_names == ("a", "b")
