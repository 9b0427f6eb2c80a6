"""Simulate a result under the user's options, and attach its names, bounds and notes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from dynamics.errors import InputError
from dynamics.models.forms import EquationClass
from dynamics.results.record import Data, Record, with_network_system
from dynamics.results.system import System, SystemRun
from dynamics.runtime.settings import check_integer
from dynamics.simulation import Changes, SimulationError, simulate_system
from dynamics.simulation.ensemble import MAX_PATH_COUNT
from dynamics.statistics.estimates import Band
from dynamics.table import read_table
from pipelines.forecast import caveats, scenario
from pipelines.forecast.infusions import apply_infusion_factors
from pipelines.text.findings import format_time, get_identifier
from pipelines.text.frames import build_frame, build_time_columns, iter_band_columns

_DEFAULT_PATH_COUNT = 5


@dataclass(frozen=True, eq=False)
class Simulation:
    """States, measured quantities and varying parameters, with 95% limits that leave out measurement noise.

    `extrapolated` marks the times that depend on a free curve beyond its data. `notes` list the caveats.
    """

    run: str
    times: np.ndarray
    bands: dict[str, Band]
    extrapolated: np.ndarray
    notes: tuple[str, ...]
    data: Data
    positions: np.ndarray | None = None  # in space, one for each of `times`, which then repeat
    paths: dict[str, np.ndarray] = field(default_factory=dict)  # under process noise: samples, shaped (paths, times)

    def to_frame(self) -> pd.DataFrame:
        columns = [*build_time_columns(self.data, self.times, self.positions), *iter_band_columns(self.bands)]
        for name, paths in self.paths.items():
            columns += [(f"{name}_path{path_number}", path) for path_number, path in enumerate(paths, 1)]
        return build_frame([*columns, ("extrapolated", self.extrapolated)])

    def __repr__(self) -> str:
        return "\n".join([repr(self.to_frame()), *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>Note: {escape(note)}</p>" for note in self.notes)
        return notes + self.to_frame().to_html(max_rows=12)


def simulate(
    result: Record,
    times: Iterable[Any] | None = None,
    *,
    since: Any = None,
    until: Any = None,
    step: float | None = None,
    run: str | None = None,
    start: Mapping[str, float] | None = None,
    parameters: Mapping[str, float | str] | None = None,
    inputs: Any = None,
    columns: Any = None,
    where: Any = None,
    doses: Iterable[tuple[str, Any, float]] | None = None,
    paths: int | None = None,
    seed: int = 0,
) -> Simulation:
    """Integrate a result at `times`, or from `since` to `until`, which default to the ends of its `run`.

    Up to the first time, the run goes as it was fitted. There `start` replaces states, `parameters` replaces
    parameters or inputs by numbers or formulas in t, the table `inputs` replaces measured inputs, and `doses`, each
    (state, time, amount), replaces the model's doses. Times may be dates if the table's were. `columns` and `where`
    are for reading `inputs`, as in `read_table`. Under process noise, `paths` is the number of sample paths, by
    default 5, which `seed` draws.
    """
    if not isinstance(result, Record):
        raise InputError(
            f"simulate takes a result, not a {type(result).__name__}. Read a saved one with load(directory)."
        )
    uses_network = bool(result.system and result.system.network and not parameters)
    if uses_network:
        result = with_network_system(result)
    system, fitted_run = result.select_run(run)
    if inputs is not None:
        inputs = read_table(inputs, min_time_count=1, columns=columns, where=where)
    elif columns or where:
        raise InputError("--columns and --where say how to read the table of --inputs. Give one, or leave them out.")
    if paths is not None and not (system.form and system.form.forcing):
        raise InputError("Only a model with [process_noise] has sample paths. Leave out --paths.")
    if times is None:
        grid = scenario.build_time_grid(result, fitted_run, since, until, step)
    elif (since, until, step) == (None, None, None):
        grid = scenario.parse_times(result.data, times)
    else:
        raise InputError("Give either the times, or since, until and step.")
    changes = scenario.build_changes(result, system, fitted_run, grid[0], start or {}, parameters or {}, inputs, doses)
    system, changes = apply_infusion_factors(result, system, fitted_run, changes, grid[0])
    positions, path_count = None, _DEFAULT_PATH_COUNT if paths is None else paths
    if system.form:
        check_integer("paths", path_count, 0, MAX_PATH_COUNT)
        check_integer("seed", seed, 0, 2**32 - 1)
        grid, positions = _build_output_points(system.form, result.data, grid)

    outputs, data_end = (
        _select_outputs(result, system, fitted_run, uses_network),
        format_time(result.data, fitted_run.end),
    )
    try:
        trajectory = simulate_system(
            system,
            fitted_run,
            grid,
            [*outputs.values()],
            changes,
            positions=positions,
            path_count=path_count,
            seed=seed,
        )
    except SimulationError as error:
        if system.form or not grid[0] < fitted_run.end < grid[-1]:
            raise
        advice = f"To forecast from the end of the data ({data_end}), give that as --since."
        raise SimulationError(f"{error} {advice}") from None
    bands = dict(zip(outputs, trajectory.bands, strict=True))
    if system.curves and not changes and not system.form:
        bands |= _clip_to_fitted_bands(result, fitted_run, grid, bands)
    sample_paths = {
        name: samples
        for name, samples in zip(outputs, trajectory.samples, strict=True)
        if samples.size and (path_count == 1 or np.ptp(samples, axis=0).any())
    }

    is_extrapolated, notes = _find_extrapolation(result, system, grid, changes)
    if system.form:
        notes += caveats.list_equation_class_notes(system.form, data_end, grid[0] < fitted_run.end, changes)
    notes += caveats.list_input_notes(result, fitted_run, grid[-1], changes)
    if grid[-1] > max(other_run.end for other_run in system.courses):
        notes += caveats.list_formula_notes(result, system, changes)
    if result.evidence:
        notes += caveats.list_discovery_notes(result, system, changes, bands, uses_network)
    if run is None and len(system.courses) > 1:
        notes.append(f"This is run {fitted_run.name!r}, the first of {len(system.courses)}. Choose another with --run.")
    bands = {name: _clip_to_bounds(result, name, band) for name, band in bands.items()}
    if uses_network:
        bands = {name: Band(band.value, np.nan * band.low, np.nan * band.high) for name, band in bands.items()}
        notes.insert(0, "No formula matches the network, so this follows the network. Its errors are not known.")
    elif system.network:
        notes.insert(0, "To change a constant this follows the formula, though the network fits the data better.")
    return Simulation(fitted_run.name, grid, bands, is_extrapolated, tuple(notes), result.data, positions, sample_paths)


def _select_outputs(result: Record, system: System, run: SystemRun, uses_network: bool) -> dict[str, sp.Expr]:
    """Return the states, all else that changes with time, and the measured quantities, by the user's names."""
    names = [name for name in system.slopes if name not in system.counters]
    if not uses_network:
        settable = set(map(sp.Symbol, scenario.list_settable_names(system, run)))
        names += [name for name, formula in system.known.items() if formula.free_symbols - settable]
    outputs = {result.get_user_name(name): sp.Symbol(name) for name in (*names, *system.curves, *run.inputs)}
    return outputs | {name: formula for name, formula in system.observed.items() if name not in outputs}


