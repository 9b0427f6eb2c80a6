"""Validation of dose records: reject, by column name, any data item that the model would ignore or misread."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.models import records
from dynamics.models.definition import Dosing, Model
from dynamics.models.records import find_column, find_columns, read_cells, read_item
from dynamics.table import Table
from dynamics.tables.cells import fold_name
from dynamics.tables.data_items import find_item_columns
from dynamics.tables.units import split_unit

MAX_REPEAT_COUNT = 10_000
_RATE_TOLERANCE = 0.02  # relative; allows for a rate or a duration that was rounded

Violation = tuple[np.ndarray, str]  # a mask of rows, and the message for the first of them


def check_records(model: Model, table: Table) -> None:
    """Raise InputError at the first row that `model` would misread."""
    column_doses = [dose for dose in model.doses if dose.column]
    if column_doses and any("times from" in step for step in table.steps):
        raise InputError(f"--since would leave out the earlier doses of {table.source}. Blank those samples instead.")
    for dose in column_doses:
        if dose.size and not read_cells(table, str(dose.column)).any():
            raise InputError(f"{table.source} has no dose under '{dose.column}'. Keep the rows that hold them.")
    for is_violated, message in _find_violations(model, table, column_doses):
        if is_violated.any():
            row = int(is_violated.argmax())
            run_name = table.run_names[table.run_index[row]]
            raise InputError(f"{table.source}, run '{run_name}' at time {table.times[row]:g}: {message}.")


def _find_violations(model: Model, table: Table, column_doses: list[Dosing]) -> Iterator[Violation]:
    # In any other table, a column such as `limit` or `compartment` is an ordinary one.
    if records.find_event_columns(model, table) or records.find_dose_rows(model, table).any():
        yield from _find_event_violations(model, table)
        yield from _find_sample_violations(model, table, ("CENS", "LIMIT", "CMT", "DVID"))
        yield from _find_ambiguous_samples(model, table)
    else:
        yield from _find_sample_violations(model, table, ("CENS", "DVID"))
    if column_doses:
        yield from _find_dose_violations(model, table, column_doses)
    for dose in column_doses:
        if dose.size:
            yield from _find_infusion_violations(model, table, dose)


def _read_codes(table: Table, column: str) -> np.ndarray:
    if column in table.column_errors:
        raise InputError(
            f"{table.source}: '{column}' holds text, but dose records need numeric codes there. "
            "Replace the text with numbers, or remove the column if the model does not need it."
        )
    return read_cells(table, column)


def _find_event_violations(model: Model, table: Table) -> Iterator[Violation]:
    for column in find_columns(model, table, "EVID"):
        is_reset = ~np.isin(_read_codes(table, column), (0, 1, 2))
        yield is_reset, f"{column} is neither 0, 1 nor 2, and resets are not supported. Give each occasion its own ID"
    for column in find_columns(model, table, "CMT"):
        is_negative = _read_codes(table, column) < 0
        yield is_negative, f"a negative {column}, which turns a compartment off, is not supported. Delete the row"
    for column in find_columns(model, table, "IGNORE"):
        is_flagged = _read_codes(table, column) != 0
        yield is_flagged, f"{column} flags this row. Leave it out with --where {column}=0, or remove the column"
    for column in find_columns(model, table, "CONTROL"):
        yield _read_codes(table, column) != 0, f"NONMEM's data item {column} is not supported. Remove or rename it"
    for column in table.column_errors:
        if fold_name(column) == "c" and not table.get_censored_column(column):
            table.column(column)  # raises at a mark that is not a recognised comment


def _find_sample_violations(model: Model, table: Table, items: tuple[str, ...]) -> Iterator[Violation]:
    item_by_column = {column: item for item in items for column in find_columns(model, table, item)}
    for (column, item), table_side in product(item_by_column.items(), records.list_table_sides(model, table)):
        is_measured = records.find_measured_rows(model, table, table_side)
        if item == "CENS":
            with_limits = table.get_censored_column(table_side)
            is_plain = is_measured & ~with_limits[1] if with_limits else is_measured
            is_censored = is_plain & (_read_codes(table, column) != 0)
            yield is_censored, f"{column} is not read. Write a value below a limit as <0.5, and remove the column"
        elif item == "LIMIT":
            has_limit = is_measured & ~np.isnan(table.column(column))
            yield has_limit, f"{column}, which bounds a measurement, is not supported. Remove or rename the column"
        elif column in table.values or column in table.names:  # otherwise it is text that --where has resolved
            codes = _read_codes(table, column)
            is_other_endpoint = is_measured & (codes != codes[is_measured.argmax()])
            yield is_other_endpoint, f"{table_side} holds several quantities, by {column}. Give each its own column"


def _find_ambiguous_samples(model: Model, table: Table) -> Iterator[Violation]:
    """Without EVID and MDV, NONMEM ignores the DV of a dose row, whereas Monolix takes it as a measurement."""
    if records.find_event_columns(model, table):
        return
    for table_side in records.list_table_sides(model, table):
        for column in find_item_columns(records.find_source_columns(table, table_side), "DV"):
            yield (
                records.find_measured_rows(model, table, table_side) & records.find_dose_rows(model, table),
                f"this dose row has a value under {column}. Add a column MDV: 1 to ignore a value, 0 to use it",
            )


def _find_dose_violations(model: Model, table: Table, doses: list[Dosing]) -> Iterator[Violation]:
    amounts = np.column_stack([table.column(str(dose.column)) for dose in doses])
    is_dose = np.nan_to_num(amounts).any(axis=1)
    amount_name = " or ".join(dict.fromkeys(str(dose.column) for dose in doses))
    for column in find_columns(model, table, "SS"):
        yield (
            _read_codes(table, column) != 0,
            f"doses at steady state ({column}) are not supported. List the earlier doses, with ADDL and II",
        )
    if event_column := find_column(model, table, "EVID"):
        is_dose_event = read_cells(table, event_column) == 1
        is_blank = np.isnan(amounts).all(axis=1)
        yield is_dose_event & is_blank, f"{event_column} is 1, but {amount_name} is blank. Give the amount"
        is_unmarked = records.find_dose_rows(model, table) & is_dose & ~is_dose_event
        yield is_unmarked, f"{amount_name} is given, but {event_column} is not 1. Correct one of them"
    if records.has_amount_records(model):
        for column in find_columns(model, table, "AMT"):
            is_unused = (read_cells(table, column) != 0) & ~is_dose
            yield is_unused, f"no [[doses]] takes this row's {column}. Add one, or remove the column"
    if repeat_column := find_column(model, table, "ADDL"):
        repeat_counts = read_cells(table, repeat_column)
        is_valid = np.isin(repeat_counts, np.arange(MAX_REPEAT_COUNT + 1)) & (read_item(model, table, "II") > 0)
        yield (
            (repeat_counts != 0) & ~is_valid,
            f"{repeat_column} must be a whole number up to {MAX_REPEAT_COUNT:,}, with a positive II",
        )
    yield from _find_route_violations(model, table, doses)
    yield from _find_duplicate_doses(model, table, doses)


def _find_route_violations(model: Model, table: Table, doses: list[Dosing]) -> Iterator[Violation]:
    """Every dose row must belong to an entry of [[doses]], and each entry to one CMT and one ADM."""
    selections = [records.select_dose_rows(model, table, dose) for dose in doses]
    is_selected = np.any(selections, axis=0)
    for item in ("CMT", "ADM"):
        if (column := find_column(model, table, item)) is None:
            continue
        codes = _read_codes(table, column)
        message = f"no [[doses]] names this row's {column}. Add one for each value, with its state and {item.lower()}"
        for dose, selection in zip(doses, selections, strict=True):
            yield selection & (codes != codes[selection.argmax()]), message
            if (dose.compartment if item == "CMT" else dose.administration) is not None:
                yield (read_cells(table, str(dose.column)) != 0) & ~is_selected, message


def _find_duplicate_doses(model: Model, table: Table, doses: list[Dosing]) -> Iterator[Violation]:
    """Equal doses at one time add up, unless they could belong to subjects that the table does not tell apart."""
    may_pool_subjects = np.full(len(table.times), table.run_name is None)
    for table_side in records.list_table_sides(model, table):
        is_measured = records.find_measured_rows(model, table, table_side)
        samples = pd.DataFrame({"run": table.run_index, "time": table.times})[is_measured]
        may_pool_subjects |= np.isin(table.run_index, samples["run"][samples.duplicated()])
    for dose in doses:
        if dose.size:
            dose_records = records.read_dose_records(model, table, dose)
            keys = np.c_[table.run_index, table.times, dose_records.amounts, dose_records.durations]
            yield (
                may_pool_subjects & (dose_records.amounts != 0) & pd.DataFrame(keys).duplicated().to_numpy(),
                "this dose is listed twice. Add the amounts up, or give each subject and occasion its own ID",
            )


def _find_infusion_violations(model: Model, table: Table, dose: Dosing) -> Iterator[Violation]:
    is_selected = records.select_dose_rows(model, table, dose)
    dose_records = records.read_dose_records(model, table, dose)
    rates, durations = records.read_rates_and_durations(model, table, dose)
    is_explicit = bool(dose.rate or dose.duration)
    named_columns = {
        table.resolve(source)
        for other in model.doses
        for source in (other.rate, other.duration)
        if isinstance(source, str)
    }
    for item, option, exponent in (("RATE", "rate", -1), ("DUR", "duration", 1)):
        for column in find_columns(model, table, item):
            cells = read_cells(table, column)
            # RATE = -1 asks for the model's rate, and RATE = -2 for its duration.
            is_supplied = ((cells == -1) & (rates > 0)) | ((cells == -2) & (durations > 0))
            yield (
                is_selected & (cells < 0) & ~is_supplied,
                f"a {column} of -1 or -2, which asks for a fitted one, is not supported. Give the {option}",
            )
            if column in named_columns:
                continue
            # `rate` and `duration` are ordinary words, which may name a covariate.
            if fold_name(split_unit(column)[0]) == option and not is_explicit:
                yield (
                    (cells != 0) & ~records.find_dose_rows(model, table),
                    f"{column} has a value in a row with no dose. If it is the infusions' {option}, "
                    f'add {option} = "{column}" to [[doses]]. If not, rename it',
                )
            values = records.read_timing(table, column, exponent)
            implied = values if item == "DUR" else dose_records.amounts / np.where(values > 0, values, 1.0)
            yield (
                is_selected & (cells > 0) & ~np.isclose(implied, dose_records.durations, rtol=_RATE_TOLERANCE, atol=0),
                f"{column} contradicts the rate or duration that is given elsewhere. Keep one of them",
            )
    is_negative = (dose_records.durations < 0) | ((rates < 0) & isinstance(dose.rate, str))
    yield is_selected & is_negative, "the infusion has a negative amount, rate or duration"
