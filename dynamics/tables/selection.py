"""Select rows by --where, --since and --until, or split them into the groups of a batch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dynamics.errors import InputError, suggest_name
from dynamics.tables.cells import CLOCK_TIME_PATTERN, CellError, fold_name, is_date, parse_with_both_marks
from dynamics.tables.columns import Columns, load_sheet, match_name, parse_columns, require_name
from dynamics.tables.dates import (
    UTC_OFFSET_PATTERN,
    compute_elapsed_days,
    count_period_days,
    parse_clock_times,
    parse_utc_offsets,
)
from dynamics.tables.labels import fill_sparse_labels, read_labels
from dynamics.tables.options import ReadOptions
from dynamics.tables.runs import find_time_reversals, is_run_name
from dynamics.tables.sheet import Sheet
from dynamics.tables.time_column import TimeAxis, add_index_as_time, is_date_column, parse_date_column

_MAX_LISTED_LABELS = 10


def match_where(
    sheet: Sheet, options: ReadOptions, times: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a mask of the rows that satisfy `options.where`, and a description of each column's condition.

    A row must have one of the requested values in every column that `options.where` names.
    """
    mask_by_name: dict[str, np.ndarray] = {}
    description_by_name: dict[str, str] = {}
    for requested_name, value in options.where:
        name = require_name(sheet.source, requested_name.strip(), sheet.cells.columns)
        row_labels, suffix = _read_filter_column(sheet, name, options, times)
        codes, labels = pd.factorize(row_labels)
        is_match = _match_labels(labels, value)
        if not is_match.any():
            ellipsis = ", ..." if len(labels) > _MAX_LISTED_LABELS else ""
            hint = (
                suggest_name(value, labels[:1000]) or f" It holds {', '.join(labels[:_MAX_LISTED_LABELS])}{ellipsis}."
            )
            raise InputError(f"{sheet.source} has no row with {value!r} under {name!r}.{hint}")
        if name in mask_by_name:
            mask_by_name[name] |= is_match[codes]
            description_by_name[name] = f"{description_by_name[name].removesuffix(suffix)} or {value}{suffix}"
        else:
            mask_by_name[name] = is_match[codes]
            description_by_name[name] = f"{requested_name}={value}{suffix}"
    mask = np.all([np.ones(len(sheet.cells), bool), *mask_by_name.values()], axis=0)
    return mask, tuple(description_by_name.values())


def _match_labels(labels: np.ndarray, value: str) -> np.ndarray:
    """Return whether each of the distinct `labels` equals `value`: exactly, or else as a number or a folded name."""
    # An exact match has priority, since 1.1 and 1.10, or S and s, may be different labels.
    is_exact_match = np.asarray(labels == value.strip())
    if is_exact_match.any():
        return is_exact_match
    numbers = parse_with_both_marks(np.array([*labels, value.strip()], dtype=object)).merged
    folded_labels = np.array([fold_name(label, keep_unit=True) for label in labels])
    return np.asarray((numbers[:-1] == numbers[-1]) | (folded_labels == fold_name(value, keep_unit=True)))


def _read_filter_column(
    sheet: Sheet, name: str, options: ReadOptions, times: np.ndarray | None
) -> tuple[np.ndarray, str]:
    """Return the labels of the column `name`, and a suffix for the description if they were forward-filled.

    A sparse label applies to the block below it, but a flag applies only to its own row.
    """
    labels = read_labels(sheet, name)
    is_filled = (sheet.cells[name].astype("string").fillna("") != "").to_numpy(bool)
    if not any(labels[~is_filled]):
        return labels, ""
    if not is_run_name(name) and not any(match_name(sheet.source, run_column, [name]) for run_column in options.run):
        if len(set(labels)) == 1:
            return np.where(is_filled, labels, ""), ""
        if times is not None and 2 * find_time_reversals(times)[is_filled[1:]].sum() < is_filled[1:].sum():
            raise InputError(
                f"{sheet.source}: a label under {name!r} may stand for its own row, or for the blank rows below it "
                f'too. Fill in every row, or give --run "{name}" if each label heads a run.'
            )
    return labels, " (with the blank rows below)"


