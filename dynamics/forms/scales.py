"""How fast the data change in time and in space, which sets the first grid and the sizes of the constants."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
import sympy as sp

from dynamics.models.definition import Unknown
from dynamics.models.forms import DELAY, DX, MIN_PROFILE_POINT_COUNT
from dynamics.models.problem import Problem
from dynamics.observation.series import estimate_noise_sd
from dynamics.optimize.scaling import estimate_time_scale_in_samples

_MAX_SAMPLED_RUN_COUNT = 5


def compute_median_span(problem: Problem) -> float:
    return float(np.median([run.end - run.start for run in problem.runs])) or 1.0


def get_positions(problem: Problem) -> np.ndarray:
    column = problem.model.space_column
    return problem.table.column(column) if column else np.zeros(len(problem.table.times))


def build_space_time_grid(problem: Problem, rows: slice, values: np.ndarray) -> pd.DataFrame | None:
    """Return one run's values by time and position, with blanks interpolated, or None if its points are scattered."""
    points = pd.Series(values[rows], [problem.table.times[rows], get_positions(problem)[rows]]).dropna()
    time_count, position_count = (points.index.get_level_values(level).nunique() for level in (0, 1))
    if time_count < 2 or time_count * position_count > 3 * len(points):
        return None
    grid = points.groupby(level=[0, 1]).mean().unstack()
    return grid.interpolate(method="index", limit_direction="both") if grid.isna().any(axis=None) else grid


def estimate_time_and_length_scales(problem: Problem) -> tuple[float, float]:
    """Return the time and the distance over which the fastest series changes by its own standard deviation."""
    series_scales = []
    for series in problem.series:
        run_scales = []
        for run in problem.runs[:_MAX_SAMPLED_RUN_COUNT]:
            if (grid := build_space_time_grid(problem, run.rows, series.values)) is not None:
                cells, is_wide = grid.to_numpy(), grid.shape[1] >= MIN_PROFILE_POINT_COUNT
                spacings = np.median(np.diff(grid.index)), np.median(np.diff(grid.columns)) if is_wide else np.inf
                noise = estimate_noise_sd(cells.ravel())
                run_scales.append(
                    np.multiply(
                        spacings, [estimate_time_scale_in_samples(samples, noise) for samples in (cells, cells.T)]
                    )
                )
        if run_scales:
            series_scales.append(np.median(run_scales, axis=0))
    max_scales = (
        compute_median_span(problem) / (2 if series_scales else 4),
        float(np.ptp(get_positions(problem))) / (4 if series_scales else 10) or 1.0,
    )
    time, distance = np.array([*series_scales, max_scales]).min(axis=0).tolist()
    return time, distance


def build_ode_surrogate(problem: Problem) -> Problem:
    """Return an ODE problem whose terms have the magnitudes of those of `problem`, only to scale its constants."""
    model, form = problem.model, problem.model.form
    if form is None:
        return problem
    time, distance = estimate_time_and_length_scales(problem)
    parameters, equations = dict(model.parameters), {}
    for name, rhs in zip(model.states, model.slopes, strict=True):
        terms = [sp.Symbol(name) * delay.args[1] / time**2 for delay in rhs.atoms(DELAY)]
        terms += [form.forcing.get(name, 0) / time**0.5, form.history.get(name, 0) / time]
        for edge in form.space.edges.get(name, ()) if form.space else ():
            terms.append(edge.formula * (distance if edge.kind == "slope" else 1) / time)
        # The odd factor keeps x - delay(x, tau) from cancelling.
        rhs = rhs.replace(DELAY, lambda state, _: 1.1 * state).replace(DX, lambda inner: 1.1 * inner / distance)
        terms = [part for term in (rhs, *terms) for part in sp.Add.make_args(term)]
        equations[name] = sp.Add(*(term * 3 * time / compute_median_span(problem) for term in terms))
    if form.space:
        parameters[form.space.name] = Unknown(guess=float(np.abs(form.space.ends).mean()))
    profile_constants = set(map(sp.Symbol, form.start_constants))
    initial = {name: value for name, value in model.initial.items() if not value.free_symbols & profile_constants}
    return replace(problem, model=replace(model, equations=equations, parameters=parameters, initial=initial))
