"""Detect the columns that label a table's runs, and the name and value columns of a long table.

Throughout, `keys` has one row per table row, with the column `time` and, for a long table, `series`. Two rows of one
run with equal keys are replicates.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.cells import fold_name
from dynamics.tables.columns import Columns, match_name, require_name
from dynamics.tables.data_items import find_dose_columns, find_item_columns, get_item, is_record_code
from dynamics.tables.labels import build_run_labels, read_labels
from dynamics.tables.occasions import DoseRecords
from dynamics.tables.options import ReadOptions
from dynamics.tables.sheet import Sheet

_ID_SUFFIX = r"(id|no|nr|number|#)\.?"
_RUN_NAME = f"(run|experiment|exp|segment|subject|patient|trial|trajectory|replicate|rep|well)({_ID_SUFFIX})?"
_SERIES_NAMES = {"variable", "species", "name", "state", "series", "quantity", "observable", "analyte", "compound"}
_VALUE_NAMES = {"value", "values", "measurement"}
_MIN_ROWS_PER_RUN = 3


@dataclass(frozen=True)
class Layout:
    """The columns that give a table its structure. Only a long table has a series column and a value column."""

    run_columns: list[str]
    series_column: str | None = None  # the name of the quantity that each row measures
    value_column: str | None = None

    @property
    def grouping_columns(self) -> list[str]:
        """The columns whose labels together identify one time series."""
        return [*self.run_columns, self.series_column] if self.series_column else self.run_columns


def is_run_name(name: str) -> bool:
    """Return whether a column's name, such as `Subject ID`, implies that it labels runs."""
    return re.fullmatch(_RUN_NAME, fold_name(name)) is not None


def find_time_reversals(times: np.ndarray) -> np.ndarray:
    """Return whether each difference of `times` has the minority sign. The rows may be in descending order."""
    signs = np.sign(np.diff(times))
    return np.asarray(signs == (1 if np.nansum(signs) < 0 else -1))


def build_occasion_labels(
    sheet: Sheet,
    columns: Columns,
    run_columns: list[str],
    keys: pd.DataFrame,
    time_columns: tuple[str, ...],
    options: ReadOptions,
) -> np.ndarray:
    """Return `build_run_labels`, with the suffix (2), (3), ... each time that the dose records of a label restart."""
    labels = build_run_labels(sheet, run_columns, keys)
    dose_columns = find_dose_columns(sheet.source, columns.names, options)
    if not dose_columns or not time_columns or (options.run and not run_columns):
        return labels
    records = DoseRecords.from_sheet(sheet, columns, keys, dose_columns)
    records.check_dates(labels, [name for name in columns.names if name not in time_columns], time_columns[-1])
    restart_counts = records.count_restarts(labels)
    labels = labels + np.array([f" ({count + 1})" if count else "" for count in restart_counts], dtype=object)
    records.check_occasions(labels, run_columns, allow_overlap=bool(options.run))
    if run_columns and not options.run:
        records.check_blocks(labels, run_columns)
    return labels


def detect_layout(sheet: Sheet, columns: Columns, times: np.ndarray, names: list[str], options: ReadOptions) -> Layout:
    """Return the layout of `sheet`. `names` are the candidate columns: all but the time and the spatial position."""
    keys = pd.DataFrame({"time": times})
    is_single_run = options.run == ("none",) and not columns.resolve("none")
    explicit_columns = []
    if not is_single_run:
        explicit_columns = [require_name(sheet.source, name, columns.names) for name in options.run]

    def find_run_columns(candidates: list[str], keys: pd.DataFrame) -> list[str]:
        if options.run:
            return list(dict.fromkeys(explicit_columns))
        if dose_columns := find_dose_columns(sheet.source, candidates, options):
            return _find_subject_columns(sheet, columns, candidates, keys, options, dose_columns)
        return _infer_run_columns(sheet, columns, candidates, keys, options, _find_named_run_columns(sheet, candidates))

    unassigned_names = [name for name in names if name not in explicit_columns and not is_run_name(name)]
    if long_columns := _find_long_format_columns(columns, unassigned_names, keys, options):
        series_column, value_column = long_columns
        series_labels = read_labels(sheet, series_column)
        remaining_names = [name for name in names if name not in long_columns]
        run_columns = find_run_columns(remaining_names, keys.assign(series=series_labels))
        is_requested = any(match_name(sheet.source, name, set(series_labels)) for name in options.requested_names)
        # Beside several inferred run columns, a column such as `strain` is one more factor of the design.
        is_design_factor = len(run_columns) > 1 and not all(map(is_run_name, run_columns))
        if fold_name(series_column) in _SERIES_NAMES or is_requested or not is_design_factor:
            return Layout(run_columns, series_column, value_column)
    return Layout(find_run_columns(names, keys))


