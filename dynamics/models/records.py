"""A table's dose records, as NONMEM, Monolix and rxode2 define them: which rows are doses, and which are samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dynamics.errors import InputError
from dynamics.expressions import find_names
from dynamics.models.definition import Dosing, Model
from dynamics.tables import units

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.table import Table

_TIME_OF_DAY_UNITS = {"last field of a:bb": "min"}  # by Table.time_unit
_MISSING_VALUE_CODES = (99, 999, 9999, 99999)  # of either sign
_EVENT_CODES = (0, 1, 2, 3, 4, 5, 6, 7, 100, 101)  # the values of EVID and MDV


@dataclass(frozen=True)
class DoseRecords:
    """The doses of one [[doses]] entry, with a value for each row of the table. Times are in the table's unit."""

    amounts: np.ndarray  # 0 in the rows that are not its doses
    durations: np.ndarray  # before `factor` is applied; 0 for a bolus
    has_rate: np.ndarray  # whether the duration was computed from a given rate
    repeat_counts: np.ndarray
    intervals: np.ndarray


def find_source_columns(table: Table, table_side: str) -> list[str]:
    """Return the columns that `table_side`, a column or a formula of columns, reads."""
    if column := table.resolve(table_side):
        return [column]
    return [column for name in find_names(table_side) if (column := table.resolve(name))]


def list_table_sides(model: Model, table: Table) -> list[str]:
    """Return the table side of each [observe] entry, and the column of each other state that has one."""
    observed = {observation.model_side for observation in model.observe.values()}
    unlisted = [state for state in model.states if state not in map(str, observed) and state not in model.counters]
    columns = [column for state in unlisted if (column := table.resolve(model.symbols[state]))]
    return [*(observation.table_side for observation in model.observe.values()), *columns]


def has_amount_records(model: Model) -> bool:
    return any(dose.size for dose in model.doses)


def find_columns(model: Model, table: Table, item: str) -> list[str]:
    """Return the table's columns for a data `item`, except those to which the model gives another meaning."""
    from dynamics.tables.data_items import find_item_columns  # loads pandas

    columns = find_item_columns([*table.values, *table.column_errors], item)
    columns = [column for column in columns if column not in table.uninformative_items]
    if not columns:
        return []
    used_columns = {column for side in list_table_sides(model, table) for column in find_source_columns(table, side)}
    inputs = {table.resolve(spec.column) for spec in model.inputs.values() if spec.of_dose is None}
    for column in columns:
        if column not in inputs or item in ("EVID", "MDV", "DVID", "CMT"):
            continue
        if item in ("RATE", "DUR"):  # an input that has values between the doses is a covariate
            is_used = read_cells(table, column)[~_find_model_dose_rows(model, table)].any()
        else:
            is_used = item in ("AMT", "LIMIT", "CONTROL") or not has_amount_records(model)
        if is_used:
            used_columns.add(column)
    return [column for column in columns if column not in used_columns]


def read_cells(table: Table, column: str) -> np.ndarray:
    """Return a column's numbers, with 0 where it is blank."""
    return np.nan_to_num(table.column(column))


def find_column(model: Model, table: Table, item: str) -> str | None:
    """Return the one column of a data `item`, if any."""
    columns = find_columns(model, table, item)
    for column in columns[1:]:
        if not np.array_equal(read_cells(table, column), read_cells(table, columns[0])):
            raise InputError(f"{table.source}: '{columns[0]}' and '{column}' both mean {item}. Remove one of them.")
    return columns[0] if columns else None


def read_item(model: Model, table: Table, item: str) -> np.ndarray:
    """Return a data `item` for each row, with 0 where it is blank or absent."""
    column = find_column(model, table, item)
    return read_cells(table, column) if column else np.zeros(len(table.times))


def _find_model_dose_rows(model: Model, table: Table) -> np.ndarray:
    is_dose = np.zeros(len(table.times), bool)
    for dose in model.doses:
        if dose.column and dose.size:
            is_dose |= read_cells(table, dose.column) != 0
    return is_dose


def find_dose_rows(model: Model, table: Table) -> np.ndarray:
    """Return a mask of the rows with an amount in the model's dose columns or, if it has none, under AMT."""
    if has_amount_records(model):
        return _find_model_dose_rows(model, table)
    is_dose = np.zeros(len(table.times), bool)
    for column in find_columns(model, table, "AMT"):
        if column in table.values and not read_cells(table, column).all():  # in every row, it is a covariate
            is_dose |= read_cells(table, column) != 0
    return is_dose