def match_time_range(sheet: Sheet, axis: TimeAxis, options: ReadOptions) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a mask of the rows from `options.since` to `options.until` inclusive, and at most one description."""
    mask, descriptions = np.isfinite(axis.times), []
    tolerance = 1e-12 * np.abs(axis.times[mask]).max(initial=0)  # 3 * 0.1 > 0.3 in floating point

    def compute_row_times(bound_text: str) -> np.ndarray:
        """Return local times if the bound is a date with no UTC offset."""
        if axis.origin is None or UTC_OFFSET_PATTERN.search(bound_text):
            return axis.times
        return np.asarray(axis.times + parse_utc_offsets(sheet.cells[axis.column_names[-1]]))

    if options.since is not None:
        text = str(options.since)
        since = _parse_time_bound(sheet.source, axis, text)
        mask &= compute_row_times(text) >= since - tolerance
        descriptions.append(f"from {text}")
    if options.until is not None:
        text = str(options.until)
        until = _parse_time_bound(sheet.source, axis, text)
        if axis.origin is not None and (period_days := count_period_days(text)):
            mask &= compute_row_times(text) < until + period_days - tolerance
        else:
            mask &= compute_row_times(text) <= until + tolerance
        descriptions.append(f"up to {text}")
    return mask, (f"times {' '.join(descriptions)}",) if descriptions else ()


def _parse_time_bound(source: str, axis: TimeAxis, text: str) -> float:
    """Return the value `text` of --since or --until as a time on `axis`."""
    if axis.origin is not None:
        # A number is rejected, since 2020 would be meant as a year and read as a count of days.
        if is_date(text):
            return compute_elapsed_days(axis.origin, text)
        expected = "a date, such as 2020-03-31"
    else:
        with suppress(ValueError, CellError):
            if CLOCK_TIME_PATTERN.fullmatch(text):
                times, unit = parse_clock_times(np.array([text]))
            else:
                times, unit = np.array([float(text)]), axis.unit
            if unit == axis.unit and np.isfinite(times[0]):
                return float(times[0])
        expected = "a number, or a time as the table has them" if axis.unit else "a number"
    raise InputError(f"{text!r} is not a time of {source}. For --since and --until, give {expected}.")


def find_dropped_input_changes(
    sheet: Sheet,
    columns: Columns,
    times: np.ndarray,
    grouping_columns: list[str],
    where_mask: np.ndarray,
    range_mask: np.ndarray,
) -> dict[str, str]:
    """Return the columns that would be wrong as inputs, because a row that the masks exclude changes their value.

    Each maps to the location of the first selected row that is blank and inherits such a change, or to "" if the
    change affects only times before the selection. All arguments cover the rows before selection.
    """
    label_parts = (read_labels(sheet, name) + "/" for name in grouping_columns)
    run_labels = pd.Series(sum(label_parts, np.full(len(times), "", object)))
    # The rows that `where_mask` excludes belong to the same trajectory if its times increase strictly.
    is_increasing = not (pd.Series(times).groupby(run_labels).diff() <= 0).any()
    row_indices = np.flatnonzero(where_mask | is_increasing)
    row_indices = row_indices[np.argsort(times[row_indices], kind="stable")]
    is_selected = (where_mask & range_mask)[row_indices]

    values = pd.DataFrame(columns.values, run_labels.index).iloc[row_indices]
    true_inputs = values.groupby(run_labels).ffill()
    selected_inputs = values[is_selected].reindex(row_indices).groupby(run_labels).ffill().groupby(run_labels).bfill()
    is_mismatch = true_inputs.notna() & (true_inputs != selected_inputs)

    is_earlier = times[row_indices] < times[row_indices][is_selected].min()
    is_in_selected_run = run_labels[row_indices].isin(run_labels[row_indices[is_selected]])
    earlier_mismatches = is_mismatch[is_earlier & is_in_selected_run]
    location_by_name = dict.fromkeys(earlier_mismatches.columns[earlier_mismatches.any()], "")
    for name, mismatches in is_mismatch[is_selected].items():
        if mismatches.any():
            location_by_name[name] = f"{sheet.source}, row {sheet.cells.index[mismatches.idxmax()]}"
    return location_by_name


def select_rows(
    sheet: Sheet, columns: Columns, mask: np.ndarray, descriptions: tuple[str, ...]
) -> tuple[Sheet, Columns]:
    """Return the rows where `mask` is true, and append the `descriptions` of that selection to `steps`.

    The full table resolves an ambiguous cell such as 1,234, but an invalid cell in an excluded row is ignored.
    """
    conditions = " and ".join(descriptions)
    if not mask.any():
        suffix = f" with {conditions}" if descriptions else ""
        raise InputError(f"{sheet.source} has no rows{suffix}.")
    steps = (*sheet.steps, f"chosen from {len(mask):,} rows by {conditions}") if descriptions else sheet.steps
    sheet = replace(sheet, steps=steps)
    if mask.all():
        return sheet, replace(columns, steps=steps)
    # A sparse label would be lost if the first row of its block is excluded.
    filled_cells = pd.DataFrame({name: fill_sparse_labels(cells)[mask] for name, cells in sheet.cells.items()})
    parsed_cells = sheet.cells[mask].assign(**{name: values[mask] for name, values in columns.values.items()})
    return replace(sheet, cells=filled_cells), parse_columns(replace(sheet, cells=parsed_cells))


def read_columns(data: Any, **keywords: Any) -> Columns:
    """Read a table that need not have a time column: a path, a DataFrame or a dict of arrays."""
    options = ReadOptions.from_keywords(**keywords)
    if options.since is not None or options.until is not None:
        raise InputError("--since and --until need to know the times. Name their column with --time.")
    sheet = load_sheet(data, options)
    _, columns = select_rows(sheet, parse_columns(sheet), *match_where(sheet, options))
    return columns


def split_table(data: Any, group_column: str, max_group_count: int, options: ReadOptions) -> dict[str, Sheet]:
    """Return a sheet for each label in `group_column`, of the rows that satisfy `options.where`.

    An invalid cell causes an error only when its own group is read.
    """
    sheet = add_index_as_time(load_sheet(data, options))
    group_column = require_name(sheet.source, group_column, sheet.cells.columns)
    mask, descriptions = match_where(sheet, replace(options, run=(*options.run, group_column)))
    if options.every and pd.Series(mask).groupby(read_labels(sheet, group_column)).nunique().max() > 1:
        raise InputError(
            f"{sheet.source}: with --every, --where must keep or leave out whole groups of {group_column!r}."
        )
    sheet, columns = select_rows(sheet, parse_columns(sheet), mask, descriptions)
    labels = read_labels(sheet, group_column)
    sheet.require_filled(group_column, labels == "")
    if len(set(labels)) > max_group_count:
        raise InputError(
            f"{sheet.source}: {group_column!r} has more than the limit of {max_group_count:,} different labels."
        )

    # Parse before splitting, since a small group may have too few cells to resolve 1,234 or 01/02/2020.
    cells = sheet.cells.drop(columns=[group_column, *sheet.row_number_columns])
    for name in cells.columns:
        if name in columns.values:
            cells[name] = columns.values[name]
        elif is_date_column(sheet, columns, name) and not parse_utc_offsets(cells[name]).any():
            with suppress(InputError):
                cells[name] = parse_date_column(sheet, columns, name)
    sheets_by_label = {}
    for label, group_cells in cells.groupby(pd.Series(labels, cells.index), sort=False):
        source = f"{sheet.source} ({group_column} {str(label).replace('/', '-')})"
        sheets_by_label[str(label)] = replace(sheet, source=source, cells=group_cells, row_number_columns=())
    return sheets_by_label
