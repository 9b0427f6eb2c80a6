"""The options of a simulation, validated and converted to the model's terms: its times and its changes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import InputError, add_error_prefix, suggest_name
from dynamics.expressions import parse_formula
from dynamics.results.document import list_dose_inputs, read_dose_factors
from dynamics.results.record import Data, Record
from dynamics.results.system import Dose, System, SystemRun, Tabulated
from dynamics.simulation import Changes
from dynamics.table import Table
from dynamics.tables.columns import match_name
from dynamics.tables.dates import compute_elapsed_days, convert_days
from pipelines.text.findings import format_time

MAX_TIME_COUNT = 1_000_000
DEFAULT_INTERVAL_COUNT = 200


def _find_identifier(result: Record, name: str, identifiers: Collection[str], kind: str) -> str:
    """Return the one of `identifiers` that the user means by `name`. `kind` describes them in an error message."""
    by_user_name = {result.get_user_name(identifier): identifier for identifier in identifiers}
    if name not in identifiers and not result.model:  # with no model, the names are a table's columns
        name = match_name(result.data.source, str(name), by_user_name) or name
    if name not in (*by_user_name, *identifiers):
        choices = f" There are: {', '.join(by_user_name)}." if by_user_name else ""
        raise InputError(f"There is no {kind} {name!r}.{suggest_name(str(name), by_user_name) or choices}")
    return by_user_name.get(name, name)


def _parse_number(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise InputError(f"{value!r} is not a finite number. Write it like 1.5 or 2e-3.")


def _parse_time(data: Data, when: Any) -> float:
    """Return the model time of `when`: a number, or a date if the table had dates."""
    try:
        return _parse_number(None if isinstance(when, np.datetime64) else when)
    except InputError:
        if data.origin is None:
            raise
    return compute_elapsed_days(data.origin, when, data.zone)


def parse_times(data: Data, times: Iterable[Any]) -> np.ndarray:
    given = np.atleast_1d(np.asarray(times))
    grid = given.astype(float) if given.dtype.kind in "iuf" else np.array([_parse_time(data, when) for when in given])
    if (
        grid.ndim != 1
        or not 0 < len(grid) <= MAX_TIME_COUNT
        or not np.isfinite(grid).all()
        or (np.diff(grid) <= 0).any()
    ):
        raise InputError(f"The times must be finite and ascending, without repeats, and at most {MAX_TIME_COUNT:,}.")
    return grid


def build_time_grid(result: Record, run: SystemRun, since: Any, until: Any, step: float | None) -> np.ndarray:
    """Return equally spaced times. `since` and `until` default to the ends of `run`, and "+N" counts from its end."""
    data = result.data
    first = run.start if since is None else _parse_time(data, since)
    if until is not None and str(until).startswith("+"):
        last = max(run.end, first) + _parse_number(until)
    else:
        last = run.end if until is None else _parse_time(data, until)
    if last <= first:
        raise InputError(f"The simulation would begin at {format_time(data, first)}, so give a later --until.")
    if step is None:
        assert data.times is not None and result.system is not None
        counts = [series.data for name, series in result.measurements.items() if result.system.is_counted(name)]
        spacings = np.diff(data.times[np.isfinite(counts[0])] if counts else data.times)
        step = float(np.median(spacings[spacings > 0])) if (spacings > 0).any() else last - first
        interval_count = (last - first) / step
        # Dates and counts per interval keep the table's spacing.
        if not (result.system.counters or (data.origin and 10 <= interval_count <= 5000)):
            interval_count = np.clip(interval_count, DEFAULT_INTERVAL_COUNT, 10 * DEFAULT_INTERVAL_COUNT)
            return np.linspace(first, last, int(interval_count) + 1)
    if not _parse_number(step) > 0 or (last - first) / step >= MAX_TIME_COUNT:
        raise InputError(f"The step must be positive, and give at most {MAX_TIME_COUNT:,} times, but it is {step:g}.")
    return np.minimum(first + step * np.arange(math.floor((last - first) / step + 1e-9) + 1), last)


def list_settable_names(system: System, run: SystemRun) -> list[str]:
    """Return the identifiers of the parameters and inputs that a simulation may replace."""
    names = [*system.constants, *system.known, *system.curves, *run.inputs]
    return [name for name in names if not (system.form and name.startswith("_"))]


def build_changes(
    result: Record,
    system: System,
    run: SystemRun,
    begin: float,
    start: Mapping[str, float],
    parameters: Mapping[str, float | str],
    inputs: Table | None,
    doses: Iterable[tuple[str, Any, float]] | None,
) -> Changes:
    """Return the changes from the time `begin` on. The last four arguments are those of `simulate`."""
    if begin < run.start and not start:
        raise InputError(f"The run starts at {format_time(result.data, run.start)}. To begin earlier, give a start.")
    states = {
        _find_identifier(result, name, system.slopes, "state"): _parse_number(value) for name, value in start.items()
    }
    new_inputs = {} if inputs is None else _read_inputs(result, run, inputs)
    start_resets, new_doses = system.find_start_resets(run), None
    if doses is not None:
        # Resets at the start belong to the initial condition. Infusions are inputs, and end with the other doses.
        new_doses = (*start_resets, *_build_doses(result, system, begin, doses))
        zero = Tabulated(np.array([begin]), np.zeros(1), "hold")
        new_inputs = dict.fromkeys(list_dose_inputs(result, run), zero) | new_inputs
    overridden = [dose for dose in start_resets if dose.time == begin and dose.state in states]
    if overridden:
        new_doses = tuple(dose for dose in new_doses or system.doses if dose not in overridden)
    formulas, settable_names = {}, list_settable_names(system, run)
    for name, value in parameters.items():
        identifier = _find_identifier(result, name, settable_names, "parameter or input")
        formulas[identifier] = parse_formula(str(value), ())
    return Changes(states, formulas, new_inputs, new_doses)


def _build_doses(
    result: Record, system: System, begin: float, requests: Iterable[tuple[str, Any, float]]
) -> Iterator[Dose]:
    """Yield a bolus for each (target, time, amount). A target is STATE, or STATE#N for the Nth [[doses]] entry."""
    factors_by_state = read_dose_factors(result)
    state_names = [result.get_user_name(state) for state in system.slopes]
    for target, when, amount in requests:
        if (time := _parse_time(result.data, when)) < begin:
            raise InputError(
                f"The dose at {when} comes before the simulation begins, at {format_time(result.data, begin)}."
            )
        numbered = None if target in state_names else re.fullmatch(r"(.+)#(\d{1,9})", str(target))
        state = _find_identifier(result, numbered[1] if numbered else target, system.slopes, "state")
        name = result.get_user_name(state)
        factor = _select_factor(name, factors_by_state.get(name, {}), int(numbered[2]) if numbered else None)
        yield Dose(state, time, factor * sp.Float(_parse_number(amount)))


