"""A discovery or a distillation as the record that every job gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict

import numpy as np
import sympy as sp

from discover.results import Discovery, Distillation, Law
from dynamics.expressions import make_safe_names
from dynamics.results.record import (
    Data,
    Evidence,
    Measurement,
    Parameter,
    Record,
    Run,
    build_constant,
    build_misfit,
    to_finite_or_none,
)
from dynamics.simulation import SimulationError
from dynamics.statistics.estimates import Band
from dynamics.statistics.metrics import compute_errors
from dynamics.table import Table

_PLOT_POINTS = 4000  # over all runs


def build_discovery_record(result: Discovery) -> Record:
    table, names = result.table, result.names
    predicted = np.full(result.states.shape, np.nan)
    runs, notes = [], list(result.notes)
    for index, run_name in enumerate(table.run_names):
        rows = np.flatnonzero(table.run_index == index)
        start, sampled = result.states[rows[0]], table.times[rows]
        grid = np.linspace(sampled[0], sampled[-1], max(_PLOT_POINTS // len(table.run_names), 100))
        times = np.union1d(grid, sampled)
        try:
            trajectory = result.simulate(start, times, run=index)
        except SimulationError as error:
            trajectory = np.full((len(times), len(names)), np.nan)
            notes.append(f"The equations cannot be integrated over run {run_name}. {error}")
        predicted[rows] = trajectory[np.searchsorted(times, sampled)]
        states = dict(zip(names, trajectory[np.searchsorted(times, grid)].T, strict=True))
        starts = {name: Parameter(float(value)) for name, value in zip(names, start, strict=True)}
        runs.append(Run(run_name, grid, starts, states, states))
    blank = np.full(len(result.states), np.nan)
    return Record(
        kind="discover",
        status=result.status,
        notes=tuple(notes),
        symbols=_list_symbols(result.symbols, result.laws.values()),
        equations=result.equations,
        evidence={name: _build_evidence(law) for name, law in result.laws.items()},
        reactions=result.reactions,
        rival_systems=result.rivals,
        conserved=result.conserved,
        next_start=result.next_start,
        network_error=to_finite_or_none(result.network.error) if result.network else None,
        data=Data.from_table(table, [name for name in result.symbols if name in result.noise or name not in names]),
        measurements={
            name: Measurement(
                label=name,
                data=table.column(name),
                predicted=column,
                errors=build_misfit(compute_errors(column, _get_uncensored_values(table, name))),
                noise={kind: to_finite_or_none(level) for kind, level in asdict(result.noise[name]).items()},
            )
            for name, column in zip(result.noise, predicted.T, strict=False)
        },
        curves={name: Band(column, blank, blank) for name, column in zip(names, result.states.T, strict=True)},
        runs=tuple(runs),
        system=result.system,
        networks={"slopes": result.network.to_dict()} if result.network else {},
    )


def build_distillation_record(result: Distillation, data: Data) -> Record:
    symbols, target = _list_symbols(result.symbols, [result.law]), result.target
    misfit = build_misfit(compute_errors(result.fitted, result.values))
    return Record(
        kind="distil",
        status=result.status,
        notes=result.notes,
        symbols=symbols | {make_safe_names([*symbols, target])[target]: target},
        equations={target: result.formula},
        evidence={target: _build_evidence(result.law)},
        data=data,
        measurements={target: Measurement(target, result.values, result.fitted, misfit)},
    )


def _list_symbols(by_name: Mapping[str, sp.Symbol], laws: Iterable[Law]) -> dict[str, str]:
    constants = {name: name for law in laws for name in law.constants}
    return {symbol.name: name for name, symbol in by_name.items()} | constants


def _build_evidence(law: Law) -> Evidence:
    constants = {name: build_constant(estimate) for name, estimate in law.constants.items()}
    error = to_finite_or_none(law.relative_error)
    return Evidence(law.mark, law.rivals, law.search, error, law.reason, law.template, constants, law.front)


def _get_uncensored_values(table: Table, name: str) -> np.ndarray:
    """Return the column with NaN in place of each detection limit, which is no measurement."""
    censored = table.get_censored_column(name)
    return np.where(censored[1], np.nan, censored[0]) if censored else table.column(name)
