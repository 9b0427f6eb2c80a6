"""A date with no UTC offset is a local time of the table."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dynamics.errors import InputError
from dynamics.table import read_table
from tests.dynamics.tables.frames import (
    AUTUMN,
    SPRING,
    build_dated_frame,
    format_dates,
)


@pytest.mark.parametrize("convert", [format_dates, pd.Series])
@pytest.mark.parametrize(("dates", "local_time"), [(SPRING, "2025-03-09 02:00"), (AUTUMN, "2025-11-02 01:30")])
def test_nonexistent_or_ambiguous_local_time_requires_offset(convert, dates, local_time):
    table = read_table(build_dated_frame(convert(dates)))
    with pytest.raises(InputError, match=r"with its offset, as \S+-05:00 or \S+-04:00"):
        table.parse_time(local_time)
    assert table.parse_time(dates[-1].tz_localize(None)) == table.parse_time(dates[-1]) == 0.5


def test_offset_between_distant_rows_requires_named_zone():
    dates = pd.date_range("2025-02-01", periods=3, freq="MS", tz="Europe/Berlin")
    assert read_table(build_dated_frame(dates)).parse_time("2025-03-15") == 42
    assert read_table(build_dated_frame(dates)).parse_time("2025-12-01") == 303
    with pytest.raises(InputError, match="ambiguous"):
        read_table(build_dated_frame(format_dates(dates))).parse_time("2025-03-15")


def test_zone_is_derived_from_selected_rows_of_all_tables():
    tokyo = build_dated_frame(format_dates(SPRING.tz_convert("Asia/Tokyo")), site="tokyo")
    both = pd.concat([tokyo, build_dated_frame(format_dates(SPRING), site="new-york")], ignore_index=True)
    assert read_table(both, where={"site": "tokyo"}).parse_time("2025-03-09 22:00") == 0.5
    with pytest.raises(InputError, match="ambiguous"):
        read_table(both, run="site").parse_time("2025-03-09 22:00")
    stacked = read_table([build_dated_frame(format_dates(part)) for part in (SPRING[8:], SPRING[:8])])
    assert_allclose(24 * stacked.times, [*range(8, 13), *range(8)])
    assert stacked.parse_time("2025-03-09 09:00") == 0.5


def test_separate_date_and_time_columns_are_joined_in_local_time():
    table = pd.DataFrame({"date": "2025-03-01T00:00+09:00", "time": ["08:00", "09:00", "10:00"], "x": 1.0})
    assert read_table(table).parse_time("2025-03-01 14:00") == 0.25


def test_mixed_naive_and_aware_dates_are_rejected():
    naive, aware = format_dates(SPRING[:4].tz_localize(None)), format_dates(SPRING[4:])
    with pytest.raises(InputError, match="has no UTC offset, though other rows"):
        read_table(build_dated_frame([*aware, *naive]))
    with pytest.raises(InputError, match="table 1 have no UTC offset"):
        read_table([build_dated_frame(naive), build_dated_frame(aware)])
    with pytest.raises(InputError, match="Remove the offset"):
        read_table(build_dated_frame(naive)).parse_time(aware[0])
    assert read_table(build_dated_frame(naive)).parse_time("2025-03-09T02:00Z") == 0.25