def find_event_columns(model: Model, table: Table) -> list[str]:
    """Return the EVID and MDV columns. Without dose records, they must hold only those items' codes."""
    if has_amount_records(model):
        return [*find_columns(model, table, "EVID"), *find_columns(model, table, "MDV")]
    from dynamics.tables.data_items import find_item_columns  # loads pandas

    columns = find_item_columns(table.values, "EVID", "MDV")
    return [column for column in columns if np.isin(read_cells(table, column), _EVENT_CODES).all()]


def find_placeholder_rows(model: Model, table: Table, table_side: str) -> np.ndarray:
    """Return a mask of the rows in which `table_side`, a column or a formula of columns, is only a placeholder.

    EVID and MDV decide. Without them, a dose row's value is a placeholder if it is 0, or a missing-value code.
    """
    columns = find_source_columns(table, table_side)
    is_placeholder = np.zeros(len(table.times), bool)
    event_columns = [column for column in find_event_columns(model, table) if column not in columns]
    for column in event_columns:
        is_placeholder |= read_cells(table, column) != 0
    is_dose = find_dose_rows(model, table) & ~is_placeholder
    if not is_dose.any():
        return is_placeholder
    for column in columns:
        values = table.get_values_or_limits(column)
        changes_within_run = ((np.diff(values) != 0) & (np.diff(table.run_index) == 0)).any()
        if len(columns) > 1 and not changes_within_run:  # a covariate, as in DV/WT
            continue
        is_placeholder |= is_dose & ((values == 0) | _has_missing_value_code(column, values, is_dose))
    return is_placeholder


def _has_missing_value_code(column: str, values: np.ndarray, is_dose: np.ndarray) -> bool:
    """Return whether all dose rows share a value that cannot be a measurement, unlike a baseline of 100."""
    from dynamics.tables.data_items import get_item  # loads pandas

    dose_values, samples = values[is_dose & ~np.isnan(values)], values[~is_dose & ~np.isnan(values)]
    if len(dose_values) < 2 or np.ptp(dose_values) > 0 or dose_values[0] in samples or not len(samples):
        return False
    code = dose_values[0]
    if get_item(column) == "DV":  # NONMEM ignores whatever a dose row has there
        return True
    is_outlier = max(samples.min() - code, code - samples.max()) > np.ptp(samples)
    is_impossible = code <= -1 and code % 1 == 0 and samples.min() >= 0
    return bool(is_impossible or (is_outlier and abs(code) in _MISSING_VALUE_CODES))


def find_ignored_codes(model: Model, table: Table, table_side: str) -> dict[str, float]:
    """Return the non-zero value, by column, that dose rows hold and that is ignored though no EVID or MDV says so."""
    is_dose = find_dose_rows(model, table)
    for column in find_event_columns(model, table):
        is_dose &= read_cells(table, column) == 0
    if not is_dose.any():
        return {}
    codes = {}
    for column in find_source_columns(table, table_side):
        values = table.get_values_or_limits(column)
        if _has_missing_value_code(column, values, is_dose) and (code := np.nanmax(values[is_dose])):
            codes[column] = float(code)
    return codes


def find_measured_rows(model: Model, table: Table, table_side: str) -> np.ndarray:
    """Return a mask of the rows in which `table_side` is a measurement."""
    is_measured = ~find_placeholder_rows(model, table, table_side)
    for column in find_source_columns(table, table_side):
        is_measured &= ~np.isnan(table.get_values_or_limits(column))
    return is_measured


def find_sample_rows(model: Model, table: Table) -> np.ndarray:
    """Return a mask of the rows that hold any measurement."""
    is_sample = np.zeros(len(table.times), bool)
    for table_side in list_table_sides(model, table):
        is_sample |= find_measured_rows(model, table, table_side)
    return is_sample


def select_dose_rows(model: Model, table: Table, dose: Dosing) -> np.ndarray:
    """Return a mask of the rows that are doses of the entry `dose`, which has a column."""
    is_selected = read_cells(table, str(dose.column)) != 0
    for item, code in (("CMT", dose.compartment), ("ADM", dose.administration)):
        if code is not None:
            is_selected &= read_cells(table, find_column(model, table, item) or item) == code
    return is_selected


