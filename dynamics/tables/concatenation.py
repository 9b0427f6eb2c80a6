"""Concatenate several tables into one, in which each keeps its own runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.cells import fold_name
from dynamics.tables.dates import compute_elapsed_days, merge_zones, round_days
from dynamics.tables.sheet import check_size
from dynamics.tables.time_series import Table


def concatenate_tables(tables: list[Table], labels: list[str]) -> Table:
    """Return the rows of all `tables` on a common time axis. Each of `labels` names or prefixes one table's runs."""
    first_table = tables[0]
    check_size("The list of tables", sum(len(table.times) for table in tables), 0)
    for table in tables:
        if table.time_unit != first_table.time_unit or _has_conflicting_units(first_table.time_name, table.time_name):
            raise InputError(
                f"{first_table.source} and {table.source} count time differently. Use the same unit in both."
            )
    canonical_names = _map_canonical_names(tables)
    values, errors, censored_values = _concatenate_columns(tables, canonical_names)

    origin = min((table.origin for table in tables if table.origin is not None), default=None)
    times = np.concatenate(
        [table.times - compute_elapsed_days(table.origin, origin) if table.origin else table.times for table in tables]
    )
    informative_names = {
        canonical_names[name]
        for table in tables
        for name in (*table.values, *table.column_errors)
        if name not in table.uninformative_items
    }
    dropped_changes = [
        (canonical_names.get(name, name), location)
        for table in tables
        for name, location in table.dropped_input_changes.items()
    ]
    run_offsets = np.cumsum([0, *(len(table.run_names) for table in tables[:-1])])
    return replace(
        first_table,
        source=f"{first_table.source} and {len(tables) - 1} more",
        names=tuple(dict.fromkeys(canonical_names[name] for table in tables for name in table.names)),
        numeric_names=tuple(dict.fromkeys(canonical_names[name] for table in tables for name in table.numeric_names)),
        values=values,
        column_errors=errors,
        censored_values=censored_values,
        dropped_input_changes=dict(sorted(dropped_changes)),  # sorted, so that a location overrides ""
        steps=tuple(dict.fromkeys(step for table in tables for step in table.steps)),
        uninformative_items=frozenset(canonical_names.values()) - informative_names,
        times=times if origin is None else round_days(times),
        origin=origin,
        zone=merge_zones([(table.source, table.zone) for table in tables]),
        run_name=first_table.run_name or "run",
        run_index=np.concatenate([table.run_index + offset for table, offset in zip(tables, run_offsets, strict=True)]),
        run_names=tuple(
            f"{label}/{name}" if len(table.run_names) > 1 else label
            for table, label in zip(tables, labels, strict=True)
            for name in table.run_names
        ),
    )


def _concatenate_columns(
    tables: list[Table], canonical_names: dict[str, str]
) -> tuple[dict[str, np.ndarray], dict[str, str], dict[str, np.ndarray]]:
    """Return the values, the error messages and the censored values of the concatenated table, by canonical name.

    A column that is censored in one table may be uncensored or absent in another.
    """

    def build_frame(get_columns: Callable[[Table], Mapping[str, np.ndarray]]) -> pd.DataFrame:
        frames = (pd.DataFrame(get_columns(table), range(len(table.times))) for table in tables)
        return pd.concat(frame.rename(columns=canonical_names) for frame in frames)

    numbers = build_frame(
        lambda table: {**table.values, **{name: column[:, 0] for name, column in table.censored_values.items()}}
    )
    is_censored = build_frame(lambda table: {name: column[:, 1] for name, column in table.censored_values.items()})
    is_censored = is_censored.fillna(0)

    # The earliest table's error is reported, and an invalid cell has priority over a censored one.
    errors, invalid_cell_errors = {}, {}
    for table in reversed(tables):
        for name, message in table.column_errors.items():
            errors[canonical_names[name]] = message
            if name not in table.censored_values:
                invalid_cell_errors[canonical_names[name]] = message
    values = {name: numbers[name].to_numpy(float) for name in numbers.columns if name not in errors}
    censored_values = {
        name: np.column_stack([numbers[name], is_censored[name]])
        for name in is_censored.columns
        if name not in invalid_cell_errors
    }
    return values, errors | invalid_cell_errors, censored_values


def _has_conflicting_units(*column_names: str) -> bool:
    """Return whether `column_names` state more than one unit in brackets."""
    units = {fold_name(name, keep_unit=True).removeprefix(fold_name(name))[1:-1] for name in column_names}
    return len(units - {""}) > 1


def _map_canonical_names(tables: list[Table]) -> dict[str, str]:
    """Map each column name to its name in the first table that has it, in any letter case, with or without a unit."""
    canonical_names: dict[str, str] = {}
    for table in tables:
        table_names = [*table.values, *table.column_errors]
        for name in table_names:
            if name in canonical_names:
                continue
            assigned_names = {canonical_names.get(table_name) for table_name in table_names}
            matches = [
                earlier_name
                for earlier_name, canonical_name in canonical_names.items()
                if canonical_name not in assigned_names and fold_name(earlier_name) == fold_name(name)
            ]
            same_unit_matches = [
                match for match in matches if fold_name(match, keep_unit=True) == fold_name(name, keep_unit=True)
            ]
            if matches and not same_unit_matches and _has_conflicting_units(name, *matches):
                raise InputError(
                    f"{table.source} has the column {name!r}, but an earlier table has {matches[-1]!r}. "
                    "Use one unit in all tables, or different names."
                )
            canonical_names[name] = canonical_names[(same_unit_matches or matches)[0]] if matches else name
    return canonical_names
