"""Predict the rows that were held out of a fit, and score the predictions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import least_squares
from sympy import Float, Symbol

from dynamics.errors import FitError
from dynamics.expressions import TIME, substitute_values
from dynamics.models.definition import Model, Unknown
from dynamics.models.problem import Problem
from dynamics.observation.series import estimate_noise_sd
from dynamics.results.record import HeldRun, Holdout, Measurement, Record, build_misfit
from dynamics.results.system import NudgingData, System, SystemRun, build_input_tables, list_run_doses
from dynamics.simulation.driver import simulate_system
from dynamics.statistics.estimates import Band
from dynamics.statistics.metrics import compute_censored_errors

_WARMUP_FRACTION = 0.1  # of a new run's rows, which may go to estimating its initial states
_MAX_WARMUP_ROW_COUNT = 200
_PLOT_POINT_COUNT = 300


@dataclass(frozen=True)
class _RunData:
    """The rows of one run. The dicts are keyed by the names of the result's measurements."""

    times: np.ndarray
    positions: np.ndarray | None
    values: dict[str, np.ndarray]
    boundaries: dict[str, np.ndarray]  # of each count's intervals, ascending from the run's start time


def with_predictions(result: Record, system: System, whole: Problem, held: np.ndarray, rule: str) -> Record:
    """Return `result` with its `holdout`. It was fitted to the `whole` problem, but for the rows in the mask `held`."""
    model, table = whole.model, whole.table
    runs = {run.name: run for run in system.courses}
    predicted = {name: np.full(len(table.times), np.nan) for name in system.observed}
    is_scored, plotted_runs, notes = held.copy(), [], []
    for index in np.unique(table.run_index[held]):
        experiment, rows = whole.runs[index], np.flatnonzero(table.run_index == index)
        name, data = experiment.name, _select_run_data(whole, index, rows)
        is_fitted = name in runs
        run = runs.get(name) or replace(
            system.courses[0], name=name, start=experiment.start, end=experiment.end, initial={}
        )
        run = replace(run, inputs=build_input_tables(model, experiment.inputs), doses=list_run_doses(model, experiment))
        try:
            if is_fitted:
                runs[name], run_system = run, system
            else:
                run_system, run = _remove_nudging(system, run, data)
                run, warmup_row_count = _estimate_new_run(result, run_system, run, whole, index, data)
                is_scored[rows[:warmup_row_count]] = False
                if warmup_row_count:
                    notes.append("The first rows of a held-out run set its start, and are not scored.")
            if data.positions is None:
                plotted, values = _predict_in_time(system, run, data, is_fitted)
            elif is_scored[rows].any():
                times, positions = data.times[is_scored[rows]], data.positions[is_scored[rows]]
                plotted = HeldRun(name, times, _predict_observables(run_system, run, times, positions), positions)
                values, rows = {key: band.value for key, band in plotted.predicted.items()}, rows[is_scored[rows]]
            else:
                continue
        except FitError as error:
            notes.append(f"Run {name} cannot be predicted. {error}")
            continue
        plotted_runs.append(plotted)
        for key, column in values.items():
            predicted[key][rows] = column
    if system.curves and table.times[is_scored].max(initial=-np.inf) > system.knots[-1]:
        curve_names = ", ".join(result.symbols.get(name, name) for name in system.curves)
        notes.append(f"Extrapolated: no formula holds for {curve_names}, so the prediction keeps its last value.")
    holdout = Holdout(
        rule=rule,
        times=table.times[is_scored],
        run_names=table.run_names,
        run_index=table.run_index[is_scored],
        measurements=_score_predictions(result, whole, predicted, is_scored),
        runs=tuple(plotted_runs),
        positions=table.column(model.space_column)[is_scored] if model.space_column else None,
    )
    system = replace(system, courses=tuple(runs.values()))
    return replace(result, system=system, holdout=holdout, notes=tuple(dict.fromkeys([*result.notes, *notes])))