def read_rates_and_durations(model: Model, table: Table, dose: Dosing) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rate and duration in the table's time unit, from `dose` or else from RATE and DUR."""
    if dose.size and not (dose.rate or dose.duration):
        rate_source: float | str | None = find_column(model, table, "RATE")
        duration_source: float | str | None = find_column(model, table, "DUR")
    else:
        rate_source, duration_source = dose.rate, dose.duration
    if isinstance(rate_source, str) and (read_cells(table, rate_source) > 0).any():
        _check_amount_units(table, str(dose.column), rate_source)
    return read_timing(table, rate_source, exponent=-1), read_timing(table, duration_source)


def read_dose_records(model: Model, table: Table, dose: Dosing) -> DoseRecords:
    is_selected = select_dose_rows(model, table, dose)
    amounts = read_cells(table, str(dose.column)) * is_selected
    rates, durations = read_rates_and_durations(model, table, dose)
    has_rate = is_selected & (rates > 0)
    durations = np.divide(amounts, rates, out=durations * is_selected, where=has_rate)
    repeat_counts = (read_item(model, table, "ADDL") * is_selected).astype(int)
    interval_column = find_column(model, table, "II") if repeat_counts.any() else None
    return DoseRecords(amounts, durations, has_rate, repeat_counts, read_timing(table, interval_column))


def read_timing(table: Table, source: float | str | None, exponent: int = 1) -> np.ndarray:
    """Return a number or a column of durations (`exponent` 1) or rates (-1) for each row, in the table's time unit."""
    if not isinstance(source, str):
        return np.full(len(table.times), source or 0.0)
    cells = read_cells(table, source)
    if not (cells > 0).any():
        return cells
    ratio = _compute_unit_ratio(table, table.resolve(source) or source, is_rate=exponent < 0)
    return np.asarray(cells * ratio**exponent)


def _compute_unit_ratio(table: Table, column: str, *, is_rate: bool) -> float:
    """Return the time unit of `column` over the table's. With dates or times of day, data items are in hours."""
    from dynamics.tables.data_items import get_item  # loads pandas

    table_unit = _TIME_OF_DAY_UNITS.get(table.time_unit, table.time_unit) or units.find_time_column_unit(
        table.time_name
    )
    stem, unit_text = units.split_unit(column)
    example = f"'{stem} (mg/h)'" if is_rate else f"'{stem} (h)'"
    if not unit_text:
        if not (table_unit and table.time_unit and get_item(column)):
            return 1.0
        if table.origin is not None and table.origin == table.origin.normalize() and not (table.times % 1).any():
            raise InputError(
                f"{table.source}: the dates have no time of day, so '{column}' could count hours or days. "
                f"Put the unit in its name, as in {example}."
            )
        return units.SECONDS_PER_UNIT["h"] / units.SECONDS_PER_UNIT[table_unit]

    time_text = units.split_rate_unit(unit_text)[1] if is_rate else unit_text
    column_unit = units.parse_time_unit(time_text)
    if time_text == units.split_unit(table.time_name)[1] and not table.time_unit:
        return 1.0
    if column_unit and not table_unit:
        raise InputError(
            f"{table.source}: '{column}' has a time unit, but '{table.time_name}' has none that it can be converted "
            f"to. Put the unit in that name too, as in '{units.split_unit(table.time_name)[0]} ({column_unit})'."
        )
    if column_unit and column_unit == table_unit:
        return 1.0
    if column_unit not in units.SECONDS_PER_UNIT or table_unit not in units.SECONDS_PER_UNIT:
        raise InputError(
            f"{table.source}: the unit of '{column}' cannot be converted to that of '{table.time_name}'. "
            f"Give both in one unit, or in {', '.join(units.SECONDS_PER_UNIT)}, as in {example}."
        )
    return units.SECONDS_PER_UNIT[column_unit] / units.SECONDS_PER_UNIT[table_unit]


def _check_amount_units(table: Table, amount_column: str, rate_column: str) -> None:
    """Raise InputError if the two names state different units of amount, as `AMT (mg)` and `RATE (mL/h)` do."""
    amount_column, rate_column = (table.resolve(name) or name for name in (amount_column, rate_column))
    amount_unit = units.normalize_amount_unit(units.split_unit(amount_column)[1])
    rate_unit = units.normalize_amount_unit(units.split_rate_unit(units.split_unit(rate_column)[1])[0])
    if amount_unit and rate_unit and amount_unit != rate_unit:
        raise InputError(
            f"{table.source}: '{rate_column}' and '{amount_column}' have different units of amount. Use one in both."
        )