def _find_long_format_columns(
    columns: Columns, names: list[str], keys: pd.DataFrame, options: ReadOptions
) -> tuple[str, str] | None:
    """Return the series column and the value column among `names`, if both are unique and neither is requested."""
    numeric_names = [name for name in names if name in columns.numeric_names]
    text_names = [name for name in names if name not in numeric_names and name in columns.column_errors]
    series_candidates = [name for name in text_names if fold_name(name) in _SERIES_NAMES]
    value_candidates = [name for name in numeric_names if fold_name(name) in _VALUE_NAMES]
    if value_candidates and not series_candidates:
        series_candidates = text_names
    if not value_candidates and keys.duplicated().any():
        value_candidates = numeric_names
    if len(series_candidates) != 1 or len(value_candidates) != 1:
        return None
    long_columns = series_candidates[0], value_candidates[0]
    referenced_names = [*options.requested_names, *(name for name, _ in options.where)]
    if any(match_name(columns.source, name, long_columns) for name in referenced_names):
        return None
    return long_columns


def _find_named_run_columns(sheet: Sheet, names: list[str]) -> list[str]:
    """Return the `names` that satisfy `is_run_name` and average at least two rows per label."""
    return [name for name in names if is_run_name(name) and 0 < 2 * sheet.cells[name].nunique() <= len(sheet.cells)]


def _find_subject_columns(
    sheet: Sheet, columns: Columns, names: list[str], keys: pd.DataFrame, options: ReadOptions, dose_columns: list[str]
) -> list[str]:
    """Return the run columns of a table of dose records: those of the subject, and of occasions that restart time."""
    records = DoseRecords.from_sheet(sheet, columns, keys, dose_columns)
    candidates = [name for name in names if not is_record_code(name) and name not in dose_columns]

    def index_runs(*label_columns: str) -> np.ndarray:
        if not label_columns:
            return np.zeros(len(keys), int)
        labels = pd.DataFrame({name: read_labels(sheet, name) for name in label_columns})
        return labels.groupby(list(label_columns)).ngroup().to_numpy()

    run_columns = _find_named_run_columns(sheet, candidates)
    # An ID that differs in every row numbers the records.
    id_columns = [name for name in find_item_columns(candidates, "ID") if not sheet.cells[name].is_unique]
    for name in id_columns:
        if not run_columns or index_runs(*run_columns, name).max() > index_runs(*run_columns).max():
            run_columns.append(name)
    for name in find_item_columns(candidates, "OCC"):
        if records.has_time_reset_between_parts(index_runs(*run_columns), index_runs(name)):
            run_columns.append(name)
    if records.has_simultaneous_doses(index_runs(*run_columns)):
        for name in sorted(candidates, key=lambda name: get_item(name) != "OCC"):
            if (
                fold_name(name) != "day"
                and (read_labels(sheet, name) != "").all()
                and records.has_restarting_parts(index_runs(*run_columns), index_runs(name))
            ):
                run_columns.append(name)

    run_index = index_runs(*run_columns)
    occasion_index = records.count_restarts(run_index) * (run_index.max() + 1) + run_index
    if records.has_repeated_samples(occasion_index) or not (id_columns or occasion_index.any()):
        row_type_columns = [
            name
            for name in candidates
            if sheet.cells[name].nunique() <= len(keys) / _MIN_ROWS_PER_RUN
            and records.is_row_type_label(read_labels(sheet, name))
        ]
        remaining_names = [name for name in candidates if name not in row_type_columns]
        run_columns = _infer_run_columns(sheet, columns, remaining_names, keys, options, run_columns)
    for name in run_columns:
        if id_columns and records.has_undosed_part(index_runs(*id_columns), index_runs(name)):
            run_flags = " ".join(f'--run "{column}"' for column in id_columns)
            raise InputError(
                f"{sheet.source}: '{name}' separates some rows of a subject from all of its doses. If they share the "
                f'doses and measure one quantity, pass {run_flags}. If they are an undosed run, add --run "{name}".'
            )
    return [name for name in names if name in run_columns]


