"""Parse dates and clock times, and convert between dates and elapsed days."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from dynamics.errors import InputError
from dynamics.tables.cells import CLOCK_TIME_PATTERN, MONTH_NAME, CellError, is_date
from dynamics.tables.zones import TimeZone, format_timestamp

# The groups are the sign, the hours and the minutes.
UTC_OFFSET_PATTERN = re.compile(
    r"(?::|\dT|\d \d{3})[\d:.,]+ ?(?:[ap]m ?)?(?:Z|UTC|GMT|([-+])(\d\d):?(\d\d)?)$", re.IGNORECASE
)
_DAY_AND_MONTH_PATTERN = re.compile(r"(?<![\d./-])(\d\d?)([-/.]) ?(\d\d?)[-/.]")  # in either order
_MONTH_AND_NUMBER_PATTERN = re.compile(rf"^({MONTH_NAME})\.?[- /]?(\d\d)$", re.IGNORECASE)
_DAY = np.timedelta64(1, "D")
_MILLISECONDS_PER_DAY = 864e5
_MICROSECONDS_PER_DAY = 864e8
_MAX_TWO_DIGIT_YEAR = 2049


def parse_dates(texts: np.ndarray) -> pd.DatetimeIndex:
    """Return naive timestamps: UTC where a text has an offset, and NaT where it is empty. May raise CellError."""
    codes, unique_texts = pd.factorize(texts)
    cells = pd.Series(unique_texts, dtype=object)
    timestamps = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    # ISO 8601 would also accept a number such as 2020 as a date.
    timestamps = timestamps.mask(cells.str.len() < len("2020-01"))
    non_iso_cells = cells[timestamps.isna() & (cells != "")]
    non_iso_cells = non_iso_cells[[is_date(text) for text in non_iso_cells]]
    if len(non_iso_cells):
        has_two_digit_year = ~non_iso_cells.str.contains(r"\d{4}")
        non_iso_cells = _expand_month_dates(non_iso_cells, codes)
        is_day_first = _is_day_first(non_iso_cells, codes)
        for is_year_first, group in non_iso_cells.groupby(non_iso_cells.str.match(r"\d{4}")):
            timestamps[group.index] = _parse_with_inferred_format(group, is_day_first and not is_year_first)
        two_digit_timestamps = timestamps[non_iso_cells.index[has_two_digit_year]].dropna()
        if len(two_digit_timestamps):
            timestamps[two_digit_timestamps.index] = _resolve_century(two_digit_timestamps)
    is_invalid = (timestamps.isna() & (cells != "")).to_numpy()[codes]
    if is_invalid.any():
        raise CellError(int(is_invalid.argmax()), "is not a date. Write it like 2020-03-31")
    return pd.DatetimeIndex(timestamps.dt.tz_localize(None))[codes]


def _parse_with_inferred_format(cells: pd.Series, is_day_first: bool) -> pd.Series:
    def parse_with_format(texts: pd.Series, date_format: str) -> pd.Series:
        timestamps = pd.to_datetime(texts, format=date_format, dayfirst=is_day_first, errors="coerce", utc=True)
        return timestamps.dt.as_unit("us")

    with warnings.catch_warnings(action="ignore"):
        # One format for the whole column is a hundred times faster than inferring one for each cell.
        timestamps = parse_with_format(cells, guess_datetime_format(cells.iloc[0], dayfirst=is_day_first) or "mixed")
        return timestamps.fillna(parse_with_format(cells[timestamps.isna()], "mixed"))


def _expand_month_dates(cells: pd.Series, codes: np.ndarray) -> pd.Series:
    """Rewrite a spreadsheet's Jan-20 as 1 Jan 2020, since pandas would parse it as 20 January of the year 1.

    `cells` are distinct texts, indexed by code, and `codes` has the code of each row.
    """
    fields = cells.str.extract(_MONTH_AND_NUMBER_PATTERN).dropna()
    if fields.empty:
        return cells
    numbers = fields[1].astype(int)
    if numbers.between(1, 31).all() and 2 * (numbers.diff() == 0).sum() < len(numbers):
        reason = "could be a month and a year, or a month and a day. Write it like 2020-03 or 2020-03-31"
        raise CellError(int(np.argmax(codes == fields.index[0])), reason)
    return ("1 " + fields[0] + " 20" + fields[1]).combine_first(cells)


def _resolve_century(timestamps: pd.Series) -> pd.Series:
    """Shift two-digit years by whole centuries, to the shortest span that ends by _MAX_TWO_DIGIT_YEAR.

    pandas changes the century at a pivot year of its own, even within a series.
    """
    years = np.unique(timestamps.dt.year % 100)
    year_before_longest_gap = years[np.diff(years, append=years[0] + 100).argmax()]
    last_year = _MAX_TWO_DIGIT_YEAR - (_MAX_TWO_DIGIT_YEAR - year_before_longest_gap) % 100
    shifts = last_year - (last_year - timestamps.dt.year) % 100 - timestamps.dt.year
    return pd.concat(timestamps[shifts == shift] + pd.DateOffset(years=int(shift)) for shift in shifts.unique())


def _is_day_first(cells: pd.Series, codes: np.ndarray) -> bool:
    """Return whether the day precedes the month. Raise CellError if the order is ambiguous or inconsistent.

    `cells` are distinct texts, indexed by code, and `codes` has the code of each row.
    """
    fields = cells.str.extract(_DAY_AND_MONTH_PATTERN).dropna()
    if fields.empty:
        return False
    first, delimiters, second = fields[0].astype(int), fields[1], fields[2].astype(int)

    def find_first_row(is_selected: pd.Series) -> int:
        return int(np.argmax(codes == is_selected.idxmax()))

    # The third field, where the date is also valid as YY-MM-DD.
    third = cells.str.extract(r"^\d\d[-/.](?:0\d|1[0-2])[-/.]([0-2]\d|3[01])(?!\d)")[0].astype(float)
    varies_like_year_first = third.notna().all() and (third.diff() != 0).mean() > 0.5 > (first.diff() != 0).mean()
    # Yearly rows on the first or last day of a month vary in the same way, and are far more common than those years.
    if varies_like_year_first and 1 < first.min() < 30:
        raise CellError(find_first_row(first > 0), "could have the year or the day first. Write it like 2020-03-31")
    is_first_a_day, is_second_a_day = first > 12, second > 12
    if is_first_a_day.any() and is_second_a_day.any():
        is_minority = min(is_first_a_day, is_second_a_day, key=lambda mask: mask.sum())
        raise CellError(find_first_row(is_minority), "has its day and month in another order than the other dates")
    if is_first_a_day.any() or is_second_a_day.any():
        return bool(is_first_a_day.any())
    if (delimiters == ".").all() or (first == second).all():  # only day-first locales write dots
        return True
    raise CellError(find_first_row(first != second), "could have the day or the month first. Write it like 2020-03-31")


def parse_zone(cells: pd.Series, utc_dates: np.ndarray) -> TimeZone:
    """Return the time zone of `cells`, none of them blank, which were parsed as `utc_dates`."""
    if isinstance(cells.dtype, pd.DatetimeTZDtype):
        offsets = (cells.dt.tz_localize(None) - cells.dt.tz_convert(None)).to_numpy() / _DAY
        name = getattr(cells.dt.tz, "key", None) or getattr(cells.dt.tz, "zone", None)  # zoneinfo or pytz
        return TimeZone.from_offsets(utc_dates, offsets, name)
    if cells.dtype.kind != "O":
        return TimeZone()
    texts = cells.astype("string").str.strip().fillna("")
    # One search of the joined text is faster than a search per cell.
    if not re.search(UTC_OFFSET_PATTERN.pattern, "\n".join(texts), re.IGNORECASE | re.MULTILINE):
        return TimeZone()
    offsets = parse_utc_offsets(texts)
    is_naive = np.array([UTC_OFFSET_PATTERN.search(text) is None for text in texts])
    if offsets.any() and is_naive.any():
        raise CellError(int(is_naive.argmax()), "has no UTC offset, though other rows have one. Add it, like +09:00")
    return TimeZone.from_offsets(utc_dates, offsets)


def compute_elapsed_days(origin: pd.Timestamp | str, date: object, zone: TimeZone | None = None) -> float:
    """Return the days from `origin` to `date`. A `date` with no UTC offset is a local time in `zone`."""
    texts = np.array([str(date).strip() or "?"], dtype=object)
    try:
        dates = parse_dates(texts)
    except CellError as error:
        raise InputError(f"{str(date)!r} {error}.") from None
    date_zone = parse_zone(pd.Series(texts), dates.to_numpy())
    return float(round_days(convert_days(np.zeros(1), dates[0], date_zone, origin, zone))[0])


def round_days(days: np.ndarray) -> np.ndarray:
    """Round to microseconds, so that a date is the same number of days however its origin was shifted."""
    return np.asarray(np.round(days * _MICROSECONDS_PER_DAY) / _MICROSECONDS_PER_DAY)


def convert_days(
    days: np.ndarray,
    origin: pd.Timestamp,
    zone: TimeZone | None,
    new_origin: pd.Timestamp | str,
    new_zone: TimeZone | None,
) -> np.ndarray:
    """Return `days` after `origin` as days after `new_origin`. If `zone` is naive, they are local in `new_zone`."""
    if zone is not None and new_zone is not None:
        if zone.has_offsets and new_zone.is_naive:
            timestamp = format_timestamp(origin.to_pydatetime(warn=False), zone)
            raise InputError(
                f"{timestamp} has a UTC offset, but the dates of the measurements "
                "have none. Remove the offset, or add offsets to those dates."
            )
        if zone.is_naive and new_zone.has_offsets:
            utc_dates = new_zone.convert_to_utc(np.datetime64(origin, "us") + _to_timedelta(days))
            return np.asarray((utc_dates - _to_utc(new_origin)) / _DAY)
    return np.asarray(days + (np.datetime64(origin, "us") - _to_utc(new_origin)) / _DAY)


def merge_zones(zones_by_source: Sequence[tuple[str, TimeZone | None]]) -> TimeZone | None:
    """Return the time zone of several tables that are read as one."""
    zones = [zone for _, zone in zones_by_source if zone is not None]
    for source, zone in zones_by_source:
        if zone is not None and zone.is_naive and any(other.has_offsets for other in zones):
            raise InputError(
                f"The dates of {source} have no UTC offset, though another table's do. Add it, like +09:00."
            )
    return TimeZone.merge(zones) if zones else None


def count_period_days(date: str) -> int:
    """Return the length in days of the day or month that `date` denotes, or 0 if it has a time of day."""
    if re.search(r":|\dT\d", date):
        return 0
    is_month = len(re.findall(rf"\d+|{MONTH_NAME}", date, re.IGNORECASE)) == 2
    return int(parse_dates(np.array([date], dtype=object))[0].days_in_month) if is_month else 1


def parse_utc_offsets(cells: pd.Series) -> np.ndarray:
    """Return the UTC offset of each timestamp in days, or 0 where it has none."""
    fields = cells.astype(str).str.strip().str.extract(UTC_OFFSET_PATTERN)
    hours, minutes = fields[[1, 2]].astype(float).fillna(0).to_numpy().T
    return np.asarray(np.where(fields[0] == "-", -1, 1) * (hours + minutes / 60) / 24)


def convert_to_dates(origin: pd.Timestamp | str, days: np.ndarray, zone: TimeZone | None = None) -> np.ndarray:
    """Return the naive dates `days` after `origin`: local times in `zone`, or UTC if it is None."""
    utc_dates = _to_utc(origin) + _to_timedelta(days)
    return np.asarray(utc_dates if zone is None else utc_dates + zone.find_offsets(utc_dates))


def build_date_column(origin: str, days: np.ndarray, zone: TimeZone | None) -> np.ndarray | pd.Index:
    """Return dates for a DataFrame. They have UTC offsets if the table's did, so they read back unchanged."""
    utc_dates = convert_to_dates(origin, days)
    if zone is None or not zone.has_offsets:
        return utc_dates
    utc_index = pd.DatetimeIndex(utc_dates, tz="UTC")
    if zone.name is not None:
        return utc_index.tz_convert(zone.name)
    offsets, offset_indices = np.unique(zone.find_offsets(utc_dates), return_inverse=True)
    dates_by_offset = [utc_index.tz_convert(datetime.timezone(offset.item())) for offset in offsets]
    if len(dates_by_offset) == 1:
        return dates_by_offset[0]
    # A datetime column holds only one fixed offset.
    dates = [dates_by_offset[offset_index][row_index] for row_index, offset_index in enumerate(offset_indices)]
    return pd.Index(dates, dtype=object)