def _select_run_data(problem: Problem, index: int, rows: np.ndarray) -> _RunData:
    model, table = problem.model, problem.table
    times = table.times[rows]
    series_by_name = {model.get_user_name(series.name): series for series in problem.series}
    boundaries = {
        name: np.union1d(problem.runs[index].start, times[series.counting.is_boundary[rows]])
        for name, series in series_by_name.items()
        if series.counting
    }
    positions = table.column(model.space_column)[rows] if model.space_column else None
    return _RunData(
        times, positions, {name: series.values[rows] for name, series in series_by_name.items()}, boundaries
    )


def _score_predictions(
    result: Record, problem: Problem, predicted: Mapping[str, np.ndarray], is_scored: np.ndarray
) -> dict[str, Measurement]:
    series_by_name = {problem.model.get_user_name(series.name): series for series in problem.series}
    measurements = {}
    for name, column in predicted.items():
        series = series_by_name[name]
        data, values = series.values[is_scored], column[is_scored]
        if np.isfinite(data).any():
            errors = build_misfit(compute_censored_errors(values, data, series.is_censored[is_scored]))
            measurements[name] = Measurement(result.measurements[name].label, data, values, errors)
    return measurements


def _predict_in_time(
    system: System, run: SystemRun, data: _RunData, is_fitted: bool
) -> tuple[HeldRun, dict[str, np.ndarray]]:
    """Return the prediction on a grid for plotting, and at each row. That of a fitted run begins at the fit's end."""
    times, begin = data.times, run.end if is_fitted else run.start
    if system.counters:
        plot_times = np.unique(np.r_[begin, times[times > begin]])
    else:
        plot_times = np.linspace(begin, times[-1], _PLOT_POINT_COUNT)
    grid = np.union1d(plot_times, times[times >= begin])
    bands = _predict_observables(system, run, grid)
    bands |= _predict_counts(system, run if is_fitted else replace(run, end=np.inf), grid, data.boundaries)
    indices = np.searchsorted(grid, plot_times)
    plotted = {name: Band(band.value[indices], band.low[indices], band.high[indices]) for name, band in bands.items()}
    at_rows = {name: np.interp(times, grid, band.value) for name, band in bands.items()}
    return HeldRun(run.name, plot_times, plotted), at_rows


def _predict_observables(
    system: System, run: SystemRun, times: np.ndarray, positions: np.ndarray | None = None
) -> dict[str, Band]:
    if times[0] < run.end:  # a new run has no final states to resume from
        run = replace(run, end=np.inf)
    trajectory = simulate_system(system, run, times, list(system.observed.values()), positions=positions)
    return dict(zip(system.observed, trajectory.bands, strict=True))


def _predict_counts(
    system: System, run: SystemRun, times: np.ndarray, boundaries: Mapping[str, np.ndarray]
) -> dict[str, Band]:
    """Return each counted measurement at `times`: its increase since its previous boundary, or NaN between two."""
    bands = {}
    for name, edges in boundaries.items():
        edges = edges[np.searchsorted(edges, times[0], side="right") - 1 : np.searchsorted(edges, times[-1], "right")]
        (band,) = simulate_system(system, run, edges, [system.observed[name]]).bands
        limits = np.full((3, len(times)), np.nan)
        limits[:, np.isin(times, edges)] = np.array([band.value, band.low, band.high])[:, np.isin(edges, times)]
        bands[name] = Band(*limits)
    return bands


def _remove_nudging(system: System, run: SystemRun, data: _RunData) -> tuple[System, SystemRun]:
    """A new run is not nudged. In space, an initial state that the model leaves open is its first measured profile."""
    if data.positions is None or system.form is None:
        return system, replace(run, guide=None)
    profile_constants, is_first = set(map(Symbol, system.form.start_constants)), data.times == run.start
    initial = {
        name: formula for name, formula in system.initial.items() if not formula.free_symbols & profile_constants
    }
    values = np.column_stack([data.values[name][is_first] for name in system.observed])
    noise_sds = np.array([estimate_noise_sd(column[np.isfinite(column)]) for column in values.T])
    profile = NudgingData(data.times[is_first], data.positions[is_first], values, noise_sds)
    return replace(system, initial=initial), replace(run, guide=profile if len(initial) < len(system.slopes) else None)