def _select_factor(state_name: str, factors: Mapping[int, sp.Expr], entry_number: int | None) -> sp.Expr:
    """Return the factor for a new dose. `factors` are those of the state's [[doses]] entries, by entry number."""
    if entry_number is not None and entry_number in factors:
        return factors[entry_number]
    if entry_number is None and len(set(factors.values())) <= 1:
        return next(iter(factors.values()), sp.S.One)
    choices = " or ".join(f"{state_name}#{number} (factor {factor})" for number, factor in factors.items())
    if entry_number is None:
        raise InputError(f"The [[doses]] into {state_name} have different factors. Give the dose's state as {choices}.")
    raise InputError(f"[[doses]] {entry_number} is not a dose into {state_name}. Write {choices or state_name}.")


def _read_inputs(result: Record, run: SystemRun, table: Table) -> dict[str, Tabulated]:
    """Return the run's inputs up to the first row of the new `table`, and the table's values from there on."""
    data = result.data
    if len(table.run_names) > 1:
        raise InputError(f"{table.source} holds several runs. Give the inputs of one, or choose it with --where.")
    times = table.times
    if table.origin is not None:
        if data.origin is None:
            raise InputError(f"{table.source} has dates, but the fitted table's times are numbers. Give numbers.")
        with add_error_prefix(table.source):
            times = convert_days(times, table.origin, table.zone, data.origin, data.zone)
    declared = (result.model or {}).get("inputs", {})
    inputs = {}
    for identifier, fitted in run.inputs.items():
        name = result.get_user_name(identifier)
        entry = declared.get(name, name)
        declared_column = entry.get("column", name) if isinstance(entry, dict) else entry
        column = table.resolve(str(declared_column)) or table.resolve(name)
        if column and (is_filled := ~np.isnan(table.column(column))).any():
            inputs[identifier] = fitted.with_later_values(times[is_filled], table.column(column)[is_filled])
    if not inputs:
        expected = ", ".join(map(result.get_user_name, run.inputs)) or "it has none"
        raise InputError(f"{table.source} has no column for an input of the model ({expected}).")
    return inputs
