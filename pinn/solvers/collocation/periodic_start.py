"""An initial guess at the frequency that a periodogram finds in a fit's residuals.

Interpolating few samples per cycle loses the oscillation, and a forcing's frequency has a narrow basin of attraction.
So the model is first fitted to the sinusoid itself, sampled densely, which is an easy problem.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, differentiate
from dynamics.models.problem import Problem
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.collocation.continuation import Continuation
from pinn.solvers.collocation.initialization import build_initial_iterate, choose_initial_parameters
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.problem import CollocationProblem

_ROWS_PER_CYCLE = 12


def start_at_frequency(iterate: Iterate, frequency: float, continuation: Continuation) -> Iterate:
    """Return the model fitted to the prediction of `iterate` plus a sinusoid of this angular `frequency`."""
    problem = iterate.problem
    dense_problem = CollocationProblem(EstimationProblem(_build_dense_problem(iterate, frequency)))
    values, magnitudes = choose_initial_parameters(dense_problem, None)
    for sinusoid in sp.Tuple(*problem.right_hand_side.formulas).atoms(sp.sin, sp.cos):
        phase_rate = differentiate(sinusoid.args[0], TIME)
        if len(phase_rate.free_symbols) != 1:
            continue
        (symbol,) = phase_rate.free_symbols
        coefficient, exponent = phase_rate.as_coeff_exponent(symbol)
        if symbol.name in problem.names and coefficient.is_number and exponent:  # a frequency, or a period
            index = problem.names.index(symbol.name)
            value = abs(frequency / float(coefficient)) ** (1 / float(exponent))
            values[index] = magnitudes[index] = np.clip(value, problem.minimum[index], problem.maximum[index])
    fitted = continuation.fit_from_data(build_initial_iterate(dense_problem, values, magnitudes))
    return replace(fitted.with_problem(problem), noise=problem.observations.build_initial_noise())


def _build_dense_problem(iterate: Iterate, frequency: float) -> Problem:
    """Return a problem whose data are a regression on the prediction and the sinusoid, sampled densely."""
    problem, predicted = iterate.problem, iterate.predict()
    grids, values_by_run, runs, row_count = [], [], [], 0
    for run in problem.runs:
        times = problem.table.times[run.rows]
        duration = np.ptp(times)
        point_count = round(duration * frequency / (2 * np.pi) * _ROWS_PER_CYCLE)
        # A count exists only at the end of its interval, where its counter resets.
        grid = times if problem.model.counters else np.linspace(times[0], times[-1], max(point_count, len(times)))
        row_regressors = _build_regressors((times - times[0]) / duration, frequency * duration)
        grid_regressors = _build_regressors((grid - times[0]) / duration, frequency * duration)
        values = np.full((len(grid), len(problem.series)), np.nan)
        for index, is_measured in enumerate(problem.is_measured[run.rows].T):
            if not is_measured.any():
                continue
            # The prediction may itself be a wrong oscillation, so its weight is fitted too.
            prediction = predicted[run.rows, index]
            design, data = np.c_[prediction, row_regressors][is_measured], problem.data[run.rows, index][is_measured]
            weights = np.linalg.lstsq(design, data, rcond=1e-6)[0]
            values[:, index] = np.c_[np.interp(grid, times, prediction), grid_regressors] @ weights
            if problem.model.counters:
                values[~is_measured, index] = np.nan
        grids.append(grid)
        values_by_run.append(values)
        runs.append(replace(run, rows=slice(row_count, row_count + len(grid))))
        row_count += len(grid)
    run_index = np.repeat(np.arange(len(grids)), [len(grid) for grid in grids])
    table = replace(problem.table.select([]), times=np.concatenate(grids), run_index=run_index)
    series = [
        replace(original.with_derived_values(values), counting=original.counting)
        for original, values in zip(problem.series, np.vstack(values_by_run).T, strict=True)
    ]
    return Problem(problem.model, table, tuple(series), tuple(runs))


def _build_regressors(fractions: np.ndarray, total_phase: float) -> np.ndarray:
    """Return a quadratic trend, and a sinusoid whose amplitude and phase may drift, at `fractions` of a run."""
    sinusoids = np.c_[np.sin(total_phase * fractions), np.cos(total_phase * fractions)]
    return np.c_[np.vander(fractions, 3), sinusoids, sinusoids * fractions[:, None]]
