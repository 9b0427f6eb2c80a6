"""Read measured time series from a file, a DataFrame or arrays. `dynamics.tables` implements the stages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.columns import Columns, load_sheet, match_name, parse_columns, require_name
from dynamics.tables.concatenation import concatenate_tables
from dynamics.tables.data_items import drop_comment_rows, find_uninformative_items
from dynamics.tables.dates import convert_to_dates, round_days
from dynamics.tables.labels import build_run_labels, merge_label_variants, read_labels
from dynamics.tables.options import ReadOptions
from dynamics.tables.pivoting import pivot_to_wide
from dynamics.tables.runs import build_occasion_labels, detect_layout
from dynamics.tables.selection import find_dropped_input_changes, match_time_range, match_where, select_rows
from dynamics.tables.sheet import Sheet, build_skipped_row_error
from dynamics.tables.time_column import TimeAxis, add_index_as_time, find_time_axis, find_zone
from dynamics.tables.time_series import Table

MIN_TIME_COUNT = 3


def read_table(data: Any, *, min_time_count: int = MIN_TIME_COUNT, **keywords: Any) -> Table:
    """Read time series from a path, a DataFrame, a pair (times, values), or a list of these with one run each.

    `keywords` are the fields of `ReadOptions`: `time`, `run`, `every`, `columns`, `where`, `since` and `until`. The
    time column and the runs are detected where they are unambiguous. Raise InputError if the table has fewer than
    `min_time_count` distinct times.
    """
    options = ReadOptions.from_keywords(**keywords)
    if isinstance(data, Table):
        if replace(options, time=None, run=(), requested_names=(), dose_columns=(), space=None) != ReadOptions():
            raise InputError(f"{data.source} has been read already. Give these options to read_table.")
        return data
    source_types = str | os.PathLike | pd.DataFrame | tuple | dict
    if isinstance(data, list | tuple) and all(isinstance(source, source_types) for source in data):
        if not data:
            raise InputError("The list of tables is empty.")
        tables = [
            _build_table(load_sheet(source, options, f"table {number}"), options)
            for number, source in enumerate(data, 1)
        ]
        table = concatenate_tables(tables, build_source_labels(data)) if len(tables) > 1 else tables[0]
    else:
        table = _build_table(load_sheet(data, options), options)
    time_count = len(np.unique(table.times))
    if time_count < min_time_count:
        raise InputError(
            f"{table.source} has too few rows: {time_count} different times, and a fit needs {min_time_count}."
        )
    if not table.numeric_names:
        raise InputError(f"{table.source} has no column of numbers beside the time, {table.time_name!r}.")
    return table


def build_source_labels(sources: Sequence[Any]) -> list[str]:
    """Return a distinct label for each source: its file or sheet name, that with its directory, or its number."""
    if all(isinstance(source, str | os.PathLike) for source in sources):
        paths = [Path(source) for source in sources]
        names = [path.name.partition("#")[2] or path.stem for path in paths]
        qualified_names = [f"{path.parent.name}/{name}" for path, name in zip(paths, names, strict=True)]
        for labels in (names, qualified_names):
            if len(set(labels)) == len(sources):
                return labels
    return [str(index + 1) for index in range(len(sources))]


def _build_table(full_sheet: Sheet, options: ReadOptions) -> Table:
    """Parse the times, select rows, detect the runs among those rows, sort, and pivot if the table is long."""
    if full_sheet.cells.empty:
        raise InputError(f"{full_sheet.source} has no rows.")
    if not options.time and not options.every:
        full_sheet = add_index_as_time(full_sheet)
    full_sheet = drop_comment_rows(full_sheet, options)
    full_columns = parse_columns(full_sheet)
    axis = find_time_axis(full_sheet, full_columns, options)

    where_mask, where_descriptions = match_where(full_sheet, options, axis.times)
    if options.every:
        axis = _build_uniform_axis(full_sheet, full_columns, options, options.every)
    else:
        _check_missing_times(full_sheet, full_columns, axis, where_mask)
    range_mask, range_descriptions = match_time_range(full_sheet, axis, options)
    descriptions = where_descriptions + range_descriptions
    sheet, columns = select_rows(full_sheet, full_columns, where_mask & range_mask, descriptions)
    times, origin = axis.times[where_mask & range_mask], axis.origin
    if origin is not None and times.min() > 0:
        origin = pd.Timestamp(convert_to_dates(origin, times).min())
        times = round_days(times - times.min())

    non_time_names = [name for name in columns.names if name not in axis.column_names]
    space_column = _resolve_space_column(sheet, axis, non_time_names, options)
    positions, time_keys = np.zeros(len(times)), times
    if space_column:  # to detect runs and replicates, each (time, position) pair counts as a distinct time
        positions = columns.column(space_column)
        sheet.require_filled(space_column, np.isnan(positions))
        time_keys = pd.factorize(times + 1j * positions)[0].astype(float)
    layout_candidates = [name for name in non_time_names if name != space_column]
    layout = detect_layout(sheet, columns, time_keys, layout_candidates, options)
    series_column, value_column = layout.series_column, layout.value_column
    keys = pd.DataFrame({"time": time_keys, "series": read_labels(sheet, series_column) if series_column else ""})
    run_labels = build_occasion_labels(sheet, columns, layout.run_columns, keys, axis.column_names, options)
    run_index, run_names = pd.factorize(run_labels)

    # The run columns stay accessible, since a run's label may be its dose or its temperature.
    stored_names = [name for name in non_time_names if name not in (series_column, value_column)]
    if sheet.block_column and sheet.block_column in stored_names and not options.run:
        _check_blocks_are_runs(sheet, sheet.block_column, run_index)
    filter_names = [match_name(sheet.source, name.strip(), columns.names) for name, _ in options.where]
    names = tuple(name for name in stored_names if name not in (*layout.run_columns, *filter_names))
    dropped_changes = {}
    if descriptions:
        dropped_changes = find_dropped_input_changes(
            full_sheet, full_columns, axis.times, layout.grouping_columns, where_mask, range_mask
        )
    order = np.lexsort((positions, times, run_index))
    table = Table(
        source=sheet.source,
        names=names,
        numeric_names=tuple(name for name in names if name in columns.numeric_names),
        values={name: columns.values[name][order] for name in stored_names if name in columns.values},
        column_errors={name: columns.column_errors[name] for name in stored_names if name in columns.column_errors},
        steps=(*columns.steps, *_describe_row_handling(keys, run_index, options)),
        censored_values={
            name: columns.censored_values[name][order] for name in stored_names if name in columns.censored_values
        },
        time_name=axis.column_names[0] if axis.column_names else "t",
        times=times[order],
        origin=origin,
        zone=find_zone(full_sheet, axis, where_mask),
        time_unit=axis.unit,
        run_name="/".join(layout.run_columns) or None,
        run_index=run_index[order],
        run_names=tuple(run_names),
        dropped_input_changes=dropped_changes,
        uninformative_items=find_uninformative_items(sheet, columns),
    )
    if series_column is None or value_column is None:
        return table

    series_labels = keys["series"].to_numpy(object)
    sheet.require_filled(series_column, series_labels == "")
    series_labels = merge_label_variants(series_labels, pd.DataFrame({"run": run_index, "time": times}))
    table = replace(table, steps=(*table.steps, f"{value_column!r} spread into a column for each {series_column!r}"))
    return pivot_to_wide(table, series_labels[order], columns.column(value_column)[order])


def _check_missing_times(sheet: Sheet, columns: Columns, axis: TimeAxis, is_selected: np.ndarray) -> None:
    """Raise InputError if a selected row has a number but no time."""
    is_finite_by_column = [np.isfinite(columns.values[name]) for name in columns.names if name in columns.values]
    has_number = np.any(is_finite_by_column, axis=0)
    sheet.require_filled(axis.column_names[-1], is_selected & has_number & np.isnan(axis.times))


def _build_uniform_axis(sheet: Sheet, columns: Columns, options: ReadOptions, time_step: float) -> TimeAxis:
    """Return the times 0, `time_step`, ... for each run and series. Call it before any row is excluded."""
    if options.space:
        raise InputError("--every cannot count the rows of a table with positions. Give it a column of times.")
    row_numbers = pd.Series(sheet.cells.index)
    layout = detect_layout(sheet, columns, row_numbers.to_numpy(), list(columns.names), options)
    groups = row_numbers.groupby(build_run_labels(sheet, layout.grouping_columns, row_numbers.to_frame()))
    row_spacings = groups.diff()
    follows_skipped_row = row_spacings > row_spacings.groupby(groups.ngroup()).transform("min")
    if follows_skipped_row.any():
        raise build_skipped_row_error(sheet.source, row_numbers[follows_skipped_row].iloc[0])
    return TimeAxis((), groups.cumcount().to_numpy(float) * time_step)


def _resolve_space_column(sheet: Sheet, axis: TimeAxis, names: list[str], options: ReadOptions) -> str | None:
    """Return the element of `names` that `options.space` matches, or None if that option is not set."""
    if options.space in axis.column_names:
        raise InputError(f"{sheet.source}: '{options.space}' is read as the time. Name another with --time.")
    return require_name(sheet.source, options.space, names) if options.space else None


def _check_blocks_are_runs(sheet: Sheet, block_column: str, run_index: np.ndarray) -> None:
    """Raise InputError if a run spans several titled blocks, which could be experiments or only pages."""
    labels = pd.Series(read_labels(sheet, block_column), sheet.cells.index)
    is_later_block = labels != labels.groupby(run_index).transform("first")
    if is_later_block.any():
        row_number = int(labels.index[is_later_block][0])
        raise InputError(
            f"{sheet.source}, row {row_number}: the block titled {labels[row_number]!r} may be a new experiment, or "
            f'continue the one above. Keep the blocks apart with --run "{block_column}", or join them with --run none.'
        )


def _describe_row_handling(keys: pd.DataFrame, run_index: np.ndarray, options: ReadOptions) -> list[str]:
    """Return the entries of `Table.steps` for generated times, pooled replicates and sorting."""
    steps = [f"a row every {options.every:g}"] if options.every else []
    if (np.diff(keys["time"].to_numpy()) > 0).all():
        return steps
    if keys.assign(run=run_index).duplicated().any():
        coordinates = "time and position" if options.space else "time"
        steps.append(f"rows at the same {coordinates} pooled as replicates")
    elif (keys.groupby([run_index, "series"])["time"].diff() < 0).any():
        steps.append("rows sorted by time")
    return steps