def _solve_initial_states(system: System, problem: Problem, index: int, run: SystemRun) -> SystemRun:
    """Return `run` with the initial states that its constants lead to, such as a steady state, and their errors."""
    from dynamics.shooting.adaptive import SensitivityIntegrator  # loads Numba

    experiment, constant_count = problem.runs[index], len(system.constants)
    if system.find_start_resets(run) and not experiment.ends_steady:  # then a run's initial states precede its doses
        later_doses = tuple(dose for dose in experiment.all_doses if dose[0] > experiment.start)
        experiment = replace(experiment, doses=(), all_doses=later_doses)
    model = _substitute_curves(system, problem.model, experiment.start)
    integrator = SensitivityIntegrator(replace(problem, model=model, runs=(experiment,)), [], {})
    start = experiment.end if experiment.ends_steady else experiment.start
    constants = run.values[:constant_count]
    order = [system.constants.index(name) for name in integrator.names]
    seeds = np.abs(constants[None, order]) + 1e-100
    (solution,) = integrator.integrate(constants[None, order], seeds, 1e-9, integrator.build_grid([np.array([start])]))
    if not np.isfinite(solution).all():
        raise FitError("The model finds no steady state for it.")
    sensitivities = np.zeros((len(solution), constant_count))
    sensitivities[:, order[: integrator.direction_count]] = solution[:, 1:] / seeds[:, : integrator.direction_count]
    jacobian = np.vstack([np.eye(constant_count), sensitivities, sensitivities])
    # The errors of the curves at their knots follow those of the values.
    knot_error_count = len(run.covariance) - len(run.values)
    transform = np.eye(len(run.covariance))
    transform[: len(run.values)] = np.pad(jacobian, ((0, 0), (0, 2 * len(solution) + knot_error_count)))
    values = np.r_[constants, solution[:, 0], solution[:, 0]]
    return replace(run, start=start, values=values, covariance=transform @ run.covariance @ transform.T)


def _substitute_curves(system: System, model: Model, start_time: float) -> Model:
    """Return `model` with the value at `start_time` in place of each parameter that `system` does not hold constant."""
    formulas = {}
    for name in (name for name in model.parameters if name not in system.constants):
        if curve := system.curves.get(name):
            formulas[name] = Float(np.interp(start_time, curve.times, curve.values))
        else:
            formulas[name] = substitute_values(system.known[name], {TIME: Float(start_time)})
    added = dict.fromkeys((name for name in system.constants if name not in model.parameters), Unknown())
    return model.with_formulas(formulas, added) if formulas else model


