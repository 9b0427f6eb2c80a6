"""Detect the time column of a table, and parse it into a numeric axis."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.cells import CLOCK_TIME_PATTERN, INVALID_CELL_HINT, CellError, fold_name, is_date
from dynamics.tables.columns import Columns, format_cell_error, normalize_cells, parse_columns, require_name
from dynamics.tables.dates import convert_to_dates, parse_clock_times, parse_dates, parse_utc_offsets, parse_zone
from dynamics.tables.options import ReadOptions
from dynamics.tables.runs import is_run_name
from dynamics.tables.sheet import Sheet
from dynamics.tables.zones import TimeZone

_TIME_NAMES = {"time", "times", "zeit", "temps", "tempo", "tiempo"}
_DATE_NAMES = {"date", "datetime", "timestamp", "datum", "data", "fecha"}
_TIME_WORD_PATTERN = re.compile(r"(?i:(?<![a-z])time(?![a-z]))|^t ?[_/] ?[a-z]+$")  # as in `Elapsed time` or `t/min`
_TIME_UNIT_PATTERN = re.compile(r"(day|year|week|month|hour|hr|minute|min|second|sec)s?")
_DATE_OR_MONTH_PATTERN = re.compile("date|datum|month|monat", re.IGNORECASE)


@dataclass(frozen=True)
class TimeAxis:
    """The time of each row of a sheet, with NaN where it is blank."""

    column_names: tuple[str, ...]  # two if the date and the time of day are separate, and none with --every
    times: np.ndarray
    origin: pd.Timestamp | None = None  # the date at time 0, if the column holds dates
    unit: str = ""


def add_index_as_time(sheet: Sheet) -> Sheet:
    """Return `sheet` with `index_times` as the column `time`, unless a column has a time's name or type."""
    index_times, sheet = sheet.index_times, replace(sheet, index_times=None)
    if index_times is None or "time" in sheet.cells or any(_list_time_candidates(sheet, parse_columns(sheet))[:-1]):
        return sheet
    if any(np.array_equal(column, index_times[sheet.cells.index]) for _, column in sheet.cells.items()):
        return sheet
    return replace(sheet, cells=sheet.cells.assign(time=index_times))


def find_time_axis(sheet: Sheet, columns: Columns, options: ReadOptions) -> TimeAxis:
    """Return the times in the column `options.time`, or in the one that the highest-priority rule selects."""
    if options.time and not options.every:
        return _parse_time_column(sheet, columns, require_name(sheet.source, options.time, sheet.cells.columns))
    *candidates_by_rule, fallback_names = _list_time_candidates(sheet, columns, options.space)
    if options.every:
        time_names = [options.time] if options.time else candidates_by_rule[0]
        if time_names:
            raise InputError(f"{sheet.source} has its times in {time_names[0]!r}. Leave out --every.")
        return TimeAxis((), sheet.cells.index.to_numpy(float))  # a placeholder until the runs are known
    candidates = next(filter(None, candidates_by_rule), None)
    if candidates is None:
        # An unnamed first column that holds 0, 1, 2 may be the time as well as the row number.
        candidates = [name for name in sheet.row_number_columns if name.startswith("column")]
        candidates += [name for name in fallback_names if _is_increasing_within_runs(columns.column(name))]
    if len(candidates) == 1:
        return _parse_time_column(sheet, columns, candidates[0])
    raise InputError(
        f"{sheet.source}: cannot tell which column is the time. Choose one with --time: "
        f"{', '.join(candidates or columns.names[:20])}. If there is none, give the step between rows with --every."
    )


def _list_time_candidates(sheet: Sheet, columns: Columns, space_column: str | None = None) -> tuple[list[str], ...]:
    """Return the columns that match each rule, in descending priority. The last rule is the first usable column."""
    names = [name for name in columns.names if name != sheet.block_column]  # a block's title may be a date
    date_names = [name for name in names if is_date_column(sheet, columns, name)]
    clock_time_names = [name for name in names if _is_clock_time_column(sheet, columns, name)]
    usable_names = [name for name in names if name in (*columns.numeric_names, *date_names, *clock_time_names)]
    return (
        # A capital T is usually a temperature.
        [name for name in usable_names if fold_name(name) in _TIME_NAMES or (fold_name(name) == "t" == name[0])],
        [name for name in date_names if fold_name(name) in _DATE_NAMES],
        date_names or clock_time_names,
        [name for name in usable_names if _TIME_WORD_PATTERN.search(name)],
        [name for name in usable_names if _TIME_UNIT_PATTERN.fullmatch(fold_name(name))],
        [name for name in usable_names[:1] if fold_name(name) in {"t", *_DATE_NAMES}],
        [name for name in usable_names if not is_run_name(name) and name != space_column][:1],
    )


def _is_increasing_within_runs(values: np.ndarray) -> bool:
    """Return whether `values` are not constant, and decrease only to their first value, as at the start of a run."""
    values = values[np.isfinite(values)]
    decrease_indices = np.flatnonzero(np.diff(values) < 0) + 1
    return bool(np.ptp(values) > 0 and (values[decrease_indices] == values[0]).all())