def _infer_run_columns(
    sheet: Sheet, columns: Columns, names: list[str], keys: pd.DataFrame, options: ReadOptions, known_columns: list[str]
) -> list[str]:
    """Return `known_columns`, and the `names` that explain why `keys` repeat or why the time restarts.

    Raise InputError if it is ambiguous whether a column labels runs.
    """
    row_count, times = len(keys), keys["time"]
    cardinalities = {name: sheet.cells[name].nunique() for name in names}
    low_cardinality_names = [
        name for name in names if name not in known_columns and 1 < cardinalities[name] <= row_count / _MIN_ROWS_PER_RUN
    ]
    labels_by_name = {name: read_labels(sheet, name) for name in (*known_columns, *low_cardinality_names)}
    label_codes = pd.DataFrame({name: pd.factorize(labels)[0] for name, labels in labels_by_name.items()})
    candidates = [name for name in low_cardinality_names if (labels_by_name[name] != "").mean() > 0.5]
    categorical_names = [
        name for name in candidates if name not in columns.numeric_names or re.search(f"{_ID_SUFFIX}$", fold_name(name))
    ]
    measurements = [columns.values[name] for name in names if name in columns.values and name not in labels_by_name]
    is_reversal = find_time_reversals(times.to_numpy())

    def index_runs(*label_columns: str) -> np.ndarray:
        if not label_columns:
            return np.zeros(row_count, int)
        return label_codes.groupby(list(label_columns)).ngroup().to_numpy()

    @cache
    def count_distinct_keys(*label_columns: str) -> int:
        return row_count - int(keys.assign(run=index_runs(*label_columns)).duplicated().sum())

    def sum_durations(*label_columns: str) -> float:
        """Increases when a column separates rows that overlap in time, but not the consecutive phases of one run."""
        times_by_run = times.groupby(index_runs(*label_columns))
        return float((times_by_run.max() - times_by_run.min()).sum())

    # Add the columns that separate rows with equal or overlapping times.
    run_columns, ambiguous_columns = list(known_columns), []
    candidates_by_priority = sorted(
        candidates, key=lambda name: (-count_distinct_keys(*known_columns, name), name not in categorical_names)
    )
    for name in candidates_by_priority:
        # In shuffled rows, half of any column's changes coincide with a time reversal.
        changes_at_reversals = is_reversal[np.diff(label_codes[name]) != 0].mean() > 0.7
        if changes_at_reversals and sum_durations(*run_columns, name) > sum_durations(*run_columns):
            run_columns.append(name)
            continue
        old_key_count, new_key_count = count_distinct_keys(*run_columns), count_distinct_keys(*run_columns, name)
        is_categorical = name in categorical_names
        # A measurement differs between replicates too, but does not take each of its values at every time.
        is_factor = is_categorical or count_distinct_keys(name) > 0.8 * cardinalities[name] * count_distinct_keys()
        is_sole_label = is_categorical and not run_columns and old_key_count < new_key_count == row_count
        if (is_factor and 3 * new_key_count >= 4 * old_key_count) or is_sole_label:
            run_columns.append(name)
            ambiguous_columns.append(name)
    if count_distinct_keys(*run_columns) == row_count:  # columns that leave no duplicate key are unambiguous
        ambiguous_columns = []

    # A remaining column is ambiguous if grouping by it makes the measurements much smoother.
    run_index = index_runs(*run_columns)
    for name in candidates:
        if name in run_columns:
            continue
        split_index = index_runs(*run_columns, name)
        split_roughness = _compute_rank_differences(measurements, keys, split_index).median().sum()
        pooled_roughness = _compute_rank_differences(measurements, keys, run_index).median().sum()
        is_filter = any(match_name(sheet.source, where_name.strip(), [name]) for where_name, _ in options.where)
        is_requested = any(match_name(sheet.source, requested, [name]) for requested in options.requested_names)
        # Beside a column of labels, an input may explain the measurements without being a label itself.
        explains_measurements = 4 * split_roughness < pooled_roughness and not (run_columns and is_requested)
        # With --every the time cannot restart, so any categorical column may label runs, as may numbers in blocks.
        may_label_runs = name in categorical_names or is_filter
        is_complete = name in columns.values and np.isfinite(columns.values[name]).all()
        if is_complete and measurements and not is_requested:
            may_label_runs |= np.count_nonzero(np.diff(split_index)) == split_index.max()
        if explains_measurements or (options.every and may_label_runs and split_index.max() > run_index.max()):
            ambiguous_columns.append(name)

    if ambiguous_columns:
        run_flags = " ".join(f'--run "{name}"' for name in names if name in (*run_columns, *ambiguous_columns))
        if options.every:
            hint = f"Count the rows of each from 0 with {run_flags}, or count through all rows with --run none."
        else:
            hint = f"Keep them apart with {run_flags}, choose one with --where, or pool all rows with --run none."
        quoted_names = " and ".join(map(repr, ambiguous_columns))
        raise InputError(f"{sheet.source} may hold several experiments, told apart by {quoted_names}. {hint}")
    _check_unlabelled_runs(sheet, measurements, keys, run_index)
    return [name for name in names if name in run_columns]