def _build_output_points(
    equation_class: EquationClass, data: Data, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `times` and None; or in space, the time and the position of each point of a grid."""
    positions = None
    if equation_class.space and data.positions is not None:
        profile = np.unique(data.positions)
        if not 20 <= len(profile) <= 300:
            profile = np.linspace(*equation_class.space.ends, scenario.DEFAULT_INTERVAL_COUNT + 1)
        times, positions = np.repeat(times, len(profile)), np.tile(profile, len(times))
    if len(times) * (MAX_PATH_COUNT // 25 if equation_class.forcing else 1) > scenario.MAX_TIME_COUNT:
        raise InputError(
            f"{len(times):,} points are too many for a model with {equation_class.name}. Give a longer --step."
        )
    return times, positions


def _clip_to_fitted_bands(
    result: Record, run: SystemRun, times: np.ndarray, bands: Mapping[str, Band]
) -> dict[str, Band]:
    """Return the states' bands, no wider than the fit's within the data.

    The knots miss how a long curve's errors cancel one another, which the fit's bands of the states do not.
    """
    plotted = next(plotted for plotted in result.runs if plotted.name == run.name)
    limited = {}
    for name in bands.keys() & plotted.bands.keys():
        band, fitted = bands[name], plotted.bands[name]
        half_widths = np.interp(times, plotted.times, fitted.high - fitted.value, right=np.inf)
        low, high = np.fmax(band.low, band.value - half_widths), np.fmin(band.high, band.value + half_widths)
        limited[name] = Band(band.value, low, high)
    return limited


def _find_extrapolation(
    result: Record, system: System, times: np.ndarray, changes: Changes
) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the `times` that depend on a free curve beyond its data, and a note on each such curve."""
    tables: dict[str, Any] = dict(system.curves)
    if system.form and not tables:  # 0.3.0 saved these curves as polynomials in `known`, constant beyond the data
        curves = {name: curve for name, curve in result.dense_curves.items() if result.parameters[name].formula is None}
        tables = {get_identifier(result, name): curve for name, curve in curves.items()}
    spans = {name: table.times[[0, -1]] for name, table in tables.items() if name not in changes.formulas}
    is_extrapolated = np.zeros(len(times), bool)
    for first, last in spans.values():
        is_extrapolated |= (times > last) | (times[0] < first)
    if not is_extrapolated.any():
        return is_extrapolated, []
    notes = []
    for identifier, (first, last) in spans.items():
        name = result.get_user_name(identifier)
        if identifier in system.curves:
            notes.append(
                f"Extrapolated: {name} has no formula, and its curve is known only "
                f"from {format_time(result.data, first)} to {format_time(result.data, last)}. "
                "Beyond that it is held constant, and the band lets it change only as "
                "much as it did within the data."
            )
        else:
            notes.append(f"Extrapolated: beyond the data, {name} is held at its last value.")
    return is_extrapolated, notes


def _clip_to_bounds(result: Record, name: str, band: Band) -> Band:
    """Return `band` within the parameter's bounds. Strict JSON saves an infinite one as null, which `clip` ignores."""
    entry = (result.model or {}).get("parameters", {}).get(name)
    bounds = entry if isinstance(entry, dict) else {}
    low, high = band.low.clip(bounds.get("min"), np.inf), band.high.clip(-np.inf, bounds.get("max"))
    return Band(band.value, np.fmin(low, band.value), np.fmax(high, band.value))