def is_date_column(sheet: Sheet, columns: Columns, name: str) -> bool:
    cells = sheet.cells[name]
    if cells.dtype.kind in "Mm":
        return cells.dtype.kind == "M"
    if name in columns.values:
        return _decode_numeric_dates(name, columns.values[name]) is not None
    texts = _sample_texts(cells)
    return 2 * sum(map(is_date, texts)) > len(texts)


def _is_clock_time_column(sheet: Sheet, columns: Columns, name: str) -> bool:
    cells = sheet.cells[name]
    if cells.dtype.kind in "Mm":
        return cells.dtype.kind == "m"
    if name in columns.values:
        return False
    texts = _sample_texts(cells)
    return 2 * sum(CLOCK_TIME_PATTERN.fullmatch(text) is not None for text in texts) > len(texts)


def _sample_texts(cells: pd.Series) -> list[str]:
    return [text for text in normalize_cells(cells.dropna().head(50)) if text]


def _decode_numeric_dates(name: str, values: np.ndarray) -> pd.Series | None:
    """Return timestamps or YYYYMMDD integers if the column's `name` and range imply dates, and otherwise None."""
    if not _DATE_OR_MONTH_PATTERN.search(name):
        return None
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        return None
    if "date" in name.casefold():
        minimum, maximum = finite_values.min(), finite_values.max()
        if minimum > 20_000 and maximum < 70_000:  # a spreadsheet's serial dates, from 1954 to 2091
            return pd.Series(pd.to_datetime(values, unit="D", origin="1899-12-30").round("ms"))
        if minimum > 1800_00_00 and maximum < 2200_00_00 and not (finite_values % 1).any():  # as 20200331
            return pd.Series(values).astype("Int64")
    months, years = np.divmod(np.round(values * 1e4, 6), 1e4)  # 03.2020 parses as a decimal
    is_month = np.isin(months, range(1, 13)) & np.isin(years, range(1901, 2100))
    is_monthly = is_month.sum() == len(finite_values) and len(np.unique(months[is_month])) > 2
    return pd.Series(1e4 * years + 100 * months + 1).astype("Int64") if is_monthly else None


def _parse_time_column(sheet: Sheet, columns: Columns, name: str) -> TimeAxis:
    """Parse the column `name`. Clock times are joined with the table's date column, if it has exactly one."""
    date_names = [candidate for candidate in columns.names if is_date_column(sheet, columns, candidate)]
    if name in date_names:
        return _build_date_axis((name,), parse_date_column(sheet, columns, name))
    if sheet.cells[name].dtype.kind == "m":
        return TimeAxis((name,), sheet.cells[name].dt.total_seconds().to_numpy(), unit="s")
    if not _is_clock_time_column(sheet, columns, name):
        if name in columns.column_errors:  # times are parsed before rows are selected, and may not be blank
            raise InputError(columns.column_errors[name].replace(INVALID_CELL_HINT, "Correct it, or delete the row"))
        return TimeAxis((name,), columns.column(name))
    try:
        if len(date_names) == 1:
            date_name = date_names[0]
            offsets = pd.to_timedelta(parse_utc_offsets(sheet.cells[date_name]), "D").round("s")
            local_dates = parse_date_column(sheet, columns, date_name) + offsets
            prefixes = local_dates.strftime("%Y-%m-%d ").fillna("").to_numpy(object)
            return _build_date_axis((date_name, name), parse_dates(prefixes + normalize_cells(sheet.cells[name])))
        times, unit = parse_clock_times(normalize_cells(sheet.cells[name]))
    except CellError as error:
        raise InputError(format_cell_error(sheet, name, error)) from None
    return TimeAxis((name,), times, unit=unit)


def parse_date_column(sheet: Sheet, columns: Columns, name: str) -> pd.DatetimeIndex:
    """Return the column `name` as naive timestamps, in UTC where it has offsets."""
    decoded_cells = _decode_numeric_dates(name, columns.values[name]) if name in columns.values else None
    cells = sheet.cells[name] if decoded_cells is None else decoded_cells
    if cells.dtype.kind == "M":
        return pd.DatetimeIndex(pd.to_datetime(cells, utc=True)).tz_localize(None)
    try:
        return parse_dates(normalize_cells(cells))
    except CellError as error:
        raise InputError(format_cell_error(sheet, name, error)) from None


def find_zone(sheet: Sheet, axis: TimeAxis, is_selected: np.ndarray) -> TimeZone | None:
    """Return the time zone of the rows where `is_selected` is true, or None if the times are not dates."""
    if axis.origin is None:
        return None
    row_indices, name = np.flatnonzero(is_selected & np.isfinite(axis.times)), axis.column_names[-1]
    try:
        return parse_zone(sheet.cells[name].iloc[row_indices], convert_to_dates(axis.origin, axis.times[row_indices]))
    except CellError as error:
        error.row_index = int(row_indices[error.row_index])
        raise InputError(format_cell_error(sheet, name, error)) from None


def _build_date_axis(column_names: tuple[str, ...], timestamps: pd.DatetimeIndex) -> TimeAxis:
    """Return the days since the earliest of `timestamps`."""
    origin = timestamps.min()
    return TimeAxis(column_names, np.asarray((timestamps - origin) / pd.Timedelta(days=1), dtype=float), origin, "days")