def _to_utc(origin: pd.Timestamp | str) -> np.datetime64:
    timestamp = pd.Timestamp(origin)
    return np.datetime64(timestamp if timestamp.tz is None else timestamp.tz_convert(None), "us")


def _to_timedelta(days: np.ndarray) -> np.ndarray:
    """Convert `days` to milliseconds. pandas would use nanoseconds, which overflow at 292 years."""
    return np.asarray(np.round(np.asarray(days) * _MILLISECONDS_PER_DAY).astype("m8[ms]"))


def parse_clock_times(texts: np.ndarray) -> tuple[np.ndarray, str]:
    """Return times such as 1:30:00 in the unit of their last field, and the name of that unit. May raise CellError."""
    matches = [CLOCK_TIME_PATTERN.fullmatch(text) for text in texts]
    has_seconds = any(match and match[4] for match in matches)
    times = np.full(len(texts), np.nan)
    for row_index, match in enumerate(matches):
        if match is None:
            if texts[row_index]:
                raise CellError(row_index, "is not a time such as 1:30:00")
            continue
        days, hours_text, minutes, seconds, decimals, meridiem = match.groups()
        if has_seconds and seconds is None and not meridiem:
            raise CellError(row_index, "could be hours and minutes or minutes and seconds. Write it like 1:30:00")
        hours = int(hours_text)
        if meridiem:
            hours = hours % 12 + (12 if meridiem.lower() == "p" else 0)
        total_minutes = 60 * (24 * int(days or 0) + hours) + int(minutes)
        integer_part = 60 * total_minutes + int(seconds or 0) if has_seconds else total_minutes
        times[row_index] = integer_part + float(f"0.{decimals or 0}")
    _check_midnight_rollover(times, units_per_hour=3600 if has_seconds else 60)
    return times, "s" if has_seconds else "last field of a:bb"


def _check_midnight_rollover(times: np.ndarray, units_per_hour: int) -> None:
    """Raise CellError if `times` are times of day that decrease by over 12 hours between two rows."""
    filled_indices = np.flatnonzero(~np.isnan(times))
    increments = np.diff(times[filled_indices])
    rollover_indices = filled_indices[1:][increments < -12 * units_per_hour]
    if not len(rollover_indices):
        return
    # Elapsed times include 0 as midnight does, but they start near it, unless the rows are shuffled.
    starts_near_zero = times[filled_indices[0]] <= np.median(increments)
    is_shuffled = np.mean(increments < 0) > 1 / 3
    is_elapsed_time = np.nanmin(times) == 0 and (starts_near_zero or is_shuffled)
    if not is_elapsed_time and np.nanmax(times) < 24 * units_per_hour:
        raise CellError(int(rollover_indices[0]), "seems to be past midnight. Add a column with the date")
