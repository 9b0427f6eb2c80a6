"""Reporting artefacts in counts: cumulative totals that are revised downwards, and weekly periodicity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, find_names
from dynamics.models.counts import LONG_INTERVAL_RATIO, average_replicates, compute_increases
from dynamics.models.definition import Model, Observation, Unknown
from dynamics.models.records import find_ignored_codes
from dynamics.models.series import Series, build_series
from dynamics.table import Table
from dynamics.tables.dates import convert_to_dates

_DAYS_PER_WEEK = 7
_MIN_DAY_COUNT = 4 * _DAYS_PER_WEEK  # four samples of each weekday distinguish periodicity from noise
_MAX_LISTED_TIMES = 5


def add_weekly_factors(model: Model, table: Table) -> Model:
    """Return `model` with a day-of-week factor on each daily count that has weekly periodicity.

    Without the factor, a time-varying parameter or the noise scale would absorb the periodicity.
    """
    for series in build_series(model, table):
        if _is_count(model, series) and _estimate_weekly_amplitude(table, series.values):
            model = _add_weekly_factor(model, series)
    return model


def _is_count(model: Model, series: Series) -> bool:
    return series.noise.distribution.is_count or bool(series.formula.has(*map(sp.Symbol, model.counters)))


def list_reporting_notes(model: Model, table: Table, measured: Sequence[Series]) -> list[str]:
    """Return notes on the reporting artefacts in the `measured` series, and on how the fit handled them."""
    notes: list[str] = []
    non_count_columns: list[str | None] = []
    for series in measured:
        is_count = _is_count(model, series)
        if is_count and (amplitude := _estimate_weekly_amplitude(table, series.values)):
            factor_symbols = [sp.Symbol(name) for name, spec in model.parameters.items() if spec.of_reporting]
            is_fitted = series.formula.has(*factor_symbols)
            outcome = "so a weekly factor was fitted" if is_fitted else "and no weekly factor was fitted"
            notes.append(f"'{series.label}' varies by about ±{amplitude:.0%} within each week, {outcome}.")
        if len(series.dropped):
            times_text = format_times(table, table.times[series.dropped])
            notes.append(f"'{series.label}' is below zero {times_text}: left out as revisions.")
        for name, code in find_ignored_codes(model, table, series.label).items():
            notes.append(
                f"'{name}' is {code:g} in the dose rows: left out as a code for no value. "
                "If it is a measurement, give it rows of its own."
            )
        notes += _describe_intervals(table, series)
        if not is_count:
            non_count_columns += map(
                table.resolve, [series.label] if table.resolve(series.label) else find_names(series.label)
            )
    notes += _describe_unused_doses(model, table)
    for column in dict.fromkeys(non_count_columns):
        if column and column in table.values:
            notes += _describe_cumulative_column(table, column)
    return notes


def _describe_unused_doses(model: Model, table: Table) -> list[str]:
    """Return notes on the first dose after the last row, and on an AMT column that the model does not read."""
    notes, end_time = [], table.times.max()
    doses = [(at, table.parse_time(at), dose.sampled_after) for dose in model.doses for at in dose.at]
    later_times = [at for at, time, is_sampled in doses if time > end_time or (time == end_time and not is_sampled)]
    if later_times:
        notes.append(f"The dose at {later_times[0]} comes after the last row, so only a forecast will show it.")
    input_columns = {spec.column.upper() for spec in model.inputs.values()}
    if {"AMT", "DV"} <= set(table.names) and not model.doses and "AMT" not in input_columns:
        notes.append('The model gives none of the doses under AMT. To give them, add [[doses]] with column = "AMT".')
    return notes


def _describe_intervals(table: Table, series: Series) -> list[str]:
    """Return notes on first counts that were excluded, and on counts that follow a gap in a regular series."""
    if series.counting is None:
        return []
    notes = []
    if series.counting.is_excluded.any():
        times_text = format_times(table, np.unique(table.times[series.counting.is_excluded]))
        notes.append(
            f"The first count of '{series.label}' {times_text} was left out, "
            "since the start of its interval is not known. To use it, add a row with a count of 0 at that start."
        )
    is_used = ~np.isnan(series.values)
    lengths = series.counting.interval_lengths[is_used]
    is_long = np.zeros(len(lengths), bool)
    for run in np.unique(table.run_index[is_used]):  # one run may be counted daily, and another weekly
        in_run = table.run_index[is_used] == run
        ratios = lengths[in_run] / np.median(lengths[in_run])
        if np.mean(np.abs(ratios - 1) < 0.2) > 0.6:
            is_long[in_run] = ratios > LONG_INTERVAL_RATIO
    if is_long.any():
        times_text = format_times(table, np.unique(table.times[is_used][is_long]))
        note = f"'{series.label}' follows a gap {times_text}, and is taken to cover the whole gap."
        if table.resolve(series.label):
            note += (
                " If the missing counts were lost instead, give each a row with a blank cell, "
                f'and observe "per_row(`{series.label}`)".'
            )
        notes.append(note)
    return notes


def _describe_cumulative_column(table: Table, column: str) -> list[str]:
    """Return notes on `column` if it is a cumulative total: integers that rarely decrease."""
    values = table.column(column)
    increments = compute_increases(table, values, ~np.isnan(values))
    decreasing_rows = np.flatnonzero(increments < 0)
    if np.nansum(values % 1) or np.sum(increments > 0) < max(20 * len(decreasing_rows), 10):
        return []
    notes = []
    if len(decreasing_rows):
        notes.append(
            f"'{column}' is a running total, but goes backwards {format_times(table, table.times[decreasing_rows])}."
        )
    if _estimate_weekly_amplitude(table, np.where(increments < 0, np.nan, increments)):
        notes.append(
            f"'{column}' grows with a weekly periodicity, which a curve may follow. To take it out, "
            "observe increase(...) with negative-binomial noise."
        )
    return notes


def format_times(table: Table, times: np.ndarray) -> str:
    """Return a phrase that lists the first few `times`, as dates if the table has an origin."""
    suffix = f" and {len(times) - _MAX_LISTED_TIMES} more times" if len(times) > _MAX_LISTED_TIMES else ""
    times = times[:_MAX_LISTED_TIMES]
    if table.origin is None:
        return "at t = " + ", ".join(f"{time:g}" for time in times) + suffix
    return "on " + ", ".join(np.datetime_as_string(convert_to_dates(table.origin, times, table.zone), "D")) + suffix


def _estimate_weekly_amplitude(table: Table, counts: np.ndarray) -> float:
    """Return half the range of the weekdays' mean ratios of count to centred 7-day mean.

    Return 0 if the rows are not daily, or a one-way ANOVA finds no significant difference between weekdays.
    """
    times, counts = average_replicates(table, counts)
    if len(counts) < _MIN_DAY_COUNT:
        return 0.0
    windows = np.lib.stride_tricks.sliding_window_view(counts, _DAYS_PER_WEEK)
    is_daily = (
        np.abs(np.lib.stride_tricks.sliding_window_view(np.diff(times), _DAYS_PER_WEEK - 1) - 1).max(axis=1) < 0.2
    )
    is_usable = is_daily & (windows.mean(axis=1) >= 5) & (windows.min(axis=1) >= 0)
    if is_usable.sum() < _MIN_DAY_COUNT - _DAYS_PER_WEEK or table.time_unit not in ("", "days"):
        return 0.0
    ratios = windows[is_usable, _DAYS_PER_WEEK // 2] / windows[is_usable].mean(axis=1)
    weekdays = (
        np.round(times[_DAYS_PER_WEEK // 2 : -(_DAYS_PER_WEEK // 2)][is_usable] - table.times[0]).astype(int)
        % _DAYS_PER_WEEK
    )
    weekday_means = np.bincount(weekdays, ratios, _DAYS_PER_WEEK) / np.bincount(
        weekdays, minlength=_DAYS_PER_WEEK
    ).clip(1)
    between_squares, within_squares = (
        np.sum((weekday_means[weekdays] - ratios.mean()) ** 2),
        np.sum((ratios - weekday_means[weekdays]) ** 2),
    )
    # An F ratio of 5 has a p-value below 0.001.
    is_significant = between_squares / (_DAYS_PER_WEEK - 1) > 5 * within_squares / (len(ratios) - _DAYS_PER_WEEK)
    ratio_range = float(np.ptp(weekday_means[weekdays]))
    return ratio_range / 2 if is_significant and ratio_range > 0.04 else 0.0


def _add_weekly_factor(model: Model, series: Series) -> Model:
    """Return `model` with `series` multiplied by a factor of mean 1. Three harmonics span all weekday patterns."""
    harmonics = {
        f"{harmonic.__name__}{k}": harmonic(2 * sp.pi * k * TIME / _DAYS_PER_WEEK)
        for k in (1, 2, 3)
        for harmonic in (sp.sin, sp.cos)
    }
    prefix = "weekly_"
    while any(name.startswith(prefix) for name in model.symbols):
        prefix += "_"
    names = [prefix + name for name in harmonics]
    factor = 1 + sum(sp.Symbol(name) * harmonic for name, harmonic in zip(names, harmonics.values(), strict=True))
    return replace(
        model,
        symbols={**model.symbols, **{name: name for name in names}},
        parameters={**model.parameters, **dict.fromkeys(names, Unknown(guess=0.05, of_reporting=True))},
        observe={**model.observe, series.name: Observation(series.formula * factor, series.label)},
    )