def _estimate_new_run(
    result: Record, system: System, template: SystemRun, problem: Problem, index: int, data: _RunData
) -> tuple[SystemRun, int]:
    """Return the run at `index` of `problem`, which was not fitted, and how many of its rows went to estimating it.

    They estimate its initial states, where the model gives none, and its per-run constants. The fitted runs serve as a
    weak prior.
    """
    model = problem.model
    solve_initial_states: Callable[[SystemRun], SystemRun] | None = None
    if not system.initial and set(model.initial) == set(model.states) and not system.form:
        solve_initial_states = partial(_solve_initial_states, system, problem, index)
    fitted_values = np.array([run.values for run in system.courses])
    values, constant_count = fitted_values.mean(axis=0), len(system.constants)
    state_indices = {name: index for index, name in enumerate(system.slopes, constant_count)}
    profile_constants = system.form.start_constants if system.form else ()
    per_run = {name for name, parameter in model.parameters.items() if parameter.per_run or parameter.random}
    free = [
        index
        for index, name in enumerate(system.constants)
        if (name in per_run or np.ptp(fitted_values[:, index])) and name not in profile_constants
    ]
    if data.positions is None and solve_initial_states is None:
        free += [index for name, index in state_indices.items() if name not in (*system.initial, *system.counters)]
    covariance = system.courses[0].covariance.copy()
    run_specific = [*free, *map(system.constants.index, profile_constants), *state_indices.values()]
    run_specific += range(constant_count + len(state_indices), len(values))
    covariance[run_specific], covariance[:, run_specific] = 0.0, 0.0

    def build_run(run_covariance: np.ndarray) -> SystemRun:
        run = replace(template, values=values, covariance=run_covariance)
        return solve_initial_states(run) if solve_initial_states else run

    if not free:
        return build_run(covariance), len(template.guide.times) if template.guide else 0

    row_count = _count_warmup_rows(data, free)
    prior_sds = np.abs(fitted_values).max(axis=0)
    for state, state_index in state_indices.items():
        name = result.symbols.get(state, state)
        column = data.values.get(name, np.empty(0))[:row_count]
        values[state_index] = next(iter(column[np.isfinite(column)]), values[state_index])
        size = np.abs(result.curves[name].value).max() if name in result.curves else prior_sds[state_index]
        prior_sds[state_index] = 3 * max(abs(values[state_index]), size)
    prior_sds, prior_means = prior_sds[free] + 1e-300, values[free]
    if data.positions is None:
        grid, positions = np.union1d(build_run(covariance).start, data.times[:row_count]), None
        grid_indices = np.searchsorted(grid, data.times[:row_count])
    else:
        grid, positions, grid_indices = data.times[:row_count], data.positions[:row_count], np.arange(row_count)
    deterministic = replace(system, form=replace(system.form, forcing={})) if system.form else system
    noise_sds = {name: _get_noise_sd(result.measurements[name]) for name in data.values}

    def compute_residuals(standardized: np.ndarray) -> np.ndarray:
        values[free] = prior_means + standardized * prior_sds
        run = build_run(0 * covariance)
        bands = _predict_observables(deterministic, run, grid, positions)
        bands |= _predict_counts(deterministic, replace(run, end=np.inf), grid, data.boundaries)
        residuals = [
            (bands[name].value[grid_indices] - column[:row_count]) / noise_sds[name]
            for name, column in data.values.items()
        ]
        return np.nan_to_num(np.concatenate([*residuals, standardized]))

    optimum = least_squares(compute_residuals, np.zeros(len(free)), max_nfev=30)
    values[free] = prior_means + optimum.x * prior_sds
    covariance[np.ix_(free, free)] = np.linalg.pinv(optimum.jac.T @ optimum.jac) * np.outer(prior_sds, prior_sds)
    return build_run(covariance), row_count


def _count_warmup_rows(data: _RunData, unknowns: Collection[int]) -> int:
    """Return how many of a new run's first rows estimate its `unknowns`."""
    times, rows_needed = data.times, len(unknowns) // len(data.values) + 1
    usual_count, max_count = round(_WARMUP_FRACTION * len(times)), len(times) // 2 + 1
    if data.positions is None:
        row_count = min(max(usual_count, rows_needed + 1), max_count, _MAX_WARMUP_ROW_COUNT)
    else:  # complete profiles, and more than the first
        row_count = int(np.sum(times <= max(times[usual_count], np.unique(times)[:2][-1])))
    for name in data.boundaries:  # a sparse count may have no value among the first rows
        first_rows = np.flatnonzero(np.isfinite(data.values[name]))[:rows_needed]
        row_count = max(row_count, min(int(first_rows.max(initial=0)) + 1, max_count))
    return row_count


def _get_noise_sd(measurement: Measurement) -> float:
    return max(measurement.errors.rmse or 0.0, 1e-6 * float(np.nanmax(np.abs(measurement.data)))) or 1.0