def _check_unlabelled_runs(
    sheet: Sheet, measurements: list[np.ndarray], keys: pd.DataFrame, run_index: np.ndarray
) -> None:
    """Raise InputError if the time restarts within a run, unless the segments are replicates of one trajectory."""
    if keys["time"].is_monotonic_increasing:
        return
    series_index = keys.assign(time=run_index).groupby(list(keys.columns)).ngroup().to_numpy()
    order = np.argsort(series_index, kind="stable")
    is_new_series = np.diff(series_index[order]) != 0
    is_restart = find_time_reversals(keys["time"].to_numpy()[order]) & ~is_new_series
    segment_index = np.r_[0, np.cumsum(is_restart | is_new_series)][np.argsort(order)]
    is_shuffled = len(keys) <= _MIN_ROWS_PER_RUN * (segment_index.max() + 1)  # shuffled rows form short segments
    if not is_restart.any() or is_shuffled:
        return
    measurements = [values for values in measurements if np.ptp(np.diff(values)) != 0]  # excludes row numbers
    segment_roughness = _compute_rank_differences(measurements, keys, segment_index).mean()
    pooled_roughness = _compute_rank_differences(measurements, keys, run_index).mean()
    if (2 * segment_roughness < pooled_roughness).any():
        raise InputError(
            f"{sheet.source}, row {sheet.cells.index[order[1:][is_restart][0]]}: the time starts over, with other "
            "values. Label the experiments in a column named run, or pool all rows with --run none."
        )


def _compute_rank_differences(
    measurements: list[np.ndarray], keys: pd.DataFrame, run_index: np.ndarray
) -> pd.DataFrame:
    """Return the absolute change in each measurement's rank between consecutive times of each run and series.

    The shape is (row_count, len(measurements)). The changes are large if one run interleaves two trajectories.
    """
    sorted_keys = keys.assign(run=run_index).sort_values("time", kind="stable")
    series_index = sorted_keys.groupby(list(sorted_keys.columns.drop("time"))).ngroup()
    ranks = pd.DataFrame(dict(enumerate(measurements)), keys.index).rank()
    return ranks.loc[sorted_keys.index].groupby(series_index).diff().abs()
